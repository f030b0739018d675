"""All that an operation does differently while it replays what 0.2.0 wrote.

Past that history, the run goes on under today's rules. A run that a later release began uses none of this.
"""

import ast
import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from temporalio import workflow
from temporalio.common import RawValue
from temporalio.exceptions import CancelledError

from longwatch.core.wire import RECONCILE
from longwatch.core.wire.operations import (
    DISMISS,
    OnceChoice,
    OperationListing,
    OperationStart,
    Recorded,
    State,
)
from longwatch.workflows.operation.lifecycle import Lifecycle, Perform
from longwatch.workflows.operation.steps import Mode, Steps, UnderWay, in_doubt, wait_for
from longwatch.workflows.patches import RECORDS, Patch

_LONGEST_SUSPENDED_TIMER = 1800.0
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Line = tuple[CodeType, int]
# A task, and the lines that led to its creation. A new task inherits its parent's value.
_origin: ContextVar[tuple["asyncio.Task[Any] | None", list[Line]]] = ContextVar("origin")


def lifecycle_of_this_run() -> Lifecycle:
    return Lifecycle() if workflow.patched(RECORDS) else _OldLifecycle()


class _OldLifecycle(Lifecycle):
    """0.2.0 kept no record."""

    steps: "_OldSteps"

    def __init__(self) -> None:
        super().__init__()
        self._patch = Patch(RECORDS)
        self.steps = _OldSteps(lambda: self.start, self._publish, self._patch)

    async def run(self, arguments: Sequence[Any], perform: Perform) -> str:
        self._patch.check()
        return await super().run(arguments, perform)

    def abort(self, reason: str, *, force: bool = False) -> None:
        super().abort(reason, force=self._patch.check() and force)

    def retry(self, choice: OnceChoice) -> None:
        super().retry(choice if self._patch.check() else "")

    def suspend(self, suspended: bool) -> None:
        super().suspend(suspended)
        self.steps.nudged = True

    def obey(self, name: str, raw: Sequence[RawValue]) -> None:
        self.steps.nudged |= name == RECONCILE
        super().obey(name, raw)

    def _obey_key(self, name: str, value: Any) -> None:
        if name == DISMISS:
            self._patch.check()
        super()._obey_key(name, value)

    def _note_signal(self, milestone: str) -> None:
        super()._note_signal(milestone)
        self._unrecorded = self._patch.check()

    def _was_aborted(self) -> bool:
        return self._patch.is_on and super()._was_aborted()

    def _refuse_a_bare_retry(self) -> None:
        if self._patch.is_on:
            super()._refuse_a_bare_retry()

    async def _record(
        self, state: State, *, announce: bool = False, of: OperationStart | None = None
    ) -> Recorded:
        return (
            await super()._record(state, announce=announce, of=of)
            if self._patch.is_on
            else Recorded(state, result=self._result)
        )

    async def _record_end(self, end: State) -> None:
        if self._patch.check():
            await super()._record_end(end)
        else:
            await self._announce(replace(self._current_listing(), state=end, error=self._error))

    def _is_news(self, listing: OperationListing, shown: OperationListing) -> bool:
        return super()._is_news(listing, shown) if self._patch.is_on else listing.state != shown.state


