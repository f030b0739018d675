"""Wakes every key of a controller: at the start, after a relist or a loss of workflows, and at a resync."""

import asyncio
from contextlib import suppress
from datetime import timedelta

import structlog
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.client.visibility import executions_with_prefix, open_keys
from longwatch.core.text import explain
from longwatch.core.wire.keys import Cause
from longwatch.kube.backoff import Backoff
from longwatch.watching.outage import repeat
from longwatch.watching.routes import Routes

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

    def request(self, cause: Cause) -> None:
        self._causes[cause], self.is_idle = None, False
        self._requested.set()

    async def run(self) -> None:
        while await self._requested.wait():
            causes, self._causes = list(self._causes), {}
            self._requested.clear()
            await self._sweep(causes)
            self.is_idle = not self._causes

    async def request_resyncs(self) -> None:
        while True:
            await asyncio.sleep(self.resync.total_seconds())
            if self.routes.live:
                self.request(Cause("resync"))

    async def _sweep(self, causes: list[Cause]) -> None:
        """Wake every key in the cluster. Wake every open workflow too, and first, since its object is gone.

        A controller that is idle gets no new workflows, so only its open ones are woken.
        """
        controller, woken, backoff = self.routes.controller, set(), Backoff(1, 60)

        def wake(key: str, *, first: bool = False) -> None:
            if key not in woken:
                woken.add(key)
                self.routes.wakeups.sweep(controller, key, causes, first=first)

        for key in await self.routes.every_key() if self.routes.live else ():
            wake(key)
        while controller.sentinel not in woken:
            try:
                async for _, listing in open_keys(self._client, self._instance, controller.name):
                    # A "%" marks a shortened id whose memo, which has the whole key, could not be read.
                    if "%" not in listing.key:
                        wake(listing.key, first=True)
                return
            except RPCError as error:
                log.warning(
                    "could not list workflows, retrying", controller=controller.name, error=explain(error)
                )
            with suppress(TimeoutError):
                await asyncio.wait_for(self._requested.wait(), backoff.next())
                # Another sweep is due. It lists the workflows too, and must not wait for this one.
                return


async def end_checkpoints(client: Client, instance: str) -> None:
    """End the workflows in which 0.2.0 kept checkpoints. It looks again daily, and runs until cancelled."""

    async def end() -> None:
        queue = f"{instance}~checkpoints"
        async for run in executions_with_prefix(client, queue, queue, "ExecutionStatus = 'Running'"):
            await client.get_workflow_handle(run.id).terminate(
                reason="Longwatch keeps no checkpoints any more"
            )

    await repeat(end, 86400, "old checkpoints", at_once=True)
