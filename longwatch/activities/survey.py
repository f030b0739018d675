"""Compares what a key believes of its operations with their records and their workflows.

Operations report their own ends. The survey finds what they cannot report: that they were terminated, lost or
stuck, or that an earlier workflow of the key started them.
"""

import time
from dataclasses import dataclass, replace
from functools import partial

import structlog
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client

from longwatch.client.old_operations import unrecorded_once_steps, with_record
from longwatch.client.operations import RESTORED, STUCK_ABORTED, Seen, look_at, stops_in
from longwatch.client.signals import RPC_TIMEOUT, at_once
from longwatch.core.wire.operations import (
    ABORT,
    Attempt,
    Milestones,
    News,
    Report,
    Survey,
    SurveyRequest,
    operation_id,
)
from longwatch.records import operations as rules
from longwatch.records import results
from longwatch.records.operations import Record
from longwatch.records.store import Store

_OPEN_NEWS: dict[str, News] = {
    "stuck": "stuck",
    "failed": "failed",
    "retrying": "retry",
    "done": "done",
    "cancelled": "gone",
}
# A failed operation that has not begun its new run after this many seconds has missed the signal.
_LONGEST_RESTART = 120.0
LOST = "Temporal lost its workflow, which ran no clean-up"
STUCK_CANCELLED = "cancelled while stuck, so its clean-up did not run"

log = structlog.get_logger()


async def report_of(client: Client, record: Record) -> Report:
    """What a key must know of an operation that has a record and no workflow."""
    attempt = record.attempt
    report = Report(attempt.operation, attempt.item, "done", attempt.digest, attempt.token, kept=True)
    if record.state == "done":
        return replace(report, result=await results.unpack(client.data_converter, record.result))
    is_lost = record.state == "running"
    error = LOST if is_lost else record.error
    return replace(
        report, news="terminated", error=error, needs_retry=record.needs_retry, missing=True, lost=is_lost
    )


