"""The watcher: events -> keys -> signals. It only reads the cluster, and any number can run at once."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta
from functools import partial

import structlog
from temporalio.client import Client

from longwatch import metrics
from longwatch.declaration import Controller, check_together
from longwatch.kube import Kube
from longwatch.signals import send_wake
from longwatch.watching.backlog import Backlog
from longwatch.watching.feeds import Feed, share_feeds
from longwatch.watching.routes import Routes
from longwatch.watching.sweeps import Sweeper
from longwatch.watching.wakeups import Wakeups

DEFAULT_RESYNC = timedelta(hours=10)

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
        self._kube = kube
        self._wakeups = Wakeups(partial(send_wake, client, instance, kube), Backlog(client, instance))
        self._controllers = [Routes(controller, kube.namespaces, self._wakeups) for controller in controllers]
        routes = [route for controller in self._controllers for route in controller.routes]
        self._feeds = share_feeds(routes, kube.namespaces, self._review)
        self._sweepers = {
            routes: Sweeper(routes, client, instance, min(resync, routes.controller.resync or resync))
            for routes in self._controllers
        }
        self._missing: dict[Routes, list[str]] = {}
        for controller in controllers:
            metrics.export_watcher_zeros(controller.name)

    async def run(self) -> None:
        """Run until cancelled. Wake-ups still waiting then are made up for by the next start's sweep."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._wakeups.run())
            for feed in self._feeds:
                tasks.create_task(feed.run(self._kube))
            for sweeper in self._sweepers.values():
                tasks.create_task(sweeper.run())

    def problems(self) -> list[str]:
        """Why the watcher is not ready. Empty once every first list is in, while all is alive."""
        problems = [*(feed.problem() for feed in self._feeds), self._wakeups.problem()]
        return [problem for problem in problems if problem]

    def _review(self, listed: Feed) -> None:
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
                self._sweepers[routes].request("start")
            elif live and any(feed is listed for feed, _ in used):
                # A pass may have read a state that came and went while the watch was broken.
                self._sweepers[routes].request("relist")
            routes.live, self._missing[routes] = live, missing


if __name__ == "__main__":
    from longwatch.cli import run_as_module

    run_as_module("watcher")
