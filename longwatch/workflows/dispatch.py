"""Carries a pass's steps out as Temporal activities and timers."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import Priority, RawValue, RetryPolicy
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

# A run this long still replays in milliseconds. A pass under way is cut short only by a much longer one.
# Replay depends on these limits: change one only behind `workflow.patched`.
_RUN_EVENTS = 300
_RUN_BYTES = 1024 * 1024
_RUN_EVENTS_IN_MID_PASS = 2000


def run_is_long() -> bool:
    info = workflow.info()
    return info.get_current_history_length() >= _RUN_EVENTS or info.get_current_history_size() >= _RUN_BYTES


@dataclass(frozen=True)
class TemporalEngine:
    controller: str

    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        name = activity_name(self.controller, dispatch.step)
        options: dict[str, Any] = {
            "start_to_close_timeout": _STEP_TIMEOUT,
            "retry_policy": _ONCE,
            "summary": dispatch.summary,
        }
        try:
            if dispatch.local:
                result = await _run_locally(name, encode(request), options)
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
            _honour_cancellation()
            cause = _cause(error)
            if isinstance(cause, ApplicationError) and cause.type == STEP_STOPPED:
                return decode(StepResult, cause.details[0])
            stopped = "timeout" if isinstance(cause, ActivityTimeout) else "failed"
            return StepResult(stopped=stopped, error=_explain(dispatch.step, cause))
        _honour_cancellation()
        return decode(StepResult, result)

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any:
        try:
            result: RawValue = await workflow.execute_activity(
                activity,
                argument,
                # Decoded below: inside the SDK, a foreign encoding would fail the workflow task for good.
                result_type=RawValue,
                task_queue=task_queue,
                schedule_to_close_timeout=timeout,
                retry_policy=_ONCE,
                summary=f"Call {activity}",
            )
        except FailureError as error:
            _honour_cancellation()
            cause = _cause(error)
            message = _explain(f"{activity} on task queue {task_queue}", cause)
            raise StepFailed(message, timed_out=isinstance(cause, ActivityTimeout)) from None
        _honour_cancellation()
        try:
            return workflow.payload_converter().from_payload(result.payload)
        except Exception:
            return None

    async def sleep(self, duration: timedelta, summary: str) -> None:
        if duration > timedelta():
            with suppress(TimeoutError):
                await workflow.wait_condition(self.is_overgrown, timeout=duration, timeout_summary=summary)

    def is_overgrown(self) -> bool:
        info = workflow.info()
        return (
            info.get_current_history_length() >= _RUN_EVENTS_IN_MID_PASS
            or info.is_continue_as_new_suggested()
        )

    def now(self) -> datetime:
        return workflow.now()


async def _run_locally(name: str, argument: Any, options: dict[str, Any]) -> Any:
    """Run a local activity beside a timer that is cancelled unsent, unless the activity outlasts the task.

    A workflow task renewed with no command is merged with the next on replay, and takes its time and
    history length, so decisions made from those would replay differently. The timer is that command.
    """
    anchor = asyncio.create_task(workflow.sleep(2 * _STEP_TIMEOUT, summary="A step is still running"))
    try:
        return await workflow.execute_local_activity(name, argument, **options)
    finally:
        anchor.cancel()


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
