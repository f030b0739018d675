"""Wraps a controller's steps as Temporal activities."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import structlog
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from longwatch.activities.grace import GracePeriod
from longwatch.activities.steps import StepRunner, step_names
from longwatch.declaration import Controller
from longwatch.keys import id_prefix
from longwatch.wire import STEP_STOPPED, StepRequest, StepResult, activity_name, decode, encode

_HEARTBEAT = 2.0


@dataclass(frozen=True)
class Host:
    """What a running worker gives its steps."""

    runner: StepRunner
    grace: GracePeriod


def activities_of(controller: Controller, hosts: Mapping[str, Host]) -> list[Callable[..., Any]]:
    """`hosts` is by task queue, since one plugin can be given to several workers."""
    return [_activity(controller, step, hosts) for step in step_names(controller)]


def _activity(controller: Controller, step: str, hosts: Mapping[str, Host]) -> Callable[..., Any]:
    @activity.defn(name=activity_name(controller.name, step))
    async def run_step(argument: dict[str, Any]) -> Any:
        info, request = activity.info(), decode(StepRequest, argument)
        prefix = id_prefix(info.task_queue, controller.name)
        if not (info.workflow_id or "").startswith(prefix):
            # Checked here, because a replayed workflow is not told its real task queue.
            _stop(StepResult(stopped="refused", error=f"the workflow id must be {prefix}<key>"))
        host = hosts[info.task_queue]
        heart = None if info.is_local else asyncio.create_task(_beat())
        try:
            with structlog.contextvars.bound_contextvars(
                controller=controller.name, key=request.key, workflow_id=info.workflow_id, step=step
            ):
                async with host.grace.limit() if info.is_local else nullcontext():
                    result = await host.runner.run(controller, step, request)
        except TimeoutError:
            result = StepResult(stopped="failed", error=f"{step} was cancelled: its worker shut down")
        finally:
            if heart:
                heart.cancel()
        if result.stopped:
            _stop(result)
        return encode(result)

    return run_step


def _stop(result: StepResult) -> NoReturn:
    """An error, so that the Web UI shows the step in red. Benign, since the pass logs it once."""
    raise ApplicationError(
        result.error,
        encode(result),
        type=STEP_STOPPED,
        non_retryable=True,
        category=ApplicationErrorCategory.BENIGN,
    )


async def _beat() -> None:
    while True:
        await asyncio.sleep(_HEARTBEAT)
        activity.heartbeat()
