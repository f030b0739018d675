"""Reaching workflows from outside: signalling one, starting it if need be, and finding the open ones."""

from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowExecution, WorkflowHandle

from longwatch.declaration import Controller
from longwatch.keys import id_prefix, split_id, workflow_id
from longwatch.kube import Kube
from longwatch.text import code_span
from longwatch.wire import MEMO, RECONCILE, Listing, Start, Wake, decode, encode
from longwatch.workflows.base import KeyWorkflow
from longwatch.workflows.stock import stock_workflow

RPC_TIMEOUT = timedelta(seconds=10)


def workflow_class(controller: Controller) -> type[KeyWorkflow]:
    return controller.workflow or stock_workflow(controller.name)


async def signal_with_start(
    client: Client,
    instance: str,
    controller: Controller,
    key: str,
    signal: str,
    argument: Any,
    cluster: str = "",
) -> WorkflowHandle[Any, Any]:
    start = Start(key, cluster, controller.window.total_seconds(), controller.wait_first)
    handle: WorkflowHandle[Any, Any] = await client.start_workflow(
        workflow_class(controller).run,  # type: ignore[attr-defined]
        encode(start),
        id=workflow_id(instance, controller.name, key),
        task_queue=instance,
        start_signal=signal,
        start_signal_args=[argument],
        memo={MEMO: encode(Listing(key))},
        static_summary=f"{controller.name} {code_span(key[:120])}",
        rpc_timeout=RPC_TIMEOUT,
    )
    return handle


async def send_wake(
    client: Client, instance: str, kube: Kube, controller: Controller, key: str, wake: Wake
) -> None:
    await signal_with_start(
        client, instance, controller, key, RECONCILE, encode(wake), await kube.cluster_uid()
    )


async def open_keys(
    client: Client, instance: str, controller: str | None = None
) -> AsyncIterator[tuple[str, Listing]]:
    """The controller and listing of each open workflow. Temporal's visibility store may lag a little."""
    prefix = id_prefix(instance, controller) if controller else f"{instance}/"
    query = (
        f"WorkflowId STARTS_WITH {_quoted(prefix)} AND TaskQueue = {_quoted(instance)} "
        "AND ExecutionStatus = 'Running'"
    )
    async for execution in client.list_workflows(query, rpc_timeout=RPC_TIMEOUT):
        # Some stores compare without regard to case.
        if execution.id.startswith(prefix):
            _, name, key = split_id(execution.id)
            yield name, await _listing(execution, key)


async def _listing(execution: WorkflowExecution, key_in_id: str) -> Listing:
    try:
        return decode(Listing, await execution.memo_value(MEMO))
    except Exception:
        # Started by hand and not yet run, or encrypted by a codec that this client lacks.
        return Listing(key_in_id, state="unknown")


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
