"""Listing operations, and asking one to abort or to run again. Neither needs a worker."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHandle,
    WorkflowHistoryEventFilterType,
)

from longwatch.client.signals import RPC_TIMEOUT, at_once, describe_if_any, is_open
from longwatch.client.stuck import converter_for, why_stuck
from longwatch.client.visibility import PAUSED, UNREADABLE, executions_with_prefix, quoted
from longwatch.core.keys import workflow_id
from longwatch.core.text import iso_time, one_line
from longwatch.core.wire import MEMO, RESUME, SUSPEND, decode, encode
from longwatch.core.wire.operations import (
    ABORT,
    ENDED,
    RECORD,
    REPORT,
    UNDER_WAY,
    News,
    OnceChoice,
    OperationListing,
    Report,
    operation_id,
    operation_prefix,
    split_operation_id,
)
from longwatch.kube import Json

BY_HAND = "it has no memo, because it was started by hand and not by a key's pass"
STUCK_ABORTED = "aborted while stuck, so its clean-up did not run"
# The reason with which Longwatch terminates a run that a restore of Temporal has brought back.
RESTORED = "Temporal's data was restored, and this run is out of date"


@dataclass(frozen=True)
class Seen:
    """An operation as Temporal shows it."""

    workflow_id: str
    listing: OperationListing
    is_open: bool
    started_at: float
    run_id: str
    waiting_for: str = ""
    # It was terminated as RESTORED, which counts as a loss and not as a person's wish.
    was_lost: bool = False

    @property
    def is_unreadable(self) -> bool:
        return self.listing.state == "unknown" and self.listing.error == UNREADABLE

    async def terminate(self, client: Client, reason: str) -> None:
        handle = client.get_workflow_handle(self.workflow_id, run_id=self.run_id)
        await handle.terminate(reason=reason, rpc_timeout=RPC_TIMEOUT)

    def as_json(self) -> Json:
        listing = self.listing
        return {
            "operation": listing.operation,
            "item": listing.item,
            "controller": listing.controller,
            "key": listing.key,
            "state": listing.state,
            "step": listing.step,
            "since": iso_time(listing.since or self.started_at),
            "waiting_for": self.waiting_for,
            "error": listing.error,
            "once": listing.once,
            "workflow_id": self.workflow_id,
        }


async def list_operations(
    client: Client, instance: str, operation: str | None = None, *, key_id: str | None = None
) -> list[Seen]:
    """The latest operation of each item, while Temporal keeps it. `key_id` is a key's workflow id."""

    async def describe(seen: Seen) -> Seen:
        return (await look_at(client, seen.workflow_id) if seen.is_open else None) or seen

    listed = [seen async for seen in latest_runs(client, instance, operation, key_id=key_id)]
    # Only a description tells what an operation waits for, and whether it is stuck.
    found = await at_once(describe, listed)
    return sorted(found, key=lambda one: (one.listing.operation, one.listing.item))


async def latest_runs(
    client: Client, instance: str, operation: str | None = None, *conditions: str, key_id: str | None = None
) -> AsyncIterator[Seen]:
    conditions += ("ExecutionStatus != 'ContinuedAsNew'",)
    if key_id:
        conditions += (f"ParentWorkflowId = {quoted(key_id)}",)
    latest: dict[str, WorkflowExecution] = {}
    async for run in executions_with_prefix(
        client, instance, operation_prefix(instance, operation), *conditions
    ):
        if run.id not in latest or run.start_time > latest[run.id].start_time:
            latest[run.id] = run
    for run in latest.values():
        yield await operation_from_memo(run)


async def look_at(client: Client, workflow_id: str) -> Seen | None:
    """The operation as it is now, which a listing may lag behind. None if Temporal has no such workflow."""
    if not (described := await describe_if_any(client.get_workflow_handle(workflow_id))):
        return None
    seen = await operation_from_memo(described)
    if described.status == WorkflowExecutionStatus.TERMINATED:
        return replace(seen, was_lost=await _why_terminated(client, described) == RESTORED)
    if not seen.is_open:
        return seen
    if described.raw_description.HasField("pending_workflow_task") and (
        cause := await why_stuck(client, workflow_id)
    ):
        return replace(seen, listing=replace(seen.listing, state="stuck", error=cause))
    return replace(seen, waiting_for=await _waiting_for(client, described))


