"""Replaying workflow histories against the code in this process, to find those that it would leave stuck."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHistory
from temporalio.converter import DataConverter, WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer

from longwatch.client.signals import RPC_TIMEOUT
from longwatch.client.visibility import open_executions, open_operation_executions
from longwatch.core.text import explain, one_line

_FETCHED_AT_ONCE = 16
# Temporal ends a workflow whose history reaches 50 MiB, and JSON takes a few times that space.
_LARGEST_FILE = 256 * 1024 * 1024


@dataclass(frozen=True)
class Replayed:
    workflow_id: str
    run_id: str
    # "ok", "stuck", or "unknown" if the history could not be decoded.
    result: str
    error: str = ""


async def open_histories(client: Client, instance: str) -> AsyncIterator[WorkflowHistory]:
    """The current run of each open key and operation of an instance."""
    listings = (open_executions(client, instance), open_operation_executions(client, instance))
    ids = sorted({execution.id for listing in listings async for execution in listing})
    for first in range(0, len(ids), _FETCHED_AT_ONCE):
        batch = (_current_history(client, one) for one in ids[first : first + _FETCHED_AT_ONCE])
        for history in filter(None, await asyncio.gather(*batch)):
            yield history


def read_history(path: Path) -> WorkflowHistory:
    """Read a file from `temporal workflow show -o json` or the Web UI. Raises ValueError with the cause."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is larger than 256 MiB")
        saved = json.loads(path.read_bytes())
        started = saved["events"][0]["workflowExecutionStartedEventAttributes"]
        return WorkflowHistory.from_json(started["workflowId"], saved)
    except (LookupError, TypeError):
        cause = "its `events` do not begin with the start of a workflow and that workflow's id"
    except Exception as error:
        cause = explain(error)
    raise ValueError(f"{path} is not a history as `temporal workflow show -o json` writes it: {cause}")


async def replay_all(replayer: Replayer, histories: AsyncIterator[WorkflowHistory]) -> list[Replayed]:
    """Replay each history. No step runs, and nothing is sent to Temporal or to the cluster."""
    config, results = replayer.config(active_config=True), []

    async def decodable() -> AsyncIterator[WorkflowHistory]:
        async for history in histories:
            if error := await _decoding_error(config["data_converter"], config["namespace"], history):
                results.append(Replayed(history.workflow_id, history.run_id, "unknown", error))
            else:
                yield _with_a_workflow_task(history)

    async with replayer.workflow_replay_iterator(decodable()) as replays:
        async for one in replays:
            failure = one.replay_failure
            error = _cause(failure) if failure else ""
            results.append(
                Replayed(one.history.workflow_id, one.history.run_id, "stuck" if failure else "ok", error)
            )
    return results


def _with_a_workflow_task(history: WorkflowHistory) -> WorkflowHistory:
    """Give a run that has completed no workflow task yet a first one, which issues no command.

    The Replayer reports only failures in completed tasks, so it would pass such a run with any code.
    It would also wait for ever on a run that holds only its start.
    """
    if any(event.HasField("workflow_task_completed_event_attributes") for event in history.events):
        return history
    first = history.events[0]
    task: dict[str, Any] = {
        "scheduled": {"attempt": 1},
        "started": {"scheduled_event_id": 2},
        "completed": {"scheduled_event_id": 2, "started_event_id": 3},
    }
    events = [
        HistoryEvent(
            event_id=number,
            event_time=first.event_time,
            event_type=EventType.Value(f"EVENT_TYPE_WORKFLOW_TASK_{stage.upper()}"),
            **{f"workflow_task_{stage}_event_attributes": attributes},
        )
        for number, (stage, attributes) in enumerate(task.items(), 2)
    ]
    return WorkflowHistory(history.workflow_id, [first, *events])


def _cause(failure: Exception) -> str:
    """The SDK wraps the message in a dump of its own data structures."""
    message = re.search(r'message: "((?:[^"\\]|\\.)+)"', str(failure))
    return one_line(message[1].replace('\\"', '"') if message else str(failure))


async def _decoding_error(converter: DataConverter, namespace: str, history: WorkflowHistory) -> str:
    """A missing codec would fail the replay too, but says nothing about the code."""
    context = WorkflowSerializationContext(namespace=namespace, workflow_id=history.workflow_id)
    payloads = history.events[0].workflow_execution_started_event_attributes.input.payloads
    try:
        await converter.with_context(context).decode(payloads)
    except Exception as error:
        return f"its input cannot be decoded ({explain(error)})"
    return ""


async def _current_history(client: Client, workflow_id: str) -> WorkflowHistory | None:
    try:
        return await client.get_workflow_handle(workflow_id).fetch_history(rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            return None
        raise
