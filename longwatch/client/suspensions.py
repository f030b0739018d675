"""Suspending every key of a controller or of an instance, including the keys that appear later.

Signalling each key would miss the ones that are started meanwhile. So the suspension is recorded once, in
Temporal, and workers check that record before they start a step.

The record is the history of one workflow on a task queue that no worker polls. Each change is a signal,
so changes need no worker, and two at once cannot overwrite each other. The signal's name holds the
controller, so a client that lacks the workers' codec can still read the record.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError

from longwatch.client.signals import RPC_TIMEOUT, describe_if_any
from longwatch.client.stuck import converter_for
from longwatch.core.wire import RESUME, SUSPEND
from longwatch.workflows.inputs import read_reason

# Stands in place of a controller's name.
WHOLE_INSTANCE = ""
# A worker starts steps for this many seconds after it has read the record. A suspension therefore holds
# everywhere this long after it was recorded. Commands and workers of different releases must agree on it.
LEASE = 5.0
_POLL_INTERVAL = 2.0


@dataclass(frozen=True)
class Suspension:
    controller: str
    since: float
    reason: str

    def covers(self, controller: str) -> bool:
        return self.controller in (WHOLE_INSTANCE, controller)


def record_id(instance: str) -> str:
    """The id of the workflow that holds the record, which is also the name of its task queue."""
    return f"{instance}~suspensions"


def covering(suspensions: Mapping[str, Suspension], controller: str) -> Suspension | None:
    """The suspension that applies to a controller's keys, if one does."""
    return suspensions.get(WHOLE_INSTANCE) or suspensions.get(controller)


async def record_change(client: Client, instance: str, signal: str, controller: str, reason: str) -> None:
    """Add `suspend` or `resume` to the record, for one controller or for WHOLE_INSTANCE."""
    await client.start_workflow(
        "longwatch-suspensions",
        id=record_id(instance),
        task_queue=record_id(instance),
        start_signal=f"{signal} {controller}".strip(),
        start_signal_args=[reason],
        static_summary="The record of `longwatch suspend --all`. It needs no worker.",
        rpc_timeout=RPC_TIMEOUT,
    )


async def read_suspensions(client: Client, instance: str) -> Mapping[str, Suspension]:
    """The suspensions that are in force, by controller."""
    return await _Record(client, instance).read(RPC_TIMEOUT)


class SuspensionGate:
    """Tells a worker whether it may start a step. While nothing is suspended, steps make no request."""

    def __init__(self, client: Client, instance: str) -> None:
        self._record = _Record(client, instance)
        self._suspensions: Mapping[str, Suspension] = {}
        self._read_at = float("-inf")
        self._reading: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Renew the lease until cancelled."""
        try:
            while True:
                # If the lease runs out, the next step reads the record itself and reports the error.
                with suppress(RPCError):
                    await self._renew()
                await asyncio.sleep(_POLL_INTERVAL)
        finally:
            if self._reading:
                self._reading.cancel()

    async def is_suspended(self, controller: str) -> bool:
        """Raises RPCError if the lease has run out and Temporal does not answer.

        A suspension is always confirmed by a fresh read, so that its end takes effect at once.
        """
        asked_at = time.monotonic()
        while True:
            suspended = covering(self._suspensions, controller) is not None
            if self._read_at >= (asked_at if suspended else time.monotonic() - LEASE):
                return suspended
            await self._renew()

    async def _renew(self) -> None:
        """All steps that wait for the record share one request."""
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        await asyncio.shield(self._reading)

    async def _read(self) -> None:
        # The lease counts from before the request, since a change may be recorded while the answer travels.
        began = time.monotonic()
        self._suspensions = await self._record.read(timedelta(seconds=LEASE))
        self._read_at = began


class _Record:
    """Reads the record, and fetches its history again only when that has grown."""

    def __init__(self, client: Client, instance: str) -> None:
        self._client, self._id = client, record_id(instance)
        self._version = ("", 0)
        self._suspensions: dict[str, Suspension] = {}

    async def read(self, timeout: timedelta) -> Mapping[str, Suspension]:
        execution = await describe_if_any(self._client.get_workflow_handle(self._id), timeout)
        if not execution or execution.status != WorkflowExecutionStatus.RUNNING:
            return {}
        version = (execution.run_id, execution.history_length)
        if version != self._version:
            self._suspensions, self._version = await self._in_force(execution.run_id, timeout), version
        return self._suspensions

    async def _in_force(self, run_id: str, timeout: timedelta) -> dict[str, Suspension]:
        events: dict[str, HistoryEvent] = {}
        handle = self._client.get_workflow_handle(self._id, run_id=run_id)
        async for event in handle.fetch_history_events(rpc_timeout=timeout):
            signal, _, controller = event.workflow_execution_signaled_event_attributes.signal_name.partition(
                " "
            )
            if signal == SUSPEND:
                events[controller] = event
            elif signal == RESUME:
                events.pop(controller, None)
        return {
            controller: Suspension(
                controller, event.event_time.ToMilliseconds() / 1000, await self._reason(event)
            )
            for controller, event in events.items()
        }

    async def _reason(self, event: HistoryEvent) -> str:
        payloads = event.workflow_execution_signaled_event_attributes.input.payloads
        try:
            return read_reason(await converter_for(self._client, self._id).decode(payloads))
        except Exception:
            # The suspension holds even if this client lacks the codec that encoded its reason.
            return ""