@dataclass(frozen=True)
class RemoteOperation:
    client: Client
    instance: str
    operation: str
    item: str

    def __str__(self) -> str:
        return f"{self.operation} {self.item}"

    @property
    def handle(self) -> WorkflowHandle[Any, Any]:
        return self.client.get_workflow_handle(operation_id(self.instance, self.operation, self.item))

    async def look(self) -> Seen | None:
        return await look_at(self.client, self.handle.id)

    async def is_recording(self) -> bool:
        """Whether its record in the cluster may still lack a signal that it has taken."""
        if not (described := await describe_if_any(self.handle)) or not is_open(described):
            return False
        raw = described.raw_description
        # Between two updates of the record, only the workflow's task is pending.
        return raw.HasField("pending_workflow_task") or any(
            activity.activity_type.name == RECORD for activity in raw.pending_activities
        )

    async def tell_key(
        self, listing: OperationListing, news: News, error: str = "", once: OnceChoice = ""
    ) -> None:
        """Report for an operation that cannot do so itself. Raises RPCError if the key has no workflow."""
        report = Report(
            self.operation,
            self.item,
            news,
            listing.digest,
            listing.token,
            error,
            needs_retry=news == "terminated",
            once=once,
        )
        key = self.client.get_workflow_handle(workflow_id(self.instance, listing.controller, listing.key))
        await key.signal(REPORT, encode(report), rpc_timeout=RPC_TIMEOUT)


async def operation_from_memo(execution: WorkflowExecution) -> Seen:
    status = execution.status
    try:
        listing = decode(OperationListing, await execution.memo_value(MEMO))
    except Exception:
        # The user's codec and converter may raise anything.
        why = UNREADABLE if MEMO in execution.raw_info.memo.fields else BY_HAND
        listing = OperationListing("", "", *split_operation_id(execution.id), state="unknown", error=why)
    if status == WorkflowExecutionStatus.PAUSED and listing.state in UNDER_WAY:
        listing = replace(listing, state="suspended", error=PAUSED)
    if not is_open(execution) and listing.state not in (*ENDED, "unknown"):
        how = status.name.lower().replace("_", " ") if status else "closed"
        since = (execution.close_time or execution.start_time).timestamp()
        listing = replace(
            listing, state="failed", since=since, error=f"its workflow was {how}, with no clean-up"
        )
    return Seen(execution.id, listing, is_open(execution), execution.start_time.timestamp(), execution.run_id)


def stops_in(events: Sequence[HistoryEvent]) -> tuple[bool, bool]:
    """Whether a person has sent this run an `abort`, and whether they have left it suspended."""
    signals = [event.workflow_execution_signaled_event_attributes.signal_name for event in events]
    return ABORT in signals, [RESUME, *(name for name in signals if name in (SUSPEND, RESUME))][-1] == SUSPEND


async def _why_terminated(client: Client, described: WorkflowExecutionDescription) -> str:
    handle = client.get_workflow_handle(described.id, run_id=described.run_id)
    last = WorkflowHistoryEventFilterType.CLOSE_EVENT
    history = await handle.fetch_history(event_filter_type=last, rpc_timeout=RPC_TIMEOUT)
    return "".join(event.workflow_execution_terminated_event_attributes.reason for event in history.events)


async def _waiting_for(client: Client, described: WorkflowExecutionDescription) -> str:
    """Steps say what they wait for in their heartbeats, which add nothing to the history."""
    converter, texts = converter_for(client, described.id), []
    # Temporal gives them in an order that changes from one answer to the next.
    for activity in sorted(described.raw_description.pending_activities, key=lambda one: one.activity_id):
        with suppress(Exception):
            if activity.last_worker_identity and activity.HasField("heartbeat_details"):
                texts += await converter.decode(activity.heartbeat_details.payloads)
            elif activity.HasField("last_failure"):
                texts.append(f"a retry, after: {await converter.decode_failure(activity.last_failure)}")
    return one_line("; ".join(filter(None, texts)))
