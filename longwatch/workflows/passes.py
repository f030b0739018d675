"""One pass: its steps, its fresh starts when a plan goes stale, and its further rounds when a plan is capped.

Nothing here touches Temporal, so `longwatch plan` runs the very same pass.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, NoReturn, Protocol

from longwatch.records import add_effects, combine_verdicts
from longwatch.signatures import Step, signature_of
from longwatch.text import explain, first_and_count
from longwatch.wire import Effects, KeyState, Progress, Start, StepRequest, StepResult, Verdict, checked_size

# Replay depends on these limits: change one only behind `workflow.patched`.
_RESTARTS = 2
_RUNS_PER_ROUND = 3
# Local steps' results reach Temporal together, in one message of at most 4 MiB.
_LOCAL_STEPS = 16
_LOCAL_BYTES = 1024 * 1024
# About ten minutes of backoff: in a rollout, only the old workers may lack a namespace.
_FAILURES_OUTSIDE = 10


class StepFailed(Exception):
    """A step or a called activity raised or timed out. Left uncaught, it fails the pass, which is retried.

    Attributes:
        timed_out: No answer came in time, so the work may or may not have been done.
    """

    def __init__(self, message: str, *, timed_out: bool = False) -> None:
        super().__init__(message)
        self.timed_out = timed_out


# These end a round from inside a step, past the `except Exception` of the controller's own code.
class Refused(BaseException):
    """The key cannot be served, so its workflow ends."""


class Overgrown(BaseException):
    """The history grew too long in mid-pass. The round begins again in the next run."""


class _Stale(BaseException):
    pass


@dataclass(frozen=True)
class Dispatch:
    step: str
    summary: str
    # A local activity costs half as much, but holds a workflow task and has no priority.
    local: bool
    failing: bool


def default_summary(step: str) -> str:
    return step.replace("_", " ").capitalize()


class Engine(Protocol):
    """What carries a pass out: Temporal, or the dry run."""

    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult: ...

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any: ...

    async def sleep(self, duration: timedelta, summary: str) -> None:
        """Ends early if the history becomes overgrown."""

    def is_overgrown(self) -> bool: ...

    def now(self) -> datetime: ...


class Pass:
    _planned_at: float | None
    # Remembered as well as raised, since `gather` and task groups swallow or wrap exceptions.
    _interruption: BaseException | None

    def __init__(self, engine: Engine, start: Start, state: KeyState, progress: Progress) -> None:
        self.engine, self.start, self.state, self.progress = engine, start, state, progress
        self.effects = progress.effects
        self._first_round = not (progress.cursors or progress.outgrown)
        self._steps = self._bytes = 0
        self._under_way: list[asyncio.Event] = []
        # What the controller's own workflow code raised, as opposed to a step.
        self.mistake: BaseException | None = None
        self._begin_round()

    async def run(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict:
        progress, restarts = self.progress, 0
        while True:
            verdict = await self._run_round(reconcile)
            if self._stale and restarts < _RESTARTS:
                restarts += 1
            else:
                if self._stale:
                    self._note_error(self._stale)
                progress.verdict = combine_verdicts(progress.verdict, verdict)
                if not self._more:
                    return self._conclude(progress.verdict)
                # Moving on after a failure is what keeps objects that always fail from hiding the rest.
                progress.cursors, progress.outgrown, restarts = progress.cursors | self._cursors, 0, 0
            self._first_round = False
            self._begin_round()

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any:
        checked_size(argument, f"the argument of {activity}")
        if timeout <= timedelta() or not activity or not task_queue:
            # Temporal would refuse the command, and with it this workflow task, for good.
            raise ValueError("call() needs an activity, a task queue and a timeout above zero")
        with self._waiting():
            return await self.engine.call(activity, argument, task_queue, timeout)

    async def sleep(self, duration: timedelta, summary: str) -> None:
        self._slept = True
        with self._waiting():
            await self.engine.sleep(duration, summary)
        self._stop_if_interrupted()

    async def step(
        self,
        step: Step,
        arguments: Sequence[Any],
        *,
        may_write: bool,
        rereads: bool = False,
        slow: bool = False,
        summary: str = "",
    ) -> Any:
        signature = signature_of(step)
        value = await self.named_step(
            step.__name__,
            signature.encode_arguments(arguments),
            may_write=may_write,
            rereads=rereads,
            slow=slow,
            summary=summary,
        )
        return signature.decode_result(value)

    async def named_step(
        self,
        name: str,
        arguments: list[Any],
        *,
        may_write: bool,
        rereads: bool,
        slow: bool = False,
        summary: str = "",
    ) -> Any:
        checked_size(arguments, f"the argument of {name}")
        failing = self.state.failures > 0
        self._steps += 1
        small = self._steps <= _LOCAL_STEPS and self._bytes < _LOCAL_BYTES
        local = self._first_round and small and not failing and not slow
        request = StepRequest(
            key=self.start.key,
            cluster=self.start.cluster,
            arguments=arguments,
            may_write=may_write,
            planned_at=self._planned_at if may_write and not rereads else None,
            retrying=failing or not self._first_round,
            cursors=self.progress.cursors,
            fault_ids=list(dict.fromkeys(self.state.fault_ids + self.effects.fault_ids)),
        )
        dispatch = Dispatch(name, summary or default_summary(name), local, failing)
        with self._waiting():
            result = await self.engine.run_step(dispatch, request)
        self._absorb(result)
        if result.stopped:
            self._raise_for(result)
        if not may_write:
            self._planned_at = result.finished_at
        return result.value

    def _begin_round(self) -> None:
        self._planned_at = None
        self._cursors: dict[str, str] = {}
        self._more = False
        self._stale = ""
        self._slept = False
        self._interruption = None

    async def _run_round(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict:
        verdict = Verdict("failed")
        try:
            verdict = await reconcile()
        except* (Refused, Overgrown, _Stale):
            pass
        except* Exception as errors:
            error = errors.exceptions[0]
            if isinstance(error, StepFailed):
                self._note_error(str(error))
            else:
                self.mistake = error
                self._note_error(explain(error))
        # Steps that ran beside a failed one must not run on into the next pass.
        while self._under_way:
            await self._under_way[0].wait()
        if isinstance(self._interruption, _Stale):
            self._stale = str(self._interruption)
        elif isinstance(self._interruption, Overgrown):
            self.progress.outgrown += not self._slept
            if self.progress.outgrown < _RUNS_PER_ROUND:
                raise self._interruption
            self._more = False
            self._note_error("the pass's steps outgrow a workflow run; cap its plans with ctx.batch()")
        elif self._interruption:
            raise self._interruption
        return verdict

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._stop_if_interrupted()
        self._under_way.append(finished := asyncio.Event())
        try:
            yield
        finally:
            self._under_way.remove(finished)
            finished.set()

    def _stop_if_interrupted(self) -> None:
        if not self._interruption and self.engine.is_overgrown():
            self._interruption = Overgrown()
        if self._interruption:
            raise self._interruption

    def _raise_for(self, result: StepResult) -> NoReturn:
        if result.stopped == "refused" or (
            result.stopped == "outside" and self.state.failures >= _FAILURES_OUTSIDE
        ):
            self._interruption = Refused(result.error)
        elif result.stopped == "stale":
            self._interruption = self._interruption or _Stale(result.error)
        else:
            raise StepFailed(result.error, timed_out=result.stopped == "timeout")
        raise self._interruption

    def _absorb(self, result: StepResult) -> None:
        add_effects(self.effects, result.effects)
        self._stale = self._stale or result.conflict
        self._cursors |= result.cursors
        self._more |= result.more
        self._bytes += result.value_bytes
        self.start.cluster = self.start.cluster or result.cluster
        if result.window is not None:
            self.start.window, self.start.wait_first = result.window, result.wait_first

    def _note_error(self, error: str) -> None:
        add_effects(self.effects, Effects(errors=[error], error_count=1))

    def _conclude(self, verdict: Verdict) -> Verdict:
        effects = self.effects
        if effects.error_count:
            return replace(
                verdict, outcome="failed", message=first_and_count(effects.errors, effects.error_count)
            )
        if effects.faults and verdict.outcome == "done":
            faults = [f"{fault.object}: {fault.message}" for fault in effects.faults]
            return Verdict("stalled", first_and_count(faults, len(effects.fault_ids)))
        return verdict
