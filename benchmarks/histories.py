"""What workflow histories show."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client


async def all_events(client: Client, workflow_id: str) -> list[HistoryEvent]:
    """The events of every run, oldest first."""
    events: list[HistoryEvent] = []
    run = None
    while run != "":
        history = await client.get_workflow_handle(workflow_id, run_id=run).fetch_history()
        events[:0] = history.events
        run = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return events


def times_of(events: Iterable[HistoryEvent], kind: int) -> list[float]:
    return [event.event_time.ToNanoseconds() / 1e9 for event in events if event.event_type == kind]


def most_in_a_second(times: Iterable[float]) -> int:
    ordered = sorted(times)
    return max((bisect_left(ordered, at + 1) - index for index, at in enumerate(ordered)), default=0)


def cost_of(events: Sequence[HistoryEvent]) -> dict[str, int]:
    """Counts by kind, and the actions that Temporal Cloud bills for them.

    By https://docs.temporal.io/cloud/actions, a signal-with-start is one action even when it starts the
    workflow, and so are all the local activities of one workflow task. Queries leave no event.
    """
    kinds = Counter(event.event_type for event in events)
    local_steps = [
        event.marker_recorded_event_attributes.workflow_task_completed_event_id
        for event in events
        if event.marker_recorded_event_attributes.marker_name == "core_local_activity"
    ]
    billed = {
        "signals": kinds[EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED],
        "timers": kinds[EventType.EVENT_TYPE_TIMER_STARTED],
        "activities": kinds[EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED],
        "continue-as-new": kinds[EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW],
    }
    starts = kinds[EventType.EVENT_TYPE_WORKFLOW_EXECUTION_STARTED] - billed["continue-as-new"]
    return {
        "starts": starts,
        **billed,
        "local activities": len(local_steps),
        "billed actions": sum(billed.values()) + len(set(local_steps)) + (starts and _start_actions(events)),
        "events": len(events),
        "bytes": sum(event.ByteSize() for event in events),
    }


def _start_actions(events: Sequence[HistoryEvent]) -> int:
    """A child workflow costs two. A start with a signal is already counted as that signal."""
    if events[0].workflow_execution_started_event_attributes.HasField("parent_workflow_execution"):
        return 2
    return int(events[1].event_type != EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED)
