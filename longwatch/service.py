"""The long-running process behind `longwatch run`, `watcher` and `worker`."""

import asyncio
import gc
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import timedelta

import structlog
from temporalio.client import Client
from temporalio.worker import Worker

from longwatch.connections import (
    ClusterChoice,
    Misconfigured,
    NotUp,
    check_cluster,
    check_temporal,
    connect_cluster,
    connect_temporal,
    until_up,
)
from longwatch.declaration import Controller
from longwatch.endpoints import BindAddress, Endpoints
from longwatch.logs import sdk_logging
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.worker import WORKER_OPTIONS, LongwatchPlugin

# Under the chart's probe timeout, so that the answer names the cause.
_TEMPORAL_PATIENCE = timedelta(seconds=3)

log = structlog.get_logger()


@dataclass(frozen=True)
class ServiceOptions:
    controllers: Sequence[Controller]
    watcher: bool = True
    worker: bool = True
    instance: str = "longwatch"
    cluster: ClusterChoice = field(default_factory=ClusterChoice)
    resync: timedelta = DEFAULT_RESYNC
    max_concurrent_activities: int = 100
    health_probe_address: BindAddress | None = None
    metrics_address: BindAddress | None = None


class Service:
    def __init__(self, options: ServiceOptions) -> None:
        self._options = options
        self._starting: str | None = "starting"
        self._watcher: Watcher | None = None
        self._client: Client | None = None

    def problems(self) -> list[str]:
        """Why the process is not ready. Empty when it is."""
        if self._starting:
            return [self._starting]
        return self._watcher.problems() if self._watcher else []

    async def diagnose(self) -> list[str]:
        """`problems`, and whether Temporal answers now: a worker, or an idle watcher, would not notice."""
        try:
            if self._client:
                await check_temporal(self._client, _TEMPORAL_PATIENCE)
        except (NotUp, Misconfigured) as error:
            return [*self.problems(), str(error)]
        return self.problems()

    async def run(self) -> None:
        """Serve until cancelled, then let the steps under way finish."""
        try:
            await self._serve()
        except ExceptionGroup:
            # The SDK's worker gives up once its credentials are revoked. That is to end in one line too.
            if self._client:
                with suppress(NotUp):
                    await check_temporal(self._client, _TEMPORAL_PATIENCE)
            raise

    async def _serve(self) -> None:
        options = self._options
        async with AsyncExitStack() as stack:
            endpoints = Endpoints(options.health_probe_address, options.metrics_address, self.diagnose)
            await stack.enter_async_context(endpoints.serving())
            kube = await stack.enter_async_context(await connect_cluster(options.cluster))
            await until_up(lambda: check_cluster(kube), self._note_waiting)
            runtime = endpoints.sdk_runtime(sdk_logging())
            client = await until_up(lambda: connect_temporal(runtime), self._note_waiting)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            if options.worker:
                tasks.create_task(self._worker(client).run())
            if options.watcher:
                self._watcher = Watcher(options.controllers, kube, client, options.instance, options.resync)
                tasks.create_task(self._watcher.run())
            self._starting, self._client = None, client
            _collect_garbage_less()
            log.info(
                "started",
                instance=options.instance,
                controllers=[controller.name for controller in options.controllers],
                cluster=kube.server,
                temporal=client.service_client.config.target_host,
            )
            while self.problems():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            log.info("ready")

    def _note_waiting(self, reason: str) -> None:
        self._starting = reason

    def _worker(self, client: Client) -> Worker:
        options, cluster = self._options, self._options.cluster
        plugin = LongwatchPlugin(
            options.controllers,
            watcher=False,
            kubeconfig=cluster.kubeconfig,
            context=cluster.context,
            namespaces=cluster.namespaces,
        )
        return Worker(
            client,
            task_queue=options.instance,
            plugins=[plugin],
            max_concurrent_activities=options.max_concurrent_activities,
            max_concurrent_local_activities=options.max_concurrent_activities,
            **WORKER_OPTIONS,
        )


def _collect_garbage_less() -> None:
    """Parsed JSON is many objects with no cycles, and the default collector would scan them over and over."""
    gc.freeze()
    gc.set_threshold(50_000)
