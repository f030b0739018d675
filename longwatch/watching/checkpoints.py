"""Lets a watcher that restarts wake only the keys that need it.

A checkpoint holds a digest of each key whose wake-ups had all reached Temporal at one moment. The key's
workflow serves those whether or not a watcher runs. So if the digest is the same at the next start, the key
has missed nothing, unless it had a pass in between: that pass may have read a state that came and went.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import structlog
from temporalio.client import Client

from longwatch.client.backlog import Backlog
from longwatch.client.checkpoints import read_checkpoint, write_checkpoint
from longwatch.client.visibility import open_keys
from longwatch.core.text import explain
from longwatch.core.wire import Checkpoint, Listing
from longwatch.watching.digests import code_digest, key_digests, pack, unpack
from longwatch.watching.routes import Routes

# So few keys are woken in under a second, so a checkpoint would save nothing.
FEWEST_KEYS = 20
# This many digests fill half of the largest payload that Temporal takes. Any further keys are left out.
_MOST_KEYS = 90_000
# Seconds by which a watch may lag behind a pass's reads, and Temporal's listings behind a pass.
WATCH_LAG, LISTING_LAG = 2.0, 5.0
_QUIET_FOR = 3.0
_INTERVAL_WHILE_BUSY = 300.0
_TIME_AT_SHUTDOWN = 5.0

log = structlog.get_logger()


@dataclass(frozen=True)
class Gap:
    """The time, in seconds since the epoch, in which no watcher is known to have run."""

    since: float
    until: float

    def spared(self, listing: Listing | None) -> bool:
        """Whether the key is idle, and its last pass lay wholly before the gap or wholly after it."""
        if not (listing and listing.state == "idle" and listing.last_pass and listing.last_pass_ended):
            return False
        return listing.last_pass_ended < self.since - WATCH_LAG or listing.last_pass > self.until + WATCH_LAG


class Checkpoints:
    """One controller's. `is_current` says whether every wake-up that is due has been handed to `Wakeups`."""

    def __init__(
        self, routes: Routes, client: Client, instance: str, is_current: Callable[[], Awaitable[bool]]
    ) -> None:
        self._routes, self._client, self._instance, self._is_current = routes, client, instance, is_current
        self._name, self._code = routes.controller.name, code_digest(routes)
        self._keys, self._started_at = 0, time.time()
        # Signals since the last checkpoint, which is about how many keys a crash would wake for nothing.
        self._signals, self._last_signalled = 0, ""

    async def catch_up(self, wake: Callable[[str], None]) -> float | None:
        """Wake the keys that may have missed something, and return when the stalest other key had a pass.

        Returns None if every key must be woken. Those known to have changed are then first in line.
        """
        try:
            return await self._catch_up(wake)
        except Exception as error:
            log.warning("could not use the checkpoint", controller=self._name, error=explain(error))
            return None

    async def _catch_up(self, wake: Callable[[str], None]) -> float | None:
        started_at = time.time()
        if not (checkpoint := await read_checkpoint(self._client, self._instance, self._name)):
            return None
        digests, known = await key_digests(self._routes), unpack(checkpoint.digests)
        unchanged = {key for key, digest in digests.items() if digest in known}
        self._keys, gap = len(digests), Gap(checkpoint.at, started_at)
        for key in digests.keys() - unchanged:
            wake(key)
        if checkpoint.code != self._code:
            log.info("the code or the settings have changed, so every key is woken", controller=self._name)
            # Passes of this code follow, so a return to the other code must not trust its checkpoint either.
            void = replace(checkpoint, at=self._started_at, code="")
            await write_checkpoint(self._client, self._instance, self._name, void)
            return None
        listings = await self._listings()
        for key in listings.keys() - digests.keys():
            wake(key)
        for is_second_look in (False, True):
            if is_second_look:
                await asyncio.sleep(LISTING_LAG)
                listings = await self._listings()
            for key in [key for key in unchanged if not gap.spared(listings.get(key))]:
                unchanged.remove(key)
                wake(key)
        log.info("caught up from the checkpoint", controller=self._name, keys_left_alone=len(unchanged))
        return min((listings[key].last_pass or 0 for key in unchanged), default=started_at)

    async def _listings(self) -> dict[str, Listing]:
        listed = open_keys(self._client, self._instance, self._name)
        return {listing.key: listing async for _, listing in listed if "%" not in listing.key}

    def note_signal(self, key: str) -> None:
        self._signals, self._last_signalled = self._signals + 1, key

    async def run(self) -> None:
        """Save a checkpoint when passes cease, if without it a twentieth of the keys would be woken."""
        backlog, saved_at = Backlog(self._client, self._instance), time.monotonic()
        while True:
            signals = self._signals
            if signals < max(FEWEST_KEYS, self._keys // 20):
                await asyncio.sleep(1)
                continue
            is_served = not await backlog.has_unfinished_task(self._name, self._last_signalled)
            await asyncio.sleep(_QUIET_FOR)
            is_quiet = is_served and signals == self._signals
            if is_quiet or time.monotonic() - saved_at > _INTERVAL_WHILE_BUSY:
                began = time.monotonic()
                # While passes go on, the count stays, so that another checkpoint follows them.
                if await self._save(time.time()) and is_quiet:
                    self._signals -= signals
                saved_at = time.monotonic()
                # The digests of a large cluster take seconds, so this bounds their share of the CPU.
                await asyncio.sleep(min(20 * (saved_at - began), _INTERVAL_WHILE_BUSY))

    async def save_at_shutdown(self, watched_until: float) -> None:
        if self._signals:
            try:
                await asyncio.wait_for(self._save(watched_until), _TIME_AT_SHUTDOWN)
            except TimeoutError:
                log.warning("could not save a checkpoint", controller=self._name, error="it took too long")

    async def _is_superseded(self) -> bool:
        """Whether a watcher with other code has started since this one, as in a rolling update."""
        # A checkpoint that cannot be read is best replaced.
        with suppress(Exception):
            if latest := await read_checkpoint(self._client, self._instance, self._name):
                return latest.code != self._code and latest.at > self._started_at
        return False

    async def _save(self, at: float) -> bool:
        """Never raises, since the worst that follows is that the next start wakes more keys."""
        routes = self._routes
        try:
            digests = await key_digests(routes)
            self._keys = len(digests)
            if len(digests) <= FEWEST_KEYS or await self._is_superseded():
                return True
            if not await self._is_current():
                return False
            unsent = routes.wakeups.unsent(routes.controller)
            sent = islice((digest for key, digest in digests.items() if key not in unsent), _MOST_KEYS)
            checkpoint = Checkpoint(at, self._code, pack(sent))
            await write_checkpoint(self._client, self._instance, self._name, checkpoint)
        except Exception as error:
            log.warning("could not save a checkpoint", controller=self._name, error=explain(error))
            return False
        log.info("saved a checkpoint", controller=self._name, keys=len(digests.keys() - unsent))
        return True
