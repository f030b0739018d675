"""The activity behind one step or wait of an operation. It tries the step until that succeeds.

Retries and waits happen inside the activity, so the operation's history does not grow with them.
"""

import asyncio
import math
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NoReturn

import structlog
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from longwatch.activities.context import is_permanent
from longwatch.activities.heartbeats import Confirmation, GivenUp, beating
from longwatch.activities.holding import Holder
from longwatch.activities.pacing import Pace
from longwatch.activities.read_watches import ReadWatches
from longwatch.activities.runner import StepRunner
from longwatch.activities.shared_watches import SharedWatches
from longwatch.client.gate import Gate
from longwatch.core.declaration import Controller
from longwatch.core.outcomes import StepFailed
from longwatch.core.rbac import unwatched_kinds
from longwatch.core.text import explain, first_and_count, format_duration
from longwatch.core.wire import STEP_STOPPED, activity_name, decode
from longwatch.core.wire.keys import StepRequest, StepResult
from longwatch.core.wire.operations import (
    ALL_SUSPENDED,
    AWAIT_RESUME,
    BEHIND,
    GIVE_WAY,
    LET_GO,
    TAKE_HOLD,
    Hold,
    OperationStep,
)
from longwatch.kube import KubeError
from longwatch.kube.backoff import Backoff
from longwatch.kube.reading import Read
from longwatch.process import metrics
from longwatch.process.identity import PROCESS_ID, SCHEDULED_BY
from longwatch.records import operations as rules
from longwatch.records import results
from longwatch.records.operations import Behind, Once, Record
from longwatch.records.store import Store

RECHECK_INTERVAL = 30.0
LONGEST_RETRY_DELAY = 30.0
# A wait's looks are this far apart on average, so that an object that changes all the time cannot spin it.
_LOOK_INTERVAL = 0.4
_LONGEST_LOOK = 600.0
# A step inside a hold looks this often for who waits for it, and says so after this text.
_WAITERS_INTERVAL, _MEANWHILE = 5.0, "; meanwhile "
# An attempt that is under way when the operation is suspended or aborted gets this long to finish.
_GRACE = 10.0
# A write starts only this soon after Temporal has confirmed its step. A look that only reads may be later.
_CONFIRMED_FOR_A_WRITE, _CONFIRMED_FOR_A_LOOK = 1.0, 10.0
# About ten minutes of Temporal's retries, in which a rolling update may bring a worker that has the step.
_ATTEMPTS_AT_AN_UNKNOWN_STEP = 66
# Stays in a record in place of a result that does not fit, which would otherwise read as None. It is stored.
_TOO_LARGE = "!"
# The SDK logs no warning for such an error. An operation logs its failure once, at its end.
_BENIGN = ApplicationErrorCategory.BENIGN

log = structlog.get_logger()


@dataclass(frozen=True)
class StepHost:
    """What a running worker gives its operations' steps."""

    runner: StepRunner
    gate: Gate
    store: Store
    watches: SharedWatches
    # Gives a record to the operation with this workflow id, which 0.2.0 started.
    record_old: Callable[[str], Awaitable[Record | None]]
    # By the name of the operation.
    paces: defaultdict[str, Pace] = field(default_factory=lambda: defaultdict(Pace))


def behind_error(error: Behind) -> ApplicationError:
    return ApplicationError(str(error), error.milestones, type=BEHIND, non_retryable=True, category=_BENIGN)


def operation_activity(controller: Controller, step: str, host: StepHost) -> Callable[..., Any]:
    @activity.defn(name=activity_name(controller.name, step))
    async def run_step(argument: dict[str, Any]) -> Any:
        request, info = decode(OperationStep, argument), activity.info()
        with structlog.contextvars.bound_contextvars(
            controller=controller.name,
            key=request.key,
            operation=request.operation,
            item=request.item,
            workflow_id=info.workflow_id,
            step=step,
        ):
            try:
                value = await _StepActivity(controller, step, host, request).run()
            except Behind as error:
                raise behind_error(error) from None
            except GivenUp as error:
                log.warning("a step did not go on, because Temporal had given up on it")
                raise ApplicationError(str(error), category=_BENIGN) from None
            except ApplicationError as error:
                if error.type == STEP_STOPPED:
                    _observe(controller, request, step, "failed")
                raise
            _observe(controller, request, step, "done")
            return value

    return run_step


