"""The second Temporal worker that the plugin runs when a controller has operations."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import Worker

from longwatch.activities.announcements import Announcer
from longwatch.activities.operation_steps import operation_activity, unknown_step
from longwatch.activities.steps import StepRunner, step_names
from longwatch.activities.traffic import Traffic
from longwatch.client.survey import survey_activity
from longwatch.core.declaration import Controller
from longwatch.core.operations import GIVE_WAY, operations_queue

# Each open operation can hold a slot for days, and a slot that waits costs little.
_SLOTS = 20_000


async def run_together(main: Awaitable[None], operations: Worker) -> None:
    """Run both workers. When one ends or this is cancelled, both shut down within the same grace period."""
    tasks = [asyncio.ensure_future(main), asyncio.create_task(operations.run())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()


def operations_worker(main: Worker, controllers: Sequence[Controller], runner: StepRunner) -> Worker:
    """Serves operations' steps on their own task queue, with the codec and interceptors of `main`."""
    config, client_config = main.config(active_config=True), main.client.config(active_config=True)
    # Their work is already in these configurations, and Longwatch's own would start this worker again.
    client_config["plugins"] = []
    traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
    steps = [
        operation_activity(one, step, runner, traffic)
        for one in controllers
        for step in (*step_names(one), GIVE_WAY)
    ]
    announcer = Announcer(controllers, runner.kube)
    return Worker(
        Client(**client_config),
        task_queue=operations_queue(main.task_queue),
        activities=[*steps, unknown_step, announcer.run, survey_activity(announcer)],
        interceptors=config["interceptors"],
        identity=config["identity"],
        graceful_shutdown_timeout=config["graceful_shutdown_timeout"],
        max_concurrent_activities=_SLOTS,
        # Steps pace their own heartbeats. One that carries a new text should not be held back.
        max_heartbeat_throttle_interval=timedelta(milliseconds=500),
    )
