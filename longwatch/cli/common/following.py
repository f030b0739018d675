"""`--watch` for a rollout and for a fleet, and whether a controller is there to do the work."""

import asyncio
import json
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Protocol, TypeVar

import click
from rich import progress as bars
from rich.table import Column

from longwatch.cli.common.options import combined, option, positive_duration
from longwatch.cli.common.output import output_option, say, say_json
from longwatch.client.suspensions import covering
from longwatch.core.text import one_line
from longwatch.kube import ApiError, Forbidden, Kube, Unreachable, Unreadable
from longwatch.records.store import instances_at_work

# A node still reads `erroring` for a moment after the edit that repairs it, and so does a Skyhook's node
# between two attempts at a stage. A halt must last this long before --watch gives up.
HALT_PATIENCE = 10.0


class Progress(Protocol):
    """A frozen dataclass. `complete` of `selected` nodes or clusters are done."""

    @property
    def name(self) -> str: ...
    @property
    def state(self) -> str: ...
    @property
    def message(self) -> str: ...
    @property
    def complete(self) -> int: ...
    @property
    def selected(self) -> int: ...


Found = TypeVar("Found", bound=Progress)

watch_options = combined(
    option(
        "--watch",
        "-w",
        is_flag=True,
        help="Follow it. Exits with 0 when it is complete, and 1 when it halts.",
    ),
    output_option,
    option(
        "--timeout",
        type=positive_duration,
        metavar="DURATION",
        help="Fail after this long. No limit by default.",
    ),
)


async def follow(look: Callable[[], Awaitable[Found]], news: Callable[[Found], str], output: str) -> Found:
    """Report each change until the work is complete, invalid or halted."""
    found, moving_at = await look(), time.monotonic()
    with _reporter(news, output) as report:
        pause = 1.0
        while True:
            report(found)
            if found.state != "halted":
                moving_at = time.monotonic()
            if found.state in ("complete", "invalid") or time.monotonic() - moving_at > HALT_PATIENCE:
                return found
            await asyncio.sleep(pause)
            began = time.monotonic()
            try:
                found = await look()
                # A look can list every node, so a large cluster is asked less often.
                pause = min(max(1.0, 4 * (time.monotonic() - began)), 30.0)
            except (Unreachable, ApiError) as error:
                # The rollout may well be rebooting the API server's own node.
                if isinstance(error, ApiError) and error.status < 500 and error.status != 429:
                    raise
                say(f"Warning: {error}; trying again", err=True)
                pause, moving_at = 5.0, time.monotonic() + 5.0


def finish(found: Found, show: Callable[[Found], None], watch: bool, output: str) -> None:
    if output == "text":
        show(found)
    elif not watch:
        say_json(_plain(found))
    if watch and found.state != "complete":
        raise click.ClickException(f"{found.name} is {found.state}: {found.message}")


async def why_nobody_works(kube: Kube, controller: str, key: str) -> str:
    try:
        instances = [each for each in await instances_at_work(kube) if controller in each.controllers]
    except (Forbidden, Unreadable) as error:
        return f"It is not known whether a controller is at work: {error}"
    if not instances:
        return f"No controller is at work: no worker that runs `{controller}` has renewed its Lease."
    if all(
        f"{controller}/{key}" in i.suspended_keys or covering(i.suspensions, controller) for i in instances
    ):
        return f"No controller is at work: `{controller}` is suspended."
    return ""


def summary(found: Found, news: Callable[[Found], str]) -> str:
    return f"[{found.complete}/{found.selected}] {found.state}  {news(found)}"


@contextmanager
def _reporter(news: Callable[[Found], str], output: str) -> Iterator[Callable[[Found], None]]:
    """A live bar on a terminal. Elsewhere, a line for each change."""
    if output == "text" and sys.stdout.isatty():
        # The words get the room that is left, or a long line would push the bar off the screen.
        words = bars.TextColumn(
            "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
        )
        with bars.Progress(
            bars.BarColumn(24), bars.TimeElapsedColumn(), words, transient=True, expand=True
        ) as bar:
            task = bar.add_task("")
            yield lambda found: bar.update(
                task,
                total=found.selected,
                completed=found.complete,
                description=one_line(summary(found, news)),
            )
        return
    last = ""

    def report(found: Found) -> None:
        nonlocal last
        if (line := summary(found, news) if output == "text" else json.dumps(_plain(found))) != last:
            say(last := line)

    yield report


def _plain(found: Any) -> dict[str, Any]:
    return asdict(found)
