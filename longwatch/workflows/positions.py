"""How far this process has taken each workflow, to compare with Temporal's histories after a restore."""

import threading
from dataclasses import dataclass

from temporalio import workflow

# More than a worker keeps in its cache.
_MOST = 20_000


@dataclass(frozen=True)
class Position:
    """The start of the latest workflow task that this process has run."""

    task_queue: str
    workflow_id: str
    run_id: str
    event_id: int
    seconds: float


_positions: dict[str, Position] = {}
# Workflows run in threads.
_lock = threading.Lock()


async def keep_noting() -> None:
    """Runs for as long as the workflow. It issues no command."""
    info, event_id = workflow.info(), 0
    while True:
        await workflow.wait_condition(lambda seen=event_id: info.get_current_history_length() != seen)  # type: ignore[misc]
        event_id = info.get_current_history_length()
        with _lock:
            _positions.pop(info.workflow_id, None)
            position = Position(info.task_queue, info.workflow_id, info.run_id, event_id, workflow.time())
            _positions[info.workflow_id] = position
            if len(_positions) > _MOST:
                del _positions[next(iter(_positions))]


def latest_first(task_queue: str) -> list[Position]:
    with _lock:
        return [one for one in reversed(_positions.values()) if one.task_queue == task_queue]


def forget(position: Position) -> None:
    with _lock:
        if _positions.get(position.workflow_id) == position:
            del _positions[position.workflow_id]
