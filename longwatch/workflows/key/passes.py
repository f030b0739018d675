"""One pass over a key. It calls `reconcile` again if a plan went stale or was capped by `Context.batch`.

Nothing here touches Temporal, so `longwatch plan` and the unit tests run the very same code.
"""

from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NoReturn, TypeVar

from longwatch.core.key_order import in_key_order
from longwatch.core.outcomes import StepFailed
from longwatch.core.pass_summary import add_effects, combine_verdicts
from longwatch.core.step_types import Signature, Step, default_summary, signature_of
from longwatch.core.text import explain, first_and_count
from longwatch.core.wire import checked_size
from longwatch.core.wire.keys import Effects, KeyState, PassProgress, Start, StepRequest, StepResult, Verdict
from longwatch.workflows.key import schedule
from longwatch.workflows.key.branches import Branches
from longwatch.workflows.key.engine import Dispatch, Engine, Held
from longwatch.workflows.key.plans import Reads
from longwatch.workflows.key.rounds import USE_AN_OPERATION, Round

T = TypeVar("T")

# Replay depends on these limits: change one only behind `workflow.patched`.
_RESTARTS = 2
_PLAN_LIFETIME = 30.0
# Local steps' results reach Temporal together, in one message of at most 4 MiB.
_LOCAL_STEPS = 16
_LOCAL_BYTES = 1024 * 1024
# This is about ten minutes of backoff. During a rollout, only the old workers may lack a namespace.
_FAILURES_OUTSIDE = 10
# An API server that has just started can deny a kind for a moment, so the first failures are only retried.
_FAILURES_WITHOUT_A_CRD = 2
_RECHECK_FOR_A_CRD = 3600.0

# What a later run needs of a step's result. Its effects are carried in `PassProgress`.
_JOURNALED = ("stopped", "error", "conflict", "cursors", "more", "finished_at", "missing_crd", "key_orders")


class _StalePlan(StepFailed):
    """A write met a conflict, or its plan had expired."""


@dataclass
class _Findings:
    """What the steps of one round have reported."""

    reads: Reads = field(default_factory=Reads)
    cursors: dict[str, str] = field(default_factory=dict)
    more: bool = False
    # Kept here as well as raised, since `reconcile` may swallow the exception.
    stale: str = ""
    slept: bool = False
    called: bool = False


