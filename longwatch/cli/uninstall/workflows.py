"""Finds and ends an instance's open workflows."""

import asyncio
import time

import click
from temporalio.client import Client, WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from longwatch.cli.common.output import say
from longwatch.client.signals import RPC_TIMEOUT, at_once, describe_if_any, is_open
from longwatch.client.suspensions import record_id
from longwatch.client.visibility import open_executions, open_operation_executions
from longwatch.watching.losses import CHECK_INTERVAL

# A watcher has no Lease and polls no task queue. It shows only by starting terminated keys again.
_WATCHER_SHOWS_WITHIN = CHECK_INTERVAL + 3


async def open_workflows(client: Client, instance: str) -> list[WorkflowExecution]:
    """Those of keys and operations, and the record of `suspend --all`."""
    runs = [run async for run in open_executions(client, instance)]
    runs += [run async for run in open_operation_executions(client, instance)]
    suspensions = await describe_if_any(client.get_workflow_handle(record_id(instance)))
    return [*runs, suspensions] if suspensions and is_open(suspensions) else runs


async def end_workflows(client: Client, instance: str, runs: list[WorkflowExecution]) -> None:
    """Terminate the runs, and fail if others take their place."""

    async def terminate(run: WorkflowExecution) -> None:
        handle = client.get_workflow_handle(run.id, run_id=run.run_id)
        try:
            await handle.terminate(reason="longwatch uninstall", rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            # The listing can lag behind a run that has closed.
            if error.status != RPCStatusCode.NOT_FOUND:
                raise

    await at_once(terminate, runs)
    say(f"Watching for {_WATCHER_SHOWS_WITHIN:g} s whether a watcher starts workflows again.", err=True)
    ended, deadline = {run.run_id for run in runs}, time.monotonic() + _WATCHER_SHOWS_WITHIN
    while (listed := await open_workflows(client, instance)) or time.monotonic() < deadline:
        if new := [run.id for run in listed if run.run_id not in ended]:
            raise click.ClickException(
                f"the workflow {new[0]} has been started meanwhile, so a watcher still runs; "
                "stop it and run this again"
            )
        await asyncio.sleep(1)
