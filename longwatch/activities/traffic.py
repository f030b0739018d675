"""Lets the operations that are under way go ahead of those that call `give_way`.

A full worker finishes no more work by beginning more. It only makes each step of every operation wait.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# An operation that gives way goes on once fewer than this many are busy. The number is low because the work
# that is let in now comes back later, whenever its waits end.
MOST_BUSY = 2
# After this many seconds an attempt is taken to hang, and the first in the queue goes on in any case.
LONGEST_HOLD = 2.0
# An operation lets a burst of arrivals pass for at most this many seconds.
LONGEST_BURST = 6.0
# About the longest that Temporal takes to bring a worker the next step, or the next operation of a burst.
HANDOVER = 0.25


class Traffic:
    """One worker's operations of one kind. An operation that waits, sleeps or backs off is not busy."""

    def __init__(self) -> None:
        self._busy_until: dict[str, float] = {}
        self._last_arrival = 0.0
        self._eased = asyncio.Event()
        self._head_of_queue = asyncio.Lock()

    @contextmanager
    def attempt(self, item: str) -> Iterator[None]:
        self._busy_until[item] = time.monotonic() + LONGEST_HOLD
        try:
            yield
        finally:
            self._busy_until.pop(item, None)
            self._eased.set()

    def expect(self, item: str) -> None:
        """Count the operation as busy while its next attempt is on the way."""
        self._busy_until = self._busy() | {item: time.monotonic() + HANDOVER}

    async def give_way(self, item: str) -> None:
        """Return when it is this operation's turn. Turns go in the order of the calls."""
        self._last_arrival = arrived = time.monotonic()
        async with self._head_of_queue:
            # While more keep arriving, Temporal is busy starting operations, and is slow with every step.
            while time.monotonic() < (quiet := min(self._last_arrival + HANDOVER, arrived + LONGEST_BURST)):
                await self._rest_until(quiet)
            latest = time.monotonic() + LONGEST_HOLD
            while len(busy := self._busy()) >= MOST_BUSY and time.monotonic() < latest:
                await self._rest_until(min(latest, *busy.values()))
            self.expect(item)

    async def _rest_until(self, moment: float) -> None:
        """Returns early when an attempt ends."""
        self._eased.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(moment - time.monotonic()):
                await self._eased.wait()

    def _busy(self) -> dict[str, float]:
        now = time.monotonic()
        return {item: until for item, until in self._busy_until.items() if until > now}
