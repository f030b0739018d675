"""Keeps slow and hung steps from using up the worker's slots, which all controllers share.

A step that has not finished after about a second is not interrupted. Its activity returns a ticket, which
frees the slot, and the step goes on as a task of this process. The workflow then waits for the result with a
second activity, on a task queue that only this process polls. That activity only waits and sends heartbeats.

In a burst every step is slow, and that second activity would double Temporal's load. So a step keeps its slot
a little longer while other steps of its controller are ending in theirs.
"""

import asyncio
import time
import uuid
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.worker import Worker

from longwatch.activities.heartbeats import beating
from longwatch.core.wire import STEP_STOPPED, decode, encode
from longwatch.core.wire.keys import LONG_STEP, LONG_STEP_TIMEOUT, STEP_TIME_LIMIT, StepResult, TicketClaim

_FASTEST_HEARTBEAT, _SLOWEST_HEARTBEAT = 5.0, 60.0
_LEAST_SLOT_SECONDS = 0.05
# A slot's second, this and the guard's longest pause must add up to less than Temporal's timeout of 10 s.
_EXTRA_SLOT_SECONDS = 2.5
# How long after a step has ended in its slot its controller counts as busy rather than hung.
_BUSY_FOR = 1.0
# The SDK's default is no grace period at all, which would fail steps that need only a moment more.
_SHORTEST_GRACE = timedelta(seconds=2)
# The SDK needs a number. Each key has at most a few steps at a time, so this is never reached.
_NO_LIMIT = 1_000_000


def heartbeat_interval(long_steps: int) -> float:
    """Seconds between a step's heartbeats, when its controller already has this many long steps here.

    Each heartbeat is a write to Temporal's database, so hundreds of hung steps would otherwise slow every
    key. The price is that Temporal takes longer to notice if the worker of those later steps dies.
    """
    return min(max(long_steps / 5, _FASTEST_HEARTBEAT), _SLOWEST_HEARTBEAT)


@dataclass
class _Step:
    controller: str
    name: str
    task: asyncio.Task[StepResult]
    heartbeat: float = _FASTEST_HEARTBEAT
    claimed: asyncio.Event = field(default_factory=asyncio.Event)
    cancelled_because: str = ""

    def cancel(self, because: str) -> None:
        if not self.cancelled_because:
            self.cancelled_because = because
            self.task.cancel()

    def result(self) -> StepResult:
        if not self.task.cancelled():
            return self.task.result()
        return StepResult(stopped="timeout", error=f"{self.name} was cancelled: {self.cancelled_because}")


