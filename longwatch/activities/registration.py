"""Wraps a controller's steps as Temporal activities."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import structlog
from temporalio import activity

from longwatch.activities.head_starts import HeadStarts
from longwatch.activities.long_steps import LongSteps, answer
from longwatch.activities.steps import step_names
from longwatch.core.declaration import Controller
from longwatch.core.keys import id_prefix
from longwatch.core.wire import SUSPENSION_CHECK, StepRequest, StepResult, activity_name, decode

_HEARTBEAT = 2.0


@dataclass(frozen=True)
class Host:
    """What a running worker gives its steps."""

    head_starts: HeadStarts
    long_steps: LongSteps


def activities_of(controller: Controller, hosts: Mapping[str, Host]) -> list[Callable[..., Any]]:
    """`hosts` is keyed by task queue, since one plugin can be given to several workers."""
    return [_activity(controller, step, hosts) for step in (*step_names(controller), SUSPENSION_CHECK)]


def _activity(controller: Controller, step: str, hosts: Mapping[str, Host]) -> Callable[..., Any]:
    @activity.defn(name=activity_name(controller.name, step))
    async def run_step(argument: dict[str, Any]) -> Any:
        info, request = activity.info(), decode(StepRequest, argument)
        prefix = id_prefix(info.task_queue, controller.name)
        if not (info.workflow_id or "").startswith(prefix):
            # The workflow cannot check this itself, because a replay is not told the real task queue.
            return answer(StepResult(stopped="refused", error=f"the workflow id must be {prefix}<key>"))
        host = hosts[info.task_queue]
        with structlog.contextvars.bound_contextvars(
            controller=controller.name, key=request.key, workflow_id=info.workflow_id, step=step
        ):
            work = host.head_starts.run(controller, step, request)
            if request.slot_seconds is not None:
                return answer(await host.long_steps.run(controller.name, step, work, request.slot_seconds))
            # A worker of 0.1.0 scheduled this step, and its workflow would not understand a ticket.
            heart = asyncio.create_task(_beat())
            try:
                return answer(await work)
            finally:
                heart.cancel()

    return run_step


async def _beat() -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT)
        activity.heartbeat()
