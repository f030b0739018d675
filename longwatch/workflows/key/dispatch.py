"""Carries out a pass's steps as Temporal activities and timers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import Priority, RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError, FailureError
from temporalio.exceptions import TimeoutError as ActivityTimeout
from temporalio.workflow import ActivityCancellationType

from longwatch.core.outcomes import StepFailed
from longwatch.core.text import one_line
from longwatch.core.wire import STEP_STOPPED, activity_name, decode, encode
from longwatch.core.wire.keys import (
    LONG_STEP,
    LONG_STEP_TIMEOUT,
    STEP_TIME_LIMIT,
    SUSPENSION_CHECK,
    StepRequest,
    StepResult,
    TicketClaim,
)
from longwatch.workflows.key.engine import Dispatch, Held
from longwatch.workflows.key.suspension import KeySuspension

# Repeating a step would repeat an old plan. The loop retries the whole pass instead.
_ONCE = RetryPolicy(maximum_attempts=1)
_HEARTBEAT_TIMEOUT = timedelta(seconds=10)
_WRITE, _READ, _FAILING_WRITE, _FAILING_READ = (Priority(priority_key=key) for key in (2, 3, 4, 5))

# How long an ordinary activity, or all the local ones of a workflow task, may hold a slot on the worker.
# In a burst the worker allows somewhat more: see `activities/long_steps.py`.
SLOT_SECONDS = 1.0
# The workflow's start, and the scheduling and start of its task. A signal would make it more.
_EVENTS_AT_FIRST_TASK = 3

# Replay depends on these: change one only behind `workflow.patched`.
# A run this long still replays in milliseconds. A pass under way moves to a new run only much later.
_RUN_EVENTS = 300
_RUN_BYTES = 1024 * 1024
_RUN_EVENTS_IN_MID_PASS = 2000
# A pass shows as running after this much work, so that a short one costs no extra write of the memo.
_SHOWN_AFTER_STEPS = 16
_SHOWN_AFTER_SECONDS = 1.0


def run_is_long(inherited_bytes: int = 0) -> bool:
    info = workflow.info()
    added_bytes = info.get_current_history_size() - inherited_bytes
    return info.get_current_history_length() >= _RUN_EVENTS or added_bytes >= _RUN_BYTES


class TemporalEngine:
    """The `Engine` of one pass in a key's workflow."""

    def __init__(
        self,
        controller: str,
        key: str,
        pass_number: int,
        show_running: Callable[[], None],
        suspension: KeySuspension,
    ) -> None:
        self._controller, self._pass_number, self._show_running = controller, pass_number, show_running
        self._key, self._suspension = key, suspension
        self._steps, self._seconds = 0, 0.0
        # The local steps of the current workflow task, which the length of the history identifies.
        self._task, self._local_seconds, self._local_ended_at = 0, 0.0, 0.0

    async def run_step(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        signals = self._suspension.signals
        result = await self._send(
            dispatch, replace(request, overrides_key=self._suspension.overrides_record())
        )
        self._suspension.hear(result, signals)
        return result

    async def _send(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        self._steps += 1
        if self._steps > _SHOWN_AFTER_STEPS or self._seconds > _SHOWN_AFTER_SECONDS:
            self.show_running()
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            send = self._run_locally if dispatch.local else self._run_as_activity
            result = await send(dispatch, request)
            if result.ticket:
                self.show_running()
                result = await self._await_long_step(dispatch, result, task.cancelling() > cancellations)
        except FailureError as error:
            cause = _cause(error)
            if isinstance(cause, ApplicationError) and cause.type == STEP_STOPPED:
                return decode(StepResult, cause.details[0])
            stopped = "timeout" if isinstance(cause, ActivityTimeout) else "failed"
            return StepResult(stopped=stopped, error=_explain(dispatch.step, cause))
        self._seconds += result.seconds
        return result

    async def _await_long_step(self, dispatch: Dispatch, moved: StepResult, cancel: bool) -> StepResult:
        try:
            return await _claim(dispatch, moved, cancel=cancel)
        except ActivityError as error:
            if isinstance(error.cause, CancelledError):
                await self._stop_long_step(dispatch, moved)
            raise

    async def _stop_long_step(self, dispatch: Dispatch, moved: StepResult) -> None:
        """A claim that is cancelled before its worker has it would leave the step beside the retry."""
        with suppress(ActivityError):
            await _claim(dispatch, moved, cancel=True)

    async def _run_locally(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        """Run a local activity beside a timer, which is cancelled unsent unless the step outlasts the task.

        If a workflow task is renewed with no command, replay merges it with the next one and gives it that
        one's time and history length. Decisions based on those would then differ. The timer is that command.
        """
        if self._task != (length := workflow.info().get_current_history_length()):
            self._task, self._local_seconds, self._local_ended_at = length, 0.0, 0.0
        request = replace(
            request,
            slot_seconds=SLOT_SECONDS - self._local_seconds,
            follows=self._local_ended_at or None,
            is_first=length == _EVENTS_AT_FIRST_TASK and self._pass_number == self._steps == 1,
        )
        anchor = asyncio.create_task(workflow.sleep(2 * STEP_TIME_LIMIT, summary="A step is still running"))
        try:
            answer = await workflow.execute_local_activity(
                activity_name(self._controller, dispatch.step), encode(request), **_options(dispatch)
            )
        finally:
            anchor.cancel()
        result = decode(StepResult, answer)
        self._local_seconds += result.seconds
        self._local_ended_at = result.finished_at
        return result

    async def _run_as_activity(self, dispatch: Dispatch, request: StepRequest) -> StepResult:
        priorities = (_FAILING_READ, _FAILING_WRITE) if dispatch.failing else (_READ, _WRITE)
        answer = await workflow.execute_activity(
            activity_name(self._controller, dispatch.step),
            encode(replace(request, slot_seconds=SLOT_SECONDS)),
            heartbeat_timeout=_HEARTBEAT_TIMEOUT,
            priority=priorities[request.may_write],
            cancellation_type=self._cancellation_type(),
            **_options(dispatch),
        )
        return decode(StepResult, answer)

    def _cancellation_type(self) -> ActivityCancellationType:
        """Unless the pass waits for a cancelled step to stop, that step could write beside the retry."""
        return ActivityCancellationType.WAIT_CANCELLATION_COMPLETED

    async def call(self, activity: str, argument: Any, task_queue: str, timeout: timedelta) -> Any:
        self.show_running()
        await self._check_not_suspended()
        try:
            result: RawValue = await workflow.execute_activity(
                activity,
                argument,
                # Decoded below, because an unknown encoding inside the SDK would block the workflow.
                result_type=RawValue,
                task_queue=task_queue,
                schedule_to_close_timeout=timeout,
                retry_policy=_ONCE,
                summary=f"Call {activity}",
            )
        except FailureError as error:
            cause = _cause(error)
            message = _explain(f"{activity} on task queue {task_queue}", cause)
            raise StepFailed(message, timed_out=isinstance(cause, ActivityTimeout)) from None
        try:
            return workflow.payload_converter().from_payload(result.payload)
        except Exception:
            return None

    async def _check_not_suspended(self) -> None:
        """Someone else's worker knows nothing of `suspend --all`, so ask one of ours before a call."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        dispatch = Dispatch(SUSPENSION_CHECK, "Check for a suspension", local=True, failing=False)
        result = await self.run_step(dispatch, StepRequest(self._key))
        # The SDK raises nothing in a task that is cancelled during a local activity. The round will notice.
        if result.stopped == "suspended" or task.cancelling() > cancellations:
            raise Held
        if result.stopped:
            raise StepFailed(result.error)

    async def sleep(self, duration: timedelta, summary: str, interrupt: Callable[[], bool]) -> bool:
        if duration <= timedelta():
            return True
        self.show_running()
        try:
            await workflow.wait_condition(interrupt, timeout=duration, timeout_summary=summary)
        except TimeoutError:
            return True
        return False

    async def until(self, condition: Callable[[], bool]) -> None:
        await workflow.wait_condition(condition)

    def show_running(self) -> None:
        self._show_running()

    def now(self) -> datetime:
        return workflow.now()

    def is_long(self) -> bool:
        return run_is_long()

    def is_overgrown(self) -> bool:
        info = workflow.info()
        return (
            info.get_current_history_length() >= _RUN_EVENTS_IN_MID_PASS
            or info.is_continue_as_new_suggested()
        )

    def is_cancelled(self) -> bool:
        return workflow.cancellation_reason() is not None


async def _claim(dispatch: Dispatch, moved: StepResult, *, cancel: bool) -> StepResult:
    """Wait for a step that gave its slot back, on the task queue of the worker that is still running it."""
    answer = await workflow.execute_activity(
        LONG_STEP,
        encode(TicketClaim(moved.ticket, cancel)),
        task_queue=moved.ticket_queue,
        schedule_to_start_timeout=LONG_STEP_TIMEOUT,
        heartbeat_timeout=timedelta(seconds=moved.ticket_timeout) or LONG_STEP_TIMEOUT,
        cancellation_type=ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        # The worker ends the step first, so that it never runs beside the retry.
        start_to_close_timeout=STEP_TIME_LIMIT + LONG_STEP_TIMEOUT,
        retry_policy=_ONCE,
        summary=dispatch.summary,
    )
    return decode(StepResult, answer)


def _options(dispatch: Dispatch) -> dict[str, Any]:
    return {"start_to_close_timeout": STEP_TIME_LIMIT, "retry_policy": _ONCE, "summary": dispatch.summary}


def _cause(error: FailureError) -> BaseException:
    return error.cause if isinstance(error, ActivityError) and error.cause else error


def _explain(what: str, cause: BaseException) -> str:
    if isinstance(cause, ActivityTimeout):
        return one_line(f"{what} timed out: its worker is gone or too slow")
    return one_line(f"{what} failed: {cause}")
