"""One pass: its steps, its fresh starts when a plan goes stale, and its further rounds when a plan is capped.

Nothing here touches Temporal, so `longwatch plan` runs the very same pass.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Protocol

from longwatch.records import add_effects
from longwatch.signatures import Step, signature_of
from longwatch.text import explain, first_and_count
from longwatch.wire import Cause, Effects, KeyState, Start, StepRequest, StepResult, Verdict

_RESTARTS = 2
# Local steps' results reach Temporal together, in one message of at most 4 MiB.
_LOCAL_STEPS = 16
_LOCAL_BYTES = 1024 * 1024


class StepFailed(Exception):
    """A step or a called activity raised or timed out. Left uncaught, it fails the pass, which is retried."""


class Refused(BaseException):
    """The key can never be served, so its workflow ends. A pass's `except Exception` must not see this."""


class _Stale(BaseException):
    pass


@dataclass(frozen=True)
class Dispatch:
    step: str
    summary: str
    # A local activity costs half as much, but holds a workflow task and has no priority.
    local: bool
    failing: bool


class Engine(Protocol):
    """What carries a pass out: Temporal, or the dry run."""

    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult: ...

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any: ...

    async def sleep(self, duration: timedelta, summary: str) -> None: ...

    def now(self) -> datetime: ...


class Pass:
    _planned_at: float | None

    def __init__(self, engine: Engine, start: Start, state: KeyState, causes: list[Cause]) -> None:
        self.engine, self.start, self.state, self.causes = engine, start, state, causes
        self.effects = Effects()
        self._first_round = True
        self._steps = self._bytes = 0
        self._begin_round()

    async def run(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict:
        restarts = 0
        while True:
            verdict = await self._run_round(reconcile)
            if self._stale and restarts < _RESTARTS:
                restarts += 1
            else:
                if self._stale:
                    self._note_error(self._stale)
                if not self._more:
                    break
                # Moving on after a failure is what keeps objects that always fail from hiding the rest.
                self.state.cursors, restarts = self.state.cursors | self._cursors, 0
            self._first_round = False
            self._begin_round()
        self.state.cursors = {}
        return self._conclude(verdict)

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
        return signature.result.validate_python(value)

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
            cursors=self.state.cursors,
            fault_ids=list(dict.fromkeys(self.state.fault_ids + self.effects.fault_ids)),
        )
        summary = summary or name.replace("_", " ").capitalize()
        result = await self.engine.run_step(Dispatch(name, summary, local, failing), request)
        self._absorb(result)
        if result.stopped:
            raise {"stale": _Stale, "refused": Refused}.get(result.stopped, StepFailed)(result.error)
        if not may_write:
            self._planned_at = result.finished_at
        return result.value

    def _begin_round(self) -> None:
        self._planned_at = None
        self._cursors: dict[str, str] = {}
        self._more = False
        self._stale = ""

    async def _run_round(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict:
        try:
            return await reconcile()
        except _Stale as stale:
            self._stale = str(stale)
        except Exception as error:
            self._note_error(str(error) if isinstance(error, StepFailed) else explain(error))
        return Verdict("failed")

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
