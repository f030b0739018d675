"""Notices that this process stood still: SIGSTOP, a paused machine, a blocked event loop.

Temporal may have given the work to another worker meanwhile, and will say so only later.
"""

import asyncio
import time

_TICK = 0.5
_LONGEST_GAP = 3.0


class FreezeDetector:
    """Uses the wall clock, because the monotonic one stops with a suspended machine."""

    def __init__(self) -> None:
        self._last_tick: float | None = None
        self._thawed_at = 0.0

    async def run(self) -> None:
        self._last_tick = time.time()
        while True:
            await asyncio.sleep(_TICK)
            self._look()

    def froze_since(self, moment: float) -> bool:
        # After a thaw, a step can run before the ticker does.
        self._look()
        return self._thawed_at > moment

    def _look(self) -> None:
        if self._last_tick is not None:
            now = time.time()
            if now - self._last_tick > _LONGEST_GAP:
                self._thawed_at = now
            self._last_tick = now
