"""The long-running process behind `longwatch run`, `watcher` and `worker`."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import timedelta

import structlog
from temporalio.client import Client, Plugin
from temporalio.worker import Worker

from longwatch.client.search_attributes import check_search_attributes, register_search_attributes
from longwatch.core.declaration import Controller
from longwatch.process.connections import (
    ClusterChoice,
    check_cluster,
    check_temporal,
    connect_cluster,
    connect_temporal,
    until_up,
)
from longwatch.process.embedded import EmbeddedTemporal
from longwatch.process.endpoints import BindAddress, Endpoints
from longwatch.process.errors import Misconfigured, NotUp
from longwatch.process.logs import sdk_logging
from longwatch.process.tasks import TaskEnded, supervise
from longwatch.process.versions import check_versions
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.worker import WORKER_OPTIONS, LongwatchPlugin

# Shorter than the chart's probe timeout, so that /readyz can still answer with the cause.
_TEMPORAL_TIMEOUT = timedelta(seconds=3)

log = structlog.get_logger()


@dataclass(frozen=True)
class ServiceOptions:
    controllers: Sequence[Controller]
    watcher: bool = True
    worker: bool = True
    instance: str = "longwatch"
    cluster: ClusterChoice = field(default_factory=ClusterChoice)
    state_namespace: str | None = None
    resync: timedelta = DEFAULT_RESYNC
    max_concurrent_activities: int = 100
    health_probe_address: BindAddress | None = None
    metrics_address: BindAddress | None = None
    temporal_plugins: Sequence[Plugin] = ()
    search_attributes: bool = False
    embedded: EmbeddedTemporal | None = None
    cluster_namespaces: Sequence[str] = ()
    provider_file: str | None = None


class Service:
    def __init__(self, options: ServiceOptions) -> None:
        self._options = options
        self._not_serving: str | None = "starting"
        self._watcher: Watcher | None = None
        self._client: Client | None = None

    def problems(self) -> list[str]:
        """Why the process is not ready. Empty when it is."""
        if self._not_serving:
            return [self._not_serving]
        if (embedded := self._options.embedded) and embedded.problem:
            return [embedded.problem]
        return self._watcher.problems() if self._watcher else []

    async def diagnose(self) -> list[str]:
        """`problems`, plus a call to Temporal, since an idle process would be slow to notice an outage."""
        problem = await self._temporal_problem()
        return [*self.problems(), *([str(problem)] if problem else [])]

    async def temporal_answers(self) -> bool:
        return not await self._temporal_problem()

    async def run(self) -> None:
        """Serve until cancelled, then let the steps under way finish. Raises if a background task dies."""
        try:
            await self._serve()
        except TaskEnded:
            # The SDK's worker gives up once its credentials are revoked. Report that cause, not a traceback.
            if isinstance(problem := await self._temporal_problem(), Misconfigured):
                raise problem from None
            raise

    async def _temporal_problem(self) -> NotUp | Misconfigured | None:
        try:
            if self._client:
                await check_temporal(self._client, _TEMPORAL_TIMEOUT)
        except (NotUp, Misconfigured) as error:
            return error
        return None

    async def _serve(self) -> None:
        options, embedded = self._options, self._options.embedded
        async with AsyncExitStack() as stack:
            if embedded:
                # First, so that a second process is told about the folder and not about a port in use.
                stack.enter_context(embedded.claimed())
            endpoints = Endpoints(options.health_probe_address, options.metrics_address, self.diagnose)
            await stack.enter_async_context(endpoints.serving())
            kube = await stack.enter_async_context(await connect_cluster(options.cluster))
            await until_up(lambda: check_cluster(kube), self._note_waiting)
            if embedded:
                self._note_waiting("the embedded Temporal is starting")
                await stack.enter_async_context(embedded.running())
            address = embedded.address if embedded else None
            runtime = endpoints.sdk_runtime(sdk_logging())
            client = await until_up(
                lambda: connect_temporal(runtime, options.temporal_plugins, address), self._note_waiting
            )
            await check_versions(kube, client, [controller.name for controller in options.controllers])
            if embedded and options.search_attributes:
                # The server's own flag registers them only in a namespace that it creates.
                await until_up(lambda: register_search_attributes(client), self._note_waiting)
            if options.worker and options.search_attributes:
                # The plugin checks too, but by then this process would have turned ready.
                await until_up(lambda: check_search_attributes(client), self._note_waiting)
            work = {"readiness": self._track_readiness()}
            if embedded:
                work["the embedded Temporal"] = embedded.watch()
                work["the check of the volume"] = embedded.watch_volume()
            hosts = None
            if options.worker:
                plugin = self._plugin()
                work["the worker"], hosts = self._worker(client, plugin).run(), plugin._hosts
            if options.watcher:
                self._watcher = Watcher(
                    options.controllers,
                    kube,
                    client,
                    options.instance,
                    options.resync,
                    hosts=hosts,
                )
                work["the watcher"] = self._watcher.run()
            self._not_serving, self._client = None, client
            log.info(
                "started",
                instance=options.instance,
                controllers=[controller.name for controller in options.controllers],
                cluster=kube.server,
                temporal=client.service_client.config.target_host,
            )
            await supervise(work)

    async def _track_readiness(self) -> None:
        """Log `ready` once, and turn unready when cancelled: at a shutdown, or when another task dies."""
        try:
            while self.problems():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            log.info("ready")
            await asyncio.Event().wait()
        finally:
            self._not_serving = "stopping"

    def _note_waiting(self, reason: str) -> None:
        self._not_serving = reason

    def _plugin(self) -> LongwatchPlugin:
        options, cluster = self._options, self._options.cluster
        return LongwatchPlugin(
            options.controllers,
            watcher=False,
            kubeconfig=cluster.kubeconfig,
            context=cluster.context,
            namespaces=cluster.namespaces,
            state_namespace=options.state_namespace,
            search_attributes=options.search_attributes,
            cluster_namespaces=options.cluster_namespaces,
            clusterprofile_provider_file=options.provider_file,
        )

    def _worker(self, client: Client, plugin: LongwatchPlugin) -> Worker:
        options = self._options
        return Worker(
            client,
            task_queue=options.instance,
            plugins=[plugin],
            max_concurrent_activities=options.max_concurrent_activities,
            max_concurrent_local_activities=options.max_concurrent_activities,
            **WORKER_OPTIONS,
        )
