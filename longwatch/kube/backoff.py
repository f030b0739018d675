"""The delay between retries, for all code outside workflows. Workflows have their own, which replays."""

import asyncio
import random


class Backoff:
    """Delays in seconds that double from `first` up to `longest`.

    Each is shortened at random by up to a quarter, so that callers that fail together retry apart.
    """

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest = min(first, longest), longest
        self._delay = self._first

    def next(self) -> float:
        """The delay before the next attempt."""
        delay, self._delay = self._delay, min(self._delay * 2, self._longest)
        return delay * random.uniform(0.75, 1)

    async def wait(self) -> None:
        """Sleep for the next delay."""
        await asyncio.sleep(self.next())

    def reset(self) -> None:
        """Start again from the first delay, after a success."""
        self._delay = self._first
