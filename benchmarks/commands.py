"""The time of a command, as a user feels it: from its launch to its exit."""

import asyncio
import sys
import time
from collections.abc import Mapping

from benchmarks.results import Figure, require
from longwatch.process.children import run

_TURNS = 5


async def timed(arguments: str, beside: str, env: Mapping[str, str], at_most: float = 3) -> Figure:
    """`beside` says what the command has to deal with."""
    seconds = []
    for _ in range(_TURNS):
        command, began = [sys.executable, "-m", "longwatch", *arguments.split()], time.perf_counter()
        done = await asyncio.to_thread(run, command, env=env, timeout=120)
        seconds.append(time.perf_counter() - began)
        require(done.returncode == 0 and done.stdout, f"`longwatch {arguments}` failed: {done.stderr}")
    words = [word for word in arguments.split() if "=" not in word]
    return Figure(f"`longwatch {' '.join(words)}` {beside}".strip(), "s", seconds, at_most)
