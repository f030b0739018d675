"""Runs a new key's first read while Temporal starts its workflow, instead of afterwards.

A read that begins after the event is as fresh as the pass needs. Its result reaches the history through the
usual activity, and only if that is the first step of a workflow that has had no other wake-up.
"""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass

import structlog

from longwatch.activities.runner import StepRunner
from longwatch.core.declaration import Controller
from longwatch.core.wire.keys import StepRequest, StepResult

# The key's last workflow may have written until a second before it completed, and a read must follow that.
_SLOWEST_START = 0.5
# In a burst the tasks queue up and may go to other workers, so more reads would only be wasted.
_MOST_AT_ONCE, _KEPT_FOR = 4, 1.0


@dataclass
class _Read:
    task: asyncio.Task[StepResult]
    is_usable: bool = False


class HeadStarts:
    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._reads: dict[tuple[str, str], _Read] = {}

    async def beside(self, start: Awaitable[bool], controller: Controller, key: str) -> bool:
        """Await `start`, which says whether it started the key's workflow, and read meanwhile."""
        step, target = controller.first_read, (controller.name, key)
        if not step or step not in controller.steps or target in self._reads:
            return await start
        if len(self._reads) >= _MOST_AT_ONCE:
            return await start
        with structlog.contextvars.bound_contextvars(controller=controller.name, key=key, step=step.__name__):
            task = asyncio.create_task(self._runner.run(controller, step.__name__, StepRequest(key)))
        self._reads[target] = read = _Read(task)
        began_at = time.monotonic()
        asyncio.get_running_loop().call_later(_KEPT_FOR, self._drop, target, read)
        started = await start
        read.is_usable = started and time.monotonic() - began_at < _SLOWEST_START
        return started

    async def run(self, controller: Controller, step: str, request: StepRequest) -> StepResult:
        """Run the step, unless it has had a head start."""
        if read := self._reads.pop((controller.name, request.key), None):
            is_same = controller.first_read and step == controller.first_read.__name__
            if (
                read.is_usable
                and is_same
                and not request.overrides_key
                and request.is_first
                and not request.may_write
            ):
                return await read.task
            read.task.cancel()
        return await self._runner.run(controller, step, request)

    def drop_all(self) -> None:
        while self._reads:
            self._reads.popitem()[1].task.cancel()

    def _drop(self, target: tuple[str, str], read: _Read) -> None:
        if self._reads.get(target) is read:
            self._reads.pop(target).task.cancel()
