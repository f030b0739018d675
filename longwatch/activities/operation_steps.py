"""The activity behind one step or wait of an operation. It tries the step until that succeeds.

Retries and waits happen inside the activity, so the operation's history does not grow with them.
"""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import closing
from datetime import timedelta
from typing import Any, NoReturn

import structlog
from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from longwatch.activities.read_watches import ReadWatches
from longwatch.activities.steps import StepRunner
from longwatch.activities.traffic import Traffic
from longwatch.core.declaration import Controller
from longwatch.core.durations import format_duration
from longwatch.core.operations import ALL_SUSPENDED, GIVE_WAY, OperationStep
from longwatch.core.text import first_and_count
from longwatch.core.wire import STEP_STOPPED, StepRequest, StepResult, activity_name, decode
from longwatch.kube.backoff import Backoff
from longwatch.kube.reader import Read
from longwatch.process import metrics
from longwatch.process.identity import PROCESS_ID, SCHEDULED_BY

RECHECK_INTERVAL = 30.0
LONGEST_RETRY_DELAY = 30.0
# A wait's looks are this far apart on average, so that an object that changes all the time cannot spin it.
_LOOK_INTERVAL = 0.4
_LONGEST_LOOK = 600.0
# An attempt that is under way when the operation is suspended or aborted gets this long to finish.
_GRACE = 10.0
# Temporal tells an activity of its cancellation in the answer to a heartbeat.
_HEARTBEAT_ROUND_TRIP = 0.03
# About ten minutes of Temporal's retries, in which a rolling update may bring a worker that has the step.
_ATTEMPTS_AT_AN_UNKNOWN_STEP = 66
# The SDK logs no warning for such an error. An operation logs its failure once, at its end.
_BENIGN = ApplicationErrorCategory.BENIGN

log = structlog.get_logger()


def operation_activity(
    controller: Controller, step: str, runner: StepRunner, traffic: Mapping[str, Traffic]
) -> Callable[..., Any]:
    """`traffic` gives the `Traffic` of each kind of operation, by its name."""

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
                value = await _StepActivity(
                    controller, step, runner, request, traffic[request.operation]
                ).run()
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
    def __init__(
        self, controller: Controller, step: str, runner: StepRunner, request: OperationStep, traffic: Traffic
    ) -> None:
        self._controller, self._step, self._runner, self._request = controller, step, runner, request
        self._traffic, self._waits = traffic, request.mode == "until"
        info = activity.info()
        # A wait's timeout goes on through a change of worker. A step gets its full time on each.
        began = info.scheduled_time.timestamp() if self._waits else time.time()
        self._deadline = float("inf") if request.timeout is None else began + request.timeout
        self._waiting_for: str = info.heartbeat_details[0] if info.heartbeat_details else ""
        self._failures = 0

    async def run(self) -> Any:
        heart = asyncio.create_task(self._beat())
        try:
            if self._step == GIVE_WAY:
                return await _unless_shut_down([self._traffic.give_way(self._request.item)], None)
            with closing(ReadWatches(self._runner.kube)) as watches:
                value = await self._try_until_done(watches)
            self._traffic.expect(self._request.item)
            return value
        finally:
            heart.cancel()

    async def _try_until_done(self, watches: ReadWatches) -> Any:
        retries, next_look = Backoff(0.2, LONGEST_RETRY_DELAY), -math.inf
        while True:
            reads: set[Read] = set()
            watches.changed.clear()
            # After a quiet spell two looks may follow each other, so a recheck delays no change.
            next_look = max(next_look + _LOOK_INTERVAL, time.monotonic())
            with self._traffic.attempt(self._request.item):
                result = await self._attempt(reads)
            if result.stopped == "suspended":
                raise ApplicationError(result.error, type=ALL_SUSPENDED, non_retryable=True, category=_BENIGN)
            error = _error_of(result)
            if not error and (result.value or not self._waits):
                return result.value
            # The runner names the cluster just before it calls the step, and not if it turns the step away.
            may_have_run = bool(result.cluster)
            if error and (result.permanent or (self._request.mode == "once" and may_have_run)):
                _fail(f"failed: {error}", timed_out=False)
            if activity.is_cancelled():
                raise asyncio.CancelledError
            if error:
                self._note_failure(error)
            else:
                self._say(result.waiting_for)
                retries.reset()
                watches.follow(reads)
            if time.time() >= self._deadline:
                self._give_up(error)
            await self._rest(
                retries.next() if error else RECHECK_INTERVAL, None if error else watches.changed
            )
            await asyncio.sleep(next_look - time.monotonic() if self._waits else 0)
            # Hear of a suspension or an abort before the next attempt writes.
            activity.heartbeat(self._waiting_for)
            await asyncio.sleep(_HEARTBEAT_ROUND_TRIP)

    async def _attempt(self, reads: set[Read]) -> StepResult:
        request = self._request
        step_request = StepRequest(
            request.key,
            request.cluster,
            request.arguments,
            may_write=request.mode != "read",
            retrying=self._failures > 0,
            in_operation=True,
        )
        attempt = asyncio.create_task(self._runner.run(self._controller, self._step, step_request, reads))
        # Even the last attempt before the deadline gets time to finish.
        patience = max(self._deadline - time.time(), _GRACE)
        try:
            await asyncio.wait([attempt], timeout=min(patience, _LONGEST_LOOK) if self._waits else patience)
        except asyncio.CancelledError:
            details = activity.cancellation_details()
            if details and details.cancel_requested:
                await asyncio.wait([attempt], timeout=_GRACE)
            if not attempt.done():
                await _stop(attempt)
                raise
        if not attempt.done():
            await _stop(attempt)
            if not self._waits:
                _fail(f"did not finish in {self._timeout()}, and may or may not have run", timed_out=True)
            return StepResult(stopped="timeout", error="the step did not return")
        return attempt.result()

    async def _rest(self, seconds: float, changed: asyncio.Event | None) -> None:
        timeout = min(seconds, self._deadline - time.time())
        await _unless_shut_down([changed.wait()] if changed else [], timeout)

    async def _beat(self) -> None:
        # Temporal Cloud bills each heartbeat, so a wait sends fewer as it goes on.
        timeout = activity.info().heartbeat_timeout or timedelta(seconds=10)
        intervals = Backoff(0.5, timeout.total_seconds() * (0.4 if self._waits else 0.2))
        while True:
            await intervals.wait()
            activity.heartbeat(self._waiting_for)

    def _say(self, text: str) -> None:
        if text != self._waiting_for:
            self._waiting_for = text
            activity.heartbeat(text)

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
