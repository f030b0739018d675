"""The limit on the rate of starts behind `Operation.give_way`."""

import asyncio
import time

INTERVAL = 0.2


class Pace:
    """Lets one worker's operations of one kind go on in the order of their calls, `INTERVAL` apart."""

    def __init__(self) -> None:
        self._next_at, self._head_of_queue = 0.0, asyncio.Lock()

    async def wait(self) -> None:
        async with self._head_of_queue:
            await asyncio.sleep(self._next_at - time.monotonic())
            self._next_at = time.monotonic() + INTERVAL
