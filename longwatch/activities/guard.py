"""Decides whether a step may still start a write, and records the writes that it made."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from longwatch.activities.heartbeats import GivenUp
from longwatch.core.pass_summary import WRITES_NAMED
from longwatch.core.text import one_line
from longwatch.core.wire.keys import Effects, StepRequest

PLAN_LIFETIME = 30.0
# After a longer pause, Temporal may have timed the step out and given its key to another worker.
LONGEST_PAUSE = 6.0


class StalePlan(Exception):
    pass


class Pauses:
    """Notices that the whole worker was paused, also while it ran no step."""

    def __init__(self) -> None:
        self._ticked_at, self._ended_at = time.time(), 0.0

    async def run(self) -> None:
        while True:
            self.is_recent()
            await asyncio.sleep(1)

    def is_recent(self) -> bool:
        """Whether a task that the worker holds may have reached it during a pause."""
        now = time.time()
        if now - self._ticked_at > LONGEST_PAUSE:
            self._ended_at = now
        self._ticked_at = now
        return now - self._ended_at < LONGEST_PAUSE


class WriteGuard:
    """Uses the wall clock, because the monotonic clock stops while a machine is suspended."""

    def __init__(
        self,
        request: StepRequest,
        effects: Effects,
        before_write: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._request, self._effects, self._before_write = request, effects, before_write
        self._read_at = request.planned_at or time.time()
        self._ticked_at = request.follows or time.time()
        self.began_writing = self.was_paused = False
        # Why writes are refused. It is kept here as well as raised, since the step may swallow the exception.
        self.stale = ""

    def tick(self) -> None:
        """Call this every second. A long gap means SIGSTOP, a suspended machine or a blocked event loop."""
        now = time.time()
        self.was_paused |= now - self._ticked_at > LONGEST_PAUSE
        self._ticked_at = now

    def note_read(self) -> None:
        if self._request.planned_at is None:
            self._read_at = time.time()

    async def prepare(self) -> None:
        """Await this before `admit`, which then refuses the write if Temporal no longer wants the step."""
        try:
            if self._before_write and not self.stale:
                await self._before_write()
        except GivenUp as error:
            self.expire(str(error))

    def admit(self, write: str) -> None:
        if not self._request.may_write:
            raise RuntimeError(f"a read step tried to {write}; run it with self.write()")
        self.tick()
        if self.was_paused:
            self.expire(
                f"the worker was paused, or a step made a blocking call, for over {LONGEST_PAUSE:g} s"
            )
        elif not self._request.in_operation and time.time() - self._read_at > PLAN_LIFETIME:
            self.expire(f"it was over {PLAN_LIFETIME:.0f} s old")
        if self.stale:
            raise StalePlan(self.stale)
        self.began_writing = True

    def record(self, write: str) -> None:
        self._effects.write_count += 1
        if len(self._effects.writes) < WRITES_NAMED:
            self._effects.writes.append(one_line(write, 400))

    def expire(self, why: str) -> None:
        self.stale = self.stale or f"the plan went stale: {why}"
