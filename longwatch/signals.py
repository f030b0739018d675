"""Signalling a key's workflow, and starting it if need be."""

from datetime import timedelta
from typing import Any

from temporalio.client import Client, WorkflowHandle

from longwatch.declaration import Controller, workflow_class
from longwatch.keys import workflow_id
from longwatch.kube import Kube
from longwatch.text import code_span
from longwatch.wire import MEMO, RECONCILE, Listing, Start, Wake, encode

RPC_TIMEOUT = timedelta(seconds=10)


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
    client: Client, instance: str, controller: str, workflow: Any, start: Start, signal: str, argument: Any
) -> WorkflowHandle[Any, Any]:
    """`workflow` is a run method, or the name of a type where the declaration is not at hand."""
    handle: WorkflowHandle[Any, Any] = await client.start_workflow(
        workflow,
        encode(start),
        id=workflow_id(instance, controller, start.key),
        task_queue=instance,
        start_signal=signal,
        start_signal_args=[argument],
        memo={MEMO: encode(Listing(start.key))},
        static_summary=f"{controller} {code_span(start.key[:120])}",
        rpc_timeout=RPC_TIMEOUT,
    )
    return handle


async def send_wake(
    client: Client, instance: str, kube: Kube, controller: Controller, key: str, wake: Wake
) -> None:
    await signal_with_start(
        client, instance, controller, key, RECONCILE, encode(wake), await kube.cluster_uid()
    )
