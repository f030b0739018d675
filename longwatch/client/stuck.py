"""Whether a workflow is stuck, and why. This works for keys and operations alike, and needs no worker.

A workflow is stuck when its workflow task keeps failing, as it does after an incompatible code change.
It keeps its signals, but runs no code, so it cannot report the problem in its memo or in a query.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence

from temporalio.api.common.v1 import WorkflowExecution as ExecutionId
from temporalio.api.enums.v1 import TimeoutType
from temporalio.api.enums.v1 import WorkflowTaskFailedCause as FailedCause
from temporalio.api.history.v1 import HistoryEvent, WorkflowTaskFailedEventAttributes
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client, WorkflowExecution, WorkflowExecutionStatus
from temporalio.common import SearchAttributeKey
from temporalio.converter import DataConverter, WorkflowSerializationContext

from longwatch.client.signals import RPC_TIMEOUT, describe_if_any
from longwatch.core.text import one_line

KEEPS_FAILING = "its workflow task keeps failing"

_REPORTED_PROBLEMS = SearchAttributeKey.for_keyword_list("TemporalReportedProblems")
# The server also fails a workflow task for these reasons, which are routine and say nothing about the code.
_ROUTINE_FAILURES = (
    FailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND,
    FailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
    FailedCause.WORKFLOW_TASK_FAILED_CAUSE_FAILOVER_CLOSE_COMMAND,
    FailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_STICKY_TASK_QUEUE,
    FailedCause.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW,
)
# A worker that dies causes one timeout, which the next worker makes up for.
_TIMEOUTS_WHEN_STUCK = 3
_MOST_WORKFLOWS_ASKED_ABOUT = 200
_CONCURRENT_REQUESTS = 16


def is_reported_stuck(execution: WorkflowExecution) -> bool:
    """Whether Temporal has marked a listed workflow as stuck. This makes no request.

    Temporal sets the mark after five failed attempts in a row, which take about a minute, and removes it
    after the first success. Servers that lack the search attribute TemporalReportedProblems never set it.
    """
    return bool(execution.typed_search_attributes.get(_REPORTED_PROBLEMS))


async def why_stuck(client: Client, workflow_id: str) -> str | None:
    """Why the workflow's task keeps failing, in one line. None if it does not, or the workflow is not open.

    This notices the first failed attempt. It costs one request for a workflow that has no task pending,
    and usually two otherwise.
    """
    if not (execution := await describe_if_any(client.get_workflow_handle(workflow_id))):
        return None
    described = execution.raw_description
    if execution.status != WorkflowExecutionStatus.RUNNING or not described.HasField("pending_workflow_task"):
        return None
    timeouts = 0
    async for event in newest_events(client, execution):
        if event.HasField("workflow_task_completed_event_attributes"):
            break
        if event.HasField("workflow_task_failed_event_attributes"):
            failed = event.workflow_task_failed_event_attributes
            if failed.cause not in _ROUTINE_FAILURES:
                return await _explain_failure(client, workflow_id, failed)
        timeout = event.workflow_task_timed_out_event_attributes.timeout_type
        timeouts += timeout == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE
    # The history omits repeated attempts, and a signal resets the server's count of them.
    if timeouts and timeouts + described.pending_workflow_task.attempt - 2 >= _TIMEOUTS_WHEN_STUCK:
        return "its workflow task keeps timing out: each worker that takes it crashes or hangs"
    return None


async def stuck_among(client: Client, executions: Sequence[WorkflowExecution]) -> dict[str, str]:
    """The cause for each of the listed workflows that is stuck, by workflow id.

    In a short list, Temporal is asked about every workflow, so a failure shows at once. In a long one,
    only the workflows that Temporal has marked are found, and only the first of those get their own cause.
    """
    marked = [execution for execution in executions if is_reported_stuck(execution)]
    suspects = executions if len(executions) <= _MOST_WORKFLOWS_ASKED_ABOUT else marked
    causes: dict[str, str | None] = {execution.id: KEEPS_FAILING for execution in marked}
    slots = asyncio.Semaphore(_CONCURRENT_REQUESTS)

    async def ask(workflow_id: str) -> None:
        async with slots:
            causes[workflow_id] = await why_stuck(client, workflow_id)

    await asyncio.gather(*(ask(execution.id) for execution in suspects[:_MOST_WORKFLOWS_ASKED_ABOUT]))
    return {workflow_id: cause for workflow_id, cause in causes.items() if cause}


def is_unregistered(cause: str) -> bool:
    """Whether the cause is that the worker lacks the workflow's class. The SDK reports this only as text."""
    return "is not registered on this worker" in cause


def converter_for(client: Client, workflow_id: str) -> DataConverter:
    """The client's data converter, for raw payloads of one workflow. A codec may pick its key by workflow."""
    context = WorkflowSerializationContext(namespace=client.namespace, workflow_id=workflow_id)
    return client.data_converter.with_context(context)


async def newest_events(client: Client, execution: WorkflowExecution) -> AsyncIterator[HistoryEvent]:
    """Newest first, so that the cost does not grow with the length of the history."""
    request = GetWorkflowExecutionHistoryReverseRequest(
        namespace=client.namespace,
        execution=ExecutionId(workflow_id=execution.id, run_id=execution.run_id),
        maximum_page_size=50,
    )
    while True:
        page = await client.workflow_service.get_workflow_execution_history_reverse(
            request, retry=True, timeout=RPC_TIMEOUT
        )
        for event in page.history.events:
            yield event
        if not page.next_page_token:
            return
        request.next_page_token = page.next_page_token


async def _explain_failure(
    client: Client, workflow_id: str, failed: WorkflowTaskFailedEventAttributes
) -> str:
    cause = (
        FailedCause.Name(failed.cause).removeprefix("WORKFLOW_TASK_FAILED_CAUSE_").replace("_", " ").lower()
    )
    try:
        message = str(await converter_for(client, workflow_id).decode_failure(failed.failure))
    except Exception:
        # A codec raises whatever it likes when it lacks the right key.
        message = "Encoded failure"
    if message == "Encoded failure":
        return f"{cause}; the worker's codec has encoded the details"
    return one_line(message or cause)
