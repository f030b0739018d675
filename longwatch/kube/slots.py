"""Limits how many requests are open at once, and shares that limit fairly between controllers and keys.

Requests can hang, for example behind an admission webhook that never answers. Three rules keep them from
blocking other work:

- One controller may take three quarters of the slots. Free slots go to controllers and keys in turn.
- A request that is still unanswered after `SLOW` seconds gives up its slot and stays open.
- While a controller has its full share of requests open, slow ones included, each of its keys may have only
  one open. So a hung key costs one connection, and a healthy key still makes progress.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

SLOW = 0.5


class Caller(NamedTuple):
    """On whose behalf a request is made. Outside a step there is no controller, and so no share."""

    controller: str = ""
    key: str = ""


@dataclass(slots=True)
class _Share:
    """One controller's requests."""

    limit: int
    slots: int = 0
    open: int = 0
    open_by_key: Counter[str] = field(default_factory=Counter)
    waiting: dict[str, deque[asyncio.Future[None]]] = field(default_factory=dict)

    def next_key(self) -> str | None:
        if self.slots >= self.limit:
            return None
        return next((k for k in self.waiting if self.open < self.limit or k not in self.open_by_key), None)


class Slots:
    def __init__(self, count: int) -> None:
        self._count = self._free = count
        self._shares: dict[str, _Share] = {}

    @asynccontextmanager
    async def take(self, caller: Caller) -> AsyncIterator[None]:
        """Wait for the caller's turn, and count one open request until the block ends."""
        controller, key = caller
        if controller not in self._shares:
            self._shares[controller] = _Share(max(self._count * 3 // 4, 1) if controller else self._count)
        share, loop = self._shares[controller], asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        share.waiting.setdefault(key, deque()).append(turn)
        self._hand_out()
        has_slot, timer = True, None

        def give_up_slot() -> None:
            nonlocal has_slot
            if has_slot:
                has_slot = False
                share.slots -= 1
                self._free += 1
            self._hand_out()

        try:
            await turn
            timer = loop.call_later(SLOW, give_up_slot)
            yield
        finally:
            if timer:
                timer.cancel()
            # A task can be cancelled just after its turn came, and must then pass the slot on.
            if not turn.cancelled():
                share.open -= 1
                share.open_by_key[key] -= 1
                if not share.open_by_key[key]:
                    del share.open_by_key[key]
                give_up_slot()

    def _hand_out(self) -> None:
        while self._free and (chosen := self._next_caller()):
            controller, key = chosen
            # Reinserting them sends both the controller and the key to the back of their queues.
            share = self._shares[controller] = self._shares.pop(controller)
            turns = share.waiting.pop(key)
            turn = turns.popleft()
            if turns:
                share.waiting[key] = turns
            if not turn.cancelled():
                turn.set_result(None)
                self._free -= 1
                share.slots += 1
                share.open += 1
                share.open_by_key[key] += 1

    def _next_caller(self) -> Caller | None:
        for controller, share in self._shares.items():
            if share.waiting and (key := share.next_key()) is not None:
                return Caller(controller, key)
        return None
