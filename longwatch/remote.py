"""Asking a key's workflow for its status, and for a pass."""

import asyncio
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

from longwatch.declaration import Controller
from longwatch.keys import workflow_id
from longwatch.kube import Json
from longwatch.signals import RPC_TIMEOUT, signal_with_start
from longwatch.watching.backlog import describe_queue
from longwatch.wire import RECONCILE, STATUS

_LONGEST_POLL_INTERVAL = 0.5
_LOOKS_BEFORE_GIVING_UP = 10
_LOOKS_AT_AN_EMPTY_QUEUE = 3
_HEALTHY = (
    WorkflowExecutionStatus.RUNNING,
    WorkflowExecutionStatus.CONTINUED_AS_NEW,
    WorkflowExecutionStatus.COMPLETED,
)
# A run that has just continued as new is "not ready", and queries time out or queue up behind a long step.
_ASK_AGAIN = (
    RPCStatusCode.FAILED_PRECONDITION,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
)


class Suspended(Exception):
    pass


class Ended(Exception):
    """The workflow failed, or someone ended it."""


class Unanswered(Exception):
    """The workflow is open and keeps its signals, but no worker gives a usable answer."""


@dataclass(frozen=True)
class RemoteKey:
    """A key's latest workflow, whichever run that is."""

    client: Client
    instance: str
    controller: str
    key: str
    # Wait for a worker, instead of raising Unanswered when none is polling.
    patient: bool = True

    def __str__(self) -> str:
        return f"{self.controller} {self.key}"

    @property
    def handle(self) -> WorkflowHandle[Any, Any]:
        return self.client.get_workflow_handle(workflow_id(self.instance, self.controller, self.key))

    async def execution(self) -> WorkflowExecutionDescription | None:
        """What the server knows without asking a worker. None if the key has no workflow on record."""
        try:
            return await self.handle.describe(rpc_timeout=RPC_TIMEOUT)
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                return None
            raise

    async def status(self, *, even_if_ended: bool = False) -> Json:
        """The answer to `status`, which reflects every earlier signal. Raises Ended or Unanswered."""
        tasks = [asyncio.create_task(self._query(even_if_ended))]
        if not self.patient:
            tasks.append(asyncio.create_task(self._fail_without_a_worker()))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return next(task for task in tasks if task.done()).result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def next_pass(self) -> tuple[Json, Json]:
        """After a wake-up was sent: wait for the pass that serves it, and return the status and that pass."""
        # The wake-up is still pending, or the pass now running or last run took it.
        status = await self.status()
        wanted = status["passes"] + bool(status["running"]) + bool(status["pending"])
        interval = 0.02
        while status["passes"] < wanted and (status["running"] or status["pending"]):
            if status["state"] == "suspended" and not (status["running"] and status["passes"] + 1 == wanted):
                raise Suspended(f"{self} is suspended; the pass will run once it is resumed")
            await asyncio.sleep(interval)
            interval, seen = min(interval * 1.5, _LONGEST_POLL_INTERVAL), status["passes"]
            status = await self.status()
            if status["passes"] < seen:
                # Another workflow has taken the key over, and all of its passes began after the wake-up.
                wanted = 1
        served = next((one for one in status["recent"] if one["number"] == wanted), status["recent"][0])
        return status, served

    async def _query(self, even_if_ended: bool) -> Json:
        # An ended workflow still answers, with a pass that is for ever about to finish.
        rejecting = None if even_if_ended else QueryRejectCondition.NOT_COMPLETED_CLEANLY
        while True:
            try:
                status: Json = await self.handle.query(
                    STATUS, reject_condition=rejecting, rpc_timeout=RPC_TIMEOUT
                )
                return status
            except WorkflowQueryRejectedError:
                await self._check_not_ended()
            except WorkflowQueryFailedError as error:
                raise self._cannot_run(error.message) from None
            except RPCError as error:
                if error.status not in _ASK_AGAIN:
                    raise
                if error.status == RPCStatusCode.FAILED_PRECONDITION:
                    await self._check_not_ended()
                    await self._check_not_stuck(await self.execution())
            except KeyError as error:
                # How the SDK reports a payload that no converter knows.
                raise Unanswered(
                    f"cannot read the status of {self}, which the worker's codec has encoded: {error}"
                ) from None
            await asyncio.sleep(0.1)

    async def _check_not_ended(self) -> None:
        execution = await self.execution()
        if not execution or not execution.status or execution.status in _HEALTHY:
            return
        try:
            await self.client.get_workflow_handle(execution.id, run_id=execution.run_id).result()
        except WorkflowFailureError as error:
            how = execution.status.name.lower().replace("_", " ")
            raise Ended(f"the workflow of {self} has ended ({how}): {error.cause}") from None

    async def _check_not_stuck(self, execution: WorkflowExecutionDescription | None) -> None:
        if not execution or execution.raw_description.pending_workflow_task.attempt < 2:
            return
        failure = ""
        async for event in self.handle.fetch_history_events(rpc_timeout=RPC_TIMEOUT):
            if event.HasField("workflow_task_completed_event_attributes"):
                failure = ""
            failure = event.workflow_task_failed_event_attributes.failure.message or failure
        if failure:
            raise self._cannot_run(failure)

    def _cannot_run(self, failure: str) -> Unanswered:
        if "is not registered on this worker" in failure:
            failure = f"it was started without {self.controller} in --controllers"
        return Unanswered(f"the worker on task queue {self.instance} cannot run {self}: {failure}")

    async def _fail_without_a_worker(self) -> NoReturn:
        """Runs beside an unanswered query.

        Temporal lists a dead worker for minutes, and a query adds nothing to the backlog. But a live worker
        that is given work polls again, which moves its time on that list, or else it holds this key's task.
        """
        last_seen, silent_looks = None, 0
        while True:
            await asyncio.sleep(_LONGEST_POLL_INTERVAL)
            try:
                queue, execution = await describe_queue(self.client, self.instance), await self.execution()
                await self._check_not_stuck(execution)
            except RPCError:
                continue
            seen = {(poller.identity, poller.last_access_time.ToNanoseconds()) for poller in queue.pollers}
            moved = last_seen is not None and bool(seen - last_seen)
            last_seen, silent_looks = seen, 0 if moved or _is_held(execution) else silent_looks + 1
            if silent_looks >= (_LOOKS_BEFORE_GIVING_UP if seen else _LOOKS_AT_AN_EMPTY_QUEUE):
                raise Unanswered(no_worker(self.instance))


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