class _OldSteps(Steps):
    """An abort cancelled the task of `perform`, and with it even a `once` step."""

    def __init__(
        self, start: Callable[[], OperationStart], on_step: Callable[[bool], None], patch: Patch
    ) -> None:
        super().__init__(start, on_step)
        self._patch = patch
        self._sites: WeakKeyDictionary[UnderWay, CallSites] = WeakKeyDictionary()
        # A step that was turned away is to try again at once.
        self.nudged = False

    async def carry_out(self, perform: Callable[[], Awaitable[None]]) -> None:
        async def call() -> None:
            enter_task()
            await perform()

        await super().carry_out(call)

    def _admit(self, step: UnderWay) -> None:
        if self._patch.check():
            super()._admit(step)
        else:
            self._sites[step] = CallSites.here()

    async def _after_timer(self) -> None:
        if self._patch.is_on:
            await super()._after_timer()

    async def _wait_for_resume(self, step: UnderWay) -> None:
        if self._patch.check():
            return await super()._wait_for_resume(step)
        self.nudged, age = False, workflow.time() - (step.since or 0)
        return await wait_for(
            lambda: self.nudged or self._is_left_over(step),
            timedelta(seconds=min(max(age, 1), _LONGEST_SUSPENDED_TIMER)),
            "Wait for `longwatch resume --all`",
        )

    def _may_start(self, step: UnderWay) -> bool:
        if self._patch.is_on:
            return super()._may_start(step)
        if any(other.stopping for other in self._under_way):
            return False
        return (self._interrupted or self._is_clean_up(step)) if self.aborted else not self.suspended

    def _must_stop(self, step: UnderWay) -> bool:
        return super()._must_stop(step) if self._patch.is_on or not step.once else self._is_left_over(step)

    def _outlasts_its_task(self, mode: Mode) -> bool:
        return self._patch.is_on and super()._outlasts_its_task(mode)

    def _was_stopped(self, step: UnderWay, mode: Mode, cause: BaseException | None, was_asked: bool) -> bool:
        if self._patch.is_on:
            return super()._was_stopped(step, mode, cause, was_asked)
        if mode == "once" and isinstance(cause, CancelledError):
            raise in_doubt(step, "was cancelled")
        return isinstance(cause, CancelledError)

    def _is_clean_up(self, step: UnderWay) -> bool:
        return super()._is_clean_up(step) if self._patch.is_on else self._sites[step].is_in_finally()

    def _is_left_over(self, step: UnderWay) -> bool:
        return (
            super()._is_left_over(step) if self._patch.is_on else self._over and not self._is_clean_up(step)
        )

    def _may_cancel(self) -> bool:
        return (
            super()._may_cancel() if self._patch.is_on else not any(map(self._is_clean_up, self._under_way))
        )


@dataclass
class CallSites:
    """The coroutines that led to a step. 0.2.0 took only a `finally` block in their source for a clean-up."""

    lines: list[Line]
    _answer: bool | None = None

    @classmethod
    def here(cls) -> "CallSites":
        frames = traceback.walk_stack(inspect.currentframe())
        own = [(frame.f_code, line) for frame, line in frames if frame.f_code.co_flags & _ASYNC]
        return cls(enter_task() + own)

    def is_in_finally(self) -> bool:
        if self._answer is None:
            with workflow.unsafe.sandbox_unrestricted():
                self._answer = any(is_in_finally(code, line) for code, line in self.lines)
        return self._answer


def enter_task() -> list[Line]:
    """Make the current task the parent of those that it creates, and return the lines that led to it.

    A task's stack ends at its own coroutine, so without this a `gather` would hide the block that it is in.
    """
    task, lines = _origin.get((None, []))
    if task is not asyncio.current_task():
        lines = [*lines, *_awaiting(task and task.get_coro())]
        _origin.set((asyncio.current_task(), lines))
    return lines


def _awaiting(coroutine: Any) -> Iterator[Line]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame.f_code, frame.f_lineno
        coroutine = coroutine.cr_await


def is_in_finally(code: CodeType, line: int) -> bool:
    try:
        source, first = inspect.getsourcelines(code)
    except OSError:
        return False
    # The extra line makes an indented method parse, and counts as the line before the first.
    indented = source[0][0].isspace()
    tree = ast.parse(("if True:\n" if indented else "\n") + "".join(source))
    blocks = (node.finalbody for node in ast.walk(tree) if isinstance(node, ast.Try | ast.TryStar))
    position = line - first + 2
    return any(block and block[0].lineno <= position <= (block[-1].end_lineno or 0) for block in blocks)
