"""Runs a process's main coroutine until a signal stops it, and limits how long stopping may take."""

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn

import structlog
import uvloop

# Steps get 20 s to finish. Asking Temporal takes up to 3 s, so a frozen one is noticed within those 20 s.
_ASK_TEMPORAL_AFTER = 15.0
# A step that is cancelled after 20 s gets 5 s more for the writes that it has sent, and is then reported.
_LONGEST_STOP = 28.0

log = structlog.get_logger()


def run_until_signalled(
    main: Callable[[], Coroutine[Any, Any, None]], temporal_answers: Callable[[], Awaitable[bool]]
) -> None:
    """Run `main`. The first SIGTERM or Ctrl-C cancels it, and a second one ends the process at once.

    A slow stop is cut short when Temporal does not answer, since no step's result could be recorded anyway.
    """

    async def exit_without_temporal() -> None:
        await asyncio.sleep(_ASK_TEMPORAL_AFTER)
        while await temporal_answers():  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        _exit_now("Temporal is not answering")

    async def run() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(main())
        signals, stopping = (signal.SIGTERM, signal.SIGINT), []

        def stop() -> None:
            log.info("stopping")
            for number in signals:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            task.cancel()
            stopping.append(asyncio.create_task(exit_without_temporal()))
            # A thread, because a step may block the event loop, or leave a thread that Python would wait for.
            limit = threading.Timer(_LONGEST_STOP, _exit_now, [f"it took over {_LONGEST_STOP:g} s"])
            limit.daemon = True
            limit.start()

        for number in signals:
            loop.add_signal_handler(number, stop)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        log.info("stopped")

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        running = runner.get_loop().create_task(run())
        while not running.done():
            # `sys.exit` in a task that a step created stops the loop. Resume it, so that only the step fails.
            with suppress(SystemExit):
                runner.get_loop().run_until_complete(running)
        running.result()


def _exit_now(reason: str) -> NoReturn:
    """The SDK's worker cannot be made to give up its calls to Temporal, so skip all further clean-up."""
    log.warning("stopped without finishing the shutdown", reason=reason)
    os._exit(0)
