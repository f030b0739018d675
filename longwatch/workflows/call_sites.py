"""Tells whether a step was called from a `finally` block.

An abort that arrives while such a block runs must not cut it short. Python does not expose this at run time
when no exception is in flight, so the answer comes from the source of the calling functions.
"""

import ast
import asyncio
import inspect
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import CodeType
from typing import Any

from temporalio import workflow

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

Line = tuple[CodeType, int]
# A task, and the lines that led to its creation. A new task inherits its parent's value.
_origin: ContextVar[tuple["asyncio.Task[Any] | None", list[Line]]] = ContextVar("origin")


@dataclass
class CallSites:
    """The chain of coroutines that led to a step, as code and line. The source is read only if needed."""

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
