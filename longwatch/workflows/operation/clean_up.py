"""Tells whether an operation's step belongs to a clean-up, and which task leads to it.

A clean-up is a `finally` or `except` block, or the exit of an `async with`. Python does not expose the first
at run time unless an exception is in flight, so the answer comes from the running code's own tables.
"""

import asyncio
import dis
import inspect
import sys
import traceback
from bisect import bisect_right
from collections.abc import Coroutine, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

Task = asyncio.Task[Any]

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NESTING = {"PUSH_EXC_INFO": 1, "POP_EXCEPT": -1}
_NO_FALLTHROUGH = (
    "JUMP_FORWARD",
    "JUMP_BACKWARD",
    "RETURN_VALUE",
    "RETURN_CONST",
    "RAISE_VARARGS",
    "RERAISE",
)
_AWAITING = ("SEND", "YIELD_VALUE", "RESUME")


@dataclass(eq=False)
class Branch:
    """A task of an operation. It inherits from the place where it was created."""

    origin: "Place | None" = None
    children: list["Branch"] = field(default_factory=list)
    # Its parent has begun to clean up after an exception.
    was_dropped: bool = False
    _cancelled: Task | None = None

    def put_off_cancellation(self) -> None:
        """The current task was cancelled in a `once` step, whose result it gets first."""
        self._cancelled = asyncio.current_task()

    def is_cancelling(self) -> bool:
        """This ends when whatever cancelled the task takes that back, as `asyncio.timeout` does."""
        return bool(self._cancelled and self._cancelled.cancelling())

    def is_dropped(self) -> bool:
        return self.was_dropped or bool(self.origin and self.origin.branch.is_dropped())


@dataclass(frozen=True)
class Place:
    """Where a step is called or a task is created. `handler` is the branch that is handling `error`."""

    branch: Branch
    is_clean_up: bool = False
    error: BaseException | None = None
    handler: Branch | None = None

    def drop_other_branches(self) -> None:
        """`asyncio.gather` leaves its other branches running after an exception. A clean-up ends them."""
        if self.handler:
            while self.handler.children:
                self.handler.children.pop().was_dropped = True


class BranchTree:
    """The tasks of one operation."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Task, Branch] = WeakKeyDictionary()

    def start(self, perform: Coroutine[Any, Any, None]) -> Task:
        # A task's stack ends at its own coroutine, so the block that it comes from must be noted when it is
        # created. A workflow's event loop is its own, but takes no task factory.
        loop = asyncio.get_running_loop()
        create = loop.create_task

        def create_task(*arguments: Any, **options: Any) -> Task:
            task = create(*arguments, **options)
            if asyncio.current_task(loop) in self._known:
                origin = self.caller()
                self._known[task] = Branch(origin)
                origin.branch.children.append(self._known[task])
            return task

        loop.create_task = create_task  # type: ignore[method-assign]
        main = create(perform)
        self._known[main] = Branch()
        return main

    def caller(self) -> Place:
        task = asyncio.current_task()
        assert task
        branch = self._known.setdefault(task, Branch())
        origin = branch.origin or Place(branch)
        is_clean_up = _any_in_clean_up(frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        if is_clean_up and (error := sys.exception()):
            return Place(branch, True, origin.error or error, branch)
        return Place(branch, is_clean_up or origin.is_clean_up, origin.error, origin.handler)

    def any_is_cleaning_up(self) -> bool:
        return any(_any_in_clean_up(_awaiting(task.get_coro())) for task in self._known if not task.done())


def is_clean_up(code: CodeType, offset: int) -> bool:
    offsets, answers = _clean_up_table(code)
    # A frame's offset may point into the cache that follows an instruction.
    return answers[bisect_right(offsets, offset) - 1]


def _any_in_clean_up(frames: Iterable[FrameType]) -> bool:
    return any(is_clean_up(frame.f_code, frame.f_lasti) for frame in frames if frame.f_code.co_flags & _ASYNC)


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


@lru_cache(maxsize=1024)
def _clean_up_table(code: CodeType) -> tuple[list[int], list[bool]]:
    """The offset of each instruction, and whether it belongs to a clean-up.

    Python compiles a `finally` block and the exit of an `async with` more than once. One copy is in an
    exception handler, and the others have the same positions in the source.
    """
    instructions = list(dis.get_instructions(code))
    sites, awaited = [], None
    for instruction in instructions:
        if instruction.opname in ("GET_AWAITABLE", "GET_ANEXT"):
            # This tells the entry of an `async with` from its exit.
            awaited = instruction.arg
        sites.append(
            (instruction.positions, awaited if instruction.opname in _AWAITING else instruction.opname)
        )
    in_handlers = {sites[index] for index, depth in _handler_depths(code, instructions).items() if depth > 0}
    return [instruction.offset for instruction in instructions], [site in in_handlers for site in sites]


def _handler_depths(code: CodeType, instructions: list[dis.Instruction]) -> dict[int, int]:
    """How many exception handlers enclose each instruction that can be reached, by its index."""
    index_of = {instruction.offset: index for index, instruction in enumerate(instructions)}
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    handler_of = {offset: entry.target for entry in entries for offset in range(entry.start, entry.end, 2)}
    depths: dict[int, int] = {}
    # Nothing leads to the handler of a `try` whose body cannot raise.
    for root in (0, *(index for index, one in enumerate(instructions) if one.opname == "PUSH_EXC_INFO")):
        settled, paths = set(depths), [(root, 0)]
        while paths:
            index, depth = paths.pop()
            if index in settled or not 0 <= depth < depths.get(index, depth + 1):
                continue
            depths[index], instruction = depth, instructions[index]
            if instruction.offset in handler_of and instruction.opname not in _NESTING:
                paths.append((index_of[handler_of[instruction.offset]], depth))
            if instruction.opcode in dis.hasjrel:
                paths.append((index_of[instruction.argval], depth))
            if not instruction.opname.startswith(_NO_FALLTHROUGH):
                paths.append((index + 1, depth + _NESTING.get(instruction.opname, 0)))
    return depths
