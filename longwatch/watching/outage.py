"""Tracks how long something that is being retried has been failing, and why."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import structlog
from temporalio.service import RPCError

from longwatch.core.text import explain

log = structlog.get_logger()

# Long enough for a server to restart without making the process unready.
_TOLERATED = 10.0


class Outage:
    def __init__(self) -> None:
        self.error = ""
        self._since: float | None = None

    def note(self, error: str) -> bool:
        """Record a failure. Returns True if the error differs from the last, and so should be logged."""
        is_new, self.error = error != self.error, error
        if self._since is None:
            self._since = time.monotonic()
        return is_new

    def end(self) -> bool:
        """Record a success. Returns True if that ended an outage."""
        ended, self._since, self.error = self._since is not None, None, ""
        return ended

    def is_lasting(self) -> bool:
        return self._since is not None and time.monotonic() - self._since > _TOLERATED


async def repeat(
    check: Callable[[], Awaitable[None]], interval: float, looks_for: str, *, at_once: bool = False
) -> None:
    """Run a check of Temporal every `interval` seconds, until cancelled. Each new error is logged once."""
    outage = Outage()
    await asyncio.sleep(0 if at_once else interval)
    while True:
        try:
            await check()
            outage.end()
        except RPCError as error:
            if outage.note(explain(error)):
                log.warning(f"could not check for {looks_for}, retrying", error=outage.error)
        await asyncio.sleep(interval)
