"""Asking a key's workflow for its status, and for a pass."""

import asyncio
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from longwatch.declaration import Controller
from longwatch.keys import workflow_id
from longwatch.kube import Json
from longwatch.signals import signal_with_start
from longwatch.wire import RECONCILE, STATUS

_LONGEST_POLL_INTERVAL = 0.5


class Suspended(Exception):
    pass


async def read_status(client: Client, instance: str, controller: str, key: str) -> Json | None:
    """The `status` of the key's latest workflow, open or not. None if it never had one."""
    try:
        return await _query(client.get_workflow_handle(workflow_id(instance, controller, key)))
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise


async def request_pass(client: Client, instance: str, controller: Controller, key: str, reason: str) -> Json:
    """Wake the key, and return its status once a pass that began after this call has finished."""
    handle = await signal_with_start(client, instance, controller, key, RECONCILE, reason)
    # A query sees every earlier signal: ours is still pending, or the pass now running or last run took it.
    status = await _query(handle)
    wanted = status["passes"] + bool(status["running"]) + bool(status["pending"])
    interval, seen = 0.02, status["passes"]
    # A count that fell belongs to a new workflow, so the old one ran our pass and completed.
    while seen <= status["passes"] < wanted and status["state"] != "gone":
        if status["state"] == "suspended" and not status["running"]:
            raise Suspended(f"{controller.name} {key} is suspended; the pass will run once it is resumed")
        await asyncio.sleep(interval)
        interval, seen = min(interval * 1.5, _LONGEST_POLL_INTERVAL), status["passes"]
        status = await _query(handle)
    return status


async def _query(handle: WorkflowHandle[Any, Any]) -> Json:
    status: Json = await handle.query(STATUS)
    return status
