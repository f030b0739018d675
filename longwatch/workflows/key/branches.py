"""Keeps track of the tasks that one call of `reconcile` creates, so that none of them outlives it.

A *branch* is such a task, made for example by `asyncio.gather`. It becomes known at its first step.
"""

import asyncio
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from longwatch.workflows.key.engine import Engine

Task = asyncio.Task[Any]

# A new task inherits both of these from the task that creates it.
_own_round: ContextVar["Branches | None"] = ContextVar("own_round", default=None)
_cancelled_task: ContextVar[Task | None] = ContextVar("cancelled_task", default=None)


class _Branch(NamedTuple):
    number: int
    # The cancelled task whose clean-up created this branch, or else the branch itself.
    owner: Task


class Branches:
    """Make it in the task that will call `reconcile`, which becomes `main`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.main = engine, current_task()
        self.in_a_step: set[Task] = set()
        self.are_ending = self.have_ended = False
        self._known: dict[Task, _Branch] = {}
        _own_round.set(self)
        _cancelled_task.set(None)

    def number_of(self, task: Task) -> int:
        """0 for `main`. Branches are numbered in the order of their first steps."""
        if task is self.main:
            return 0
        branch = _Branch(len(self._known) + 1, _cancelled_task.get() or task)
        return self._known.setdefault(task, branch).number

    def is_left_over(self, task: Task) -> bool:
        """Whether the task's own round is over, and the task is not running its clean-up."""
        if task is self.main:
            return False
        is_late = self.have_ended or _own_round.get() is not self
        return is_late or (self.are_ending and not self._cleans_up(task))

    async def end(self) -> None:
        """Cancel the branches and wait for their clean-up. A step under way is left to finish first."""

        def ended() -> bool:
            return all(task.done() for task in self._known)

        if not self._known:
            return
        self.are_ending = True
        for task in self._known:
            if task not in self.in_a_step and not self._cleans_up(task):
                task.cancel()
        try:
            await self._engine.until(ended)
        except asyncio.CancelledError:
            await self._engine.until(ended)
            raise

    def _cleans_up(self, task: Task) -> bool:
        return bool(task.cancelling() or self._known[task].owner.cancelling())


def note_cancelled(task: Task) -> None:
    """From here on, the tasks that `task` creates are part of its clean-up."""
    _cancelled_task.set(task)


def current_task() -> Task:
    task = asyncio.current_task()
    assert task
    return task


async def cancel_self() -> NoReturn:
    """Raise CancelledError, and leave the task marked as cancelled so that its clean-up is recognised."""
    task = current_task()
    if not task.cancelling():
        task.cancel()
    await asyncio.sleep(0)
    raise asyncio.CancelledError
