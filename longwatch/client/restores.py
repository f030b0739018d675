"""Replaces the runs that a worker has taken further than a restored Temporal knows.

The worker's cache then holds a run ahead of its history. The SDK takes new events for ones that it has
applied, so it ignores signals and results, and leaves a history that cannot be replayed. The cache is by run
id, so the remedy is a new run: a key is restarted with its state, and an operation goes on from its record.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

import structlog
from temporalio.api.enums.v1 import EventType
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.service import RPCError

from longwatch.client.keys import RemoteKey, Undecodable
from longwatch.client.operations import RESTORED, operation_from_memo
from longwatch.client.restart import prepare_restart, restart_at_once
from longwatch.client.signals import at_once, describe_if_any, is_open
from longwatch.client.stuck import newest_events, why_stuck
from longwatch.client.visibility import memo_of
from longwatch.core.keys import split_id
from longwatch.core.text import explain
from longwatch.core.wire.operations import operation_prefix
from longwatch.workflows.positions import Position, forget, latest_first

CHECK_INTERVAL = 2.0
# A run that was given a task before it was replaced may be stuck by now, so the most recent runs are
# checked again for this many seconds.
_RECENT, _AFTERMATH = 50, 20.0
_UNFINISHED = (EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED, EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT)

log = structlog.get_logger()


class RestoreCheck:
    """A restore that undoes anything also undoes the latest workflow task, so that one serves as a sample."""

    def __init__(self, client: Client, instance: str, wake: Callable[[str, str], object]) -> None:
        self._client, self._instance, self._wake = client, instance, wake
        self._noticed_at = -math.inf

    async def run(self) -> None:
        """Runs until cancelled."""
        # A run's position moves on with its next task, so those from before the restore are kept.
        earlier: list[Position] = []
        while True:
            await asyncio.sleep(CHECK_INTERVAL)
            latest = latest_first(self._instance)
            with suppress(RPCError):
                if any(await at_once(self._check, list({*earlier[:1], *latest[:1]}))):
                    for positions in (earlier, latest):
                        await at_once(self._check, positions)
                if time.monotonic() - self._noticed_at < _AFTERMATH:
                    await at_once(self._replace_if_stuck, latest[:_RECENT])
                earlier = latest_first(self._instance)

    async def _check(self, position: Position) -> bool:
        """Whether Temporal lacks this position. If its run is open, that is replaced."""
        execution = await self._describe(position)
        if execution and await self._is_in_history(position, execution):
            return False
        # A whole run may only be past its retention.
        if execution:
            self._noticed_at = time.monotonic()
            await self._replace(execution)
        forget(position)
        return True

    async def _replace_if_stuck(self, position: Position) -> None:
        if await why_stuck(self._client, position.workflow_id) and (
            execution := await self._describe(position)
        ):
            await self._replace(execution)

    async def _replace(self, execution: WorkflowExecutionDescription) -> None:
        if not is_open(execution):
            return
        log.warning("replacing a run that a restore of Temporal has set back", workflow_id=execution.id)
        if execution.id.startswith(operation_prefix(self._instance)):
            seen = await operation_from_memo(execution)
            await seen.terminate(self._client, RESTORED)
            self._wake(seen.listing.controller, seen.listing.key)
            return
        key = RemoteKey(
            self._client, self._instance, split_id(execution.id)[1], (await memo_of(execution)).key
        )
        try:
            await restart_at_once(key, execution, await prepare_restart(key, execution), RESTORED)
        except Undecodable as error:
            log.error("could not restart a restored key", workflow_id=execution.id, error=explain(error))

    async def _is_in_history(self, position: Position, execution: WorkflowExecutionDescription) -> bool:
        async for event in newest_events(self._client, execution):
            # An event that took this one's place after a restore is later.
            is_as_old = event.event_time.ToNanoseconds() / 1e9 <= position.seconds + 0.001
            if event.event_id == position.event_id and is_as_old:
                return True
            if event.event_id <= position.event_id - 2:
                # The further attempts at a workflow task that has failed leave no events.
                return event.event_id == position.event_id - 2 and event.event_type in _UNFINISHED
        return False

    async def _describe(self, position: Position) -> WorkflowExecutionDescription | None:
        return await describe_if_any(
            self._client.get_workflow_handle(position.workflow_id, run_id=position.run_id)
        )
