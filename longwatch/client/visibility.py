"""Listing workflows from Temporal's visibility store, which needs no worker but may lag a little."""

from collections.abc import AsyncIterator
from dataclasses import replace

from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus

from longwatch.client.signals import RPC_TIMEOUT
from longwatch.client.stuck import KEEPS_FAILING, is_reported_stuck
from longwatch.core.keys import id_prefix, split_id
from longwatch.core.wire import MEMO, decode
from longwatch.core.wire.keys import Listing
from longwatch.core.wire.operations import operation_prefix

NOT_RUN_YET = "it was started by hand and has not run yet"
PAUSED = "its workflow is paused in Temporal"
UNREADABLE = "its memo cannot be decoded"

# This takes in paused workflows without naming their status, which older servers refuse.
_OPEN = (
    "ExecutionStatus NOT IN ('Completed', 'Failed', 'Canceled', 'Terminated', 'ContinuedAsNew', 'TimedOut')"
)


async def open_keys(
    client: Client, instance: str, controller: str | None = None
) -> AsyncIterator[tuple[str, Listing]]:
    """The controller and the listing of each key that has an open workflow."""
    async for execution in open_executions(client, instance, controller):
        yield split_id(execution.id)[1], await listing_of(execution)


def open_executions(
    client: Client, instance: str, controller: str | None = None
) -> AsyncIterator[WorkflowExecution]:
    """The open workflows of an instance's keys, or of one controller's."""
    prefix = id_prefix(instance, controller) if controller else f"{instance}/"
    return executions_with_prefix(client, instance, prefix, _OPEN)


def open_operation_executions(client: Client, instance: str) -> AsyncIterator[WorkflowExecution]:
    return executions_with_prefix(client, instance, operation_prefix(instance), _OPEN)


async def open_executions_of_all_instances(client: Client) -> AsyncIterator[WorkflowExecution]:
    """The open workflows of every instance's keys. A workflow's task queue is its instance.

    No query can tell keys from other workflows, so this reads every open workflow in the namespace.
    """
    async for execution in client.list_workflows(_OPEN, rpc_timeout=RPC_TIMEOUT):
        instance, _, key = split_id(execution.id)
        is_ours = MEMO in execution.raw_info.memo.fields or execution.workflow_type.startswith("longwatch.")
        if is_ours and key and instance == execution.task_queue:
            yield execution


async def known_workflow_type(client: Client, instance: str, controller: str) -> str | None:
    """The type of any workflow that this controller has had, open or not."""
    async for execution in executions_with_prefix(
        client, instance, id_prefix(instance, controller), page_size=10
    ):
        return execution.workflow_type
    return None


async def executions_with_prefix(
    client: Client, instance: str, prefix: str, *conditions: str, page_size: int = 1000
) -> AsyncIterator[WorkflowExecution]:
    """The workflows on the instance's task queue whose ids start with `prefix`."""
    ours = (f"WorkflowId STARTS_WITH {quoted(prefix)}", f"TaskQueue = {quoted(instance)}")
    query = " AND ".join((*ours, *conditions))
    async for execution in client.list_workflows(query, page_size=page_size, rpc_timeout=RPC_TIMEOUT):
        # Some stores ignore case when they compare.
        if execution.id.startswith(prefix):
            yield execution


async def listing_of(execution: WorkflowExecution) -> Listing:
    """What a key's memo says, unless Temporal has marked the workflow as stuck."""
    listing = await memo_of(execution)
    return replace(listing, state="stuck", error=KEEPS_FAILING) if is_reported_stuck(execution) else listing


async def memo_of(execution: WorkflowExecution) -> Listing:
    """What a key's memo says. If that cannot be read, the state is `unknown` and the error says why."""
    try:
        listing = decode(Listing, await execution.memo_value(MEMO))
    except Exception:
        # The user's codec and converter may raise anything.
        why = UNREADABLE if MEMO in execution.raw_info.memo.fields else NOT_RUN_YET
        return Listing(split_id(execution.id)[2], state="unknown", error=why)
    is_paused = execution.status == WorkflowExecutionStatus.PAUSED
    return replace(listing, state="suspended", error=PAUSED) if is_paused else listing


def quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
