"""Wakes every key of a controller: after a relist or a loss of workflows, and at each resync.

So does a watcher's start, unless a checkpoint shows which keys need it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

import structlog
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.client.visibility import open_keys
from longwatch.core.text import explain
from longwatch.core.wire import Cause
from longwatch.kube.backoff import Backoff
from longwatch.watching.routes import Routes

# See `Checkpoints.catch_up`.
CatchUp = Callable[[Callable[[str], None]], Awaitable[float | None]]
START = Cause("start")

log = structlog.get_logger()


class Sweeper:
    """`resync` is the longest that a key may go without a pass."""

    def __init__(self, routes: Routes, client: Client, instance: str, resync: timedelta) -> None:
        self.routes, self._client, self._instance, self.resync = routes, client, instance, resync
        self._causes: dict[Cause, None] = {}
        self._requested = asyncio.Event()
        # Whether every sweep that was asked for has handed its keys to `Wakeups`.
        self.is_idle = True
        self._first_resync_at: float | None = None

    def request(self, cause: Cause) -> None:
        self._causes[cause], self.is_idle = None, False
        self._requested.set()

    async def run(self, catch_up: CatchUp | None) -> None:
        while True:
            try:
                async with asyncio.timeout(self._first_resync_at and self._first_resync_at - time.time()):
                    await self._requested.wait()
            except TimeoutError:
                self.request(Cause("resync"))
            causes, self._causes, self._first_resync_at = list(self._causes), {}, None
            self._requested.clear()
            await self._sweep(causes, catch_up if causes == [START] else None)
            catch_up, self.is_idle = None, not self._causes

    async def request_resyncs(self) -> None:
        while True:
            await asyncio.sleep(self.resync.total_seconds())
            if self.routes.live:
                self.request(Cause("resync"))

    async def _sweep(self, causes: list[Cause], catch_up: CatchUp | None) -> None:
        """Wake every key in the cluster. Wake every open workflow too, since its object may be gone.

        A controller that is idle gets no new workflows, so only its open ones are woken.
        """
        controller, woken, backoff = self.routes.controller, set(), Backoff(1, 60)

        def wake(key: str) -> None:
            if key not in woken:
                woken.add(key)
                self.routes.wakeups.sweep(controller, key, causes)

        if catch_up and (oldest_pass := await catch_up(wake)) is not None:
            # Otherwise a watcher that restarts often enough would never reach a resync.
            self._first_resync_at = oldest_pass + self.resync.total_seconds()
            return
        if self.routes.live:
            async for key in self.routes.every_key():
                wake(key)
        while controller.sentinel not in woken:
            try:
                async for _, listing in open_keys(self._client, self._instance, controller.name):
                    # A "%" marks a shortened id whose memo, which has the whole key, could not be read.
                    if "%" not in listing.key:
                        wake(listing.key)
                return
            except RPCError as error:
                log.warning(
                    "could not list workflows, retrying", controller=controller.name, error=explain(error)
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._requested.wait(), backoff.next())
                # Another sweep is due. It lists the workflows too, and must not wait for this one.
                return
