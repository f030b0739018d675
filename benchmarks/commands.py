"""The time of a command, as a user feels it: from its launch to its exit."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable, Mapping

from benchmarks.results import Figure, require
from longwatch.process.children import run

_TURNS = 5


async def timed(
    arguments: str,
    beside: str,
    env: Mapping[str, str],
    at_most: float | None = 3,
    *,
    turns: int = _TURNS,
    before: Callable[[], Awaitable[object]] | None = None,
) -> Figure:
    """`beside` says what the command has to deal with. `before` sets each turn up."""
    seconds = []
    for _ in range(turns):
        if before:
            await before()
        seconds.append(await _time(arguments, env))
    return _figure(arguments, beside, seconds, at_most)


async def timed_in_turn(
    commands: Mapping[str, float | None], beside: str, env: Mapping[str, str]
) -> list[Figure]:
    """For commands that undo each other. Each comes with its target."""
    turns = [[await _time(arguments, env) for arguments in commands] for _ in range(_TURNS)]
    return [
        _figure(arguments, beside, [turn[number] for turn in turns], at_most)
        for number, (arguments, at_most) in enumerate(commands.items())
    ]


async def _time(arguments: str, env: Mapping[str, str]) -> float:
    command, began = [sys.executable, "-m", "longwatch", *arguments.split()], time.perf_counter()
    done = await asyncio.to_thread(run, command, env=env, timeout=600)
    require(done.returncode == 0, f"`longwatch {arguments}` failed: {done.stderr}")
    require(done.stdout or done.stderr, f"`longwatch {arguments}` said nothing")
    return time.perf_counter() - began


def _figure(arguments: str, beside: str, seconds: list[float], at_most: float | None) -> Figure:
    words = [word for word in arguments.split() if "=" not in word]
    return Figure(f"`longwatch {' '.join(words)}` {beside}".strip(), "s", seconds, at_most)
