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

from longwatch.activities.head_starts import HeadStarts
from longwatch.activities.long_steps import LongSteps
from longwatch.activities.registration import Host, activities_of
from longwatch.activities.steps import StepRunner
from longwatch.client.backlog import Backlog
from longwatch.client.operations_worker import operations_worker, run_together
from longwatch.client.search_attributes import check_search_attributes
from longwatch.client.signals import send_wake
from longwatch.client.suspensions import SuspensionGate
from longwatch.core.declaration import Controller, check_installed, check_together
from longwatch.core.keys import check_instance
from longwatch.kube import Kube
from longwatch.process import metrics
from longwatch.process.connections import until_up
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.watching.wakeups import Wakeups
from longwatch.workflows.stock import workflow_class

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
        search_attributes: Set LongwatchController and LongwatchState on the workflows of keys and operations.
            The worker does not start unless both are registered as Keyword.
        sweep_at_start: Wake every key when the watcher starts. By default it wakes only those that may
            have missed a change, unless the controller's package or settings have changed.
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
        search_attributes: bool = False,
        sweep_at_start: bool = False,
    ) -> None:
        check_together(controllers)
        if resync <= timedelta():
            raise ValueError("`resync` must be positive")
        self._controllers, self._with_watcher, self._resync = list(controllers), watcher, resync
        self._connect = partial(Kube.connect, kubeconfig, context=context, namespaces=namespaces)
        self._search_attributes, self._sweep_at_start = search_attributes, sweep_at_start
        self._hosts: dict[str, Host] = {}
        super().__init__(
            "longwatch",
            workflows=list(dict.fromkeys(w for c in controllers for w in (workflow_class(c), *c.operations))),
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
            metrics.export_worker_zeros(controller.name, [each.__name__ for each in controller.operations])
        if self._search_attributes:
            await until_up(partial(check_search_attributes, worker.client), lambda _: None)
        async with await self._connect() as kube:
            send = partial(send_wake, worker.client, instance, kube)
            repairs = Wakeups(send, Backlog(worker.client, instance), _REPAIR_INTERVAL)
            gate = SuspensionGate(worker.client, instance)
            runner = StepRunner(
                kube,
                wake=repairs.wake,
                is_suspended=gate.is_suspended,
                search_attributes=self._search_attributes,
            )
            long_steps = LongSteps(worker.client, instance, worker.config()["graceful_shutdown_timeout"])
            self._hosts[instance] = host = Host(HeadStarts(runner), long_steps)
            companions = [asyncio.create_task(one) for one in (long_steps.serve(), repairs.run(), gate.run())]
            if self._with_watcher:
                watcher = Watcher(
                    self._controllers,
                    kube,
                    worker.client,
                    instance,
                    self._resync,
                    sweep_at_start=self._sweep_at_start,
                    hosts=self._hosts,
                )
                companions.append(asyncio.create_task(watcher.run()))
            work = next(worker)
            if operating := [controller for controller in self._controllers if controller.operations]:
                work = run_together(work, operations_worker(worker, operating, runner))
            try:
                await _run_beside(worker, work, companions)
            finally:
                host.head_starts.drop_all()


async def _run_beside(worker: Worker, work: Awaitable[None], companions: list[asyncio.Task[None]]) -> None:
    """Run the worker. If a companion task ends, stop it and raise, since it would only look healthy."""
    ended_early: set[asyncio.Task[None]] = set()

    async def stop_on_failure() -> None:
        done, _ = await asyncio.wait(companions, return_when=asyncio.FIRST_COMPLETED)
        ended_early.update(done)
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
    for task in ended_early:
        raise RuntimeError(f"the worker stopped because its background task ended: {task.get_coro()}")


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("longwatch", "structlog", "pydantic_core", "annotated_types")
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*modules))


if __name__ == "__main__":
    from longwatch.cli import run_as_module

    run_as_module("worker")
