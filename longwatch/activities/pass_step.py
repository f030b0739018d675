"""Wraps a controller's steps as Temporal activities."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import structlog
from temporalio import activity

from longwatch.activities.guard import Pauses
from longwatch.activities.head_starts import HeadStarts
from longwatch.activities.heartbeats import Confirmation, GivenUp, beating
from longwatch.activities.long_steps import LongSteps, answer
from longwatch.activities.runner import step_names
from longwatch.client.gate import Gate
from longwatch.core.declaration import Controller
from longwatch.core.keys import id_prefix
from longwatch.core.wire import activity_name, decode
from longwatch.core.wire.keys import (
    RECORD_SUSPENSION,
    REMOVE_FINALIZER,
    SUSPENSION_CHECK,
    WRITE_CONDITION,
    StepRequest,
    StepResult,
)


@dataclass(frozen=True)
class Host:
    """What a running worker gives its steps."""

    head_starts: HeadStarts
    long_steps: LongSteps
    gate: Gate
    pauses: Pauses


def activities_of(controller: Controller, hosts: Mapping[str, Host]) -> list[Callable[..., Any]]:
    """`hosts` is keyed by task queue, since one plugin can be given to several workers."""

    @activity.defn(name=activity_name(controller.name, RECORD_SUSPENSION))
    async def record_suspension(key: str, suspended: bool) -> None:
        await Confirmation().confirm()
        await hosts[activity.info().task_queue].gate.record_key(controller.name, key, suspended)

    steps = (*step_names(controller), SUSPENSION_CHECK, REMOVE_FINALIZER, WRITE_CONDITION)
    return [record_suspension, *(_activity(controller, step, hosts) for step in steps)]


def _activity(controller: Controller, step: str, hosts: Mapping[str, Host]) -> Callable[..., Any]:
    @activity.defn(name=activity_name(controller.name, step))
    async def run_step(argument: dict[str, Any]) -> Any:
        info, request = activity.info(), decode(StepRequest, argument)
        prefix = id_prefix(info.task_queue, controller.name)
        if not (info.workflow_id or "").startswith(prefix):
            # The workflow cannot check this itself, because a replay is not told the real task queue.
            return answer(StepResult(stopped="refused", error=f"the workflow id must be {prefix}<key>"))
        host = hosts[info.task_queue]
        if request.may_write and host.pauses.is_recent() and not await _is_still_wanted():
            return answer(StepResult(stopped="stale", error="the plan went stale: the worker was paused"))
        with structlog.contextvars.bound_contextvars(
            controller=controller.name, key=request.key, workflow_id=info.workflow_id, step=step
        ):
            work = host.head_starts.run(controller, step, request)
            if request.slot_seconds is not None:
                return answer(await host.long_steps.run(controller.name, step, work, request.slot_seconds))
            # A worker of 0.1.0 scheduled this step, and its workflow would not understand a ticket.
            with beating():
                return answer(await work)

    return run_step


async def _is_still_wanted() -> bool:
    """Temporal cannot be asked about a local activity. The pass begins again, with ordinary ones."""
    if activity.info().is_local:
        return False
    try:
        await Confirmation().confirm()
    except GivenUp:
        return False
    return True
