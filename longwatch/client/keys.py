"""Asking a key's workflow for its status, and for a pass."""

import asyncio
import shlex
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn

from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowFailureError,
    WorkflowHandle,
    WorkflowQueryFailedError,
    WorkflowQueryRejectedError,
)
from temporalio.common import QueryRejectCondition
from temporalio.service import RPCError, RPCStatusCode

from longwatch.client.backlog import describe_queue
from longwatch.client.signals import RPC_TIMEOUT, describe_if_any, signal_with_start
from longwatch.client.stuck import is_unregistered, why_stuck
from longwatch.core.declaration import Controller
from longwatch.core.keys import workflow_id
from longwatch.core.text import explain, one_line
from longwatch.core.wire import RECONCILE, STATUS
from longwatch.kube import Json
from longwatch.kube.backoff import Backoff

_LONGEST_POLL_INTERVAL = 0.5
# How many checks in a row must find no sign of a worker, when Temporal lists one and when it lists none.
_CHECKS_WITH_A_LISTED_WORKER = 10
_CHECKS_WITH_NO_LISTED_WORKER = 3
_HEALTHY = (
    WorkflowExecutionStatus.RUNNING,
    WorkflowExecutionStatus.PAUSED,
    WorkflowExecutionStatus.CONTINUED_AS_NEW,
    WorkflowExecutionStatus.COMPLETED,
)
# A run that has just continued as new is "not ready", and queries time out or queue up behind a long step.
ASK_AGAIN = (
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
)


class Suspended(Exception):
    """The pass that was asked for cannot finish until the key is resumed."""


class Ended(Exception):
    """The workflow failed, or someone ended it."""


class Unanswered(Exception):
    """The workflow is open and keeps its signals, but no worker gives a usable answer."""


class Stuck(Unanswered):
    """The workers cannot run the workflow's code. `remedy` tells the user what to do about it."""

    def __init__(self, key: "RemoteKey", cause: str) -> None:
        self.cause, self.remedy = explain_stuck(key.controller, key.key, cause)
        super().__init__(f"the worker on task queue {key.instance} cannot run {key}: {self.cause}")


class Undecodable(Unanswered):
    """A payload needs a codec, or a codec's key, that this client lacks."""

    def __init__(self, what: str, error: Exception) -> None:
        super().__init__(f"cannot read {what}, which the worker's codec has encoded ({explain(error)})")


@dataclass(frozen=True)
class RemoteKey:
    """A key's latest workflow, whichever run that is."""

    client: Client
    instance: str
    controller: str
    key: str
    # Whether to wait for a worker when none is polling, instead of raising Unanswered.
    patient: bool = True

    def __str__(self) -> str:
        return f"{self.controller} {self.key}"

    @property
    def handle(self) -> WorkflowHandle[Any, Any]:
        return self.client.get_workflow_handle(workflow_id(self.instance, self.controller, self.key))

    async def execution(self) -> WorkflowExecutionDescription | None:
        """What the server knows without asking a worker. None if the key has no workflow on record."""
        return await describe_if_any(self.handle)

    async def status(self, *, even_if_ended: bool = False) -> Json:
        """The answer to `status`, which reflects every earlier signal. Raises Ended or Unanswered."""
        if self.patient:
            return await self._query(even_if_ended)
        return await unless_unanswered(
            self._query(even_if_ended), self.handle, self.client, self.instance, self.check_not_stuck
        )

    async def next_pass(self) -> tuple[Json, Json]:
        """Wait for the pass that serves a wake-up that was just sent. Returns the status and that pass."""
        # Either the wake-up is still pending, or the running or latest pass has taken it.
        status = await self.status()
        wanted = status["passes"] + bool(status["running"]) + bool(status["pending"])
        backoff = Backoff(first=0.02, longest=_LONGEST_POLL_INTERVAL)
        while status["passes"] < wanted and (status["running"] or status["pending"]):
            if status["state"] == "suspended":
                raise Suspended(f"{self} is suspended; the pass will run once it is resumed")
            await backoff.wait()
            seen, status = status["passes"], await self.status()
            if status["passes"] < seen:
                # Another workflow has taken the key over, and all of its passes began after the wake-up.
                wanted = 1
        served = next((one for one in status["recent"] if one["number"] == wanted), status["recent"][0])
        return status, served

    async def check_not_stuck(self) -> None:
        """Raise Stuck if the workflow's task keeps failing. This needs no worker."""
        if cause := await why_stuck(self.client, self.handle.id):
            raise Stuck(self, cause)

    async def _query(self, even_if_ended: bool) -> Json:
        # An ended workflow still answers queries, and would report its last pass as running for ever.
        rejecting = None if even_if_ended else QueryRejectCondition.NOT_COMPLETED_CLEANLY
        backoff = Backoff(first=0.1, longest=_LONGEST_POLL_INTERVAL)
        while True:
            try:
                status: Json = await self.handle.query(
                    STATUS, reject_condition=rejecting, rpc_timeout=RPC_TIMEOUT
                )
                return status
            except WorkflowQueryRejectedError:
                await self._check_not_ended()
            except WorkflowQueryFailedError as error:
                raise Stuck(self, error.message) from None
            except RPCError as error:
                if error.status not in ASK_AGAIN:
                    raise
                if error.status == RPCStatusCode.FAILED_PRECONDITION:
                    await self._check_not_ended()
                    await self.check_not_stuck()
            except Exception as error:
                # The SDK raises KeyError for an unknown encoding, and a codec may raise anything.
                raise Undecodable(f"the status of {self}", error) from None
            await backoff.wait()

    async def _check_not_ended(self) -> None:
        execution = await self.execution()
        if not execution or not execution.status or execution.status in _HEALTHY:
            return
        try:
            await self.client.get_workflow_handle(execution.id, run_id=execution.run_id).result()
        except WorkflowFailureError as error:
            how = execution.status.name.lower().replace("_", " ")
            raise Ended(f"the workflow of {self} has ended ({how}): {error.cause}") from None


