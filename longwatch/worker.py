"""The plugin that adds controllers to a Temporal worker."""

import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from longwatch.activities.cached_lists import CachedLists
from longwatch.activities.events import Announcer
from longwatch.activities.guard import Pauses
from longwatch.activities.head_starts import HeadStarts
from longwatch.activities.long_steps import LongSteps
from longwatch.activities.operation_step import StepHost, operation_activity, unknown_step
from longwatch.activities.pass_step import Host, activities_of
from longwatch.activities.recorder import Recorder
from longwatch.activities.runner import StepRunner, step_names
from longwatch.activities.shared_watches import SharedWatches
from longwatch.client.backlog import Backlog
from longwatch.client.gate import Gate
from longwatch.client.old_operations import record_by_id
from longwatch.client.recovery import Recovery
from longwatch.client.restores import RestoreCheck
from longwatch.client.search_attributes import check_search_attributes
from longwatch.client.signals import send_wake
from longwatch.core.declaration import Controller, check_installed, check_together
from longwatch.core.keys import check_instance
from longwatch.core.wire.operations import AWAIT_RESUME, GIVE_WAY, LET_GO, TAKE_HOLD, operations_queue
from longwatch.kube import Kube
from longwatch.kube.members import Members
from longwatch.process import metrics
from longwatch.process.connections import until_up
from longwatch.process.tasks import supervise
from longwatch.records.store import Store
from longwatch.watcher import DEFAULT_RESYNC, Watcher
from longwatch.watching.wakeups import Wakeups
from longwatch.workflows.key.workflow import workflow_class

# What `longwatch worker` passes to Temporal's Worker. docs/write/plugin.md gives the reasons.
WORKER_OPTIONS: dict[str, Any] = {
    "sticky_queue_schedule_to_start_timeout": timedelta(seconds=1),
    "graceful_shutdown_timeout": timedelta(seconds=20),
    "max_concurrent_workflow_tasks": 64,
    "max_cached_workflows": 5000,
}

# A step that blocks the event loop on every try would otherwise wake its own key without pause.
_REPAIR_INTERVAL = 60.0
# Each open operation can hold a slot for days, and a slot that waits costs little.
_OPERATION_SLOTS = 20_000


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
        state_namespace: Where to keep the Leases that record suspensions and operations. By default in the
            pod's own namespace, and outside a pod in that of the kubeconfig's context.
        cluster_namespaces: The namespaces whose ClusterProfiles `ctx.cluster` serves. By default none.
        clusterprofile_provider_file: The file that names the credential plugin of each access provider.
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
        state_namespace: str | None = None,
        cluster_namespaces: Sequence[str] = (),
        clusterprofile_provider_file: str | os.PathLike[str] | None = None,
    ) -> None:
        check_together(controllers)
        if resync <= timedelta():
            raise ValueError("`resync` must be positive")
        self._controllers, self._with_watcher, self._resync = list(controllers), watcher, resync
        self._connect = partial(Kube.connect, kubeconfig, context=context, namespaces=namespaces)
        self._search_attributes = search_attributes
        self._state_namespace = state_namespace
        self._members = partial(
            Members, namespaces=cluster_namespaces, provider_file=clusterprofile_provider_file
        )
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
        async with await self._connect() as kube, self._members(kube) as members:
            send = partial(send_wake, worker.client, instance, kube)
            repairs = Wakeups(send, Backlog(worker.client, instance), _REPAIR_INTERVAL)
            store = Store(kube, self._state_namespace or kube._own_namespace, instance)
            names = [controller.name for controller in self._controllers]
            gate, pauses = Gate(worker.client, instance, store, names), Pauses()
            runner = StepRunner(
                kube, wake=repairs.wake, gate=gate, search_attributes=self._search_attributes, members=members
            )
            recovery = Recovery(worker.client, instance, self._controllers, store, gate, repairs.wake)
            restores = RestoreCheck(worker.client, instance, recovery.wake)
            long_steps = LongSteps(worker.client, instance, worker.config()["graceful_shutdown_timeout"])
            self._hosts[instance] = host = Host(HeadStarts(runner), long_steps, gate, pauses)
            background = {
                "the long steps": long_steps.serve(),
                "the repairs": repairs.run(),
                "the reads of the instance's records": gate.run(),
                "the check for pauses": pauses.run(),
                "the recovery of records": recovery.run(),
                "the check for a restore": restores.run(),
            }
            if self._with_watcher:
                watcher = Watcher(
                    self._controllers, kube, worker.client, instance, self._resync, hosts=self._hosts
                )
                background["the watcher"] = watcher.run()
            workers = [next(worker)]
            if operating := [controller for controller in self._controllers if controller.operations]:
                by_name = {right.kind for one in operating for right in one.rights if right.names}
                watches = SharedWatches(runner.kube, by_name, members)
                background["the waits' watches"] = watches.run()
                workers.append(
                    _operations_worker(worker, operating, runner, gate, store, watches, recovery.wake).run()
                )
            try:
                # To cancel a worker that is already shutting down would leave its `shutdown()` waiting.
                await supervise(background, workers, stop=worker.shutdown)
            finally:
                host.head_starts.drop_all()


def _operations_worker(
    main: Worker,
    controllers: Sequence[Controller],
    runner: StepRunner,
    gate: Gate,
    store: Store,
    watches: SharedWatches,
    wake: Callable[[str, str], bool],
) -> Worker:
    """Serves operations' steps on their own task queue, with the codec and the settings of `main`."""
    config, client_config = main.config(active_config=True), main.client.config(active_config=True)
    # Their work is already in these configurations, and Longwatch's own would start this worker again.
    client_config["plugins"] = []
    remembering = replace(runner, kube=runner.kube._with_memory(CachedLists(watches)))
    host = StepHost(remembering, gate, store, watches, partial(record_by_id, main.client, store))
    steps = [
        operation_activity(one, step, host)
        for one in controllers
        for step in (*step_names(one), GIVE_WAY, AWAIT_RESUME, TAKE_HOLD, LET_GO)
    ]
    announcer = Announcer(controllers, runner.kube)
    recorder = Recorder(main.client, main.task_queue, store, gate, runner, announcer, wake)
    return Worker(
        Client(**client_config),
        task_queue=operations_queue(main.task_queue),
        activities=[
            *steps,
            unknown_step,
            announcer.run,
            recorder.survey,
            recorder.progress,
            recorder.claim,
            recorder.forget,
            recorder.record,
        ],
        interceptors=config["interceptors"],
        identity=config["identity"],
        deployment_config=config["deployment_config"],
        graceful_shutdown_timeout=config["graceful_shutdown_timeout"],
        max_concurrent_activities=_OPERATION_SLOTS,
        # Steps pace their own heartbeats. One that carries a new text should not be held back.
        max_heartbeat_throttle_interval=timedelta(milliseconds=500),
    )


def _pass_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    runner = runner or SandboxedWorkflowRunner()
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    modules = ("longwatch", "structlog", "pydantic_core", "annotated_types")
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules(*modules))


if __name__ == "__main__":
    from longwatch.cli import run_as_module

    run_as_module("worker")
