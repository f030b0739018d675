"""Lets callers that make the same read at the same time share a request, without making any read staler.

A caller takes only the answer to a request that was sent after it asked. So a hundred operations that read
one object cost two requests: the one that was under way, and the next.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

# The request under way may hang, so after this many seconds a caller sends its own.
LONGEST_WAIT = 1.0

Answer = TypeVar("Answer")


@dataclass(slots=True)
class _Queue(Generic[Answer]):
    """The callers of one read. Requests are numbered from 1 as they are sent."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    callers: int = 0
    sent: int = 0
    answered: tuple[int, Answer] | None = None


class SharedReads(Generic[Answer]):
    def __init__(self) -> None:
        self._queues: dict[Hashable, _Queue[Answer]] = {}

    async def read(self, what: Hashable, send: Callable[[], Awaitable[Answer]]) -> Answer:
        """If a request raises or its caller is cancelled, the next caller in the queue sends another."""
        queue = self._queues.setdefault(what, _Queue())
        queue.callers += 1
        try:
            return await _in_turn(queue, send)
        finally:
            queue.callers -= 1
            if not queue.callers:
                del self._queues[what]


async def _in_turn(queue: _Queue[Answer], send: Callable[[], Awaitable[Answer]]) -> Answer:
    sent_before = queue.sent
    try:
        async with asyncio.timeout(LONGEST_WAIT):
            await queue.turn.acquire()
    except TimeoutError:
        return await send()
    try:
        if not queue.answered or queue.answered[0] <= sent_before:
            queue.sent += 1
            queue.answered = queue.sent, await send()
        return queue.answered[1]
    finally:
        queue.turn.release()
