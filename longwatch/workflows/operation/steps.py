"""Runs an operation's steps as activities, and applies a suspension or an abort to them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NoReturn

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, CancelledError
from temporalio.exceptions import TimeoutError as ActivityTimeout

from longwatch.core.outcomes import StepFailed
from longwatch.core.step_types import Step, default_summary, signature_of
from longwatch.core.text import one_line
from longwatch.core.wire import STEP_STOPPED, activity_name, checked_size, encode
from longwatch.core.wire.operations import (
    ABORT,
    ALL_SUSPENDED,
    AWAIT_RESUME,
    BEHIND,
    CLEAN_UP,
    GIVE_WAY,
    TAKE_HOLD,
    FinishedStep,
    Hold,
    Milestones,
    OperationStart,
    OperationStep,
    instance_of,
    once_name,
    operations_queue,
)
from longwatch.process.identity import PROCESS_ID, SCHEDULED_BY
from longwatch.workflows.operation.clean_up import BranchTree, Place
from longwatch.workflows.operation.status import listing_of
from longwatch.workflows.operation.unwinding import Block, Unwinding, held_here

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
_STEPS_REMEMBERED = 50
_SHORTEST_INTERVAL = timedelta(seconds=0.5)


Mode = Literal["read", "write", "once", "until"]


@dataclass(eq=False)
class UnderWay:
    summary: str
    caller: Place
    # None while it waits for its turn.
    since: float | None = None
    skipped: bool = False
    stopping: bool = False
    # A worker refused to start it, as under `longwatch suspend --all`.
    turned_away: bool = False
    # The name of a `once` step among the milestones.
    once: str = ""
    # It is a `once` step, and no suspension has kept it from beginning.
    is_running_once: bool = False
    every: timedelta | None = None
    holds: list[Hold] = field(default_factory=held_here)


class Steps:
    """The steps of one run.

    Attributes:
        cancel_reason: Why the run was aborted or cancelled. None if it was not.
        cut_off: Why the run must end at once, with no further step.
        handling: The exception that began the clean-up that is under way, if one did.
    """

    def __init__(self, start: Callable[[], OperationStart], on_step: Callable[[bool], None]) -> None:
        self._start, self._on_step = start, on_step
        self.suspended = self.cancelled_itself = False
        self.cancel_reason: str | None = None
        self.overrides_key = self.is_behind = False
        self.cut_off = ""
        self.reached = Milestones()
        self.handling: BaseException | None = None
        self.finished: list[FinishedStep] = []
        self._under_way: list[UnderWay] = []
        self.unwinding = Unwinding(self._take_or_let_go)
        self._branches = BranchTree()
        self._interrupted = self._over = self._is_discarded = False

    @property
    def aborted(self) -> bool:
        return self.cancel_reason is not None

    async def carry_out(self, perform: Callable[[], Awaitable[None]]) -> None:
        """Run `perform`, and return when none of its steps is running. Raises what it raised."""

        async def call() -> None:
            try:
                await perform()
                if self._interrupted and self.unwinding.has_undo_steps():
                    raise asyncio.CancelledError
            except (Exception, asyncio.CancelledError):
                await self.unwinding.undo()
                raise

        task = self._branches.start(call())
        await self._unless_cut_off(lambda: task.done() or (self.aborted and self._may_cancel()))
        if not task.done():
            self._interrupted = True
            task.cancel()
            await self._unless_cut_off(task.done)
        self._over = True
        await self._unless_cut_off(lambda: not self._under_way)
        self.cancelled_itself = task.cancelled()
        task.result()
        if self._interrupted:
            # `perform` swallowed the cancellation, but it did not do all its work.
            raise asyncio.CancelledError

    def on_failure(self, function: Step, arguments: Sequence[Any], timeout: timedelta, summary: str) -> None:
        # A mistake must show now, before the work that this step is to undo.
        _encode(function, arguments, timeout)
        self.unwinding.on_failure(partial(self.run, function, deepcopy(arguments), "write", timeout, summary))

    def holding(self, hold: Hold, timeout: timedelta | None) -> Block:
        _check_timeout("holding()", timeout)
        return Block(self.unwinding, hold, timeout)

    async def _take_or_let_go(self, name: str, hold: Hold, timeout: timedelta | None) -> None:
        summary = f"Hold {hold}" if name == TAKE_HOLD else f"Let go of {hold}"
        with self._tracked(summary) as step:
            await self._begin(step)
            await self._see_through(
                step, name, "until" if name == TAKE_HOLD else "write", [encode(hold)], timeout
            )

    def current(self) -> tuple[str, float | None]:
        """What is running now, and since when."""
        begun = [step for step in self._under_way if step.since is not None]
        text = ", ".join(dict.fromkeys(step.summary for step in begun))
        return one_line(text, 200), begun[0].since if begun else None

    def once_begun(self) -> list[str]:
        running = [step for step in self._under_way if step.is_running_once and step.since is not None]
        return [*self.reached.once.values(), *(step.summary for step in running)]

    def holds(self) -> list[str]:
        return list(dict.fromkeys(str(hold) for step in self._under_way for hold in step.holds))

    def is_held(self) -> bool:
        return self.suspended or any(step.turned_away for step in self._under_way)

    def skip_waits(self) -> None:
        for step in self._under_way:
            step.skipped = step.since is not None

    def reach(self, milestone: str) -> None:
        if milestone not in self.reached.names:
            self.reached.names.append(milestone)

    def check_behind(self, error: ApplicationError) -> None:
        """End the run, unless the record is ahead only by what the run has reached in the meantime."""
        if error.details[0] is None or not set(error.details[0]) <= set(self.reached.names):
            self.cut_off, self.is_behind = error.message, True

    async def run(
        self,
        function: Step,
        arguments: Sequence[Any],
        mode: Mode,
        timeout: timedelta | None,
        summary: str,
        every: timedelta | None = None,
    ) -> Any:
        if every is not None and (not isinstance(every, timedelta) or every < _SHORTEST_INTERVAL):
            raise ValueError(f"`every` of {function.__name__} must be a timedelta of at least 0.5 s")
        signature, encoded = signature_of(function), _encode(function, arguments, timeout)
        with self._tracked(summary or default_summary(function.__name__)) as step:
            step.every, step.is_running_once = every, mode == "once"
            await self._begin(step)
            if mode == "once":
                step.once = once_name(function.__name__, self.reached.names)
                self.reach(step.once)
            value = await self._see_through(step, function.__name__, mode, encoded, timeout)
            try:
                return signature.decode_result(value)
            except ValidationError:
                if step.once and value is None:
                    message = f"{step.summary} cannot be skipped, because no result of it is on record"
                    raise StepFailed(message) from None
                raise

    async def _see_through(
        self, step: UnderWay, name: str, mode: Mode, arguments: Sequence[Any], timeout: timedelta | None
    ) -> Any:
        """Run a step's activity, and another after each suspension, until one has a result."""
        seconds = None if timeout is None else timeout.total_seconds()
        while True:
            began = workflow.time()
            has_finished, value = await self._run_activity(step, name, mode, arguments, seconds)
            if has_finished:
                return value
            if step.stopping:
                # Its task was cancelled before this `once` step began.
                raise asyncio.CancelledError
            if mode == "until" and seconds is not None:
                seconds = 0 if step.skipped else max(seconds - (workflow.time() - began), 0)
            step.skipped = step.is_running_once = False
            await self._wait_while_turned_away(step)
            await self._wait_for_turn(step)
            step.is_running_once = mode == "once"

    async def give_way(self, summary: str) -> None:
        """The wait is an activity of its own, so that a suspension is exact for the step that follows."""
        with self._tracked(summary) as step:
            await self._begin(step)
            while not (await self._run_activity(step, GIVE_WAY))[0] and not step.skipped:
                await self._wait_for_turn(step)

    async def sleep(self, duration: timedelta, summary: str) -> None:
        with self._tracked(summary) as step:
            await self._begin(step)
            if duration > timedelta():
                await wait_for(lambda: step.skipped or self._is_left_over(step), duration, step.summary)
            await self._after_timer()
            self._raise_if_left_over(step)

    async def _after_timer(self) -> None:
        """A timer resumes its task with an exception, which hides the frames above an async generator."""
        await asyncio.sleep(0)

    async def _unless_cut_off(self, condition: Callable[[], bool]) -> None:
        await wait_for(lambda: condition() or bool(self.cut_off))
        if self.cut_off:
            raise CutOff(self.cut_off)

    @contextmanager
    def _tracked(self, summary: str) -> Iterator[UnderWay]:
        if self._is_discarded:
            raise GeneratorExit
        step = UnderWay(one_line(summary, 200), self._branches.caller())
        self._admit(step)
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
        except Exception as error:
            # A wait can be meant to time out, as a soak is.
            outcome = "timed out" if isinstance(error, StepFailed) and error.timed_out else "failed"
            raise
        finally:
            self._under_way.remove(step)
            if step.since is not None and not self._is_discarded:
                finished = FinishedStep(step.summary, step.since, workflow.time() - step.since, outcome)
                self.finished = [*self.finished, finished][-_STEPS_REMEMBERED:]

    def _admit(self, step: UnderWay) -> None:
        step.caller.drop_other_branches()

    async def _begin(self, step: UnderWay) -> None:
        await self._wait_for_turn(step)
        if _history_is_long() and not self._is_clean_up(step):
            raise StepFailed(
                f"{step.summary} did not start: the operation's history is over 20,000 events or 20 MiB; "
                "poll with until(), which adds no events"
            )
        if step.caller.error and ABORT not in self.reached.names:
            self.reach(CLEAN_UP)
        if not step.caller.is_clean_up:
            self.handling = None
        elif isinstance(step.caller.error, Exception):
            self.handling = self.handling or step.caller.error
        step.since = workflow.time()
        self._on_step(True)

    async def _wait_for_turn(self, step: UnderWay) -> None:
        await wait_for(lambda: not self.cut_off and (self._is_left_over(step) or self._may_start(step)))
        self._raise_if_left_over(step)

    async def _wait_while_turned_away(self, step: UnderWay) -> None:
        if not step.turned_away:
            return
        self._on_step(False)
        await self._wait_for_resume(step)
        step.turned_away = False
        self._on_step(False)

    async def _wait_for_resume(self, step: UnderWay) -> None:
        await self._wait_for_turn(step)
        await self._run_activity(step, AWAIT_RESUME)

    def _may_start(self, step: UnderWay) -> bool:
        # Clean-up must not race with the step that was cancelled to make way for it.
        is_clear = not any(other.stopping or self._is_left_over(other) for other in self._under_way)
        return is_clear and (self.aborted or not self.suspended)

    def _must_stop(self, step: UnderWay) -> bool:
        return self._is_left_over(step) or (self.suspended and not self.aborted)

    def _outlasts_its_task(self, mode: Mode) -> bool:
        """Whether a cancelled task first gets the step's result."""
        return mode == "once"

    def _was_stopped(self, step: UnderWay, mode: Mode, cause: BaseException | None, was_asked: bool) -> bool:
        """Temporal retries no activity that it was asked to cancel, even if its worker was only lost."""
        is_its_own = isinstance(cause, ApplicationError) and cause.type == STEP_STOPPED
        return isinstance(cause, CancelledError) or bool(
            cause and was_asked and mode != "once" and not is_its_own
        )

    def _is_clean_up(self, step: UnderWay) -> bool:
        return step.caller.is_clean_up

    def _is_left_over(self, step: UnderWay) -> bool:
        """Whether the step is cancelled. A clean-up never is."""
        branch = step.caller.branch
        is_ending = self._over or self.aborted or branch.is_dropped() or branch.is_cancelling()
        return is_ending and not self._is_clean_up(step)

    def _raise_if_left_over(self, step: UnderWay) -> None:
        if self._is_left_over(step):
            self._interrupted |= self.aborted and not self._over
            raise asyncio.CancelledError

    def _may_cancel(self) -> bool:
        """Steps hear of an abort by themselves. Code that waits for anything else must be cancelled."""
        return not self._under_way and not self._branches.any_is_cleaning_up()

    def _schedule(
        self, step: UnderWay, name: str, mode: Mode, arguments: Sequence[Any], timeout: float | None
    ) -> workflow.ActivityHandle[Any]:
        start = self._start()
        request = OperationStep(
            *(start.key, start.cluster, start.operation, start.item, mode, list(arguments), timeout),
            listing=listing_of(start),
            reached=self.reached,
            once=(step.once, step.summary) if mode == "once" else None,
            overrides_key=self.overrides_key or self.aborted,
            every=step.every.total_seconds() if step.every else None,
            cancel_reason=self.cancel_reason,
            holds=step.holds,
        )
        return workflow.start_activity(
            activity_name(start.controller, name),
            # Replay does not compare arguments, so this one may differ from process to process.
            encode(request) | {SCHEDULED_BY: PROCESS_ID},
            task_queue=operations_queue(instance_of(workflow.info().workflow_id)),
            start_to_close_timeout=_WITHOUT_LIMIT,
            heartbeat_timeout=_HEARTBEAT_TIMEOUT_OF_A_WAIT if mode == "until" else _HEARTBEAT_TIMEOUT,
            retry_policy=_ONCE if mode == "once" else _ON_ANOTHER_WORKER,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            summary="Wait for the suspension to end" if name == AWAIT_RESUME else step.summary,
        )

    async def _run_activity(
        self,
        step: UnderWay,
        name: str,
        mode: Mode = "until",
        arguments: Sequence[Any] = (),
        timeout: float | None = None,
    ) -> tuple[bool, Any]:
        """Whether the step finished, and its result. A suspension stops it between two of its attempts.

        The activity of a `once` step takes a cancellation only before that step begins.
        """
        once, overrode_key = mode == "once", self.overrides_key or self.aborted
        activity, was_asked = self._schedule(step, name, mode, arguments, timeout), False

        def must_stop() -> bool:
            is_freed = name == AWAIT_RESUME and overrode_key != (self.overrides_key or self.aborted)
            return self._must_stop(step) or is_freed or (mode == "until" and step.skipped)

        try:
            await wait_for(lambda: activity.done() or must_stop())
            was_asked = not activity.done()
            activity.cancel()
            await wait_for(activity.done)
        except asyncio.CancelledError:
            step.stopping = True
            activity.cancel()
            await wait_for(activity.done)
            if not self._outlasts_its_task(mode):
                if not activity.cancelled():
                    activity.exception()
                raise
            step.caller.branch.put_off_cancellation()
        error = CancelledError() if activity.cancelled() else activity.exception()
        cause = (error.cause or error) if isinstance(error, ActivityError) else error
        kind = cause.type if isinstance(cause, ApplicationError) else None
        if isinstance(cause, ApplicationError) and kind == BEHIND:
            self.check_behind(cause)
        if self.cut_off:
            await _for_ever()
        if self._was_stopped(step, mode, cause, was_asked) or kind in (ALL_SUSPENDED, BEHIND):
            step.turned_away = kind == ALL_SUSPENDED
            return False, None
        failure = _failure(step, cause, once) if cause else None
        if once and (not failure or failure.timed_out):
            self.reached.once[step.once] = step.summary
        if failure:
            raise failure
        return True, activity.result()


