"""The loop of a key's workflow: wait, run a pass, record it, and continue as new from time to time."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import structlog
from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from longwatch.core.keys import split_id
from longwatch.core.pass_summary import add_effects
from longwatch.core.text import frames_of
from longwatch.core.wire import MEMO, decode, encode
from longwatch.core.wire.keys import (
    Cause,
    Effects,
    KeyState,
    Listing,
    PassProgress,
    PassRecord,
    Start,
    Verdict,
)
from longwatch.core.wire.operations import Report
from longwatch.process import metrics
from longwatch.workflows import positions, search_attributes
from longwatch.workflows.inputs import read_start
from longwatch.workflows.key import old_runs, schedule
from longwatch.workflows.key.dispatch import run_is_long
from longwatch.workflows.key.ledger import receive
from longwatch.workflows.key.passes import Pass
from longwatch.workflows.key.schedule import Deadline
from longwatch.workflows.key.status import (
    current_state,
    describe_cause,
    details_of,
    is_only_held,
    listing_of,
    status_of,
    timer_summary,
)
from longwatch.workflows.patches import RECORDS, Patch

log = structlog.get_logger()


class Loop:
    """Signals can arrive before `run` does, so the state starts empty and the carried one is merged in."""

    def __init__(self) -> None:
        self._controller = ""
        self._start = Start()
        self._state = KeyState()
        self._told_to_suspend: bool | None = None
        self._records = Patch(RECORDS)
        self._suspension = old_runs.KeySuspension(self._state, self._records)
        self._listed: Listing | None = None
        self._is_searchable = False
        self._inherited_bytes = 0
        self._woken_in: contextvars.Context | None = None

    def wake(self, causes: list[Cause], seen_at: float | None = None) -> None:
        schedule.wake(self._state, causes, workflow.time(), seen_at)
        if any(cause.kind in ("resume", "manual") for cause in causes):
            # This makes a pass that waits for `resume --all` try its step again.
            self._state.held = False
        if self._woken_in is None:
            self._woken_in = contextvars.copy_context()

    def suspend(self, suspended: bool, *, record: bool = True) -> None:
        self._state.suspended = self._told_to_suspend = suspended
        self._state.unrecorded = record or self._state.unrecorded
        self._suspension.signals += 1
        if self._state.running and self._state.running.is_shown:
            self._publish(None)

    def take_report(self, arguments: Sequence[RawValue]) -> None:
        """Hear from one of the key's operations. A report that is malformed is dropped."""
        with suppress(Exception):
            report = decode(Report, workflow.payload_converter().from_payload(arguments[0].payload))
            self.wake(receive(self._state, report))

    def carried(self) -> Any:
        """The input for a run that takes over from this one."""
        return encode(replace(self._start, state=self._state))

    def status(self) -> dict[str, Any]:
        return status_of(self._controller, self._start.key, self._state, self._due())

    async def run(self, arguments: Sequence[Any], reconcile: Callable[[Pass], Awaitable[Verdict]]) -> None:
        self._restore(arguments)
        state = self._state
        self.launcher = old_runs.Launcher(self._start, state, self.wake, self._records)
        self._suspension = old_runs.KeySuspension(state, self._records)
        self._noting = asyncio.create_task(positions.keep_noting())
        self._forwarding = asyncio.create_task(self.launcher.forward_suspension())
        self._recording = asyncio.create_task(
            self._suspension.keep_recording(self._controller, self._start.key)
        )
        elapsed: Deadline | None = None
        while True:
            if state.running:
                await self._run_pass(state.running, reconcile)
            # Only between passes, because a signal and a local step's result may replay in either order.
            self._is_searchable = self._start.search_attributes
            deadline = self._due()
            self._publish(deadline)
            if current_state(state) == "gone":
                if await self._woken_after_last_writes():
                    continue
                return
            if run_is_long(self._inherited_bytes):
                self._continue_as_new()
            if deadline and (deadline == elapsed or deadline.at <= workflow.time()):
                schedule.begin_pass(state, deadline, workflow.time())
                self.launcher.begin_pass()
                elapsed = None
            else:
                elapsed = await self._wait(deadline)

    async def _woken_after_last_writes(self) -> bool:
        """Wait a moment before completing, so that the last pass's record reaches the history.

        The pass's own writes often cause a signal. If that arrives while the workflow completes, Temporal
        discards the workflow task, and with it the results of its local steps.
        """
        # Otherwise a suspension that has ended would come back with the key.
        await self._suspension.until_recorded(unless=lambda: current_state(self._state) != "gone")
        if self._state.recent[-1].write_count:
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: current_state(self._state) != "gone",
                    timeout=1,
                    timeout_summary="Wait for last events before completing",
                )
        return current_state(self._state) != "gone"

    def _restore(self, arguments: Sequence[Any]) -> None:
        own_id = workflow.info().workflow_id
        try:
            self._start = read_start(arguments, own_id)
        except ValueError as error:
            raise ApplicationError(str(error), type="InvalidKey", non_retryable=True) from None
        _, self._controller, _ = split_id(own_id)
        if not workflow.info().continued_run_id:
            # The input of a restart may be from before the attributes were removed from the namespace.
            self._start.search_attributes = False
        self._is_searchable = self._start.search_attributes
        early, carried = self._state, self._start.state
        # A run starts with its memo, from the last run or from the watcher.
        self._listed = listing_of(self._start.key, carried or KeyState())
        if carried:
            self._state = carried
            if carried.operations.ledgers:
                # A large record of operations would otherwise make each new run long before its first pass.
                self._inherited_bytes = workflow.info().get_current_history_size()
            carried.operations.reports += early.operations.reports
            if early.pending:
                schedule.wake(carried, early.pending, workflow.time(), early.seen_at)
            if self._told_to_suspend is not None:
                carried.suspended = self._told_to_suspend
                carried.unrecorded = carried.unrecorded or early.unrecorded
        elif not early.pending:
            schedule.wake(early, [Cause("manual", "workflow started")], workflow.time())

    def _due(self) -> Deadline | None:
        return schedule.next_deadline(self._state, self._start.window, self._start.wait_first)

    async def _wait(self, deadline: Deadline | None) -> Deadline | None:
        """Wait until something changes, or until the deadline, which is then returned."""
        suspended = self._state.suspended

        def changed() -> bool:
            return (
                self._due() != deadline
                or self._state.suspended != suspended
                or run_is_long(self._inherited_bytes)
            )

        if not deadline:
            await workflow.wait_condition(changed)
            return None
        try:
            await workflow.wait_condition(
                changed, timeout=deadline.at - workflow.time(), timeout_summary=timer_summary(deadline)
            )
        except TimeoutError:
            return deadline
        return None

    async def _run_pass(
        self, progress: PassProgress, reconcile: Callable[[Pass], Awaitable[Verdict]]
    ) -> None:
        workflow.set_current_details(details_of(self._state, None))
        if progress.is_shown:
            # A suspension may have arrived while the pass moved to this run.
            self._publish(None)
        # The pass joins the trace of the wake-up that caused it, which an interceptor keeps in these.
        woken_in, self._woken_in = self._woken_in, None
        for variable, value in (woken_in or contextvars.Context()).items():
            variable.set(value)
        engine = old_runs.TemporalEngine(
            self._controller, self._start.key, self._state.passes + 1, self._show_running, self._suspension
        )
        current = old_runs.Pass(engine, self._start, self._state, progress)
        verdict = await current.run(lambda: reconcile(current))
        if current.refusal:
            raise ApplicationError(current.refusal, type="InvalidKey", non_retryable=True)
        if verdict is None:
            self._continue_as_new()
        verdict = await self.launcher.conclude(verdict, progress.effects, progress.causes)
        self._record(current, verdict)
        if current.mistake:
            # Fixed code would go on to steps that this history lacks, and so could not replay it.
            self._continue_as_new()

    def _show_running(self) -> None:
        running, listed_as_held = self._state.running, bool(self._listed and self._listed.held)
        if running and (not running.is_shown or listed_as_held != is_only_held(self._state)):
            running.is_shown = True
            self._publish(None)

    def _record(self, finished: Pass, verdict: Verdict) -> None:
        state, progress, effects, now = self._state, finished.progress, finished.effects, workflow.time()
        if schedule.renews_faults(state, progress):
            state.faults_posted_at = progress.started_at
        if verdict.outcome == "failed":
            # A pass that failed may not have got far enough to see them again.
            add_effects(effects, Effects(faults=state.faults, fault_ids=state.fault_ids))
        state.faults, state.fault_ids = effects.faults, effects.fault_ids
        if state.faults and verdict.outcome != "gone":
            verdict = finished.renewing_faults(verdict, now)
        record = PassRecord(
            number=state.passes + 1,
            started_at=progress.started_at,
            seconds=round(now - progress.started_at, 3),
            causes=progress.causes,
            outcome=verdict.outcome,
            message=verdict.message,
            writes=effects.writes,
            write_count=effects.write_count,
            restarts=progress.restarts,
            restart_reason=progress.restart_reason,
        )
        schedule.end_pass(state, record, verdict, now, workflow.random().random())
        if not workflow.unsafe.is_replaying():
            # An error from the log would fail the workflow task, and the pass would never be recorded.
            with workflow.unsafe.sandbox_unrestricted(), suppress(Exception):
                _announce(self._controller, self._start.key, record, progress.seen_at, finished.mistake)

    def _publish(self, deadline: Deadline | None) -> None:
        workflow.set_current_details(details_of(self._state, deadline))
        listing = listing_of(self._start.key, self._state)
        if listing != self._listed:
            self._listed = listing
            workflow.upsert_memo({MEMO: encode(listing)})
        if self._is_searchable:
            search_attributes.show(self._controller, listing.state)
        else:
            search_attributes.remove()

    def _continue_as_new(self) -> NoReturn:
        # By default, the new run would get the memo that this one started with.
        memo = {MEMO: encode(listing_of(self._start.key, self._state))}
        workflow.continue_as_new(self.carried(), memo=memo)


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
        causes=[describe_cause(cause) for cause in record.causes],
        writes=record.write_count,
        seconds=record.seconds,
        **({"message": record.message} if record.message else {}),
        **({"restarts": record.restarts, "restart_reason": record.restart_reason} if record.restarts else {}),
        **({"frames": frames_of(mistake)} if mistake else {}),
    )
