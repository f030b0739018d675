"""What an operation gives back on its way out: the objects that it holds, and after a failure its writes."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from longwatch.core.outcomes import StepFailed
from longwatch.core.text import explain
from longwatch.core.wire.operations import LET_GO, TAKE_HOLD, Hold

# The name of the step, the object, and the timeout.
HoldStep = Callable[[str, Hold, timedelta | None], Awaitable[None]]

_TIME_TO_LET_GO = timedelta(minutes=10)
# The `holding` blocks around the running code, outermost first. A new task inherits them.
_blocks: ContextVar[tuple["Block", ...]] = ContextVar("blocks", default=())


def held_here() -> list[Hold]:
    return list(dict.fromkeys(block.hold for block in _blocks.get()))


@dataclass(frozen=True, eq=False)
class _Undo:
    run: Callable[[], Awaitable[Any]]
    blocks: tuple["Block", ...]


class Unwinding:
    """One run's holds and undo steps. `holders` counts the open blocks of each object."""

    def __init__(self, run_step: HoldStep) -> None:
        self.run_step = run_step
        self.holders: Counter[Hold] = Counter()
        self.ever_held: list[Hold] = []
        self._undos: list[_Undo] = []

    def has_undo_steps(self) -> bool:
        return bool(self._undos)

    def on_failure(self, run: Callable[[], Awaitable[Any]]) -> None:
        self._undos.append(_Undo(run, _blocks.get()))

    async def undo(self, within: "Block | None" = None) -> None:
        """One step that fails does not keep the others from running."""
        errors = []
        while due := [one for one in self._undos if within is None or within in one.blocks]:
            self._undos.remove(last := due[-1])
            try:
                async with AsyncExitStack() as stack:
                    # Its block may have ended well before the failure.
                    for block in last.blocks:
                        await stack.enter_async_context(Block(self, block.hold, block.timeout))
                    await last.run()
            except Exception as error:
                errors.append(explain(error))
        if errors:
            raise StepFailed("; then ".join(errors))


@dataclass(eq=False)
class Block:
    """One use of `Operation.holding`."""

    unwinding: Unwinding
    hold: Hold
    timeout: timedelta | None
    _outer: tuple["Block", ...] = ()

    async def __aenter__(self) -> None:
        self._outer = _blocks.get()
        self.unwinding.holders[self.hold] += 1
        try:
            if self.hold not in held_here():
                await self.unwinding.run_step(TAKE_HOLD, self.hold, self.timeout)
        except (Exception, asyncio.CancelledError):
            # The object still names this operation as a waiter, or even as its holder.
            await self._leave()
            raise
        if self.hold not in self.unwinding.ever_held:
            self.unwinding.ever_held.append(self.hold)
        _blocks.set((*self._outer, self))

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error and not isinstance(error, Exception | asyncio.CancelledError):
            # The worker is dropping its copy of the workflow.
            return
        try:
            if error:
                await self.unwinding.undo(within=self)
        finally:
            _blocks.set(self._outer)
            await self._leave()

    async def _leave(self) -> None:
        self.unwinding.holders[self.hold] -= 1
        if not self.unwinding.holders[self.hold]:
            await self.unwinding.run_step(LET_GO, self.hold, _TIME_TO_LET_GO)
