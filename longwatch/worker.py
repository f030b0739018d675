"""The plugin that adds controllers to a Temporal worker."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import structlog
from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from longwatch import metrics
from longwatch.activities.registration import activities_of
from longwatch.activities.steps import StepRunner
from longwatch.declaration import Controller, check_installed, check_together
from longwatch.keys import check_instance
from longwatch.kube import Kube
from longwatch.signals import signal_with_start, workflow_class
from longwatch.text import explain
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.wire import RECONCILE, Cause, Wake, encode

# What `longwatch worker` passes to Temporal's Worker. docs/plugin.md gives the reasons.
WORKER_OPTIONS: dict[str, Any] = {
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
    "graceful_shutdown_timeout": timedelta(seconds=20),
    "max_concurrent_workflow_tasks": 64,
    "max_cached_workflows": 5000,
}

log = structlog.get_logger()


class LongwatchPlugin(SimplePlugin):
    """Adds controllers to a Temporal worker: `Worker(client, task_queue=..., plugins=[plugin])`.

    The worker's task queue is the instance name, and every worker on it must carry the same controllers.
    The worker's own workflows, activities, data converter and codec are left as they are. On a `Replayer`
    it registers the workflows and touches no cluster.

    Args:
        controllers: The controllers to run.
        watcher: Also run the watcher, for as long as the worker runs. Several at once are harmless.
        kubeconfig: The file to read. By default the cluster is found as kubectl finds it.
        context: The kubeconfig context, by default the current one.
        namespaces: Read and write namespaced objects only in these. By default in all.
        resync: How often the watcher wakes every key.
    """

    def __init__(
        self,
        controllers: Sequence[Controller],
        *,
        watcher: bool = True,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        namespaces: Sequence[str] = (),
        resync: timedelta = DEFAULT_RESYNC,
    ) -> None:
        check_together(controllers)
        self._controllers, self._with_watcher, self._resync = list(controllers), watcher, resync
        self._connect = partial(Kube.connect, kubeconfig, context=context, namespaces=namespaces)
        self._runners: dict[str, StepRunner] = {}
        super().__init__(
            "longwatch",
            workflows=list(dict.fromkeys(workflow_class(controller) for controller in controllers)),
            activities=[
                a for controller in controllers for a in activities_of(controller, self._runners.__getitem__)
            ],
            workflow_runner=_pass_through,
        )

    # Not `run_context`, which would also wrap a Replayer.
    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        """Connect to the cluster for as long as the worker runs. Temporal calls this."""
        instance = worker.task_queue
        check_instance(instance)
        for controller in self._controllers:
            check_installed(controller)
            metrics.export_worker_zeros(controller.name)
        async with await self._connect() as kube:
            runner = self._runners[instance] = StepRunner(
                kube, wake=partial(_wake, worker.client, instance, kube)
            )
            companions = [asyncio.create_task(runner.freezes.run())]
            if self._with_watcher:
                watcher = Watcher(self._controllers, kube, worker.client, instance, self._resync)
                companions.append(asyncio.create_task(watcher.run()))
            await _run_beside(worker, next(worker), companions)


async def _run_beside(worker: Worker, work: Awaitable[None], companions: list[asyncio.Task[None]]) -> None:
    """A worker whose watcher has died would look healthy and do nothing, so it stops too."""

    async def stop_on_failure() -> None:
        await asyncio.wait(companions, return_when=asyncio.FIRST_COMPLETED)
        await worker.shutdown()

    supervisor = asyncio.create_task(stop_on_failure())
    try:
        await work
    finally:
        for task in (supervisor, *companions):
            task.cancel()
        endings = await asyncio.gather(supervisor, *companions, return_exceptions=True)
    for ending in endings:
        if isinstance(ending, Exception):
            raise ending


async def _wake(client: Client, instance: str, kube: Kube, controller: Controller, key: str) -> None:
    wake = encode(Wake([Cause("event", "a write may have landed late")]))
    try:
        await signal_with_start(client, instance, controller, key, RECONCILE, wake, await kube.cluster_uid())
    except RPCError as error:
        log.warning("could not ask for a pass after an interrupted write", error=explain(error))


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("longwatch", "structlog", "pydantic_core", "annotated_types")
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*modules))


if __name__ == "__main__":
    from longwatch.cli import run_as_module

    run_as_module("worker")
