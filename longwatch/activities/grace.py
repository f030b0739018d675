"""Ends local activities when a worker's shutdown has waited long enough. The SDK cancels only the others."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

from temporalio import activity

# The SDK's default is no wait at all, which would fail steps that need only milliseconds more.
_SHORTEST = 2.0


class GracePeriod:
    """One for each worker, so that a step that begins during the shutdown does not prolong it."""

    def __init__(self, length: timedelta) -> None:
        self._seconds = max(length.total_seconds(), _SHORTEST)
        self._ends_at: float | None = None

    @asynccontextmanager
    async def limit(self) -> AsyncIterator[None]:
        """Inside an activity: cancel the body and raise TimeoutError once the period is over."""
        async with asyncio.timeout(None) as timeout:
            waiting = asyncio.create_task(self._set_on_shutdown(timeout))
            try:
                yield
            finally:
                waiting.cancel()

    async def _set_on_shutdown(self, timeout: asyncio.Timeout) -> None:
        await activity.wait_for_worker_shutdown()
        self._ends_at = self._ends_at or asyncio.get_running_loop().time() + self._seconds
        timeout.reschedule(self._ends_at)
