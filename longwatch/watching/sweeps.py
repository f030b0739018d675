"""Waking every key of a controller: after a start, after a relist, and at each resync."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import structlog
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.text import explain
from longwatch.visibility import open_keys
from longwatch.watching.routes import Routes
from longwatch.wire import Cause, CauseKind

_LONGEST_RETRY_DELAY = 60.0

log = structlog.get_logger()


class Sweeper:
    def __init__(self, routes: Routes, client: Client, instance: str, period: timedelta) -> None:
        self._routes, self._client, self._instance, self._period = routes, client, instance, period
        self._causes: dict[Cause, None] = {}
        self._requested = asyncio.Event()

    def request(self, kind: CauseKind) -> None:
        self._causes[Cause(kind)] = None
        self._requested.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._resync())
            while await self._requested.wait():
                causes, self._causes = list(self._causes), {}
                self._requested.clear()
                if self._routes.live:
                    await self._sweep(causes)

    async def _resync(self) -> None:
        while True:
            await asyncio.sleep(self._period.total_seconds())
            self.request("resync")

    async def _sweep(self, causes: list[Cause]) -> None:
        """Wake every key in the cluster, and every open workflow, whose object may have gone unseen."""
        controller, woken, delay = self._routes.controller, set(), 1.0

        def wake(key: str) -> None:
            if key not in woken:
                woken.add(key)
                self._routes.wakeups.sweep(controller, key, causes)

        async for key in self._routes.every_key():
            wake(key)
        while not controller.sentinel:
            try:
                async for _, listing in open_keys(self._client, self._instance, controller.name):
                    # Otherwise the id was shortened, and there is no memo to tell its key.
                    if "%" not in listing.key:
                        wake(listing.key)
                return
            except RPCError as error:
                log.warning(
                    "could not list workflows, retrying", controller=controller.name, error=explain(error)
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._requested.wait(), delay)
                # The next sweep lists them anyway, and must not wait for this one.
                return
            delay = min(delay * 2, _LONGEST_RETRY_DELAY)
