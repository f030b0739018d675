"""Finding an instance's workflows in Temporal's visibility store, which needs no worker and may lag."""

from collections.abc import AsyncIterator

from temporalio.client import Client, WorkflowExecution

from longwatch.keys import id_prefix, split_id
from longwatch.signals import RPC_TIMEOUT
from longwatch.wire import MEMO, Listing, decode


async def open_keys(
    client: Client, instance: str, controller: str | None = None
) -> AsyncIterator[tuple[str, Listing]]:
    """The controller and listing of each open workflow."""
    async for execution in _executions(client, instance, controller, "ExecutionStatus = 'Running'"):
        _, name, key = split_id(execution.id)
        yield name, await _listing(execution, key)


async def known_workflow_type(client: Client, instance: str, controller: str) -> str | None:
    """The type of any workflow that this controller has had, open or not."""
    async for execution in _executions(client, instance, controller, page_size=10):
        return execution.workflow_type
    return None


async def _executions(
    client: Client, instance: str, controller: str | None, *conditions: str, page_size: int = 1000
) -> AsyncIterator[WorkflowExecution]:
    prefix = id_prefix(instance, controller) if controller else f"{instance}/"
    ours = (f"WorkflowId STARTS_WITH {_quoted(prefix)}", f"TaskQueue = {_quoted(instance)}")
    query = " AND ".join((*ours, *conditions))
    async for execution in client.list_workflows(query, page_size=page_size, rpc_timeout=RPC_TIMEOUT):
        # Some stores compare without regard to case.
        if execution.id.startswith(prefix):
            yield execution


async def _listing(execution: WorkflowExecution, key_in_id: str) -> Listing:
    try:
        return decode(Listing, await execution.memo_value(MEMO))
    except Exception:
        # Started by hand and not yet run, or encrypted by a codec that this client lacks.
        return Listing(key_in_id, state="unknown")


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
