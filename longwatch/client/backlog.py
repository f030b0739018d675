"""How far the workers are behind, as Temporal sees it."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest, DescribeTaskQueueResponse
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.core.keys import workflow_id

_FRESH_FOR = 1.0
_RPC_TIMEOUT = timedelta(seconds=2)


async def describe_queue(client: Client, instance: str) -> DescribeTaskQueueResponse:
    request = DescribeTaskQueueRequest(
        namespace=client.namespace,
        task_queue=TaskQueue(name=instance),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
        report_stats=True,
    )
    return await client.workflow_service.describe_task_queue(request, timeout=_RPC_TIMEOUT)


class Backlog:
    """Calls Temporal only on demand, so it costs nothing while the cluster is idle."""

    def __init__(self, client: Client, instance: str) -> None:
        self._client, self._instance = client, instance
        self._lock = asyncio.Lock()
        self._age, self._asked_at = 0.0, float("-inf")

    async def age(self) -> float:
        """Seconds that the oldest workflow task has waited for a worker, or 0 if that is unknown.

        The list of pollers cannot tell this, because a dead worker stays on it for minutes.
        """
        async with self._lock:
            if time.monotonic() - self._asked_at > _FRESH_FOR:
                self._age = 0.0
                with suppress(RPCError):
                    stats = (await describe_queue(self._client, self._instance)).stats
                    if stats.approximate_backlog_count:
                        self._age = stats.approximate_backlog_age.ToTimedelta().total_seconds()
                self._asked_at = time.monotonic()
            return self._age

    async def has_unfinished_task(self, controller: str, key: str) -> bool:
        """Whether the key has a workflow task that no worker has finished. False if that is unknown."""
        handle = self._client.get_workflow_handle(workflow_id(self._instance, controller, key))
        try:
            described = await handle.describe(rpc_timeout=_RPC_TIMEOUT)
        except RPCError:
            return False
        return described.raw_description.HasField("pending_workflow_task")
