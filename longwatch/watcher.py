"""The watcher: events -> keys -> signals. It only reads the cluster, and any number can run at once."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta

import structlog
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch import metrics
from longwatch.declaration import Controller, check_together
from longwatch.kube import Kube
from longwatch.signals import open_keys, signal_with_start
from longwatch.text import explain
from longwatch.watching.backlog import Backlog
from longwatch.watching.feeds import share_feeds
from longwatch.watching.routes import Routes
from longwatch.watching.wakeups import Wakeups
from longwatch.wire import RECONCILE, Cause, Wake, encode

DEFAULT_RESYNC = timedelta(hours=10)
_LISTING_RETRY_DELAY = 5.0

log = structlog.get_logger()


class Watcher:
    def __init__(
        self,
        controllers: Sequence[Controller],
        kube: Kube,
        client: Client,
        instance: str,
        resync: timedelta = DEFAULT_RESYNC,
    ) -> None:
        check_together(controllers)
        self._kube, self._client, self._instance, self._resync = kube, client, instance, resync
        self._wakeups = Wakeups(self._signal, Backlog(client, instance).age)
        self._controllers = [Routes(controller, kube.namespaces, self._wakeups) for controller in controllers]
        routes = [route for controller in self._controllers for route in controller.routes]
        self._feeds = share_feeds(routes, kube.namespaces, self._review)
        self._came_alive = {routes: asyncio.Event() for routes in self._controllers}
        self._missing: dict[Routes, list[str]] = {}
        for controller in controllers:
            metrics.export_watcher_zeros(controller.name)

    async def run(self) -> None:
        """Run until cancelled. Wake-ups still waiting then are made up for by the next start's sweep."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._wakeups.run())
            for feed in self._feeds:
                tasks.create_task(feed.run(self._kube))
            for routes in self._controllers:
                tasks.create_task(self._keep_sweeping(routes))

    def problems(self) -> list[str]:
        """Why the watcher is not ready. Empty once every first list is in, while all is alive."""
        problems = [*(feed.problem() for feed in self._feeds), self._wakeups.problem()]
        return [problem for problem in problems if problem]

    async def _signal(self, controller: Controller, key: str, wake: Wake) -> None:
        cluster = await self._kube.cluster_uid()
        await signal_with_start(
            self._client, self._instance, controller, key, RECONCILE, encode(wake), cluster
        )

    def _review(self) -> None:
        """After a list, start the controllers that now have all they need, and idle those that lost a CRD."""
        for routes in self._controllers:
            used = [
                (feed, route) for feed in self._feeds for route in feed.routes if route.siblings is routes
            ]
            missing = sorted(
                {feed.source.kind.name for feed, route in used if feed.absent and not route.watch.optional}
            )
            live = not missing and all(feed.listed for feed, _ in used)
            name = routes.controller.name
            if missing and missing != self._missing.get(routes):
                log.warning("controller is idle until its CRDs are installed", controller=name, kinds=missing)
            if live and not routes.live:
                log.info("watching", controller=name)
                self._came_alive[routes].set()
            routes.live, self._missing[routes] = live, missing

    async def _keep_sweeping(self, routes: Routes) -> None:
        came_alive = self._came_alive[routes]
        period = min(self._resync, routes.controller.resync or self._resync)
        while True:
            try:
                async with asyncio.timeout(period.total_seconds()):
                    await came_alive.wait()
            except TimeoutError:
                pass
            cause = Cause("start" if came_alive.is_set() else "resync")
            came_alive.clear()
            if routes.live:
                await self._sweep(routes, cause)

    async def _sweep(self, routes: Routes, cause: Cause) -> None:
        """Wake every key in the cluster, and every open workflow, whose object may have gone unseen."""
        controller, woken = routes.controller, set()
        async for key in routes.every_key():
            woken.add(key)
            self._wakeups.sweep(controller, key, cause)
        while not controller.sentinel:
            try:
                async for _, listing in open_keys(self._client, self._instance, controller.name):
                    # A shortened id with no memo to tell its key.
                    if listing.key not in woken and "%" not in listing.key:
                        woken.add(listing.key)
                        self._wakeups.sweep(controller, listing.key, cause)
                return
            except RPCError as error:
                log.warning(
                    "could not list workflows, retrying", controller=controller.name, error=explain(error)
                )
                await asyncio.sleep(_LISTING_RETRY_DELAY)


if __name__ == "__main__":
    from longwatch.cli import run_as_module

    run_as_module("watcher")