class Pass:
    """Runs the rounds of one pass, and adds up what their steps did.

    Attributes:
        mistake: What the controller's own workflow code raised, as opposed to a step.
        refusal: Why no worker can ever serve this key, in which case its workflow must end.
    """

    _round: Round

    def __init__(self, engine: Engine, start: Start, state: KeyState, progress: PassProgress) -> None:
        self.engine, self.start, self.state, self.progress = engine, start, state, progress
        self.effects = progress.effects
        self.mistake: BaseException | None = None
        self.refusal = self._missing_crd = ""
        self._first_round = not progress.cursors
        self._steps = self._bytes = 0
        self._found = _Findings()
        self._known_faults = [] if schedule.renews_faults(state, progress) else state.fault_ids

    async def run(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict | None:
        """The verdict, or None if the pass must go on in a new workflow run, from `progress`."""
        progress, restarts = self.progress, 0
        while True:
            verdict, found = await self._run_round(reconcile), self._found
            if verdict is None:
                return None
            if self.refusal:
                return Verdict("failed", self.refusal)
            self._first_round = False
            if found.stale and not self._may_begin_again():
                self._note_error(
                    f"{found.stale}. The retry will repeat this pass's waits and calls; "
                    f"to avoid that, {USE_AN_OPERATION}"
                )
            elif found.stale and restarts < _RESTARTS and not self._round.error:
                restarts += 1
                progress.restarts, progress.restart_reason = progress.restarts + 1, found.stale
                continue
            elif found.stale:
                self._note_error(found.stale)
            progress.verdict = combine_verdicts(progress.verdict, verdict)
            if not found.more:
                return self._conclude(progress.verdict)
            # Moving on after a failure keeps objects that always fail from hiding the rest.
            progress.cursors, restarts = progress.cursors | found.cursors, 0
            if self._next_batch_needs_a_new_run():
                return None

    def renewing_faults(self, verdict: Verdict, now: float) -> Verdict:
        return schedule.with_fault_renewal(self.state, verdict, now)

    def now(self) -> datetime:
        return self._round.journal.now()

    def began(self) -> datetime:
        return datetime.fromtimestamp(self.progress.started_at, UTC)

    async def once(
        self, name: str, arguments: Any, action: Callable[[], Awaitable[T]], *, writes: bool = False
    ) -> T:
        """Run `action` under the rules of a step: see `Round.once`. Its result must be plain JSON."""
        return await self._round.once(name, arguments, action, writes=writes)

    def is_complete(self) -> bool:
        """Whether the pass has left nothing undone so far."""
        return not (self._found.more or self._found.stale or self.effects.error_count)

    def check_plan_age(self) -> None:
        """Treat the plan as stale if the latest read is old, as a write step would."""
        read_at = self._found.reads.latest
        if read_at and self.engine.now().timestamp() - read_at > _PLAN_LIFETIME:
            self._raise_for(StepResult(stopped="stale", error="the plan went stale: it was over 30 s old"))

    async def stop(self, error: str) -> NoReturn:
        """Cancel `reconcile` from inside one of its steps, and fail the pass."""
        await self._round.stop(error)

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any:
        checked_size(argument, f"the argument of {activity}")
        if timeout <= timedelta() or not activity or not task_queue:
            # Temporal would refuse the command, and so fail this workflow task every time.
            raise ValueError("call() needs an activity, a task queue and a timeout above zero")

        async def attempt() -> dict[str, Any]:
            try:
                return {"value": await self.engine.call(activity, argument, task_queue, timeout)}
            except StepFailed as failure:
                return {"error": str(failure), "timed_out": failure.timed_out}

        self._found.called = True
        answer = await self.once(f"call {activity}", [argument, task_queue], attempt, writes=True)
        if "error" in answer:
            raise StepFailed(answer["error"], timed_out=answer["timed_out"])
        return deepcopy(answer["value"])

    async def sleep(self, duration: timedelta, summary: str) -> None:
        self._found.slept = True
        await self._round.sleep(duration, summary)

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
        return await self.named_step(
            step.__name__,
            arguments,
            types=signature_of(step),
            may_write=may_write,
            rereads=rereads,
            slow=slow,
            summary=summary,
        )

    async def named_step(
        self,
        name: str,
        arguments: Sequence[Any],
        *,
        types: Signature | None = None,
        may_write: bool,
        rereads: bool,
        slow: bool = False,
        summary: str = "",
    ) -> Any:
        """Without `types`, the arguments and the result are plain JSON."""
        planned_at = self._found.reads.time_of(*arguments) if may_write and not rereads else None
        arguments = types.encode_arguments(arguments) if types else list(arguments)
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
            planned_at=planned_at,
            retrying=failing or not self._first_round,
            cursors=self.progress.cursors,
            fault_ids=list(dict.fromkeys(self._known_faults + self.effects.fault_ids)),
        )
        dispatch = Dispatch(name, summary or default_summary(name), local, failing)
        answer = await self.once(name, arguments, lambda: self._send(dispatch, request), writes=may_write)
        result, found = StepResult(**answer), self._found
        found.stale = found.stale or result.conflict
        found.cursors |= result.cursors
        found.more |= result.more
        if result.stopped:
            self._raise_for(result)
        value = in_key_order(result.value, result.key_orders)
        value = types.decode_result(value) if types else value
        if not may_write:
            found.reads.add(value, result.finished_at)
        return value

    async def _send(self, dispatch: Dispatch, request: StepRequest) -> dict[str, Any]:
        if dispatch.local and self._run_is_ending():
            # If a signal arrives just then, Temporal repeats the last workflow task and its local steps.
            dispatch = replace(dispatch, local=False)
        result = await self.engine.run_step(dispatch, request)
        self._absorb(result)
        if result.stopped == "suspended":
            raise Held
        return {"value": result.value} | {
            name: value for name in _JOURNALED if (value := getattr(result, name))
        }

    def _absorb(self, result: StepResult) -> None:
        add_effects(self.effects, result.effects)
        self._bytes += result.value_bytes
        self.start.cluster = self.start.cluster or result.cluster
        if result.window is not None:
            self.start.window, self.start.wait_first = result.window, result.wait_first
            self.start.operations, self.start.search_attributes = result.operations, result.search_attributes

    def _raise_for(self, result: StepResult) -> NoReturn:
        outside = result.stopped == "outside" and self.state.failures >= _FAILURES_OUTSIDE
        if result.stopped == "refused" or outside:
            self.refusal = result.error
        elif result.stopped == "stale":
            self._found.stale = self._found.stale or result.error
        else:
            self._missing_crd = self._missing_crd or result.missing_crd
            raise StepFailed(result.error, timed_out=result.stopped == "timeout")
        self._leave_round(result)

    def _leave_round(self, result: StepResult) -> NoReturn:
        raise (StepFailed if self.refusal else _StalePlan)(result.error)

    def _new_round(self) -> Round:
        return Round(self.engine, Branches(self.engine), self.state, self.progress.saved)

    def _may_begin_again(self) -> bool:
        """Calling `reconcile` again would repeat its waits and calls."""
        return not (self._found.slept or self._found.called)

    def _next_batch_needs_a_new_run(self) -> bool:
        return self.engine.is_long()

    def _run_is_ending(self) -> bool:
        return self.engine.is_long() or self.engine.is_cancelled()

    async def _run_round(self, reconcile: Callable[[], Awaitable[Verdict]]) -> Verdict | None:
        progress = self.progress
        self._found = _Findings()
        self._round, progress.saved = self._new_round(), None
        outcome = await self._round.run(reconcile)
        # The results can be large, and the pass stays in memory until the next one.
        self._found.reads = Reads()
        if self._round.saved:
            progress.saved = self._round.saved
            return None
        if self._round.error:
            self._found.more = False
            self._note_error(self._round.error)
        if isinstance(outcome, BaseException):
            self._note_exception(outcome)
        return outcome if isinstance(outcome, Verdict) else Verdict("failed")

    def _note_exception(self, error: BaseException) -> None:
        if isinstance(error, BaseExceptionGroup):
            # `run` decides what a stale plan leads to.
            _, others = error.split(_StalePlan)
            if not others:
                return
            error = others.exceptions[0]
        if not isinstance(error, StepFailed):
            self.mistake = error
        self._note_error(explain(error))

    def _note_error(self, error: str) -> None:
        add_effects(self.effects, Effects(errors=[error], error_count=1))

    def _conclude(self, verdict: Verdict) -> Verdict:
        effects = self.effects
        if effects.error_count:
            message = first_and_count(effects.errors, effects.error_count)
            return self._without_its_crd(message) or replace(verdict, outcome="failed", message=message)
        if effects.faults and verdict.outcome == "done":
            faults = [f"{fault.object}: {fault.message}" for fault in effects.faults]
            return Verdict("stalled", first_and_count(faults, len(effects.fault_ids)))
        return verdict

    def _without_its_crd(self, message: str) -> Verdict | None:
        """Stop retrying once a watched CRD has been removed. The watcher wakes the key when it returns."""
        if not self._missing_crd:
            return None
        was_stalled = self.state.recent and self.state.recent[-1].outcome == "stalled"
        if not (was_stalled or self.state.failures >= _FAILURES_WITHOUT_A_CRD):
            return None
        if self._missing_crd == "own":
            return Verdict("gone", f"its CRD was removed: {message}")
        return Verdict("stalled", message, _RECHECK_FOR_A_CRD)
