"""Supervises background tasks, so that a process never looks healthy after one of them has died."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any

import structlog

from longwatch.core.text import explain, frames_of

log = structlog.get_logger()


class TaskEnded(RuntimeError):
    """A task that should have run for as long as the process has ended."""


async def supervise(work: Mapping[str, Coroutine[Any, Any, object]]) -> None:
    """Run each named coroutine until cancelled. If one ends, cancel the others and raise TaskEnded.

    `asyncio.TaskGroup` is not enough, because it ignores a task that returns or is cancelled.
    """
    tasks = [asyncio.create_task(coroutine, name=name) for name, coroutine in work.items()]
    try:
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        raise report_end(ended.pop())
    finally:
        await cancel_all(tasks)


async def cancel_all(tasks: list[asyncio.Task[Any]]) -> None:
    """Cancel the tasks and wait for their clean-up. An error in that clean-up is logged."""
    running = [task for task in tasks if task.cancel()]
    await asyncio.gather(*tasks, return_exceptions=True)
    for task in running:
        if not task.cancelled() and task.exception():
            report_end(task)


def report_end(task: asyncio.Task[Any]) -> TaskEnded:
    """Log why a task ended, and return the error for its supervisor to raise."""
    error = None if task.cancelled() else task.exception()
    if isinstance(error, TaskEnded):
        # A supervisor inside the task has already logged it.
        return error
    cause = explain(error) if error else "it was cancelled" if task.cancelled() else "it returned"
    log.error("a background task ended", task=task.get_name(), error=cause, frames=error and frames_of(error))
    ended = TaskEnded(f"{task.get_name()} ended: {cause}")
    ended.__cause__ = error
    return ended
