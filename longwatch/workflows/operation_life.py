"""The life of one operation's workflow: perform, tell the key, and after a failure wait for a retry."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

from pydantic import ValidationError
from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy
from temporalio.exceptions import ApplicationError, FailureError

from longwatch.core import operations
from longwatch.core.keys import workflow_id
from longwatch.core.operations import Announcement, News, OperationListing, OperationStart, Report, State
from longwatch.core.text import explain, one_line
from longwatch.core.wire import MEMO, RECONCILE, decode, encode
from longwatch.workflows import operation_report, search_attributes
from longwatch.workflows.operation_steps import Steps, wait_for

Perform = Callable[[Any], Awaitable[None]]


class Life:
    def __init__(self) -> None:
        # Signals can arrive before `run` does.
        self.start = OperationStart("", "", "", "")
        self.steps = Steps(lambda: self.start, self._publish)
        self._listing: OperationListing | None = None
        self._end: State | None = None
        self._error = ""
        self._abort_reason = ""
        self._suspended_by: set[str] = set()
        self._retry_asked = self._dismissed = False
        self._restart: OperationStart | None = None
        self._early: list[tuple[str, Sequence[RawValue]]] = []

    async def run(self, arguments: Sequence[Any], perform: Perform) -> str:
        self.start = _read_start(arguments)
        self._listing = operation_report.listing_of(self.start)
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
            memo = {MEMO: encode(operation_report.listing_of(following))}
            workflow.continue_as_new(encode(following), memo=memo)
        if self._end == "cancelled":
            raise ApplicationError(self._error, type="OperationCancelled", non_retryable=True)
        return "done"

    def abort(self, reason: str) -> None:
        if self._restart:
            self._restart = replace(self._restart, error=_aborted(reason))
        elif self.start.error is not None:
            self._retry_asked = False
        elif not self.steps.aborted:
            self.steps.aborted, self._abort_reason = True, reason
            self._publish()

    def retry(self) -> None:
        self._retry_asked = True

    def suspend(self, suspended: bool) -> None:
        """A person's `resume` also ends the suspension that came from the key."""
        self._set_suspended({*self._suspended_by, "person"} if suspended else set())
        self.steps.nudge()

    def obey(self, name: str, raw: Sequence[RawValue]) -> None:
        """Handle a signal that is not for people. One that is malformed, or from another key, is dropped."""
        if name == RECONCILE:
            self.steps.nudge()
        if name not in (operations.HOLD, operations.DISMISS, operations.RESTART, operations.SKIP_WAIT):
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
        return operation_report.status(self._current_listing(), self.steps.finished)

    def _obey_key(self, name: str, value: Any) -> None:
        if name == operations.HOLD:
            self._set_suspended(self._suspended_by | {"key"} if value else self._suspended_by - {"key"})
        elif name == operations.DISMISS:
            self._dismissed = True
            self.abort("its key no longer wants it")
        elif self.start.error is not None:
            restart = decode(OperationStart, value)
            # An item that is no longer wanted is retried with the input that it failed with.
            self._restart = restart if restart.digest else replace(restart, input=self.start.input)
            self._set_suspended(set())

    def _set_suspended(self, by: set[str]) -> None:
        self._suspended_by, self.steps.suspended = by, bool(by)
        self._publish()

    async def _perform(self, perform: Perform) -> OperationStart | None:
        self._publish()
        started = asyncio.create_task(self._announce(self._current_listing()))
        end: State = "done"
        try:
            await self.steps.carry_out(lambda: perform(self.start.input))
        except asyncio.CancelledError:
            if not self.steps.aborted and not self.steps.cancelled_itself:
                raise
            self._error, end = _aborted(self._abort_reason), "cancelled" if self._dismissed else "failed"
        except Exception as error:
            # A clean-up that fails is announced as a failure, even if the key has cancelled the operation.
            self._error, end = explain(error) or type(error).__name__, "failed"
        await started
        await self._announce(replace(self._current_listing(), state=end, error=self._error))
        if self._error and not self._dismissed:
            # The new run replays none of the author's code, so it still works after that code is fixed.
            return replace(self.start, error=self._error, held=False)
        await self._close("cancelled" if self._error else "done")
        return None

    async def _await_retry(self) -> OperationStart | None:
        self._end, self._error = "failed", self.start.error or ""
        self._publish()
        await self._tell_key("failed")
        while True:
            await wait_for(
                lambda: (
                    self._retry_asked != (self._end == "retrying") or self._dismissed or bool(self._restart)
                )
            )
            # The key may have followed its restart with another signal, which must not get lost.
            if self._restart and not self._dismissed:
                return replace(self._restart, held="key" in self._suspended_by)
            if self._dismissed:
                self.start = self._restart or self.start
                await self._close("cancelled")
                return None
            # The key decides when, because the limit is the key's to keep.
            self._end = "retrying" if self._retry_asked else "failed"
            self._publish()
            await self._tell_key("retry" if self._retry_asked else "withdrawn")

    async def _close(self, end: State) -> None:
        self._end = end
        self._publish()
        await self._tell_key("done" if end == "done" else "gone")

    async def _tell_key(self, news: News) -> None:
        start = self.start
        report = Report(start.operation, start.item, news, start.digest, start.token, self._error)
        key = workflow_id(operations.instance_of(workflow.info().workflow_id), start.controller, start.key)
        # If someone has terminated the key's workflow, the next one finds this operation by its memo.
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
        listing = operation_report.listing_of(self.start)
        return replace(listing, state=state, step=step, since=since, error=one_line(self._error))

    def _publish(self, new_step: bool = False) -> None:
        """Whether the memo is written never depends on a step's name, so a new summary replays."""
        if not self._listing:
            return
        listing = self._current_listing()
        workflow.set_current_details(operation_report.details(listing, self.steps.finished))
        if new_step or listing.state != self._listing.state:
            workflow.upsert_memo({MEMO: encode(listing)})
        if search_attributes.shown_state():
            search_attributes.show(listing.controller, listing.state)
        self._listing = listing


def _aborted(reason: str) -> str:
    return f"aborted: {reason}" if reason else "aborted"


def _read_start(arguments: Sequence[Any]) -> OperationStart:
    try:
        return decode(OperationStart, arguments[0] if arguments else None)
    except ValidationError:
        message = "an operation is started by its key's pass, with operate(), and not by hand"
        raise ApplicationError(message, non_retryable=True) from None
