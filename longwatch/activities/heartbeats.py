"""Heartbeats, which tell Temporal that an activity is alive, and the activity that it is still wanted."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError, RPCStatusCode

from longwatch.kube.backoff import Backoff


@contextmanager
def beating(
    longest: float = 2.0, details: Callable[[], tuple[str, ...]] = tuple, first: float = 0.5
) -> Iterator[None]:
    """Send heartbeats meanwhile. Temporal Cloud bills each, so they slow down to one in `longest` seconds."""

    async def beat() -> None:
        intervals = Backoff(first, longest)
        while True:
            await intervals.wait()
            activity.heartbeat(*details())

    heart = asyncio.create_task(beat())
    try:
        yield
    finally:
        heart.cancel()


class GivenUp(Exception):
    """Temporal has timed the activity out, or no longer has its workflow."""


class Confirmation:
    """Asks Temporal whether the running activity is still its own.

    A frozen worker can be handed a task long after Temporal has given up on it, and the SDK's heartbeats do
    not wait for an answer.

    Attributes:
        asked_at: When the last answered question was sent, by the clock that goes on while a machine sleeps.
    """

    def __init__(self, details: Callable[[], tuple[str, ...]] = tuple) -> None:
        self._details, self._asking = details, asyncio.Lock()
        self.asked_at, self.is_cancelled = -math.inf, False

    async def confirm(self, within: float = 0) -> None:
        """Raise GivenUp, unless Temporal has said otherwise in the last `within` seconds, or says so now."""
        since, retries = time.time() - within, Backoff(0.1, 2)
        async with self._asking:
            while not since <= self.asked_at <= time.time():
                try:
                    await self._ask()
                    return
                except RPCError as error:
                    if error.status == RPCStatusCode.NOT_FOUND:
                        raise GivenUp("Temporal has given up on this step") from None
                await retries.wait()

    async def _ask(self) -> None:
        info, asked_at = activity.info(), time.time()
        context = ActivitySerializationContext(
            namespace=info.namespace,
            workflow_id=info.workflow_id,
            workflow_type=info.workflow_type,
            activity_type=info.activity_type,
            activity_id=info.activity_id,
            activity_task_queue=info.task_queue,
            is_local=False,
        )
        handle = activity.client().get_async_activity_handle(task_token=info.task_token).with_context(context)
        try:
            await handle.heartbeat(*self._details(), rpc_timeout=timedelta(seconds=5))
        except AsyncActivityCancelledError:
            self.is_cancelled = True
        self.asked_at = asked_at
