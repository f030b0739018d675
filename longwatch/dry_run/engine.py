"""Runs a controller's own pass without a Temporal server, and shows each write instead of sending it."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson
from temporalio import workflow

from longwatch.activities.runner import StepRunner
from longwatch.core.declaration import Controller
from longwatch.core.redaction import SecretValues, shown_body
from longwatch.core.text import format_duration
from longwatch.core.wire.keys import (
    Cause,
    Effects,
    Fault,
    KeyState,
    PassProgress,
    Start,
    StepRequest,
    StepResult,
)
from longwatch.core.wire.operations import Ledger, LedgerEntry, OperationStates
from longwatch.dry_run.offline import run_as_workflow
from longwatch.kube import SECRET, Kube
from longwatch.kube.members import Members
from longwatch.kube.writes import Write
from longwatch.workflows.key.engine import Dispatch
from longwatch.workflows.key.ledger import Wanted, decide, states
from longwatch.workflows.key.passes import Pass
from longwatch.workflows.key.workflow import workflow_class

_SAME_WAITS = 3
_MOST_STEPS = 1000


@dataclass(frozen=True)
class Skipped:
    """Something that the pass would have done."""

    type: str  # "write", "external", "call", "wait", "operation" or "note"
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


async def dry_run(controller: Controller, key: str, kube: Kube, members: Members | None = None) -> DryRun:
    """Run the first pass of a fresh workflow. It only reads, and its result holds no Secret data."""
    if controller.workflow:
        # A user's `reconcile` may call `workflow.patched` and the like, which work only inside a workflow.
        engine = _DryEngine(controller, kube, members)
        try:
            if result := await run_as_workflow(lambda: engine.run_pass(key)):
                return result
        finally:
            engine.close()
    # A `reconcile` that uses `asyncio.sleep` also ends up here, since no timer fires without a server.
    return await _DryEngine(controller, kube, members).run_pass(key)


class _DryEngine:
    _pass: Pass

    def __init__(self, controller: Controller, kube: Kube, members: Members | None) -> None:
        self.skipped: list[Skipped] = []
        self._controller = controller
        self._secrets = SecretValues()
        self._runner = StepRunner(
            kube, on_skipped=self._note_write, members=members, on_secret=self._secrets.note
        )
        self._loop, self._now = asyncio.get_running_loop(), datetime.now(UTC)
        self._step: Future[StepResult] | None = None
        self._steps, self._waits = 0, Counter[str]()
        self._unfinished = ""

    def close(self) -> None:
        """End a pass that is still running in the workflow's thread."""
        self._unfinished = "cancelled"
        if self._step:
            self._step.cancel()

    async def run_pass(self, key: str) -> DryRun:
        controller = self._controller
        start = Start(key, window=controller.window.total_seconds(), wait_first=controller.wait_first)
        self._pass = current = Pass(
            self, start, KeyState(), PassProgress([Cause("manual", "longwatch plan")], self._now.timestamp())
        )
        instance = workflow_class(controller)()
        instance._dry_launcher = self
        verdict = await current.run(lambda: instance._run_round(current))
        hide = self._secrets.hidden_in
        # A write's description only names its object.
        skipped = [
            Skipped(
                one.type, one.description if one.type == "write" else hide(one.description), hide(one.body)
            )
            for one in self.skipped
        ]
        faults = [replace(fault, message=hide(fault.message)) for fault in current.effects.faults]
        if self._unfinished or not verdict:
            return DryRun(skipped, faults, "unfinished", self._unfinished)
        return DryRun(skipped, faults, verdict.outcome, hide(verdict.message), verdict.after)

    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        await self._count()
        step = self._runner.run(self._controller, dispatch.step, request)
        if not workflow.in_workflow():
            return await step
        # A workflow's event loop can do no I/O. It has a thread to itself, so it can block on the other loop.
        self._step = asyncio.run_coroutine_threadsafe(step, self._loop)
        return self._step.result()

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> None:
        await self._count()
        self.skipped.append(Skipped("call", f"{activity} on task queue {task_queue}"))

    async def sleep(self, duration: timedelta, summary: str, interrupt: Callable[[], bool]) -> bool:
        await self._count()
        if duration > timedelta():
            self._waits[summary] += 1
            if self._waits[summary] > _SAME_WAITS:
                await self._give_up(
                    "the pass keeps waiting, probably for the effect of a write that was not sent"
                )
            self._now += duration
            self.skipped.append(Skipped("wait", f"{format_duration(duration)}: {summary}"))
        return True

    async def operate(
        self, operation: type, wanted: Mapping[str, Wanted], effects: Effects, *, limit: int, **options: Any
    ) -> OperationStates:
        name, ledger = operation.__name__, Ledger()
        for item in decide(ledger, wanted, 0, limit=limit, **options).start:
            ledger.open[item] = LedgerEntry(wanted[item].digest, "")
            self.skipped.append(Skipped("operation", f"{name} {item}", wanted[item].input))
        planned = states(ledger, wanted)
        if planned.running or planned.waiting:
            more = " more" if planned.running else ""
            waiting = f"{len(planned.waiting)}{more} would wait. " if planned.waiting else ""
            note = (
                f"{name}: {waiting}This assumes that none is running, done or failed "
                "(`longwatch operations` lists those), and does not predict their steps or later passes."
            )
            self.skipped.append(Skipped("note", note))
        return planned

    async def states(self, operation: type) -> OperationStates:
        return OperationStates()

    async def progress(self, operation: type) -> dict[str, str]:
        return {}

    async def is_idle(self) -> bool:
        return True

    async def cancel(self, operation: type, item: str, reason: str, grace: timedelta) -> None:
        note = f"{operation.__name__} {item} would be cancelled if it is running: {reason}"
        self.skipped.append(Skipped("note", note))

    async def until(self, condition: Callable[[], bool]) -> None:
        if workflow.in_workflow():
            return await workflow.wait_condition(condition)
        while True:
            await asyncio.sleep(0.001)
            if condition():
                return None

    def show_running(self) -> None:
        """A dry run appears in no listing."""

    def now(self) -> datetime:
        return self._now

    def is_long(self) -> bool:
        return False

    def is_overgrown(self) -> bool:
        return False

    def is_cancelled(self) -> bool:
        return False

    async def _count(self) -> None:
        self._steps += 1
        if self._unfinished or self._steps > _MOST_STEPS:
            await self._give_up(f"the pass had not ended after {_MOST_STEPS} steps")

    async def _give_up(self, why: str) -> None:
        self._unfinished = self._unfinished or why
        await self._pass.stop(self._unfinished)

    def _note_write(self, write: Write | str) -> None:
        if isinstance(write, str):
            self.skipped.append(Skipped("external", write))
            return
        if write.kind == SECRET and isinstance(write.body, dict):
            self._secrets.note(orjson.loads(write.encoded()))
        self.skipped.append(Skipped("write", str(write), shown_body(write)))
