"""Listing operations, and asking one to abort or to run again. Neither needs a worker."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHandle,
)

from longwatch.client.signals import RPC_TIMEOUT, describe_if_any
from longwatch.client.stuck import converter_for, why_stuck
from longwatch.client.visibility import UNREADABLE, executions_with_prefix, quoted
from longwatch.core.keys import workflow_id
from longwatch.core.operations import (
    REPORT,
    News,
    OperationListing,
    Report,
    operation_id,
    operation_prefix,
    split_operation_id,
)
from longwatch.core.text import one_line
from longwatch.core.wire import MEMO, decode, encode
from longwatch.kube import Json
from longwatch.workflows.report import timestamp

STATES = ("running", "suspended", "aborting", "stuck", "failed", "retrying", "done", "cancelled", "unknown")
UNDER_WAY = ("running", "suspended", "aborting")
STUCK_ABORTED = "aborted while stuck, so its clean-up did not run"

_CONCURRENT_REQUESTS = 16


@dataclass(frozen=True)
class Seen:
    """An operation as Temporal shows it."""

    workflow_id: str
    listing: OperationListing
    is_open: bool
    started_at: float
    waiting_for: str = ""

    def as_json(self) -> Json:
        listing = self.listing
        return {
            "operation": listing.operation,
            "item": listing.item,
            "controller": listing.controller,
            "key": listing.key,
            "state": listing.state,
            "step": listing.step,
            "since": timestamp(listing.since or self.started_at),
            "waiting_for": self.waiting_for,
            "error": listing.error,
            "workflow_id": self.workflow_id,
        }


async def list_operations(
    client: Client, instance: str, operation: str | None = None, *, key_id: str | None = None
) -> list[Seen]:
    """The latest operation of each item, while Temporal keeps it. `key_id` is a key's workflow id."""
    listed = [seen async for seen in latest_runs(client, instance, operation, key_id=key_id)]
    # Only a description tells what an operation waits for, and whether it is stuck.
    described = await look_at_all(client, [one.workflow_id for one in listed if one.is_open])
    found = [described.get(one.workflow_id) or one for one in listed]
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


async def look_at_all(client: Client, workflow_ids: Sequence[str]) -> dict[str, Seen | None]:
    slots = asyncio.Semaphore(_CONCURRENT_REQUESTS)

    async def look(each: str) -> Seen | None:
        async with slots:
            return await look_at(client, each)

    return dict(zip(workflow_ids, await asyncio.gather(*map(look, workflow_ids)), strict=True))


async def look_at(client: Client, workflow_id: str) -> Seen | None:
    """The operation as it is now, which a listing may lag behind. None if Temporal has no such workflow."""
    if not (described := await describe_if_any(client.get_workflow_handle(workflow_id))):
        return None
    seen = await operation_from_memo(described)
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

    async def tell_key(self, listing: OperationListing, news: News, error: str = "") -> None:
        """Report for an operation that cannot do so itself. Raises RPCError if the key has no workflow."""
        report = Report(self.operation, self.item, news, listing.digest, listing.token, error)
        key = self.client.get_workflow_handle(workflow_id(self.instance, listing.controller, listing.key))
        await key.signal(REPORT, encode(report), rpc_timeout=RPC_TIMEOUT)


async def operation_from_memo(execution: WorkflowExecution) -> Seen:
    status, is_open = execution.status, execution.status == WorkflowExecutionStatus.RUNNING
    try:
        listing = decode(OperationListing, await execution.memo_value(MEMO))
    except Exception:
        # The user's codec and converter may raise anything.
        listing = OperationListing(
            "", "", *split_operation_id(execution.id), state="unknown", error=UNREADABLE
        )
    if not is_open and listing.state not in ("done", "cancelled", "unknown"):
        how = status.name.lower().replace("_", " ") if status else "closed"
        since = (execution.close_time or execution.start_time).timestamp()
        listing = replace(
            listing, state="failed", since=since, error=f"its workflow was {how}, with no clean-up"
        )
    return Seen(execution.id, listing, is_open, execution.start_time.timestamp())


async def _waiting_for(client: Client, described: WorkflowExecutionDescription) -> str:
    """Steps say what they wait for in their heartbeats, which add nothing to the history."""
    converter, texts = converter_for(client, described.id), []
    for activity in described.raw_description.pending_activities:
        with suppress(Exception):
            if activity.last_worker_identity and activity.HasField("heartbeat_details"):
                texts += await converter.decode(activity.heartbeat_details.payloads)
            elif activity.HasField("last_failure"):
                texts.append(f"a retry, after: {await converter.decode_failure(activity.last_failure)}")
    return one_line("; ".join(filter(None, texts)))