class LongSteps:
    """One for each worker. `grace` is how long steps may go on once that worker has begun to shut down."""

    def __init__(self, client: Client, instance: str, grace: timedelta) -> None:
        self._client, self._grace = client, max(grace, _SHORTEST_GRACE)
        self._task_queue = f"{instance}~steps-{uuid.uuid4().hex[:12]}"
        self._steps: dict[str, _Step] = {}
        self._busy_until: dict[str, float] = {}
        self._keepers: set[asyncio.Task[None]] = set()
        self._needed = asyncio.Event()
        self._shutdown: asyncio.Task[None] | None = None

    async def run(
        self, controller: str, name: str, work: Coroutine[Any, Any, StepResult], slot_seconds: float
    ) -> StepResult:
        """Inside an activity: the step's result, or a ticket if it takes longer than `slot_seconds`."""
        step = _Step(controller, name, asyncio.create_task(work))
        if await self._ends_in_its_slot(step, slot_seconds):
            return step.result()
        step.heartbeat = heartbeat_interval(sum(one.controller == controller for one in self._steps.values()))
        ticket = uuid.uuid4().hex
        self._steps[ticket] = step
        self._keepers.add(keeper := asyncio.create_task(self._keep(ticket, step)))
        keeper.add_done_callback(self._keepers.discard)
        # The SDK tells only activities that a shutdown has begun, so this task must be created in one.
        self._shutdown = self._shutdown or asyncio.create_task(self._cancel_steps_after_shutdown())
        self._needed.set()
        # The timeout leaves room for the longest pause that the write guard lets pass.
        return StepResult(ticket=ticket, ticket_queue=self._task_queue, ticket_timeout=2 * step.heartbeat + 2)

    async def _ends_in_its_slot(self, step: _Step, slot_seconds: float) -> bool:
        deadline = time.monotonic() + slot_seconds + _EXTRA_SLOT_SECONDS
        seconds = max(slot_seconds, _LEAST_SLOT_SECONDS)
        while seconds > 0:
            if await _finishes(step, seconds):
                self._busy_until[step.controller] = time.monotonic() + _BUSY_FOR
                return True
            seconds = min(self._busy_until.get(step.controller, 0), deadline) - time.monotonic()
        return False

    async def serve(self) -> None:
        """Poll from the first long step on. When cancelled, first let the steps deliver their results."""
        await self._needed.wait()
        # A client hands its plugins to every worker, and this one must not run them again.
        config = self._client.config(active_config=True)
        config["plugins"] = []
        worker = Worker(
            Client(**config),
            task_queue=self._task_queue,
            activities=[self._await_step],
            max_concurrent_activities=_NO_LIMIT,
            max_heartbeat_throttle_interval=timedelta(seconds=_FASTEST_HEARTBEAT / 2),
            graceful_shutdown_timeout=_SHORTEST_GRACE,
        )
        polling = asyncio.create_task(worker.run())
        try:
            await asyncio.shield(polling)
        finally:
            await asyncio.gather(*self._keepers)
            await worker.shutdown()
            await asyncio.wait([polling])
            if self._shutdown:
                self._shutdown.cancel()

    @activity.defn(name=LONG_STEP)
    async def _await_step(self, argument: dict[str, Any]) -> Any:
        claim = decode(TicketClaim, argument)
        if not (step := self._steps.get(claim.ticket)):
            return answer(StepResult(stopped="timeout", error="a step's result was not collected in time"))
        step.claimed.set()
        if claim.cancel:
            step.cancel("its pass has ended")
        with beating(step.heartbeat, first=step.heartbeat):
            await _finishes(step, None)
        return answer(step.result())

    async def _keep(self, ticket: str, step: _Step) -> None:
        """Keep the step until it ends. End it if its workflow has stopped waiting or it takes too long."""
        with suppress(TimeoutError):
            await asyncio.wait_for(step.claimed.wait(), LONG_STEP_TIMEOUT.total_seconds())
        if step.claimed.is_set():
            await asyncio.wait([step.task], timeout=STEP_TIME_LIMIT.total_seconds())
            step.cancel(f"it timed out after {STEP_TIME_LIMIT.total_seconds() / 60:g} minutes")
        else:
            step.cancel("Temporal did not ask for its result")
        await asyncio.wait([step.task])
        del self._steps[ticket]

    async def _cancel_steps_after_shutdown(self) -> None:
        await activity.wait_for_worker_shutdown()
        await asyncio.sleep(self._grace.total_seconds())
        # A step that began just before the end can still be added.
        while True:
            for step in self._steps.values():
                step.cancel("its worker shut down")
            await asyncio.sleep(0.1)


async def _finishes(step: _Step, seconds: float | None) -> bool:
    """Whether the step ends in time. If the calling activity is cancelled, the step is stopped first."""
    try:
        await asyncio.wait([step.task], timeout=seconds)
    except asyncio.CancelledError:
        step.cancel("its worker shut down" if activity.is_worker_shutdown() else "its pass has ended")
        await asyncio.wait([step.task])
        if not activity.is_worker_shutdown():
            raise
    return step.task.done()


def answer(result: StepResult) -> Any:
    """What an activity returns for this result.

    A step that stopped raises instead, so that the Web UI shows it in red. The error is marked as benign
    because the pass logs it.
    """
    if not result.stopped:
        return encode(result)
    raise ApplicationError(
        result.error,
        encode(result),
        type=STEP_STOPPED,
        non_retryable=True,
        category=ApplicationErrorCategory.BENIGN,
    )
