"""Runs an operation's steps as activities, and applies a suspension or an abort to them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from longwatch.core.operations import (
    ALL_SUSPENDED,
    GIVE_WAY,
    OperationStart,
    OperationStep,
    instance_of,
    operations_queue,
)
from longwatch.core.outcomes import StepFailed
from longwatch.core.signatures import Step, signature_of
from longwatch.core.text import one_line
from longwatch.core.wire import STEP_STOPPED, activity_name, checked_size, encode
from longwatch.process.identity import PROCESS_ID, SCHEDULED_BY
from longwatch.workflows.call_sites import CallSites, enter_task
from longwatch.workflows.operation_report import FinishedStep
from longwatch.workflows.passes import default_summary

# The activity retries its step and keeps its timeout. Temporal's retry is only for a worker that is lost.
_ON_ANOTHER_WORKER = RetryPolicy(timedelta(milliseconds=100), maximum_interval=timedelta(seconds=10))
_ONCE = RetryPolicy(maximum_attempts=1)
_WITHOUT_LIMIT = timedelta(days=3650)
# A worker is taken for lost after this long. Waits are many and long, so they send fewer heartbeats.
_HEARTBEAT_TIMEOUT = timedelta(seconds=10)
_HEARTBEAT_TIMEOUT_OF_A_WAIT = timedelta(seconds=20)
# Far below Temporal's own limits, which leaves room for the clean-up. Replay depends on these.
_MOST_EVENTS = 20_000
_MOST_BYTES = 20 * 1024 * 1024
_LONGEST_SUSPENDED_TIMER = 1800.0
_STEPS_REMEMBERED = 50


@dataclass(eq=False)
class _UnderWay:
    summary: str
    sites: CallSites = field(default_factory=CallSites.here)
    # None while it waits for its turn.
    since: float | None = None
    skipped: bool = False
    stopping: bool = False
    # A worker refused to start it, because of `longwatch suspend --all`.
    turned_away: bool = False


class Steps:
    def __init__(self, start: Callable[[], OperationStart], on_step: Callable[[bool], None]) -> None:
        self._start, self._on_step = start, on_step
        self.suspended = self.aborted = self.cancelled_itself = False
        self._nudged = False
        self.finished: list[FinishedStep] = []
        self._under_way: list[_UnderWay] = []
        self._interrupted = self._over = self._is_discarded = False

    async def carry_out(self, perform: Callable[[], Awaitable[None]]) -> None:
        """Run `perform`, cancel it once after an abort, and return when none of its steps is running."""

        async def call() -> None:
            enter_task()
            await perform()

        task = asyncio.create_task(call())
        await wait_for(lambda: task.done() or (self.aborted and not self._is_cleaning_up()))
        if not task.done():
            self._interrupted = True
            task.cancel()
            await wait_for(task.done)
        self._over = True
        await wait_for(lambda: not self._under_way)
        self.cancelled_itself = task.cancelled()
        task.result()
        if self._interrupted:
            # `perform` swallowed the cancellation, but it did not do all its work.
            raise asyncio.CancelledError

    def current(self) -> tuple[str, float | None]:
        """What is running now, and since when."""
        begun = [step for step in self._under_way if step.since is not None]
        text = ", ".join(dict.fromkeys(step.summary for step in begun))
        return one_line(text, 200), begun[0].since if begun else None

    def is_held(self) -> bool:
        return self.suspended or any(step.turned_away for step in self._under_way)

    def nudge(self) -> None:
        """Try again at once a step that was turned away."""
        self._nudged = True

    def skip_waits(self) -> None:
        for step in self._under_way:
            step.skipped = step.since is not None

    async def run(
        self,
        function: Step,
        arguments: Sequence[Any],
        mode: Literal["read", "write", "once", "until"],
        timeout: timedelta | None,
        summary: str,
    ) -> Any:
        if timeout is not None and (not isinstance(timeout, timedelta) or timeout < timedelta()):
            raise ValueError(f"the timeout of {function.__name__} must be a timedelta that is not negative")
        start, signature = self._start(), signature_of(function)
        encoded = signature.encode_arguments(arguments)
        checked_size(encoded, f"the argument of {function.__name__}")
        seconds = None if timeout is None else timeout.total_seconds()
        with self._tracked(summary or default_summary(function.__name__)) as step:
            await self._begin(step)
            while True:
                began = workflow.time()
                request = OperationStep(
                    start.key, start.cluster, start.operation, start.item, mode, encoded, seconds
                )
                has_finished, value = await self._run_activity(step, function.__name__, request)
                if has_finished:
                    return signature.decode_result(value)
                if mode == "until" and seconds is not None:
                    seconds = 0 if step.skipped else max(seconds - (workflow.time() - began), 0)
                step.skipped = False
                await self._wait_out_suspend_all(step)
                await self._wait_for_turn(step)

    async def give_way(self, summary: str) -> None:
        """The wait is an activity of its own, so that a suspension is exact for the step that follows."""
        start = self._start()
        request = OperationStep(start.key, start.cluster, start.operation, start.item, "until", [], None)
        with self._tracked(summary) as step:
            await self._begin(step)
            while not (await self._run_activity(step, GIVE_WAY, request))[0] and not step.skipped:
                await self._wait_for_turn(step)

    async def sleep(self, duration: timedelta, summary: str) -> None:
        with self._tracked(summary) as step:
            await self._begin(step)
            if duration > timedelta():
                await wait_for(lambda: step.skipped or self._is_left_over(step), duration, step.summary)
            if self._is_left_over(step):
                raise asyncio.CancelledError

    @contextmanager
    def _tracked(self, summary: str) -> Iterator[_UnderWay]:
        if self._is_discarded:
            raise GeneratorExit
        step = _UnderWay(one_line(summary, 200))
        self._under_way.append(step)
        outcome = "cancelled"
        try:
            yield step
            outcome = "done"
        except GeneratorExit:
            # The worker has shut down, and Python is collecting its copy of the workflow. That runs the
            # author's `finally` blocks, whose steps must not start.
            self._is_discarded = True
            raise
        except Exception:
            outcome = "failed"
            raise
        finally:
            self._under_way.remove(step)
            if step.since is not None and not self._is_discarded:
                finished = FinishedStep(step.summary, step.since, workflow.time() - step.since, outcome)
                self.finished = [*self.finished, finished][-_STEPS_REMEMBERED:]

    async def _begin(self, step: _UnderWay) -> None:
        await self._wait_for_turn(step)
        _check_history(step)
        step.since = workflow.time()
        self._on_step(True)

    async def _wait_for_turn(self, step: _UnderWay) -> None:
        await wait_for(lambda: self._is_left_over(step) or self._may_start(step))
        if self._is_left_over(step):
            raise asyncio.CancelledError

    async def _wait_out_suspend_all(self, step: _UnderWay) -> None:
        if not step.turned_away:
            return
        self._nudged = False
        self._on_step(False)
        # `resume --all` sends a signal. The timer is only a safety net, so it grows with the step's age.
        delay = timedelta(seconds=min(max(workflow.time() - (step.since or 0), 1), _LONGEST_SUSPENDED_TIMER))
        await wait_for(
            lambda: self._nudged or self._is_left_over(step), delay, "Wait for `longwatch resume --all`"
        )
        step.turned_away = False
        self._on_step(False)

    def _may_start(self, step: _UnderWay) -> bool:
        # Clean-up must not race with the step that was cancelled to make way for it.
        if any(other.stopping for other in self._under_way):
            return False
        if self.aborted:
            return self._interrupted or step.sites.is_in_finally()
        return not self.suspended

    def _is_left_over(self, step: _UnderWay) -> bool:
        """A branch that outlives `perform` is cancelled, but its clean-up still runs."""
        return self._over and not step.sites.is_in_finally()

    def _is_cleaning_up(self) -> bool:
        return any(step.sites.is_in_finally() for step in self._under_way)

    async def _run_activity(self, step: _UnderWay, name: str, request: OperationStep) -> tuple[bool, Any]:
        """Whether the step finished, and its result. A suspension stops it between two of its attempts."""
        waits, once = request.mode == "until", request.mode == "once"
        activity = workflow.start_activity(
            activity_name(self._start().controller, name),
            # Replay does not compare arguments, so this one may differ from process to process.
            encode(request) | {SCHEDULED_BY: PROCESS_ID},
            task_queue=operations_queue(instance_of(workflow.info().workflow_id)),
            start_to_close_timeout=_WITHOUT_LIMIT,
            heartbeat_timeout=_HEARTBEAT_TIMEOUT_OF_A_WAIT if waits else _HEARTBEAT_TIMEOUT,
            retry_policy=_ONCE if once else _ON_ANOTHER_WORKER,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary=step.summary,
        )

        def must_stop() -> bool:
            is_paused = self.suspended and not self.aborted and not once
            return self._is_left_over(step) or is_paused or (waits and step.skipped)

        try:
            await wait_for(lambda: activity.done() or must_stop())
            activity.cancel()
            await wait_for(activity.done)
        except asyncio.CancelledError:
            step.stopping = True
            activity.cancel()
            await wait_for(activity.done)
            if not activity.cancelled():
                activity.exception()
            raise
        error = None if activity.cancelled() else activity.exception()
        cause = error.cause if isinstance(error, ActivityError) else error
        if activity.cancelled() or isinstance(cause, CancelledError):
            if once:
                raise _in_doubt(step, "was cancelled")
            return False, None
        if isinstance(cause, ApplicationError) and cause.type == ALL_SUSPENDED:
            step.turned_away = True
            return False, None
        if error:
            raise _failure(step, cause or error, once)
        return True, activity.result()


async def wait_for(
    condition: Callable[[], bool], timeout: timedelta | None = None, summary: str | None = None
) -> None:
    """Wait for a condition or a timeout, and raise only if this very task is cancelled.

    When the workflow is cancelled, the SDK raises from every open wait. An operation takes that as an abort,
    which chooses what to cancel.
    """
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    try:
        with suppress(TimeoutError):
            await workflow.wait_condition(condition, timeout=timeout, timeout_summary=summary)
    except asyncio.CancelledError:
        if task.cancelling() > cancellations:
            raise


def _check_history(step: _UnderWay) -> None:
    info = workflow.info()
    is_long = (
        info.get_current_history_length() > _MOST_EVENTS or info.get_current_history_size() > _MOST_BYTES
    )
    if is_long and not step.sites.is_in_finally():
        raise StepFailed(
            f"{step.summary} did not start: the operation's history is over 20,000 events or 20 MiB; "
            "poll with until(), which adds no events"
        )


def _failure(step: _UnderWay, cause: BaseException, once: bool) -> StepFailed:
    if isinstance(cause, ApplicationError) and cause.type == STEP_STOPPED:
        return StepFailed(one_line(f"{step.summary} {cause.message}"), timed_out=cause.details[0])
    if once:
        # The step gave no result of its own. A worker that shuts down, for one, cuts it short.
        is_lost = isinstance(cause, ActivityTimeout)
        return _in_doubt(
            step, "lost its worker" if is_lost else f"was cut short ({one_line(str(cause), 80)})"
        )
    return StepFailed(one_line(f"{step.summary} failed: {cause}"))


def _in_doubt(step: _UnderWay, what: str) -> StepFailed:
    return StepFailed(
        f"{step.summary} {what} and may or may not have run. It must run only once, so it was not retried",
        timed_out=True,
    )
