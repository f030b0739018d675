"""Running a process's main coroutine until it is told to stop."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any

import structlog
import uvloop

log = structlog.get_logger()


def run_until_signalled(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """The first SIGTERM or Ctrl-C cancels `main`, which then stops in order. A second ends the process."""

    async def supervised() -> None:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(main())
        signals = (signal.SIGTERM, signal.SIGINT)

        def stop() -> None:
            log.info("stopping")
            for number in signals:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)
            task.cancel()

        for number in signals:
            loop.add_signal_handler(number, stop)
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
        log.info("stopped")

    uvloop.run(supervised())
