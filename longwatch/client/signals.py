"""Signalling a key's workflow, and starting the workflow if it is not open."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHandle,
)
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from longwatch.core.declaration import Controller
from longwatch.core.keys import workflow_id
from longwatch.core.text import code_span
from longwatch.core.wire import MEMO, RECONCILE, encode
from longwatch.core.wire.keys import KeyState, Start, Wake
from longwatch.kube import Kube
from longwatch.workflows.inputs import tidy
from longwatch.workflows.key.status import listing_of
from longwatch.workflows.key.workflow import workflow_class

Item = TypeVar("Item")
Result = TypeVar("Result")
_CONCURRENT_REQUESTS = 16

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
        memo={MEMO: encode(listing_of(start.key, start.state or KeyState()))},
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


def is_open(execution: WorkflowExecution) -> bool:
    """A workflow that someone has paused in Temporal is open too."""
    return execution.status in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.PAUSED)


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


async def at_once(action: Callable[[Item], Awaitable[Result]], items: Sequence[Item]) -> list[Result]:
    """Run `action` on a few items at a time. An error is raised once all have ended."""
    slots = asyncio.Semaphore(_CONCURRENT_REQUESTS)

    async def act(item: Item) -> Result:
        async with slots:
            return await action(item)

    tasks = [asyncio.create_task(act(item)) for item in items]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
