"""The life of one key's workflow: wait, run a pass, record it, and roll over before the history grows."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import structlog
from temporalio import workflow
from temporalio.exceptions import ApplicationError

from longwatch import metrics
from longwatch.keys import split_id
from longwatch.records import add_effects
from longwatch.text import frames_of
from longwatch.wire import (
    MEMO,
    Cause,
    Effects,
    KeyState,
    Listing,
    PassRecord,
    Progress,
    Start,
    Verdict,
    encode,
)
from longwatch.workflows import report, schedule
from longwatch.workflows.dispatch import TemporalEngine, run_is_long
from longwatch.workflows.inputs import read_start
from longwatch.workflows.passes import Overgrown, Pass, Refused
from longwatch.workflows.schedule import Deadline

log = structlog.get_logger()


class Loop:
    """Signals can arrive before `run` does, so the state starts empty and the carried one is merged in."""

    def __init__(self) -> None:
        self._controller = ""
        self._start = Start()
        self._state = KeyState()
        self._told_to_suspend: bool | None = None
        self._listed: Listing | None = None

    def wake(self, causes: list[Cause], seen_at: float | None = None) -> None:
        schedule.wake(self._state, causes, workflow.time(), seen_at)

    def suspend(self, suspended: bool) -> None:
        self._state.suspended = self._told_to_suspend = suspended

    def status(self) -> dict[str, Any]:
        return report.status(self._controller, self._start.key, self._state, self._due())

    async def run(self, arguments: Sequence[Any], reconcile: Callable[[Pass], Awaitable[Verdict]]) -> None:
        self._restore(arguments)
        state = self._state
        elapsed: Deadline | None = None
        while True:
            if state.running:
                await self._run_pass(state.running, reconcile)
            deadline = self._due()
            self._publish(deadline)
            if report.current_state(state) == "gone":
                if await self._woken_after_last_writes():
                    continue
                return
            if run_is_long():
                self._continue_as_new()
            if deadline and (deadline == elapsed or deadline.at <= workflow.time()):
                schedule.begin_pass(state, deadline, workflow.time())
                elapsed = None
            else:
                elapsed = await self._wait(deadline)

    async def _woken_after_last_writes(self) -> bool:
        """Let a last pass's record reach the history before completing.

        Its own writes often cause a signal, which fails a completing workflow task and its local steps too.
        """
        if self._state.recent[-1].write_count:
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: report.current_state(self._state) != "gone",
                    timeout=1,
                    timeout_summary="Wait for last events before completing",
                )
        return report.current_state(self._state) != "gone"

    def _restore(self, arguments: Sequence[Any]) -> None:
        own_id = workflow.info().workflow_id
        try:
            self._start = read_start(arguments, own_id)
        except ValueError as error:
            raise ApplicationError(str(error), type="InvalidKey", non_retryable=True) from None
        _, self._controller, _ = split_id(own_id)
        early, carried = self._state, self._start.state
        # A run starts with its memo, from the last run or from the watcher.
        self._listed = report.listing(self._start.key, carried or KeyState())
        if carried:
            self._state = carried
            if early.pending:
                schedule.wake(carried, early.pending, workflow.time(), early.seen_at)
            if self._told_to_suspend is not None:
                carried.suspended = self._told_to_suspend
        elif not early.pending:
            schedule.wake(early, [Cause("manual", "workflow started")], workflow.time())

    def _due(self) -> Deadline | None:
        return schedule.next_deadline(self._state, self._start.window, self._start.wait_first)

    async def _wait(self, deadline: Deadline | None) -> Deadline | None:
        """Wait until something changes, or until the deadline, which is then returned."""
        suspended = self._state.suspended

        def changed() -> bool:
            return self._due() != deadline or self._state.suspended != suspended or run_is_long()

        if not deadline:
            await workflow.wait_condition(changed)
            return None
        try:
            await workflow.wait_condition(
                changed, timeout=deadline.at - workflow.time(), timeout_summary=report.timer_summary(deadline)
            )
        except TimeoutError:
            return deadline
        return None

    async def _run_pass(self, progress: Progress, reconcile: Callable[[Pass], Awaitable[Verdict]]) -> None:
        workflow.set_current_details(report.details(self._state, None))
        current = Pass(TemporalEngine(self._controller), self._start, self._state, progress)
        try:
            verdict = await current.run(lambda: reconcile(current))
        except Refused as refusal:
            raise ApplicationError(str(refusal), type="InvalidKey", non_retryable=True) from None
        except Overgrown:
            self._continue_as_new()
        self._record(progress, verdict, current.mistake)
        if current.mistake:
            # Once mended, the code would go on to steps that this history lacks, and could not replay it.
            self._continue_as_new()

    def _record(self, progress: Progress, verdict: Verdict, mistake: BaseException | None) -> None:
        state, effects, now = self._state, progress.effects, workflow.time()
        if verdict.outcome == "failed":
            # A pass that failed may not have got far enough to see them again.
            add_effects(effects, Effects(faults=state.faults, fault_ids=state.fault_ids))
        state.faults, state.fault_ids = effects.faults, effects.fault_ids
        record = PassRecord(
            number=state.passes + 1,
            started_at=progress.started_at,
            seconds=round(now - progress.started_at, 3),
            causes=progress.causes,
            outcome=verdict.outcome,
            message=verdict.message,
            writes=effects.writes,
            write_count=effects.write_count,
        )
        schedule.end_pass(state, record, verdict, now, workflow.random().random())
        if not workflow.unsafe.is_replaying():
            with workflow.unsafe.sandbox_unrestricted():
                _announce(self._controller, self._start.key, record, progress.seen_at, mistake)

    def _publish(self, deadline: Deadline | None) -> None:
        workflow.set_current_details(report.details(self._state, deadline))
        listing = report.listing(self._start.key, self._state)
        if listing != self._listed:
            self._listed = listing
            workflow.upsert_memo({MEMO: encode(listing)})

    def _continue_as_new(self) -> NoReturn:
        # Left to itself, the new run would get the memo that this one started with.
        memo = {MEMO: encode(report.listing(self._start.key, self._state))}
        workflow.continue_as_new(encode(replace(self._start, state=self._state)), memo=memo)


def _announce(
    controller: str, key: str, record: PassRecord, seen_at: float | None, mistake: BaseException | None
) -> None:
    metrics.PASSES.labels(controller, record.outcome).inc()
    metrics.PASS_SECONDS.labels(controller).observe(record.seconds)
    if seen_at is not None:
        metrics.PASS_DELAY.labels(controller).observe(max(record.started_at - seen_at, 0))
    write = {"failed": log.error, "stalled": log.warning}.get(record.outcome, log.info)
    write(
        "pass finished",
        controller=controller,
        key=key,
        workflow_id=workflow.info().workflow_id,
        number=record.number,
        outcome=record.outcome,
        causes=[report.describe_cause(cause) for cause in record.causes],
        writes=record.write_count,
        seconds=record.seconds,
        **({"message": record.message} if record.message else {}),
        **({"frames": frames_of(mistake)} if mistake else {}),
    )
