"""Signalling a key's workflow, and starting the workflow if it is not open."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowHandle
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from longwatch.core.declaration import Controller
from longwatch.core.keys import workflow_id
from longwatch.core.text import code_span
from longwatch.core.wire import MEMO, RECONCILE, KeyState, Start, Wake, encode
from longwatch.kube import Kube
from longwatch.workflows import report
from longwatch.workflows.inputs import tidy
from longwatch.workflows.stock import workflow_class

RPC_TIMEOUT = timedelta(seconds=10)


@dataclass(frozen=True)
class FirstWake(Wake):
    """A wake-up of a key that probably has no open workflow."""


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
    run = workflow_class(controller).run  # type: ignore[attr-defined]
    return await start_and_signal(client, instance, controller.name, run, start, signal, argument)


async def start_and_signal(
    client: Client,
    instance: str,
    controller: str,
    workflow: Any,
    start: Start,
    signal: str,
    argument: Any,
    if_open: WorkflowIDConflictPolicy = WorkflowIDConflictPolicy.UNSPECIFIED,
) -> WorkflowHandle[Any, Any]:
    """`workflow` is a run method, or a workflow type's name if the controller's declaration is not known."""
    signalling: dict[str, Any] = {"start_signal": signal, "start_signal_args": [argument]}
    return await _start(
        client, instance, controller, workflow, start, id_conflict_policy=if_open, **signalling
    )


async def start_eagerly(
    client: Client, instance: str, kube: Kube, controller: Controller, key: str, wake: Wake
) -> bool:
    """Start the key's workflow with the wake-up in its input. Returns False if it is open already.

    Temporal's answer then holds the first task for the worker on this client, which skips the task queue.
    Signal-with-start cannot do that.
    """
    # A time in the past, whatever Temporal's clock says, so that the pass is due at once.
    state = KeyState(pending=list(map(tidy, wake.causes)), pending_since=0, seen_at=wake.seen_at)
    start = Start(key, await kube.cluster_uid(), controller.window.total_seconds(), state=state)
    run = workflow_class(controller).run  # type: ignore[attr-defined]
    try:
        await _start(client, instance, controller.name, run, start, request_eager_start=True)
    except WorkflowAlreadyStartedError:
        return False
    return True


async def _start(
    client: Client, instance: str, controller: str, workflow: Any, start: Start, **options: Any
) -> WorkflowHandle[Any, Any]:
    handle: WorkflowHandle[Any, Any] = await client.start_workflow(
        workflow,
        encode(start),
        id=workflow_id(instance, controller, start.key),
        task_queue=instance,
        memo={MEMO: encode(report.listing(start.key, start.state or KeyState()))},
        static_summary=f"{controller} {code_span(start.key[:120])}",
        rpc_timeout=RPC_TIMEOUT,
        **options,
    )
    return handle


async def describe_if_any(
    handle: WorkflowHandle[Any, Any], timeout: timedelta = RPC_TIMEOUT
) -> WorkflowExecutionDescription | None:
    """None if Temporal has no such workflow, open or closed."""
    try:
        return await handle.describe(rpc_timeout=timeout)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return None


async def signal_if_open(client: Client, workflow: str, signal: str, *arguments: Any) -> bool:
    """Signal the workflow with this id. Returns False if it is not open."""
    try:
        await client.get_workflow_handle(workflow).signal(signal, args=arguments, rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        return False
    return True


async def send_wake(
    client: Client, instance: str, kube: Kube, controller: Controller, key: str, wake: Wake
) -> None:
    await signal_with_start(
        client, instance, controller, key, RECONCILE, encode(wake), await kube.cluster_uid()
    )
