"""All that a key does differently while it replays what an earlier release wrote.

Every key runs through these subclasses. They ask for a patch only where releases differ, so that an ordinary
pass leaves no marker, and the previous release can still replay it. Replay depends on the order of those
questions. Past its old history, a run goes on under today's rules.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from temporalio import workflow
from temporalio.workflow import ActivityCancellationType

from longwatch.core.wire.keys import (
    Cause,
    Effects,
    KeyState,
    PassProgress,
    SavedRound,
    Start,
    StepRequest,
    StepResult,
    Verdict,
)
from longwatch.core.wire.operations import (
    Attempt,
    LedgerEntry,
    OperationStart,
    OperationStates,
    Report,
    Survey,
    SurveyRequest,
)
from longwatch.workflows.key import branches, dispatch, launcher, passes, rounds, suspension
from longwatch.workflows.key.branches import Task
from longwatch.workflows.key.engine import Dispatch
from longwatch.workflows.key.ledger import Wanted
from longwatch.workflows.operation.workflow import Operation
from longwatch.workflows.patches import PASSES, STOP_LONG_STEP, Patch

T = TypeVar("T")

_RUNS_PER_ROUND = 3


# Passes, as 0.1.0 ran them.


class TemporalEngine(dispatch.TemporalEngine):
    # How many steps, calls and sleeps have ended.
    _ended = 0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._patch = Patch(PASSES)

    def upgraded(self) -> bool:
        return self._patch.check(f"{self._pass_number}-{self._ended}")

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any:
        try:
            return await super().call(activity, argument, task_queue, timeout)
        finally:
            self._ended += 1

    async def sleep(self, duration: timedelta, summary: str, interrupt: Callable[[], bool]) -> bool:
        try:
            return await super().sleep(duration, summary, interrupt)
        finally:
            self._ended += duration > timedelta()

    def show_running(self) -> None:
        if self.upgraded():
            super().show_running()

    async def _send(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        try:
            return await super()._send(dispatch, request)
        finally:
            self._ended += 1

    async def _check_not_suspended(self) -> None:
        if self.upgraded():
            await super()._check_not_suspended()

    async def _stop_long_step(self, dispatch: Dispatch, moved: StepResult) -> None:
        """0.2.0, the first release with long steps, cancelled only the claim."""
        if workflow.patched(STOP_LONG_STEP):
            await super()._stop_long_step(dispatch, moved)

    def _cancellation_type(self) -> ActivityCancellationType:
        return super()._cancellation_type() if self.upgraded() else ActivityCancellationType.TRY_CANCEL


class Branches(branches.Branches):
    """0.1.0 let them run on."""

    _engine: TemporalEngine

    def is_left_over(self, task: Task) -> bool:
        return super().is_left_over(task) and self._engine.upgraded()

    async def end(self) -> None:
        if self._known and self._engine.upgraded():
            await super().end()


class _Abandoned(BaseException):
    """0.1.0 left `reconcile` without running its `except` blocks."""


class Round(rounds.Round):
    _engine: TemporalEngine

    def __init__(self, engine: TemporalEngine, state: KeyState, saved: SavedRound | None) -> None:
        super().__init__(engine, Branches(engine), state, saved)
        self.abandoned = ""
        self._waits: list[asyncio.Event] = []

    async def run(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict | BaseException | None:
        async def unless_abandoned() -> Any:
            try:
                return await reconcile()
            except* _Abandoned:
                pass

        return await super().run(unless_abandoned)

    def abandon(self, reason: str) -> NoReturn:
        self.abandoned = self.abandoned or reason
        raise _Abandoned

    async def _admit(self, task: Task, writes: bool) -> None:
        if self.abandoned:
            raise _Abandoned
        await super()._admit(task, writes)

    async def _let_errors_through(self) -> None:
        if self._engine.upgraded():
            await super()._let_errors_through()

    async def _act(self, task: Task, action: Callable[[], Awaitable[T]]) -> T:
        with self._waiting():
            return await super()._act(task, action)

    async def _wait_out(self, duration: timedelta, summary: str) -> bool:
        with self._waiting():
            elapsed = await super()._wait_out(duration, summary)
        if self.abandoned:
            raise _Abandoned
        return elapsed

    async def _end_branches(self) -> None:
        await super()._end_branches()
        while self._waits:
            await self._waits[0].wait()

    def _ends_the_workflow(self) -> bool:
        return super()._ends_the_workflow() and self._engine.upgraded()

    def _is_suspended(self) -> bool:
        return super()._is_suspended() and self._engine.upgraded()

    def _was_cancelled(self, task: Task, cancellations_before: int) -> bool:
        cancelled, of_workflow = (
            super()._was_cancelled(task, cancellations_before),
            self._engine.is_cancelled(),
        )
        return cancelled if cancelled == of_workflow or self._engine.upgraded() else of_workflow

    async def _move_to_a_new_run(self) -> NoReturn:
        if not self._engine.upgraded():
            self.abandon("overgrown")
        await super()._move_to_a_new_run()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """The round waits for these, and not for the branches themselves."""
        self._waits.append(finished := asyncio.Event())
        try:
            yield
        finally:
            self._waits.remove(finished)
            finished.set()


class Pass(passes.Pass):
    engine: TemporalEngine
    _round: Round

    def __init__(self, engine: TemporalEngine, start: Start, state: KeyState, progress: PassProgress) -> None:
        super().__init__(engine, start, state, progress)
        self._first_round &= not progress.outgrown

    def renewing_faults(self, verdict: Verdict, now: float) -> Verdict:
        return super().renewing_faults(verdict, now) if self.engine.upgraded() else verdict

    def _new_round(self) -> Round:
        return Round(self.engine, self.state, self.progress.saved)

    async def _run_round(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict | None:
        """A round that outgrew its run began again in the next."""
        verdict = await super()._run_round(reconcile)
        if verdict and self._round.abandoned == "overgrown":
            self.progress.outgrown += not self._found.slept
            if self.progress.outgrown < _RUNS_PER_ROUND:
                return None
            self._found.more = False
            self._note_error("the pass's steps outgrow a workflow run; cap its plans with ctx.batch()")
        return verdict

    def _leave_round(self, result: StepResult) -> NoReturn:
        if not self.engine.upgraded():
            self._round.abandon(result.stopped)
        super()._leave_round(result)

    def _may_begin_again(self) -> bool:
        return super()._may_begin_again() or not self.engine.upgraded()

    def _next_batch_needs_a_new_run(self) -> bool:
        self.progress.outgrown = 0
        return super()._next_batch_needs_a_new_run() and self.engine.upgraded()

    def _run_is_ending(self) -> bool:
        return super()._run_is_ending() and self.engine.upgraded()

    def _without_its_crd(self, message: str) -> Verdict | None:
        verdict = super()._without_its_crd(message)
        return verdict if verdict and self.engine.upgraded() else None


# Suspensions and operations, which had no records in the cluster under 0.2.0.


class KeySuspension(suspension.KeySuspension):
    def __init__(self, state: KeyState, records: Patch) -> None:
        super().__init__(state)
        self._patch = records
        if state.unrecorded is None:
            state.unrecorded = state.suspended

    def hear(self, result: StepResult, signals_before: int) -> None:
        if result.key_suspended and self.signals == signals_before and not self._patch.check():
            result = replace(result, key_suspended=False)
        super().hear(result, signals_before)

    async def until_recorded(self, unless: Callable[[], bool]) -> None:
        if self._patch.is_on:
            await super().until_recorded(unless)

    async def _record(self, controller: str, key: str) -> None:
        if self._patch.check():
            return await super()._record(controller, key)
        length = workflow.info().get_current_history_length()
        return await workflow.wait_condition(lambda: workflow.info().get_current_history_length() != length)


class Launcher(launcher.Launcher):
    def __init__(
        self, start: Start, state: KeyState, wake: Callable[[list[Cause]], None], records: Patch
    ) -> None:
        super().__init__(start, state, wake)
        self._patch = records

    async def states(self, operation: type[Operation[Any]]) -> OperationStates:
        self._patch.check()
        return await super().states(operation)

    async def progress(self, operation: type[Operation[Any]]) -> dict[str, str]:
        return await super().progress(operation) if self._patch.is_on else {}

    async def is_idle(self) -> bool:
        self._patch.check()
        return await super().is_idle()

    async def cancel(self, operation: type[Operation[Any]], item: str, reason: str, grace: timedelta) -> None:
        self._patch.check()
        await super().cancel(operation, item, reason, grace)

    async def operate(
        self, operation: type[Operation[Any]], wanted: Mapping[str, Wanted], effects: Effects, **options: Any
    ) -> OperationStates:
        operate = super().operate if self._patch.check() else self._operate
        return await operate(operation, wanted, effects, **options)

    async def _operate(
        self, operation: type[Operation[Any]], wanted: Mapping[str, Wanted], effects: Effects, **options: Any
    ) -> OperationStates:
        # This can turn the patch on, so it comes first.
        ledger = await self._ledger(operation)
        if not self._patch.is_on:
            # 0.2.0 forgot a failure as soon as its item was left out.
            for item, entry in ledger.open.items():
                if entry.state == "failed" and item not in wanted:
                    entry.digest = ""
        return await super()._operate(operation, wanted, effects, **options)

    async def conclude(self, verdict: Verdict, effects: Effects, causes: Iterable[Cause]) -> Verdict:
        if self._has_operations():
            self._patch.check()
        return await super().conclude(verdict, effects, causes)

    def _cast_doubt_on_the_ledger(self, reports: list[Report]) -> bool:
        return bool(reports) and self._patch.check() and super()._cast_doubt_on_the_ledger(reports)

    def _trusts_the_ledger(self) -> bool:
        if self._record.surveyed_at is None:
            return False
        return not self._patch.check() or (super()._trusts_the_ledger() and self._record.recorded)

    def _take(self, reports: Iterable[Report]) -> None:
        if not self._patch.is_on:
            # A worker of 0.2.0 ignored these fields, even if a newer one had sent them.
            reports = (replace(report, needs_retry=False, missing=False, lost=False) for report in reports)
        super()._take(reports)

    def _run_of(self, attempt: Attempt, **more: Any) -> OperationStart:
        return replace(super()._run_of(attempt, **more), recorded=self._patch.is_on)

    def _may_drop(self, closed: LedgerEntry) -> bool:
        return super()._may_drop(closed) or not self._patch.is_on

    async def _claim(self, operation: type[Operation[Any]], attempts: list[Attempt]) -> list[Attempt]:
        if self._patch.is_on:
            return await super()._claim(operation, attempts)
        # In a rolling update, a worker of 0.2.0 can take the next run of a key that has had its records.
        self._record.recorded = False
        return attempts

    async def _stand_in(self, operation: type[Operation[Any]], items: Iterable[str]) -> None:
        if self._patch.is_on:
            await super()._stand_in(operation, items)

    async def _forget(self, **what: Any) -> None:
        if self._patch.is_on:
            await super()._forget(**what)

    async def _forget_all_done(self) -> None:
        if self._patch.is_on:
            await super()._forget_all_done()

    def _survey_is_due(self, causes: set[str]) -> bool:
        has_a_reason = self._patch.is_on or self._record.surveyed_at is None or bool(self._entries())
        return has_a_reason and super()._survey_is_due(causes)

    def _survey_request(self, with_done: bool) -> SurveyRequest:
        """Surveys give records to the items that were done, until a worker of this release has run one."""
        done = {name: one.done for name, one in self._record.ledgers.items() if not self._record.recorded}
        return replace(super()._survey_request(with_done or bool(done)), done=done)

    async def _survey(self, *, with_done: bool) -> Survey:
        has_records = self._patch.is_on
        survey = await super()._survey(with_done=with_done)
        self._record.recorded = has_records and (self._record.recorded or survey.recorded)
        return survey