async def unless_unanswered(
    query: Coroutine[Any, Any, Json],
    handle: WorkflowHandle[Any, Any],
    client: Client,
    instance: str,
    check_not_stuck: Callable[[], Awaitable[None]],
) -> Json:
    """The answer to a query of this workflow. Raises Unanswered if no worker is going to give one."""
    tasks = [
        asyncio.create_task(query),
        asyncio.create_task(_fail_without_a_worker(handle, client, instance, check_not_stuck)),
    ]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _fail_without_a_worker(
    handle: WorkflowHandle[Any, Any],
    client: Client,
    instance: str,
    check_not_stuck: Callable[[], Awaitable[None]],
) -> NoReturn:
    """Run beside a query, and raise if no worker is going to answer it.

    Temporal lists a dead worker for minutes, and a query adds nothing to the backlog, so neither shows
    this. A live worker either holds this workflow's task, or takes the query and polls again, which updates
    its time in the list of pollers.
    """
    last_seen, silent_checks = None, 0
    while True:
        await asyncio.sleep(_LONGEST_POLL_INTERVAL)
        try:
            queue, execution = await describe_queue(client, instance), await describe_if_any(handle)
            await check_not_stuck()
        except RPCError:
            continue
        seen = {(poller.identity, poller.last_access_time.ToNanoseconds()) for poller in queue.pollers}
        moved = last_seen is not None and bool(seen - last_seen)
        last_seen, silent_checks = seen, 0 if moved or _is_held(execution) else silent_checks + 1
        if silent_checks >= (_CHECKS_WITH_A_LISTED_WORKER if seen else _CHECKS_WITH_NO_LISTED_WORKER):
            raise Unanswered(no_worker(instance))


def explain_stuck(controller: str, key: str, cause: str) -> tuple[str, str]:
    """The cause of a stuck key as it is shown to users, and the remedy."""
    if is_unregistered(cause):
        return (
            f"it was started without {controller} in --controllers, or the workflow type has been renamed",
            "give every worker this controller, or terminate the workflow if you have removed the controller",
        )
    command = shlex.join(["longwatch", "reconcile", "--restart", controller, key])
    return one_line(
        cause
    ), f"roll the workers back or fix their code, which loses nothing, or run `{command}`"


def no_worker(instance: str) -> str:
    return f"no worker is polling task queue {instance} (start `longwatch worker`, or check --instance)"


async def read_status(client: Client, instance: str, controller: str, key: str) -> Json | None:
    """The `status` of the key's latest workflow, open or not. None if it never had one."""
    try:
        return await RemoteKey(client, instance, controller, key).status(even_if_ended=True)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise


async def request_pass(client: Client, instance: str, controller: Controller, key: str, reason: str) -> Json:
    """Wake the key, and return its status once a pass that began after this call has finished."""
    await signal_with_start(client, instance, controller, key, RECONCILE, reason)
    status, _ = await RemoteKey(client, instance, controller.name, key).next_pass()
    return status


def _is_held(execution: WorkflowExecutionDescription | None) -> bool:
    started = PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED
    return execution is not None and execution.raw_description.pending_workflow_task.state == started
