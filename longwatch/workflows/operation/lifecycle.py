"""The life of one operation's workflow: perform, tell the key, and after a failure wait for a retry."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from longwatch.core.keys import workflow_id
from longwatch.core.text import explain, one_line
from longwatch.core.wire import MEMO, RESUME, SUSPEND, decode, encode, operations
from longwatch.core.wire.operations import (
    Announcement,
    Cancellation,
    News,
    OnceChoice,
    OperationListing,
    OperationStart,
    Recorded,
    RecordRequest,
    Report,
    State,
)
from longwatch.workflows import positions, search_attributes
from longwatch.workflows.operation.status import details_of, listing_of, status_of
from longwatch.workflows.operation.steps import CutOff, Steps, wait_for

# It takes the input and returns the result, both as JSON.
Perform = Callable[[Any], Awaitable[Any]]

_FROM_THE_KEY = (operations.HOLD, operations.DISMISS, operations.CANCEL, operations.RESTART)


class Lifecycle:
    def __init__(self) -> None:
        # Signals can arrive before `run` does.
        self.start = OperationStart("", "", "", "")
        self.steps = Steps(lambda: self.start, self._publish)
        self._listing: OperationListing | None = None
        self._end: State | None = None
        self._error = ""
        self._result: Any = None
        # When the clean-up is cut off, once a pass has cancelled the operation.
        self._deadline = math.inf
        self._suspended_by: set[str] = set()
        self._retry_asked = self._dismissed = False
        self._once_choice: OnceChoice = ""
        self._told_choice: OnceChoice = ""
        # A person has sent a signal that the record does not have yet.
        self._unrecorded = False
        self._restart: OperationStart | None = None
        self._early: list[tuple[str, Sequence[RawValue]]] = []

    async def run(self, arguments: Sequence[Any], perform: Perform) -> str:
        self.start = _read_start(arguments)
        self._listing = listing_of(self.start)
        self._dismissed = self.start.dismissed
        self._noting = asyncio.create_task(positions.keep_noting())
        if self.start.held:
            self._set_suspended(self._suspended_by | {"key"})
        for name, early_arguments in self._early:
            self.obey(name, early_arguments)
        body = asyncio.create_task(
            self._perform(perform) if self.start.error is None else self._await_retry()
        )
        while not body.done():
            try:
                await asyncio.shield(body)
            except asyncio.CancelledError:
                if workflow.cancellation_reason() is None or body.cancelled():
                    raise
                self.abort("its workflow was cancelled")
        if following := body.result():
            # Left to itself, the new run would get the memo that this one started with.
            memo = {MEMO: encode(listing_of(following))}
            workflow.continue_as_new(encode(following), memo=memo)
        if self._end == "cancelled":
            raise ApplicationError(self._error, type="OperationCancelled", non_retryable=True)
        return "done"

    def abort(self, reason: str, *, force: bool = False) -> None:
        """A person's abort, which stands until a retry."""
        self._note_signal(operations.ABORT)
        self._cancel(reason)
        if force and self.start.error is None:
            self.steps.cut_off = self.steps.cut_off or "its clean-up was cut off"

    def retry(self, choice: OnceChoice) -> None:
        self._retry_asked, self._once_choice = True, choice

    def suspend(self, suspended: bool) -> None:
        """A person's `resume` also ends the suspension that came from the key."""
        reached = self.steps.reached
        if suspended != reached.suspended:
            reached.suspended = suspended
            self._note_signal(operations.once_name(SUSPEND if suspended else RESUME, reached.names))
        self.steps.overrides_key |= not suspended and "key" in self._suspended_by
        self._set_suspended({*self._suspended_by, "person"} if suspended else set())

    def obey(self, name: str, raw: Sequence[RawValue]) -> None:
        """Handle a signal that is not for people. One that is malformed, or from another key, is dropped."""
        if name not in (*_FROM_THE_KEY, operations.SKIP_WAIT):
            return
        if not self._listing:
            self._early.append((name, raw))
        elif name == operations.SKIP_WAIT:
            self.steps.skip_waits()
        else:
            with suppress(Exception):
                key, value = (workflow.payload_converter().from_payload(each.payload) for each in raw[:2])
                if key == self.start.key:
                    self._obey_key(name, value)

    def status(self) -> dict[str, Any]:
        return status_of(self._current_listing(), self.start.steps + self.steps.finished)

    def _note_signal(self, milestone: str) -> None:
        self.steps.reach(milestone)
        self._unrecorded = True

    def _cancel(self, reason: str) -> None:
        if self._restart:
            self._restart = replace(self._restart, error=_aborted(reason))
        elif self.start.error is not None:
            self._retry_asked = False
        elif not self.steps.aborted:
            self.steps.cancel_reason = reason
            self._publish()

    def _obey_key(self, name: str, value: Any) -> None:
        if name == operations.HOLD:
            self.steps.overrides_key = False
            self._set_suspended(self._suspended_by | {"key"} if value else self._suspended_by - {"key"})
        elif name == operations.DISMISS:
            self._dismissed = True
            self._cancel("its key no longer wants it")
        elif name == operations.CANCEL:
            self._pre_empt(decode(Cancellation, value))
        elif self.start.error is not None:
            self._restart = self._next_run(decode(OperationStart, value))
            self._set_suspended(set())

    def _pre_empt(self, cancellation: Cancellation) -> None:
        """Unlike a dismissal, this leaves a failure standing, also one whose clean-up is still running."""
        if self._restart and self._restart.error is None:
            self._dismissed = True
            self._cancel(cancellation.reason)
        elif self.start.error is None and not self._end:
            self._deadline = min(self._deadline, cancellation.deadline)
            self._cancel(cancellation.reason)

    async def _cut_off_at_the_deadline(self) -> None:
        while (remaining := self._deadline - workflow.time()) > 0:
            timeout = None if remaining == math.inf else timedelta(seconds=remaining + 0.001)
            await self._until_the_deadline_moves(timeout)
        self.steps.cut_off = self.steps.cut_off or "its clean-up was cut off when its grace period ended"

    async def _until_the_deadline_moves(self, timeout: timedelta | None) -> None:
        deadline = self._deadline
        await wait_for(lambda: self._deadline != deadline, timeout, "Grace period")

    def _next_run(self, asked: OperationStart) -> OperationStart:
        if not asked.digest:
            # An item that is no longer wanted is retried with the input that it failed with.
            asked = replace(asked, input=self.start.input, lacks_input=self.start.lacks_input)
        if asked.error is None and asked.lacks_input:
            return replace(asked, error=operations.NO_INPUT)
        if asked.error is None and self._was_aborted() and not self._retry_asked:
            # The key decided before it heard of the abort.
            return replace(asked, error=_aborted(""))
        return asked

    def _was_aborted(self) -> bool:
        return operations.ABORT in self.steps.reached.names

    def _set_suspended(self, by: set[str]) -> None:
        self._suspended_by, self.steps.suspended = by, bool(by)
        self._publish()

    async def _perform(self, perform: Perform) -> OperationStart | None:
        self._publish()
        started = asyncio.create_task(self._announce(self._current_listing()))
        recording = asyncio.create_task(self._record_signals())
        grace = asyncio.create_task(self._cut_off_at_the_deadline())
        end: State = "done"

        async def call() -> None:
            self._result = await perform(self.start.input)

        try:
            await self.steps.carry_out(call)
        except asyncio.CancelledError:
            if not self.steps.aborted and not self.steps.cancelled_itself:
                raise
            self._dismissed |= self._deadline < math.inf and not self._was_aborted()
            self._error, end = self._explain(None), "cancelled" if self._dismissed else "failed"
        except Exception as error:
            # A clean-up that fails is announced as a failure, even if the key has cancelled the operation.
            self._error, end = self._explain(error), "failed"
        grace.cancel()
        self._result = None if self._error else self._result
        await started
        recording.cancel()
        await self._record_end(end)
        if self._error and not self._dismissed:
            return self._stay_failed(self.start)
        await self._close("cancelled" if self._error else "done")
        return None

    async def _record_end(self, end: State) -> None:
        recorded = await self._record(end, announce=True)
        if recorded.state == "done":
            # A restored run learns here that it has finished already.
            self._error, self._result = "", recorded.result
            return
        self._error = recorded.error or self._error
        if self.steps.is_behind:
            await self._tell_key("running")
        await self._finish_recording(recorded.state)

    def _explain(self, error: Exception | None) -> str:
        """Why the operation failed: the first cause, and then any error that its clean-up ended with."""
        last = (explain(error) or type(error).__name__) if error else ""
        if self.steps.is_behind:
            return last
        first = self.steps.handling or (error and not isinstance(error, CutOff) and _first_of(error))
        causes = [
            one_line(explain(first), 240) if first and explain(first) not in last else "",
            "" if self.steps.cancel_reason is None else _aborted(self.steps.cancel_reason),
            last if error or self.steps.aborted else "perform() awaited a task that had been cancelled",
        ]
        return "; then ".join(filter(None, causes))

    async def _record_signals(self) -> None:
        while True:
            await wait_for(lambda: self._unrecorded)
            try:
                await self._record("running")
            except ActivityError as error:
                if not isinstance(error.cause, ApplicationError):
                    return
                self.steps.check_behind(error.cause)

    async def _record(
        self, state: State, *, announce: bool = False, of: OperationStart | None = None
    ) -> Recorded:
        """Bring the record up to date, however long that takes."""
        self._unrecorded = False
        listing = replace(listing_of(of or self.start), state=state, error=self._error, result=self._result)
        holds = [] if state == "running" else self.steps.unwinding.ever_held
        activity = workflow.start_activity(
            operations.RECORD,
            encode(RecordRequest(listing, self.start.cluster, self.steps.reached, announce, holds)),
            task_queue=operations.operations_queue(operations.instance_of(workflow.info().workflow_id)),
            start_to_close_timeout=timedelta(minutes=2),
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(timedelta(milliseconds=200), maximum_interval=timedelta(seconds=10)),
            summary="Update its record",
        )
        while not activity.done():
            await wait_for(activity.done)
        recorded = decode(Recorded, activity.result())
        if state != "running":
            self.start = replace(self.start, needs_retry=recorded.needs_retry, once=recorded.once)
        return recorded

    async def _finish_recording(self, state: str) -> None:
        """Signals can arrive while the record of a failure or a cancellation is being written."""
        while self._unrecorded or (self._dismissed and state == "failed"):
            state = (await self._record("failed" if self._unrecorded else "cancelled")).state

    def _stay_failed(self, attempt: OperationStart) -> OperationStart:
        """The new run replays none of the author's code, so it still works after that code is fixed."""
        known = {"needs_retry": self.start.needs_retry, "once": self.start.once}
        steps = self.start.steps + self.steps.finished
        return replace(attempt, error=self._error, held=False, steps=steps, **known)  # type: ignore[arg-type]

    async def _await_retry(self) -> OperationStart | None:
        self._end, self._error = "failed", self.start.error or ""
        if self.start.needs_retry is None:
            await self._record("failed")
        self._publish()
        await self._tell_key("failed")
        while True:
            await wait_for(
                lambda: (
                    self._retry_asked != (self._end == "retrying")
                    or (self._retry_asked and self._once_choice != self._told_choice)
                    or self._dismissed
                    or bool(self._restart)
                    or self._unrecorded
                )
            )
            # The key may have followed its restart with another signal, which must not get lost.
            if self._restart and not self._dismissed:
                return await self._follow(self._restart)
            if self._dismissed:
                self.start = self._restart or self.start
                await self._finish_recording("failed")
                await self._close("cancelled")
                return None
            await self._record("failed")
            self._refuse_a_bare_retry()
            # The key decides when, because the limit is the key's to keep.
            self._end, self._told_choice = "retrying" if self._retry_asked else "failed", self._once_choice
            self._publish()
            await self._tell_key("retry" if self._retry_asked else "withdrawn")

    async def _follow(self, restart: OperationStart) -> OperationStart:
        if not (self._was_aborted() and (restart.error or "").startswith("aborted")):
            return replace(restart, held="key" in self._suspended_by)
        self._error = restart.error or ""
        await self._record("failed", of=restart)
        return replace(self._stay_failed(restart), dismissed=self._dismissed)

    def _refuse_a_bare_retry(self) -> None:
        self._error = self.start.error or ""
        if self._retry_asked and self.start.once and not self._once_choice:
            self._retry_asked = False
            question = operations.once_question(self.start.once)
            self._error = f'not retried: {question}, with "repeat" or "skip". It failed with: {self._error}'

    async def _close(self, end: State) -> None:
        self._end = end
        self._publish()
        await self._tell_key("done" if end == "done" else "gone")

    async def _tell_key(self, news: News) -> None:
        start = self.start
        report = Report(
            *(start.operation, start.item, news, start.digest, start.token, self._error),
            needs_retry=bool(start.needs_retry),
            once=self._once_choice,
            kept=bool(start.once),
            behind=self.steps.is_behind,
            result=self._result,
        )
        key = workflow_id(operations.instance_of(workflow.info().workflow_id), start.controller, start.key)
        # If someone has terminated the key's workflow, the next one finds this operation by its record.
        with suppress(FailureError):
            await workflow.get_external_workflow_handle(key).signal(operations.REPORT, encode(report))

    async def _announce(self, listing: OperationListing) -> None:
        # The activity logs its own failure, which must not fail the operation.
        with suppress(FailureError):
            await workflow.execute_activity(
                operations.ANNOUNCE,
                encode(Announcement(listing, self.start.cluster)),
                task_queue=operations.operations_queue(operations.instance_of(workflow.info().workflow_id)),
                start_to_close_timeout=timedelta(seconds=10),
                retry_policy=RetryPolicy(maximum_attempts=2),
                summary="Post an Event",
            )

    def _current_listing(self) -> OperationListing:
        steps = self.steps
        state = self._end or ("aborting" if steps.aborted else "suspended" if steps.is_held() else "running")
        step, since = ("", workflow.time()) if self._end else steps.current()
        listing = listing_of(self.start)
        error = self._error or (explain(steps.handling) if steps.handling and not self._end else "")
        return replace(
            listing,
            state=state,
            step=step,
            since=since,
            error=one_line(error),
            once=list(dict.fromkeys([*listing.once, *steps.once_begun()])),
            result=self._result if state == "done" else None,
            holds=[] if self._end else steps.holds(),
        )

    def _is_news(self, listing: OperationListing, shown: OperationListing) -> bool:
        has_another_error = self._end == "failed" and (listing.error, listing.once) != (
            shown.error,
            shown.once,
        )
        return has_another_error or listing.state != shown.state

    def _publish(self, new_step: bool = False) -> None:
        """Whether the memo is written never depends on a step's name, so a new summary replays."""
        if not self._listing:
            return
        listing = self._current_listing()
        workflow.set_current_details(details_of(listing, self.start.steps + self.steps.finished))
        if new_step or self._is_news(listing, self._listing):
            workflow.upsert_memo({MEMO: encode(listing)})
        if search_attributes.shown_state():
            search_attributes.show(listing.controller, listing.state)
        self._listing = listing


def _aborted(reason: str) -> str:
    return f"aborted: {reason}" if reason else "aborted"


def _first_of(error: BaseException) -> BaseException | None:
    """The exception that was being handled when `error` was raised, unless `error` is to replace it."""
    first = None
    while isinstance(error.__context__, Exception) and not error.__suppress_context__:
        first = error = error.__context__
    return first


def _read_start(arguments: Sequence[Any]) -> OperationStart:
    try:
        return decode(OperationStart, arguments[0] if arguments else None)
    except ValidationError:
        message = "an operation is started by its key's pass, with operate(), and not by hand"
        raise ApplicationError(message, non_retryable=True) from None
