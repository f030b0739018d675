"""The order of the intent controller's steps."""

from contextlib import suppress
from dataclasses import asdict, replace
from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Failed, Gone, KeyWorkflow, Outcome, StepFailed
from longwatch.activities.intent import read_intent
from longwatch.rules.intent import Delivery, Reading, Record, next_record, next_sequence

_ROLLOUT = timedelta(minutes=2)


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
                # No backoff: a record must be waiting on the task queue when the planner returns.
                message = f"no planner on task queue {reading.planner} answered in time"
                return Failed(message, retry_within=timedelta())
            if record.deleted and reading.record:
                # That deletion was of an earlier Intent of this name. The present one is still owed.
                return await self.reconcile()
        if not reading.uid:
            return Gone("the Intent is deleted")
        message = _summary(reading, sent=record is not None)
        # In a rollout, the new watcher's sweep can be served by a worker that still has the old planner.
        return Again(_ROLLOUT, message) if "start" in self.causes and reading.record else Done(message)

    async def _deliver(self, record: Record, reading: Reading, last: Delivery | None) -> None:
        record = replace(record, sequence=next_sequence(last, self.now()))
        former = (last.former_planner or last.planner) if last and not reading.planner else ""
        attempt = Delivery(record, reading.planner, former_planner=former)
        # Noted first, since an attempt that fails or times out may have reached the planner all the same.
        self.remember(attempt)
        timeout = timedelta(seconds=reading.timeout)
        if reading.planner:
            await self.call("plan_intent", asdict(record), task_queue=reading.planner, timeout=timeout)
            self.remember(replace(attempt, acknowledged=True))
        elif former and record.deleted:
            # This worker may be the outgoing one of a rollout. One try only: the planner may be retired.
            with suppress(StepFailed):
                await self.call("plan_intent", asdict(record), task_queue=former, timeout=timeout)


def _summary(reading: Reading, *, sent: bool) -> str:
    if not reading.planner:
        return "no planner is set; the record is in status"
    return f"{'a record' if sent else 'nothing new'} for the planner on task queue {reading.planner}"
