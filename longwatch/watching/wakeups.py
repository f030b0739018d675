"""Merges wake-ups per key and sends them as signals. Memory grows with keys, never with events."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import structlog

from longwatch.client.backlog import Backlog
from longwatch.client.signals import FirstWake
from longwatch.core.declaration import Controller
from longwatch.core.pass_summary import merge_causes
from longwatch.core.text import explain
from longwatch.core.wire.keys import Cause, Wake
from longwatch.kube.backoff import Backoff
from longwatch.process import metrics
from longwatch.process.tasks import cancel_all, report_end, supervise
from longwatch.watching.outage import Outage

_Target: TypeAlias = tuple[Controller, str]

_CONCURRENT_SIGNALS = 16
_SIGNAL_INTERVAL = 0.5
# A run accepts 10,000 signals, and only a worker can continue it as new. So once the backlog is this many
# seconds old, a key's signals are spaced by the backlog's age, up to the longest interval.
_WORKERS_AWAY_AFTER = 3.0
_LONGEST_INTERVAL = 300.0
# Keys a second that sweeps wake: at most, while the workers are busy, and while tasks queue up in Temporal.
_FASTEST_SWEEP, _BUSY_SWEEP, _SLOWEST_SWEEP = 25, 5, 1
_SWEEP_BATCH = 5

log = structlog.get_logger()
trace = logging.getLogger(__name__)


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
        self._dead_senders: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        self._sending: set[_Target] = set()
        self._slots = asyncio.Semaphore(_CONCURRENT_SIGNALS)
        self._swept: dict[Controller, OrderedDict[str, list[Cause]]] = {}
        self._sweep_wanted = asyncio.Event()
        self._outage = Outage()

    def wake(self, controller: Controller, key: str, cause: Cause, is_first: bool = False) -> None:
        """Signal the key now, or with its next signal if it has just had one."""
        swept = self._swept[controller].pop(key, []) if controller in self._swept else []
        self._enqueue((controller, key), (FirstWake if is_first else Wake)([*swept, cause], time.time()))

    def sweep(self, controller: Controller, key: str, causes: list[Cause], *, first: bool = False) -> None:
        """Signal the key when its turn comes, at a pace that does not delay fresh events."""
        keys = self._swept.setdefault(controller, OrderedDict())
        keys[key] = list(dict.fromkeys([*keys.get(key, ()), *causes]))
        if first:
            keys.move_to_end(key, last=False)
        self._sweep_wanted.set()

    def problem(self) -> str | None:
        return f"signals to Temporal are failing: {self._outage.error}" if self._outage.is_lasting() else None

    async def run(self) -> None:
        """Run until cancelled, which drops the signals that are waiting. Raises if a sending task dies."""
        try:
            await supervise({"the pacing of sweeps": self._pace_sweeps(), "signals": self._watch_senders()})
        finally:
            await cancel_all(list(self._senders.values()))

    async def _watch_senders(self) -> None:
        raise report_end(await self._dead_senders.get())

    async def _pace_sweeps(self) -> None:
        """Stay at most two batches ahead of the workers, because a fresh event waits behind those keys."""
        while await self._sweep_wanted.wait():
            self._sweep_wanted.clear()
            previous = None
            while latest := await self._release_batch():
                if previous and self._swept:
                    await self._wait_until_served(previous)
                previous = latest

    async def _release_batch(self) -> _Target | None:
        """Wake a batch of swept keys and return the last. Controllers take turns, so none holds up others."""
        released: list[_Target] = []
        while self._swept and len(released) < _SWEEP_BATCH:
            controller = next(iter(self._swept))
            if keys := self._swept.pop(controller):
                key, causes = keys.popitem(last=False)
                if keys:
                    self._swept[controller] = keys
                released.append((controller, key))
                self._enqueue(released[-1], Wake(causes, None))
                await asyncio.sleep(1 / _FASTEST_SWEEP)
        return released[-1] if released else None

    async def _wait_until_served(self, target: _Target) -> None:
        """The backlog alone is not enough, since it leaves out the tasks that wait inside a busy worker."""
        (controller, key), began = target, time.monotonic()
        while (
            target in self._waiting
            or target in self._sending
            or await self._backlog.has_unfinished_task(controller.name, key)
        ):
            rate = _SLOWEST_SWEEP if await self._backlog.age() else _BUSY_SWEEP
            if time.monotonic() - began > _SWEEP_BATCH / rate:
                return
            await asyncio.sleep(0.1)

    def _enqueue(self, target: _Target, wake: Wake) -> None:
        _trace("wake-up", target, wake)
        self._merge(target, wake)
        if target not in self._senders:
            name = f"the sender of signals to {target[0].name} {target[1]}"
            self._senders[target] = sender = asyncio.create_task(self._serve(target), name=name)
            sender.add_done_callback(lambda _: self._check_sender(target, sender))

    def _merge(self, target: _Target, wake: Wake) -> None:
        earlier = self._waiting.get(target)
        if earlier:
            metrics.MERGED.labels(target[0].name).inc()
            seen_at = min(filter(None, (earlier.seen_at, wake.seen_at)), default=None)
            wake = Wake(merge_causes(earlier.causes, wake.causes), seen_at)
        else:
            metrics.WAITING.labels(target[0].name).inc()
        self._waiting[target] = wake

    def _check_sender(self, target: _Target, sender: asyncio.Task[None]) -> None:
        # A sender that finishes its work removes itself. One that is still listed would mute its key.
        if self._senders.get(target) is sender:
            self._dead_senders.put_nowait(sender)

    async def _serve(self, target: _Target) -> None:
        backoff = Backoff(_SIGNAL_INTERVAL, 5)
        while target in self._waiting:
            if await self._try_signal(target):
                backoff.reset()
                await self._wait_between_signals()
            else:
                await backoff.wait()
        del self._senders[target]

    async def _try_signal(self, target: _Target) -> bool:
        controller, key = target
        async with self._slots:
            # Taken only now, so that the signal includes the wake-ups that came during the wait for a slot.
            wake = self._waiting.pop(target)
            metrics.WAITING.labels(controller.name).dec()
            self._sending.add(target)
            try:
                await self._send(controller, key, wake)
            except Exception as error:
                self._merge(target, wake)
                self._note_failure(target, explain(error))
                # Keeping the slot for a moment limits the rate of attempts, however many keys are waiting.
                await asyncio.sleep(0.2)
                return False
            finally:
                self._sending.discard(target)
        _trace("signal sent", target, wake)
        metrics.SIGNALS.labels(controller.name, "sent").inc()
        self._outage.end()
        return True

    async def _wait_between_signals(self) -> None:
        """Hold back a key's next signal: briefly, or for longer while no worker takes the earlier ones."""
        sent_at = time.monotonic()
        await asyncio.sleep(self._interval)
        while (age := await self._backlog.age()) > _WORKERS_AWAY_AFTER:
            # The backlog ages as we wait, so this waits for as long as it was old at the last signal.
            if time.monotonic() - sent_at > min(age / 2, _LONGEST_INTERVAL):
                return
            await asyncio.sleep(1)

    def _note_failure(self, target: _Target, error: str) -> None:
        metrics.SIGNALS.labels(target[0].name, "failed").inc()
        if self._outage.note(error):
            log.warning(
                "could not signal Temporal, retrying", controller=target[0].name, key=target[1], error=error
            )


def _trace(message: str, target: _Target, wake: Wake) -> None:
    if trace.isEnabledFor(logging.DEBUG):
        causes = [f"{cause.kind}: {cause.reason}" if cause.reason else cause.kind for cause in wake.causes]
        trace.debug(message, extra={"controller": target[0].name, "key": target[1], "causes": causes})
