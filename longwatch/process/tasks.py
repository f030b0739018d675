"""Supervises background tasks, so that a process never looks healthy after one of them has died."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any

import structlog

from longwatch.core.text import explain, frames_of

log = structlog.get_logger()


class TaskEnded(RuntimeError):
    """A task that should have run for as long as the process has ended."""


async def supervise(
    background: Mapping[str, Coroutine[Any, Any, object]],
    foreground: Sequence[Awaitable[None]] = (),
    stop: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Run all of them until one ends or this is cancelled.

    If a background task ends, it awaits `stop` and raises TaskEnded. The foreground is cancelled first, so
    that it has the background while it shuts down. `asyncio.TaskGroup` is not enough, because it ignores a
    task that returns or is cancelled.
    """
    helpers = [asyncio.create_task(coroutine, name=name) for name, coroutine in background.items()]
    main = [asyncio.ensure_future(work) for work in foreground]
    try:
        ended, _ = await asyncio.wait([*main, *helpers], return_when=asyncio.FIRST_COMPLETED)
        for task in ended.intersection(helpers):
            helpers.remove(task)
            error = report_end(task)
            if stop:
                await stop()
            raise error
        for task in ended:
            task.result()
    finally:
        try:
            await cancel_all(main)
        finally:
            for task in helpers:
                if task.done() and not task.cancelled():
                    report_end(task)
            await cancel_all(helpers)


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
