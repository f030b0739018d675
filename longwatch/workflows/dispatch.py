"""Carries a pass's steps out as Temporal activities and timers."""

import asyncio
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from longwatch.text import one_line
from longwatch.wire import STEP_STOPPED, StepRequest, StepResult, activity_name, decode, encode
from longwatch.workflows.passes import Dispatch, StepFailed

# Repeating a step would repeat an old plan. The loop retries the whole pass instead.
_ONCE = RetryPolicy(maximum_attempts=1)
_STEP_TIMEOUT = timedelta(minutes=10)
_HEARTBEAT_TIMEOUT = timedelta(seconds=10)
_WRITE, _READ, _FAILING_WRITE, _FAILING_READ = (Priority(priority_key=key) for key in (2, 3, 4, 5))

# A run's length is counted in signals, steps and timers, of one to six history events each. The SDK's own
# count can differ on replay when a local activity outlasted a workflow task.
_RUN_LENGTH = 100
_RUN_LENGTH_IN_MID_PASS = 1000


class Overgrown(BaseException):
    """The history grew too long in mid-pass. The pass begins again in the next run."""


class TemporalEngine:
    def __init__(self) -> None:
        self.controller = ""
        self.length = 0

    def is_long(self, limit: int = _RUN_LENGTH) -> bool:
        return self.length >= limit or workflow.info().is_continue_as_new_suggested()

    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        self._count()
        name = activity_name(self.controller, dispatch.step)
        options: dict[str, Any] = {
            "start_to_close_timeout": _STEP_TIMEOUT,
            "retry_policy": _ONCE,
            "summary": dispatch.summary,
        }
        try:
            if dispatch.local:
                result = await workflow.execute_local_activity(name, encode(request), **options)
            else:
                priorities = (_FAILING_READ, _FAILING_WRITE) if dispatch.failing else (_READ, _WRITE)
                result = await workflow.execute_activity(
                    name,
                    encode(request),
                    heartbeat_timeout=_HEARTBEAT_TIMEOUT,
                    priority=priorities[request.may_write],
                    **options,
                )
        except FailureError as error:
            cause = _cause(error)
            if isinstance(cause, ApplicationError) and cause.type == STEP_STOPPED:
                return decode(StepResult, cause.details[0])
            return StepResult(stopped="failed", error=_explain(dispatch.step, cause))
        finally:
            _honour_cancellation()
        return decode(StepResult, result)

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any:
        self._count()
        try:
            return await workflow.execute_activity(
                activity,
                argument,
                task_queue=task_queue,
                schedule_to_close_timeout=timeout,
                retry_policy=_ONCE,
                summary=f"Call {activity}",
            )
        except FailureError as error:
            cause = _cause(error)
            message = _explain(f"{activity} on task queue {task_queue}", cause)
            raise StepFailed(message) from (TimeoutError() if isinstance(cause, ActivityTimeout) else None)
        finally:
            _honour_cancellation()

    async def sleep(self, duration: timedelta, summary: str) -> None:
        self._count()
        if duration <= timedelta():
            return
        try:
            await workflow.wait_condition(
                lambda: self.is_long(_RUN_LENGTH_IN_MID_PASS), timeout=duration, timeout_summary=summary
            )
        except TimeoutError:
            return
        raise Overgrown

    def now(self) -> datetime:
        return workflow.now()

    def _count(self) -> None:
        if self.is_long(_RUN_LENGTH_IN_MID_PASS):
            raise Overgrown
        self.length += 1


def _honour_cancellation() -> None:
    """The SDK reports a cancelled workflow as a failed activity, or not at all if the activity finished."""
    if workflow.cancellation_reason() is not None:
        raise asyncio.CancelledError


def _cause(error: FailureError) -> BaseException:
    return error.cause if isinstance(error, ActivityError) and error.cause else error


def _explain(what: str, cause: BaseException) -> str:
    if isinstance(cause, ActivityTimeout):
        return one_line(f"{what} timed out: its worker is gone or too slow")
    return one_line(f"{what} failed: {cause}")
