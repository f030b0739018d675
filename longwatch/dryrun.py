"""A controller's own pass, run without Temporal, with each write shown instead of sent."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson
from temporalio import workflow

from longwatch.activities.steps import StepRunner
from longwatch.declaration import Controller
from longwatch.durations import format_duration
from longwatch.kube import SECRET, Json, Kube
from longwatch.kube.writes import Write
from longwatch.signals import workflow_class
from longwatch.wire import Cause, Fault, KeyState, Progress, Start, StepRequest, StepResult
from longwatch.workflows.passes import Dispatch, Pass

HIDDEN = "(hidden)"
_SAME_WAITS = 3
_MOST_STEPS = 1000
_SAFE_IN_A_SECRET = ("apiVersion", "kind", "type", "immutable")
_SAFE_IN_ITS_METADATA = (
    "name",
    "generateName",
    "namespace",
    "uid",
    "resourceVersion",
    "labels",
    "ownerReferences",
    "finalizers",
)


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


def shown_body(write: Write) -> Any:
    body = orjson.loads(write.encoded())
    if (write.kind.api_version, write.kind.name) != (
        SECRET.api_version,
        SECRET.name,
    ) or write.verb == "delete":
        return _without_secrets(body)
    if isinstance(body, list):
        return [_hidden_but(operation, ("op", "path", "from")) for operation in body]
    return _secret(body)


def _without_secrets(value: Any) -> Any:
    """Some kinds carry whole manifests."""
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") == SECRET.name and ("data" in value or "stringData" in value):
        return _secret(value)
    return {name: _without_secrets(item) for name, item in value.items()}


def _secret(body: Json) -> Json:
    shown: Json = _hidden_but(body, _SAFE_IN_A_SECRET)
    if "metadata" in body:
        # kubectl keeps a copy of the data in an annotation.
        shown["metadata"] = _hidden_but(body["metadata"], _SAFE_IN_ITS_METADATA)
    return shown


def _hidden_but(value: Any, safe: tuple[str, ...] = ()) -> Any:
    """Names stay, and so does null, which removes a field."""
    if isinstance(value, dict):
        return {name: item if name in safe else _hidden_but(item) for name, item in value.items()}
    return None if value is None else HIDDEN