@activity.defn(dynamic=True)
async def unknown_step(arguments: Sequence[RawValue]) -> None:
    """Takes a step that this worker does not have.

    During a rolling update another worker may have it, so Temporal is left to retry. But if this very process
    scheduled the step, its own code uses a step that it does not declare, and no retry can help.
    """
    info, request = activity.info(), activity.payload_converter().from_payload(arguments[0].payload)
    controller, _, step = info.activity_type.removeprefix("longwatch.").partition(".")
    cause = f"{step} is not among the `steps` of the {controller} controller"
    is_last_attempt = request.get("mode") == "once" or info.attempt >= _ATTEMPTS_AT_AN_UNKNOWN_STEP
    if request.get(SCHEDULED_BY) == PROCESS_ID or is_last_attempt:
        _fail(f"did not run: {cause}", timed_out=False)
    raise ApplicationError(f"{cause} on the worker that took it")


class _StepActivity:
    def __init__(self, controller: Controller, step: str, host: StepHost, request: OperationStep) -> None:
        self._controller, self._step, self._host, self._request = controller, step, host, request
        self._waits = request.mode == "until"
        self._every = request.every or RECHECK_INTERVAL
        self._key = None if request.overrides_key else request.key
        info = activity.info()
        # A wait's timeout goes on through a change of worker. A step gets its full time on each.
        began = info.scheduled_time.timestamp() if self._waits else time.time()
        self._deadline = float("inf") if request.timeout is None else began + request.timeout
        said: str = info.heartbeat_details[0] if info.heartbeat_details else ""
        self._waiting_for, _, self._waiters = said.partition(_MEANWHILE)
        self._confirmation = Confirmation(self._details)
        self._failures, self._checked_at, self._has_written = 0, -math.inf, False
        # Set once this activity has tried to record that its `once` step begins.
        self._begun_by = ""

    async def run(self) -> Any:
        timeout = activity.info().heartbeat_timeout or timedelta(seconds=10)
        longest = timeout.total_seconds() * (0.4 if self._waits else 0.2)
        # Each heartbeat is a write in Temporal's database, and a wait's first look sends two of its own.
        with beating(longest, self._details, first=longest / 2 if self._waits else 0.5):
            if self._step == GIVE_WAY:
                return await _unless_shut_down([self._host.paces[self._request.operation].wait()], None)
            if self._step == AWAIT_RESUME:
                opened = self._host.gate.until_open(self._controller.name, self._key, self._say_why_held)
                return await _unless_shut_down([opened], None)
            with closing(ReadWatches(self._host.watches, unwatched_kinds(self._controller))) as watches:
                naming = asyncio.create_task(self._name_waiters()) if self._request.holds else None
                try:
                    return await self._try_until_done(watches)
                except asyncio.CancelledError:
                    if self._begun_by:
                        # Its record may say that it began, so another activity could not run it.
                        _fail(
                            "did not run: it was stopped while its record could not be written",
                            timed_out=False,
                        )
                    raise
                finally:
                    if naming:
                        naming.cancel()

    async def _try_until_done(self, watches: ReadWatches) -> Any:
        retries, next_look = Backoff(0.2, min(LONGEST_RETRY_DELAY, self._every)), -math.inf
        while True:
            reads: set[Read] = set()
            watches.changed.clear()
            # After a quiet spell two looks may follow each other, so a recheck delays no change.
            next_look = max(next_look + _LOOK_INTERVAL, time.monotonic())
            result = await self._attempt(reads)
            error = _error_of(result)
            if not error and (result.is_true or not self._waits):
                return result.value
            # The runner names the cluster just before it calls the step, and not if it turns the step away.
            if error and self._request.mode == "once" and result.cluster and result.in_doubt:
                _fail(f"got no clear answer, and may or may not have run: {error}", timed_out=True)
            if error and (result.permanent or (self._request.mode == "once" and result.cluster)):
                _fail(f"failed: {error}", timed_out=False)
            await self._stop_if_cancelled()
            if error:
                self._note_failure(error)
            else:
                self._say(result.waiting_for)
                retries.reset()
                watches.follow(reads)
            if time.time() >= self._deadline:
                # A suspension stops the clock, and its news may still be on the way.
                await self._confirmation.confirm()
                await self._stop_if_cancelled()
                self._give_up(error)
            await self._rest(retries.next() if error else self._every, None if error else watches.changed)
            await asyncio.sleep(next_look - time.monotonic() if self._waits else 0)

    async def _attempt(self, reads: set[Read]) -> StepResult:
        try:
            if error := await self._ask_whether_to_go_on():
                return StepResult(stopped="failed", error=error)
        except (RPCError, KubeError) as error:
            return StepResult(stopped="failed", error=explain(error))
        attempt = asyncio.create_task(self._record_and_run(reads))
        # Even the last attempt before the deadline gets time to finish.
        patience = max(self._deadline - time.time(), _GRACE)
        ends_at = time.time() + (min(patience, _LONGEST_LOOK) if self._waits else patience)
        try:
            await asyncio.wait([attempt], timeout=ends_at - time.time())
        except asyncio.CancelledError:
            await self._let_finish(attempt, ends_at)
            if not attempt.done() and self._request.mode != "once":
                raise
        finally:
            has_finished = attempt.done()
            await _stop(attempt)
        if not has_finished and not self._waits:
            what = f"did not finish in {self._timeout()}" if time.time() >= ends_at else "was cut short"
            _fail(f"{what}, and may or may not have run", timed_out=True)
        return (
            attempt.result()
            if has_finished
            else StepResult(stopped="timeout", error="the step did not return")
        )

    async def _ask_whether_to_go_on(self) -> str:
        """Ask the gate and Temporal before an attempt. Returns an error, or raises to end the activity."""
        await self._host.runner.own_cluster(self._request.cluster)
        if refusal := await self._host.gate.why_not(self._controller.name, self._key, records=True):
            if self._begun_by:
                # Another activity would take the record for a sign that the step has run.
                return refusal.reason
            raise ApplicationError(refusal.reason, type=ALL_SUSPENDED, non_retryable=True, category=_BENIGN)
        # A wait that looks often also hears of a cancellation that soon.
        await self._confirmation.confirm(within=min(_CONFIRMED_FOR_A_LOOK, self._every) if self._waits else 0)
        await self._stop_if_cancelled()
        return ""

    async def _stop_if_cancelled(self) -> None:
        if activity.is_cancelled():
            raise asyncio.CancelledError
        if self._confirmation.is_cancelled:
            # The SDK reports a cancellation only once a heartbeat of its own has told it.
            activity.heartbeat(*self._details())
            await activity.wait_for_cancelled()
            raise asyncio.CancelledError

    async def _let_finish(self, attempt: "asyncio.Task[StepResult]", ends_at: float) -> None:
        """After an abort or a suspension, a `once` step gets all its time, and any other a little."""
        details = activity.cancellation_details()
        if not details or not details.cancel_requested:
            return
        ends_at = ends_at if self._request.mode == "once" else time.time() + _GRACE
        while not attempt.done() and time.time() < ends_at and not activity.is_worker_shutdown():
            await asyncio.wait([attempt], timeout=min(ends_at - time.time(), 2))
            # The SDK cancels an activity only once, so it would not tell of `abort --force`.
            await self._confirmation.confirm(within=_CONFIRMED_FOR_A_WRITE)

    async def _record_and_run(self, reads: set[Read]) -> StepResult:
        request, converter = self._request, activity.client().data_converter
        # A pause from here on must stop the step's writes, since Temporal may give up on it meanwhile.
        began_at, self._has_written = time.time(), False
        try:
            if self._step in (TAKE_HOLD, LET_GO):
                return await self._take_or_let_go(reads)
            once = await self._check_record()
        except (RPCError, KubeError, StepFailed) as error:
            return StepResult(stopped="failed", error=explain(error), permanent=is_permanent(error))
        if once and once.skip:
            if once.result == _TOO_LARGE:
                _fail("cannot be skipped, because its result was too large to record", timed_out=False)
            return StepResult(await results.unpack(converter, once.result))
        if not self._waits and time.time() - began_at > _CONFIRMED_FOR_A_WRITE:
            await self._confirmation.confirm()
        step_request = StepRequest(
            request.key,
            request.cluster,
            request.arguments,
            may_write=request.mode != "read",
            retrying=self._failures > 0,
            in_operation=True,
            waits=self._waits,
            cancel_reason=request.cancel_reason,
        )
        result = await self._host.runner.run(
            self._controller, self._step, step_request, reads, self._before_write, activity.info().workflow_id
        )
        if once and result.value is not None:
            await self._record_result(await results.pack(converter, result.value))
        return result

    async def _take_or_let_go(self, reads: set[Read]) -> StepResult:
        holder, hold = self._holder(reads), decode(Hold, self._request.arguments[0])
        if self._step == LET_GO:
            await self._check_record()
            await holder.let_go(hold)
            return StepResult()
        is_check_due = await self._prepare_check()
        obstacle = await holder.take(hold, activity.info().scheduled_time.timestamp())
        # Taking the object checks the record too, so only a waiter needs this.
        if obstacle and is_check_due:
            await self._advance_record()
        return StepResult(is_true=not obstacle, waiting_for=obstacle)

    def _holder(self, reads: set[Read]) -> Holder:
        request = self._request
        assert request.listing
        kube = self._host.runner.kube._intercepted(
            lambda _: None, lambda _: None, on_read=reads.add, prepare=self._before_write
        )
        return Holder(kube, self._host.store, request.listing.attempt, request.reached, request.holds)

    async def _name_waiters(self) -> None:
        while True:
            await asyncio.sleep(_WAITERS_INTERVAL)
            # The step itself reports a cluster that cannot be read.
            with suppress(KubeError):
                if (waiters := await self._holder(set()).who_waits()) != self._waiters:
                    self._waiters = waiters
                    activity.heartbeat(*self._details())

    def _details(self) -> tuple[str]:
        if not self._waiters:
            return (self._waiting_for,)
        return (f"{self._waiting_for or 'its step'}{_MEANWHILE}{self._waiters}",)

    async def _before_write(self) -> None:
        """A wait hears of a suspension or an abort before it writes. Any other step may finish."""
        is_first, self._has_written = not self._has_written, True
        await self._confirmation.confirm(within=0 if self._waits and is_first else _CONFIRMED_FOR_A_WRITE)
        if self._waits and self._confirmation.is_cancelled:
            raise GivenUp("its operation was suspended or aborted")
        if refusal := await self._host.gate.why_not(None, None):
            raise GivenUp(refusal.reason)

    async def _check_record(self) -> Once | None:
        """Raise Behind if the run must not go on. A `once` step is recorded here, before it begins."""
        return await self._advance_record() if await self._prepare_check() else None

    async def _prepare_check(self) -> bool:
        """Make sure that the run has a record and its holds. False if no check is due."""
        request, listing = self._request, self._request.listing
        if self._waits and time.monotonic() - self._checked_at < _CONFIRMED_FOR_A_LOOK:
            return False
        if not listing or not listing.recorded:
            old = await self._host.record_old(activity.info().workflow_id or "")
            if not listing and old and old.state != "running":
                _fail(
                    f"did not run: its record says that the operation has ended: {old.error}", timed_out=False
                )
        if not listing:
            self._checked_at = time.monotonic()
            return False
        if request.holds and self._step != LET_GO:
            await self._holder(set()).keep()
        return True

    async def _advance_record(self) -> Once | None:
        request, listing = self._request, self._request.listing
        assert listing
        if request.once:
            self._begun_by = self._begun_by or uuid.uuid4().hex[:8]

        def advance(record: Record | None) -> Record:
            record = rules.advanced(record, listing.attempt, request.reached)
            if not request.once:
                return record
            return rules.with_once(record, request.once[0], Once(request.once[1], self._begun_by))

        record = await self._host.store.change(listing.attempt, advance)
        self._checked_at = time.monotonic()
        return request.once and record.once[request.once[0]]

    async def _record_result(self, result: str) -> None:
        listing, once = self._request.listing, self._request.once
        assert listing
        assert once

        def keep(record: Record | None) -> Record | None:
            marked = rules.with_result(record, once[0], self._begun_by, _TOO_LARGE)
            return rules.with_result(marked, once[0], self._begun_by, result)

        try:
            await self._host.store.change(listing.attempt, keep)
        except KubeError as error:
            log.warning("could not record a result, which `retry --once skip` will lack", error=str(error))

    async def _rest(self, seconds: float, changed: asyncio.Event | None) -> None:
        timeout = min(seconds, self._deadline - time.time())
        await _unless_shut_down([changed.wait()] if changed else [], timeout)

    def _say_why_held(self, reason: str) -> None:
        self._say(f"a worker to take its step: {reason}")

    def _say(self, text: str) -> None:
        if text != self._waiting_for:
            self._waiting_for = text
            activity.heartbeat(*self._details())

    def _note_failure(self, error: str) -> None:
        self._failures += 1
        metrics.OPERATION_RETRIES.labels(self._controller.name, self._request.operation, self._step).inc()
        text = f"a retry, after: {error}"
        if text != self._waiting_for:
            log.warning("a step of an operation failed, retrying", error=error)
        self._say(text)

    def _give_up(self, error: str) -> NoReturn:
        if error:
            _fail(f"was still failing at its timeout: {error}", timed_out=self._waits)
        _fail(f"timed out waiting for {self._waiting_for or 'a true result'}", timed_out=True)

    def _timeout(self) -> str:
        return format_duration(timedelta(seconds=self._request.timeout or 0))


