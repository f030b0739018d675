"""Stores each controller's checkpoint in Temporal, so that it is lost or restored along with the workflows.

A checkpoint is the input of a workflow on a task queue that no worker polls. The next one replaces it.
"""

from dataclasses import replace
from datetime import timedelta

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from longwatch.client.signals import RPC_TIMEOUT
from longwatch.client.stuck import converter_for
from longwatch.core.wire import Checkpoint, decode, encode


def checkpoint_id(instance: str, controller: str) -> str:
    return f"{instance}~checkpoints/{controller}"


async def write_checkpoint(client: Client, instance: str, controller: str, checkpoint: Checkpoint) -> None:
    await client.start_workflow(
        "longwatch-checkpoint",
        encode(checkpoint),
        id=checkpoint_id(instance, controller),
        task_queue=f"{instance}~checkpoints",
        id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
        # Otherwise each checkpoint would leave a task in that queue for ever.
        start_delay=timedelta(days=3650),
        static_summary="Lets a watcher that restarts wake only what has changed. It needs no worker.",
        rpc_timeout=RPC_TIMEOUT,
    )


async def read_checkpoint(client: Client, instance: str, controller: str) -> Checkpoint | None:
    """The latest checkpoint, if there is one. The user's codec may raise anything."""
    handle = client.get_workflow_handle(checkpoint_id(instance, controller))
    try:
        started = await anext(handle.fetch_history_events(rpc_timeout=RPC_TIMEOUT))
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise
    payloads = started.workflow_execution_started_event_attributes.input.payloads
    checkpoint = decode(Checkpoint, (await converter_for(client, handle.id).decode(payloads))[0])
    # It is compared with the times of passes, which are Temporal's, and the watcher's clock may run ahead.
    return replace(checkpoint, at=min(checkpoint.at, started.event_time.ToMilliseconds() / 1000))
