"""A controller's own pass, run without Temporal, with each write shown instead of sent."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio import workflow

from longwatch.activities.steps import StepRunner
from longwatch.declaration import Controller, workflow_class
from longwatch.durations import format_duration
from longwatch.kube import Kube
from longwatch.kube.writes import Write
from longwatch.redaction import shown_body
from longwatch.wire import Cause, Fault, KeyState, Progress, Start, StepRequest, StepResult
from longwatch.workflows.passes import Dispatch, Pass

_SAME_WAITS = 3
_MOST_STEPS = 1000


@dataclass(frozen=True)
class Skipped:
    """Something that the pass would have done."""

    type: str  # "write", "external", "call" or "wait"
    description: str
    body: Any = None


@dataclass(frozen=True)
class DryRun:
    skipped: list[Skipped]
    faults: list[Fault]
    # An outcome of a pass, or "unfinished".
    outcome: str
    message: str = ""
    after: float | None = None


class _Endless(BaseException):
    """The pass waits for the effect of a write that was not sent."""


async def dry_run(controller: Controller, key: str, kube: Kube) -> DryRun:
    """Run the first pass of a fresh workflow. It only reads, and its result holds no Secret data."""
    engine = _DryEngine(controller, kube)
    start = Start(key, window=controller.window.total_seconds(), wait_first=controller.wait_first)
    current = Pass(engine, start, KeyState(), Progress([Cause("manual", "longwatch plan")]))
    instance = workflow_class(controller)()
    try:
        with _as_a_fresh_workflow():
            verdict = await current.run(lambda: instance._run_round(current))
    except _Endless as endless:
        return DryRun(engine.skipped, current.effects.faults, "unfinished", str(endless))
    return DryRun(engine.skipped, current.effects.faults, verdict.outcome, verdict.message, verdict.after)


class _DryEngine:
    def __init__(self, controller: Controller, kube: Kube) -> None:
        self.skipped: list[Skipped] = []
        self._controller, self._runner = controller, StepRunner(kube, on_skipped=self._note_write)
        self._steps, self._waits, self._waited = 0, Counter[str](), timedelta()

    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        self._count()
        return await self._runner.run(self._controller, dispatch.step, request)

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> None:
        self._count()
        self.skipped.append(Skipped("call", f"{activity} on task queue {task_queue}"))

    async def sleep(self, duration: timedelta, summary: str) -> None:
        self._count()
        if duration <= timedelta():
            return
        self._waits[summary] += 1
        if self._waits[summary] > _SAME_WAITS:
            raise _Endless("the pass keeps waiting, probably for the effect of a write that was not sent")
        self._waited += duration
        self.skipped.append(Skipped("wait", f"{format_duration(duration)}: {summary}"))

    def is_overgrown(self) -> bool:
        return False

    def now(self) -> datetime:
        return datetime.now(UTC) + self._waited

    def _count(self) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise _Endless(f"the pass had not ended after {_MOST_STEPS} steps")

    def _note_write(self, write: Write | str) -> None:
        if isinstance(write, str):
            self.skipped.append(Skipped("external", write))
        else:
            self.skipped.append(Skipped("write", str(write), shown_body(write)))


@contextmanager
def _as_a_fresh_workflow() -> Iterator[None]:
    """A long-lived workflow comes to need these two, and the SDK's own raise outside a worker."""
    stand_ins: dict[str, Callable[..., Any]] = {
        "patched": lambda id: True,
        "deprecate_patch": lambda id: None,
    }
    originals = {name: getattr(workflow, name) for name in stand_ins}
    vars(workflow).update(stand_ins)
    try:
        yield
    finally:
        vars(workflow).update(originals)