def _error_of(result: StepResult) -> str:
    """Unlike a pass, an operation does not go on while a part of a step has failed."""
    effects = result.effects
    partial = first_and_count(effects.errors, effects.error_count) if effects.errors else ""
    return result.error or partial or result.conflict


async def _unless_shut_down(events: list[Coroutine[Any, Any, Any]], timeout: float | None) -> None:
    """Wait for the first of the events or the timeout. A worker that shuts down hands the step on."""
    tasks = [asyncio.create_task(event) for event in (activity.wait_for_worker_shutdown(), *events)]
    try:
        await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if activity.is_worker_shutdown():
        raise ApplicationError(
            "moved to another worker, because this one shut down",
            next_retry_delay=timedelta(milliseconds=1),
            category=_BENIGN,
        )


async def _stop(attempt: "asyncio.Task[StepResult]") -> None:
    attempt.cancel()
    await asyncio.wait([attempt])


def _fail(message: str, *, timed_out: bool) -> NoReturn:
    raise ApplicationError(message, timed_out, type=STEP_STOPPED, non_retryable=True, category=_BENIGN)


def _observe(controller: Controller, request: OperationStep, step: str, outcome: str) -> None:
    seconds = max(time.time() - activity.info().scheduled_time.timestamp(), 0)
    metrics.OPERATION_STEP_SECONDS.labels(controller.name, request.operation, step, outcome).observe(seconds)
