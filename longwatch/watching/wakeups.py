"""Merges wake-ups per key and sends them as signals. Memory grows with keys, never with events."""

import asyncio
import random
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import structlog

from longwatch import metrics
from longwatch.declaration import Controller
from longwatch.records import merge_causes
from longwatch.text import explain
from longwatch.watching.backlog import Backlog
from longwatch.watching.outage import Outage
from longwatch.wire import Cause, Wake

_Target: TypeAlias = tuple[Controller, str]

_CONCURRENT_SIGNALS = 16
_SIGNAL_INTERVAL = 0.5
_LONGEST_RETRY_DELAY = 5.0
# Behind this, a key is signalled no more often than the backlog is old. A run takes 10,000 signals.
_WORKERS_AWAY_AFTER = 3.0
_LONGEST_INTERVAL = 300.0
_SWEEP_INTERVAL = 1 / 25
_SWEEP_INTERVAL_UNDER_BACKLOG = 1.0
_BACKLOG_THAT_SLOWS_SWEEPS = 0.25
# Tasks that wait inside a busy worker are no backlog to Temporal, so a sweep also follows every fifth key.
_SWEEP_BATCH = 5
_LONGEST_WAIT_FOR_A_BATCH = 1.0

log = structlog.get_logger()


class Wakeups:
    def __init__(
        self,
        send: Callable[[Controller, str, Wake], Awaitable[None]],
        backlog: Backlog,
        interval: float = _SIGNAL_INTERVAL,
    ) -> None:
        self._send, self._backlog, self._interval = send, backlog, interval
        self._waiting: dict[_Target, Wake] = {}
        self._senders: dict[_Target, asyncio.Task[None]] = {}
        self._sending: set[_Target] = set()
        self._slots = asyncio.Semaphore(_CONCURRENT_SIGNALS)
        self._swept: OrderedDict[_Target, list[Cause]] = OrderedDict()
        self._sweep_wanted = asyncio.Event()
        self._outage = Outage()

    def wake(self, controller: Controller, key: str, cause: Cause) -> None:
        """Signal the key now, or with its next signal if it has just had one."""
        target = (controller, key)
        self._enqueue(target, Wake([*self._swept.pop(target, ()), cause], time.time()))

    def sweep(self, controller: Controller, key: str, causes: list[Cause]) -> None:
        """Signal the key some time, without delaying fresh events."""
        target = (controller, key)
        self._swept[target] = list(dict.fromkeys([*self._swept.get(target, ()), *causes]))
        self._sweep_wanted.set()

    def problem(self) -> str | None:
        return f"signals to Temporal are failing: {self._outage.error}" if self._outage.is_lasting() else None

    async def run(self) -> None:
        """Serve sweeps until cancelled, which also drops the signals that are still waiting."""
        try:
            while await self._sweep_wanted.wait():
                self._sweep_wanted.clear()
                await self._release_swept()
        finally:
            for sender in list(self._senders.values()):
                sender.cancel()
            await asyncio.gather(*self._senders.values(), return_exceptions=True)

    async def _release_swept(self) -> None:
        """Stay at most two batches ahead of the workers, since a fresh event waits behind those keys."""
        released: list[_Target] = []
        while self._swept:
            if len(released) == 2 * _SWEEP_BATCH:
                await self._until_served(released[_SWEEP_BATCH - 1])
                del released[:_SWEEP_BATCH]
            behind = self._slots.locked() or await self._backlog.age() > _BACKLOG_THAT_SLOWS_SWEEPS
            if self._swept:
                target, causes = self._swept.popitem(last=False)
                self._enqueue(target, Wake(causes, None))
                released.append(target)
            await asyncio.sleep(_SWEEP_INTERVAL_UNDER_BACKLOG if behind else _SWEEP_INTERVAL)

    async def _until_served(self, target: _Target) -> None:
        controller, key = target
        deadline = time.monotonic() + _LONGEST_WAIT_FOR_A_BATCH
        while time.monotonic() < deadline:
            unsent = target in self._waiting or target in self._sending
            if not unsent and not await self._backlog.holds(controller.name, key):
                return
            await asyncio.sleep(0.1)

    def _enqueue(self, target: _Target, wake: Wake) -> None:
        earlier = self._waiting.get(target)
        if earlier:
            metrics.MERGED.labels(target[0].name).inc()
            seen_at = min(filter(None, (earlier.seen_at, wake.seen_at)), default=None)
            wake = Wake(merge_causes(earlier.causes, wake.causes), seen_at)
        else:
            metrics.WAITING.labels(target[0].name).inc()
        self._waiting[target] = wake
        if target not in self._senders:
            self._senders[target] = asyncio.create_task(self._serve(target))

    async def _serve(self, target: _Target) -> None:
        delay = _SIGNAL_INTERVAL
        while target in self._waiting:
            if await self._try_signal(target):
                delay = _SIGNAL_INTERVAL
                await self._rest()
            else:
                await asyncio.sleep(delay * random.uniform(0.5, 1))
                delay = min(delay * 2, _LONGEST_RETRY_DELAY)
        del self._senders[target]

    async def _try_signal(self, target: _Target) -> bool:
        controller, key = target
        async with self._slots:
            # Taken only now, so that whatever came during the wait for a slot rides along.
            wake = self._waiting.pop(target)
            metrics.WAITING.labels(controller.name).dec()
            self._sending.add(target)
            try:
                await self._send(controller, key, wake)
            except Exception as error:
                self._enqueue(target, wake)
                self._note_failure(target, explain(error))
                # Resting in the slot bounds the rate of attempts, however many keys are waiting.
                await asyncio.sleep(0.2)
                return False
            finally:
                self._sending.discard(target)
        metrics.SIGNALS.labels(controller.name, "sent").inc()
        self._outage.end()
        return True

    async def _rest(self) -> None:
        """Hold a key's next signal back: briefly, or for long while no worker takes the earlier ones."""
        sent_at = time.monotonic()
        await asyncio.sleep(self._interval)
        while (age := await self._backlog.age()) > _WORKERS_AWAY_AFTER:
            # Half the age, since both grow while we wait.
            if time.monotonic() - sent_at > min(age / 2, _LONGEST_INTERVAL):
                return
            await asyncio.sleep(1)

    def _note_failure(self, target: _Target, error: str) -> None:
        metrics.SIGNALS.labels(target[0].name, "failed").inc()
        if self._outage.note(error):
            log.warning(
                "could not signal Temporal, retrying", controller=target[0].name, key=target[1], error=error
            )
