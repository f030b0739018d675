"""Runs a coroutine as the first task of a new workflow, with no Temporal server.

Temporal's Replayer is given a history that ends where the first workflow task starts. It has nothing to
replay, so the code runs as it would in a new workflow, and `workflow.patched` returns True.
"""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import ExecuteWorkflowInput, Interceptor, Replayer, WorkflowInboundInterceptor

T = TypeVar("T")

_NAME = "longwatch.plan"


@workflow.defn(name=_NAME, sandboxed=False)
class _Empty:
    @workflow.run
    async def run(self) -> None:
        """The interceptor below runs in place of this."""


async def run_as_workflow(work: Callable[[], Awaitable[T]]) -> T | None:
    """The result of `work`, which runs in a thread of its own. None if it waits for Temporal."""
    results: list[T] = []

    class RunWork(WorkflowInboundInterceptor):
        async def execute_workflow(self, input: ExecuteWorkflowInput) -> None:
            results.append(await work())

    class Intercept(Interceptor):
        def workflow_interceptor_class(self, input: Any) -> type[WorkflowInboundInterceptor]:
            return RunWork

    async def replay() -> None:
        # Debug mode turns off the deadlock detector, which would otherwise not let `work` block.
        replayer = Replayer(workflows=[_Empty], interceptors=[Intercept()], debug_mode=True)
        await replayer.replay_workflow(_first_task())

    await asyncio.to_thread(asyncio.run, replay())
    return results[0] if results else None


def _first_task() -> WorkflowHistory:
    started = {"workflowType": {"name": _NAME}, "taskQueue": {"name": _NAME}, "originalExecutionRunId": "1"}
    events: list[dict[str, Any]] = [
        {
            "eventType": "EVENT_TYPE_WORKFLOW_EXECUTION_STARTED",
            "workflowExecutionStartedEventAttributes": started,
        },
        {"eventType": "EVENT_TYPE_WORKFLOW_TASK_SCHEDULED", "workflowTaskScheduledEventAttributes": {}},
        {
            "eventType": "EVENT_TYPE_WORKFLOW_TASK_STARTED",
            "workflowTaskStartedEventAttributes": {"scheduledEventId": 2},
        },
    ]
    now = datetime.now(UTC).isoformat()
    numbered = [event | {"eventId": number, "eventTime": now} for number, event in enumerate(events, 1)]
    return WorkflowHistory.from_json(_NAME, {"events": numbered})