class CutOff(StepFailed):
    """The run ends while `perform` is still waiting, so that none of its code runs."""


async def _for_ever() -> NoReturn:
    while True:
        await wait_for(lambda: False)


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


def _check_timeout(name: str, timeout: timedelta | None) -> None:
    if timeout is not None and (not isinstance(timeout, timedelta) or timeout < timedelta()):
        raise ValueError(f"the timeout of {name} must be a timedelta that is not negative")


def _encode(function: Step, arguments: Sequence[Any], timeout: timedelta | None) -> list[Any]:
    """Check a call of a step, and return its arguments as JSON."""
    _check_timeout(function.__name__, timeout)
    encoded = signature_of(function).encode_arguments(arguments)
    checked_size(encoded, f"the argument of {function.__name__}")
    return encoded


def _history_is_long() -> bool:
    info = workflow.info()
    return info.get_current_history_length() > _MOST_EVENTS or info.get_current_history_size() > _MOST_BYTES


def _failure(step: UnderWay, cause: BaseException, once: bool) -> StepFailed:
    if isinstance(cause, ApplicationError) and cause.type == STEP_STOPPED:
        return StepFailed(one_line(f"{step.summary} {cause.message}"), timed_out=cause.details[0])
    if once:
        # The step gave no result of its own. A worker that shuts down, for one, cuts it short.
        is_lost = isinstance(cause, ActivityTimeout)
        return in_doubt(step, "lost its worker" if is_lost else f"was cut short ({one_line(str(cause), 80)})")
    return StepFailed(one_line(f"{step.summary} failed: {cause}"))


def in_doubt(step: UnderWay, what: str) -> StepFailed:
    return StepFailed(
        f"{step.summary} {what} and may or may not have run. It must run only once, so it was not retried",
        timed_out=True,
    )
