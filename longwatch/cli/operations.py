"""`longwatch operations`, `abort` and `retry`."""

import asyncio
import json
import time
from collections.abc import Sequence
from datetime import timedelta

import click
from click.core import ParameterSource

from longwatch.cli.common.one_operation import say_operation
from longwatch.cli.common.options import combined, option, some_choices
from longwatch.cli.common.output import age, output_option, say, say_json, say_table
from longwatch.cli.common.plugins import CODEC_ADVICE
from longwatch.cli.common.session import Session, temporal_options, timeout_option
from longwatch.client import steering
from longwatch.client.operation_status import in_detail
from longwatch.client.operations import RemoteOperation, Seen, list_operations
from longwatch.core.text import one_line
from longwatch.core.wire.operations import (
    OPERATION_STATES,
    OnceChoice,
)
from longwatch.kube import Json

_HEADER = ("OPERATION", "ITEM", "KEY", "STATE", "STEP", "AGE", "WAITING FOR / ERROR")
_WATCH_INTERVAL = 1.0


@click.command()
@click.argument("operation", required=False)
@click.argument("item", required=False)
@option(
    "--state",
    type=some_choices(OPERATION_STATES),
    metavar="A,B",
    help=f"Only these states: {', '.join(OPERATION_STATES)}.",
)
@option("--watch", "-w", is_flag=True, help="Go on to print each operation again when it changes.")
@option("--no-header", is_flag=True, help="Leave out the header.")
@output_option
@temporal_options
@timeout_option("5m")
def operations(
    operation: str | None,
    item: str | None,
    state: tuple[str, ...] | None,
    watch: bool,
    no_header: bool,
    output: str,
    instance: str,
    timeout: timedelta,
) -> None:
    """List the latest operation on each item, with its step and what it waits for. Needs no worker.

    AGE is that of the step, or of the state if there is no step. With --watch, JSON is one object a line.

    With ITEM, show that one operation in full. Its finished steps are known only while a worker answers.

    \b
    longwatch operations --state failed,stuck
    longwatch operations Upgrade --watch
    longwatch operations Upgrade node-1
    """
    session = Session(timeout)
    if operation is not None and item is not None:
        # A variable that is set for listings must not get in the way.
        if click.get_current_context().get_parameter_source("state") == ParameterSource.COMMANDLINE:
            raise click.UsageError("--state filters a list, so it does not go with ITEM")
        _show_one(instance, operation, item, output, timeout, watch=watch, header=not no_header)
        return

    async def read() -> list[Seen]:
        async with asyncio.timeout(timeout.total_seconds()):
            found = await list_operations(session.client, instance, operation)
        # What cannot be read may be in any state, so no filter hides it.
        return [one for one in found if not state or one.listing.state in state or one.is_unreadable]

    async def follow() -> None:
        shown: dict[str, Seen] = {}
        while True:
            found = await read()
            changed = [one for one in found if shown.get(one.workflow_id) != one]
            if output == "json":
                click.echo("".join(json.dumps(one.as_json()) + "\n" for one in changed), nl=False)
            elif changed:
                say_table(table(changed, header=not (shown or no_header)))
            shown |= {one.workflow_id: one for one in changed}
            await asyncio.sleep(_WATCH_INTERVAL)

    if watch:
        session.run(follow, endless=True)
    found = session.run(read)
    if output == "json":
        say_json([one.as_json() for one in found])
    elif found:
        say_table(table(found, header=not no_header))
    else:
        say(f"No {'matching ' if state or operation else ''}operations in instance {instance}.", err=True)
    if any(one.listing.state == "stuck" for one in found):
        say(
            "Warning: a stuck operation goes on once the workers run code that can replay it. "
            "`longwatch abort` ends it without its clean-up, and frees its place.",
            err=True,
        )
    if any(one.is_unreadable for one in found):
        problem = f"some operations cannot be read; {CODEC_ADVICE}"
        if state:
            raise click.ClickException(problem)
        say(f"Warning: {problem}", err=True)


def _show_one(
    instance: str, operation: str, item: str, output: str, timeout: timedelta, *, watch: bool, header: bool
) -> None:
    session = Session(timeout)

    async def show() -> None:
        remote = RemoteOperation(session.client, instance, operation, item)
        shown: Json = {}
        last_seen = None
        while True:
            async with asyncio.timeout(timeout.total_seconds()):
                seen = await steering.find(remote)
                # Temporal Cloud bills each query, so a watch asks only when there may be news.
                is_known = seen == last_seen and shown["steps"] is not None
                entry = shown if is_known else await in_detail(remote, seen)
            if entry != shown and output == "json":
                click.echo(json.dumps(entry, indent=None if watch else 2))
            elif entry != shown:
                if shown:
                    say("")
                say_operation(entry, header=header)
            if not watch:
                return
            shown, last_seen = entry, seen
            await asyncio.sleep(_WATCH_INTERVAL)

    session.run(show, endless=True)


def table(found: Sequence[Seen], *, header: bool = True) -> list[tuple[str, ...]]:
    now = time.time()
    return [*([_HEADER] if header else []), *(_row(one, now) for one in found)]


def _row(seen: Seen, now: float) -> tuple[str, ...]:
    listing = seen.listing
    return (
        listing.operation,
        listing.item,
        f"{listing.controller}/{listing.key}" if listing.key else "-",
        listing.state,
        one_line(listing.step, 40) or "-",
        age(now - (listing.since or seen.started_at)),
        listing.error or seen.waiting_for,
    )


_operation_arguments = combined(click.argument("operation"), click.argument("item"))


@click.command()
@_operation_arguments
@option("--reason", metavar="TEXT", default="", show_default=False, help="Why, for the operation's error.")
@option("--release", is_flag=True, help="Also free its place, so that the next item can start.")
@click.option("--force", is_flag=True, help="End it at once, with no clean-up, or no more of one that hangs.")
@temporal_options
@timeout_option("5m")
def abort(
    operation: str, item: str, reason: str, release: bool, force: bool, instance: str, timeout: timedelta
) -> None:
    """Cancel an operation, wait for its clean-up, and leave it failed until `retry`.

    A failed operation keeps its place under the limit until `retry` or `abort --release`. A stuck one cannot
    clean up, so it is terminated and its place is freed. A retry that is waiting for a place is withdrawn.

    \b
    longwatch abort Upgrade node-1 --reason "wrong kernel"
    """
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteOperation(session.client, instance, operation, item)
        seen = await steering.abort(remote, reason, force=force, note=session.note)
        was_stuck = seen.listing.state == "stuck"
        if was_stuck:
            say(f"{remote} was stuck, so it was terminated. Its clean-up did not run: check {item} by hand.")
        else:
            say(f"{remote} is failed: {seen.listing.error}")
        if release or was_stuck:
            await steering.release(remote, seen)
            say("Its place is free. `longwatch retry` runs it again.")
        else:
            say("It keeps its place until `longwatch retry`, or `longwatch abort --release`.")

    session.run(converse)


@click.command()
@_operation_arguments
@click.option(
    "--once",
    type=click.Choice(["repeat", "skip"]),
    help="What to do with the once steps that have begun. A skipped one returns its recorded result.",
)
@temporal_options
@timeout_option("1m")
def retry(operation: str, item: str, once: OnceChoice | None, instance: str, timeout: timedelta) -> None:
    """Run a failed operation again from its first step, once its key has a place for it.

    \b
    longwatch retry Upgrade node-1 --once skip
    """
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteOperation(session.client, instance, operation, item)
        await steering.retry(remote, once, note=session.note)
        say(f"{remote} is running again")

    session.run(converse)
