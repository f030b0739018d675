"""The plugin that adds controllers to a Temporal worker."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from longwatch import metrics
from longwatch.activities.grace import GracePeriod
from longwatch.activities.registration import Host, activities_of
from longwatch.activities.steps import StepRunner
from longwatch.declaration import Controller, check_installed, check_together, workflow_class
from longwatch.keys import check_instance
from longwatch.kube import Kube
from longwatch.signals import send_wake
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.watching.backlog import Backlog
from longwatch.watching.wakeups import Wakeups

# What `longwatch worker` passes to Temporal's Worker. docs/plugin.md gives the reasons.
WORKER_OPTIONS: dict[str, Any] = {
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
    "graceful_shutdown_timeout": timedelta(seconds=20),
    "max_concurrent_workflow_tasks": 64,
    "max_cached_workflows": 5000,
}

# A step that blocks the event loop on every try would otherwise wake its own key without pause.
_REPAIR_INTERVAL = 60.0


class LongwatchPlugin(SimplePlugin):
    """Adds controllers to a Temporal worker: `Worker(client, task_queue=..., plugins=[plugin])`.

    The worker's task queue is the instance name, and every worker on it must carry the same controllers.
    The worker's own workflows, activities, data converter and codec are left as they are. On a `Replayer`
    it registers the workflows and touches no cluster.

    Args:
        controllers: The controllers to run.
        watcher: Also run the watcher, for as long as the worker runs. Several at once are safe,
            but each sends its own signals.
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
        if resync <= timedelta():
            raise ValueError("`resync` must be positive")
        self._controllers, self._with_watcher, self._resync = list(controllers), watcher, resync
        self._connect = partial(Kube.connect, kubeconfig, context=context, namespaces=namespaces)
        self._hosts: dict[str, Host] = {}
        super().__init__(
            "longwatch",
            workflows=list(dict.fromkeys(workflow_class(controller) for controller in controllers)),
            activities=[a for controller in controllers for a in activities_of(controller, self._hosts)],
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
            send = partial(send_wake, worker.client, instance, kube)
            repairs = Wakeups(send, Backlog(worker.client, instance), _REPAIR_INTERVAL)
            runner = StepRunner(kube, wake=repairs.wake)
            self._hosts[instance] = Host(runner, GracePeriod(worker.config()["graceful_shutdown_timeout"]))
            companions = [asyncio.create_task(runner.freezes.run()), asyncio.create_task(repairs.run())]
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


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("longwatch", "structlog", "pydantic_core", "annotated_types")
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*modules))


if __name__ == "__main__":
    from longwatch.cli import run_as_module

    run_as_module("worker")
