"""The watcher turns changes in the cluster into signals. It only reads, and any number can run at once."""

import asyncio
from collections.abc import Mapping, Sequence
from datetime import timedelta

import structlog
from temporalio.client import Client

from longwatch.activities.pass_step import Host
from longwatch.client.backlog import Backlog
from longwatch.client.signals import FirstWake, send_wake, start_eagerly
from longwatch.core.declaration import Controller, check_together
from longwatch.core.wire.keys import Cause, Wake
from longwatch.kube import Kube
from longwatch.process import metrics
from longwatch.process.tasks import supervise
from longwatch.watching.feeds import Feed, share_feeds
from longwatch.watching.gauges import StateGauges
from longwatch.watching.losses import LossDetector
from longwatch.watching.routes import Route, Routes
from longwatch.watching.stuck import StuckCheck
from longwatch.watching.sweeps import START, Sweeper, end_checkpoints
from longwatch.watching.wakeups import Wakeups

DEFAULT_RESYNC = timedelta(hours=10)

log = structlog.get_logger()


class Watcher:
    """`hosts` are those of a plugin whose worker runs on the same client, by instance."""

    def __init__(
        self,
        controllers: Sequence[Controller],
        kube: Kube,
        client: Client,
        instance: str,
        resync: timedelta = DEFAULT_RESYNC,
        *,
        hosts: Mapping[str, Host] | None = None,
    ) -> None:
        check_together(controllers)
        self._kube, self._client, self._instance, self._resync = kube, client, instance, resync
        # An interceptor may trace each pass from its signal, and an eager start has none.
        is_intercepted = client.config(active_config=True)["interceptors"]
        self._hosts = {} if hosts is None or is_intercepted else hosts
        self._wakeups = Wakeups(self._send, Backlog(client, instance))
        self._sweepers = [
            Sweeper(
                Routes(controller, kube.namespaces, self._wakeups),
                client,
                instance,
                min(resync, controller.resync or resync),
            )
            for controller in controllers
        ]
        routes = [route for sweeper in self._sweepers for route in sweeper.routes.routes]
        self._feeds = share_feeds(routes, kube.namespaces, self._after_list)
        self._losses = LossDetector(client, instance, self._sweepers)
        self._stuck = StuckCheck(client, instance)
        self._gauges = StateGauges(client, instance, controllers, self._stuck.works)
        self._missing: dict[Routes, list[str]] = {}
        self._stopped = False
        for controller in controllers:
            metrics.export_watcher_zeros(controller.name)

    async def run(self) -> None:
        """Run until cancelled, and raise if any of its tasks dies.

        Wake-ups that are still waiting then are dropped, and the next start wakes those keys.
        """
        work = {"wake-ups": self._wakeups.run(), "resyncs": self._relist_at_each_resync()}
        work["the checks for lost workflows"] = self._losses.run()
        work["the end of old checkpoints"] = end_checkpoints(self._client, self._instance)
        work["the check for stuck workflows"] = self._stuck.run()
        work["the count of keys and operations"] = self._gauges.run()
        for number, feed in enumerate(self._feeds, 1):
            work[f"watch {number}, on {feed.source}"] = feed.run(self._kube)
        for sweeper in self._sweepers:
            controller = sweeper.routes.controller
            work[f"the sweeps of {controller.name}"] = sweeper.run()
            if sweeper.resync < self._resync:
                work[f"the resyncs of {controller.name}"] = sweeper.request_resyncs()
        try:
            await supervise(work)
        finally:
            self._stopped = True

    def problems(self) -> list[str]:
        """Why the watcher is not ready. Empty while every watch has listed and works, and signals arrive."""
        if self._stopped:
            return ["the watcher has stopped"]
        problems = [*(feed.problem() for feed in self._feeds), self._wakeups.problem()]
        return [problem for problem in problems if problem]

    def is_sweeping(self) -> bool:
        """Whether a sweep has yet to choose its keys."""
        return not all(sweeper.is_idle for sweeper in self._sweepers)

    async def _send(self, controller: Controller, key: str, wake: Wake) -> None:
        arguments = (self._client, self._instance, self._kube, controller, key, wake)
        is_new = isinstance(wake, FirstWake) and not controller.wait_first
        host = self._hosts.get(self._instance) if is_new else None
        if not (host and await host.head_starts.beside(start_eagerly(*arguments), controller, key)):
            await send_wake(*arguments)
        self._losses.note_signal(controller.name, key)

    def _routes_of(self, sweeper: Sweeper) -> list[tuple[Feed, Route]]:
        return [(feed, one) for feed in self._feeds for one in feed.routes if one.siblings is sweeper.routes]

    async def _relist_at_each_resync(self) -> None:
        while True:
            await asyncio.sleep(self._resync.total_seconds())
            for feed in self._feeds:
                feed.resync()

    def _after_list(self, listed: Feed, for_resync: bool) -> None:
        """Start, sweep or idle each controller that uses the feed."""
        for sweeper in self._sweepers:
            routes, name = sweeper.routes, sweeper.routes.controller.name
            used = self._routes_of(sweeper)
            if not any(feed is listed for feed, _ in used):
                continue
            missing = _missing_kinds(used)
            metrics.CRDS_MISSING.labels(name).set(len(missing))
            live = not missing and all(feed.listed for feed, _ in used)
            if missing and missing != self._missing.get(routes):
                log.warning("controller is idle until its CRDs are installed", controller=name, kinds=missing)
                # One more pass lets each open workflow end, or show that it is stalled.
                sweeper.request(Cause("relist", f"the CRD of {', '.join(missing)} is missing"))
            elif live and not routes.live:
                log.info("watching", controller=name)
                sweeper.request(START)
            elif live and not for_resync:
                # A pass may have read a state that came and went while the watch was broken.
                sweeper.request(Cause("relist"))
            elif live and not any(feed.resyncing for feed, _ in used):
                sweeper.request(Cause("resync"))
            routes.live, self._missing[routes] = live, missing


def _missing_kinds(used: list[tuple[Feed, Route]]) -> list[str]:
    """The names of the kinds that a controller needs and that the cluster does not serve."""
    possible = {feed.source.kind for feed, _ in used if not feed.absent}
    absent = [route.watch for feed, route in used if feed.absent]
    return sorted({w.kind.name for w in absent if not w.optional and w.alternative not in possible})


if __name__ == "__main__":
    from longwatch.cli import run_as_module

    run_as_module("watcher")