@dataclass(frozen=True)
class Surveyor:
    client: Client
    instance: str
    store: Store
    request: SurveyRequest

    async def run(self) -> Survey:
        request, result = self.request, Survey(recorded=True)
        done_before = [(name, *each) for name, done in request.done.items() for each in done.items()]
        await at_once(
            self._keep_done, [Attempt(request.controller, request.key, *each) for each in done_before]
        )
        states = ("running", "failed", *(["done"] if request.adopt else []))
        found = await self.store.of_key(request.controller, request.key, *states)
        records = {self._id(record.attempt): record for record in found}
        known = {operation_id(self.instance, each.operation, each.item): each for each in request.known}
        ids = dict.fromkeys(
            [*known, *(id for id, record in records.items() if record.is_open), *request.handed_over]
        )
        for reports in await at_once(lambda id: self._compare(id, known.get(id), records.get(id)), list(ids)):
            result.reports += reports
        for id, record in records.items():
            if record.state == "done" and id not in known:
                done = await report_of(self.client, record)
                result.done.setdefault(done.operation, {})[done.item] = done.digest
                if done.result is not None:
                    result.results.setdefault(done.operation, {})[done.item] = done.result
        return result

    async def _keep_done(self, attempt: Attempt) -> Record:
        """Nothing says whether a done operation of 0.2.0 had a `once` step, so each counts as if it had."""
        return await self.store.change(attempt, lambda record: record or Record(attempt, state="done"))

    async def _compare(self, workflow_id: str, known: Report | None, listed: Record | None) -> list[Report]:
        """What the key should hear of one operation. Nothing if it is as the key believes."""
        seen, record = await self._look_up(workflow_id, known, listed)
        # After a restore, the key and Temporal may have an earlier attempt than the record.
        token = record.attempt.token if record else known.token if known else seen and seen.listing.token
        reports = []
        if known and known.token != token:
            reports, known = [replace(known, news="gone")], None
        if seen and seen.listing.token != token:
            if seen.is_open and known and record and time.time() - record.since < _LONGEST_RESTART:
                # It has yet to take the signal that starts it again.
                return []
            if seen.is_open:
                await seen.terminate(self.client, RESTORED)
            seen = None
        if seen and not seen.was_lost:
            return reports + await self._of_workflow(seen, known, record)
        if seen and record and record.state == "running" and await _was_told_to_stop(self.client, seen):
            record = await self._end(record.attempt, "failed", "stopped just as Temporal was restored", ABORT)
        return reports + await self._without_workflow(known, record)

    async def _look_up(
        self, workflow_id: str, known: Report | None, record: Record | None
    ) -> tuple[Seen | None, Record | None]:
        """The item's workflow, if it is this key's, and its record."""
        request, seen = self.request, await look_at(self.client, workflow_id)
        if not seen or (seen.listing.controller, seen.listing.key) != (request.controller, request.key):
            return None, await self.store.get(self._attempt(known)) if known else record
        if not (seen.is_open and record):
            # The operation may have ended since the list, which need not have the done records.
            record = await self.store.get(seen.listing.attempt)
        if seen.is_open or (known and known.token == seen.listing.token):
            record = await with_record(self.client, self.store, seen, record)
        return seen, record

    async def _of_workflow(self, seen: Seen, known: Report | None, record: Record | None) -> list[Report]:
        listing, attempt = seen.listing, record.attempt if record else seen.listing.attempt
        news = _OPEN_NEWS.get(listing.state, "running")
        report = Report(listing.operation, listing.item, news, attempt.digest, attempt.token, listing.error)
        if news == "stuck" and await _was_aborted(self.client, seen.workflow_id):
            report = await self._terminate(seen, attempt, STUCK_ABORTED)
            return [report, replace(report, news="released")]
        if news == "stuck" and seen.workflow_id in self.request.overdue:
            return [await self._terminate(seen, attempt, STUCK_CANCELLED)]
        if news == "stuck":
            log.error(
                "operation is stuck", workflow_id=seen.workflow_id, key=listing.key, error=listing.error
            )
        elif news == "failed" and not seen.is_open:
            # Whoever terminated it wanted it stopped.
            news, record = "terminated", await self._end(attempt, "failed", listing.error, ABORT)
        elif record and record.is_open and not seen.is_open:
            # A worker of 0.2.0 ended it, and may have run a `once` step since the record was made.
            state: rules.End = "done" if news == "done" else "cancelled"
            once = await unrecorded_once_steps(self.client, seen)
            record = await self._end(attempt, state, listing.error, once=once)
        elif news == "done" and not (record or listing.recorded):
            record = await self._keep_done(attempt)
        if known and known.news == news:
            return []
        needs_retry = bool(record and record.state == "failed" and record.needs_retry)
        return [replace(report, news=news, needs_retry=needs_retry, kept=bool(record), result=listing.result)]

    async def _terminate(self, stuck: Seen, attempt: Attempt, why: str) -> Report:
        await stuck.terminate(self.client, why)
        await self._end(attempt, "failed", why, ABORT)
        return Report(
            attempt.operation,
            attempt.item,
            "terminated",
            attempt.digest,
            attempt.token,
            why,
            needs_retry=True,
        )

    async def _without_workflow(self, known: Report | None, record: Record | None) -> list[Report]:
        if record and record.state == "cancelled":
            return [replace(known, news="gone")] if known else []
        if known and known.missing:
            return []
        if record:
            found = record.attempt
            record = await self.store.change(
                found, lambda now: rules.lost(now) if now and now.attempt == found else now
            )
        elif known:
            record = await self._end(
                self._attempt(known), "failed", "its workflow and its record are both gone"
            )
        return [await report_of(self.client, record)] if record else []

    async def _end(
        self,
        attempt: Attempt,
        state: rules.End,
        error: str,
        *milestones: str,
        once: dict[str, str] | None = None,
    ) -> Record | None:
        reached = Milestones(list(milestones), once or {})
        rule = partial(rules.ended, attempt=attempt, reached=reached, state=state, error=error)
        return await self.store.change(attempt, rule)

    def _attempt(self, known: Report) -> Attempt:
        request = self.request
        return Attempt(
            request.controller, request.key, known.operation, known.item, known.digest, known.token
        )

    def _id(self, attempt: Attempt) -> str:
        return operation_id(self.instance, attempt.operation, attempt.item)


async def _was_told_to_stop(client: Client, seen: Seen) -> bool:
    """A run that was ahead of its restored history has ignored its last signals."""
    history = await client.get_workflow_handle(seen.workflow_id).fetch_history(rpc_timeout=RPC_TIMEOUT)
    return any(stops_in(history.events))


async def _was_aborted(client: Client, workflow_id: str) -> bool:
    """Whether a stuck operation holds an `abort` signal that it cannot handle."""
    aborted = False
    async for event in client.get_workflow_handle(workflow_id).fetch_history_events(rpc_timeout=RPC_TIMEOUT):
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
            aborted = False
        aborted |= event.workflow_execution_signaled_event_attributes.signal_name == ABORT
    return aborted
