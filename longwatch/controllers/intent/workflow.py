"""The order of the intent controller's steps."""

from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Failed, Gone, KeyWorkflow, Outcome, StepFailed
from longwatch.controllers.intent.activities import read_intent
from longwatch.controllers.intent.rules.observations import fingerprint
from longwatch.controllers.intent.rules.records import Delivery, Reading, Record, next_record, next_sequence

_RECHECK_AFTER_START = timedelta(minutes=2)


@workflow.defn(name="longwatch.intent", sandboxed=False)
class IntentWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        reading = await self.read(read_intent, summary="Read the Intent and build its record")
        last, resend = self.recall(Delivery), bool(self.causes & {"manual", "resync"})
        record = next_record(self.key, reading, last, resend=resend)
        if record:
            try:
                await self._deliver(record, reading, last)
            except StepFailed as failure:
                if not failure.timed_out:
                    raise
                # Retry without backoff, so that a record is on the task queue when the planner returns.
                message = f"no planner on task queue {reading.planner} answered in time"
                return Failed(message, retry_within=timedelta())
            if record.deleted and reading.record:
                # That deletion was of an earlier Intent of this name. The current one must still be sent.
                return await self.reconcile()
        if not reading.uid:
            return Gone("the Intent is deleted")
        message = _summary(reading, sent=record is not None)
        # During a rolling update, an outgoing worker with the old planner setting may have served this pass.
        just_started = "start" in self.causes and reading.record
        return Again(_RECHECK_AFTER_START, message) if just_started else Done(message)

    async def _deliver(self, record: Record, reading: Reading, last: Delivery | None) -> None:
        record = replace(record, sequence=next_sequence(last, self.now()))
        former = (last.former_planner or last.planner) if last and not reading.planner else ""
        observed = None if record.deleted else reading.observed
        attempt = Delivery(record, reading.planner, former_planner=former, observed=fingerprint(observed))
        argument = asdict(record) | (asdict(observed) if observed else {})
        # Remembered first, since an attempt that fails or times out may still have reached the planner.
        self.remember(attempt)
        timeout = timedelta(seconds=reading.timeout)
        if reading.planner:
            await self.call("plan_intent", argument, task_queue=reading.planner, timeout=timeout)
            self.remember(replace(attempt, acknowledged=True))
        elif former and record.deleted:
            # In a rolling update, this worker may not have the planner setting yet. But the planner
            # may also be gone for good, so it gets only one attempt.
            with suppress(StepFailed):
                await self.call("plan_intent", argument, task_queue=former, timeout=timeout)


def _summary(reading: Reading, *, sent: bool) -> str:
    if not reading.planner:
        return "no planner is set; the record is in status"
    return f"{'a record' if sent else 'nothing new'} for the planner on task queue {reading.planner}"
