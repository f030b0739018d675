"""`longwatch operations`, `abort` and `retry`."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import click
from temporalio.service import RPCError, RPCStatusCode

from longwatch.cli.options import combined, option, some_choices
from longwatch.cli.output import age, output_option, say, say_json, say_table
from longwatch.cli.plugins import CODEC_ADVICE
from longwatch.cli.session import Session, temporal_options, timeout_option
from longwatch.client.operations import (
    STATES,
    STUCK_ABORTED,
    UNDER_WAY,
    RemoteOperation,
    Seen,
    list_operations,
)
from longwatch.client.signals import RPC_TIMEOUT
from longwatch.core.operations import ABORT, RETRY, News
from longwatch.core.text import one_line
from longwatch.kube.backoff import Backoff

_HEADER = ("OPERATION", "ITEM", "KEY", "STATE", "STEP", "AGE", "WAITING FOR / ERROR")
_WATCH_INTERVAL = 1.0


@click.command()
@click.argument("operation", required=False)
@option("--state", type=some_choices(STATES), metavar="A,B", help=f"Only these states: {', '.join(STATES)}.")
@option("--watch", "-w", is_flag=True, help="Go on to print each operation again when it changes.")
@option("--no-header", is_flag=True, help="Leave out the header.")
@output_option
@temporal_options
@timeout_option("5m")
def operations(
    operation: str | None,
    state: tuple[str, ...] | None,
    watch: bool,
    no_header: bool,
    output: str,
    instance: str,
    timeout: timedelta,
) -> None:
    """List the latest operation on each item, with its step and what it waits for. Needs no worker.

    AGE is that of the step, or of the state if there is no step. With --watch, JSON is one object a line.

    \b
    longwatch operations --state failed,stuck
    longwatch operations Upgrade --watch
    """
    session = Session(timeout)

    async def read() -> list[Seen]:
        async with asyncio.timeout(timeout.total_seconds()):
            found = await list_operations(session.client, instance, operation)
        # What cannot be read may be in any state, so no filter hides it.
        return [one for one in found if not state or one.listing.state in (*state, "unknown")]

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
    if any(one.listing.state == "unknown" for one in found):
        problem = f"some operations cannot be read; {CODEC_ADVICE}"
        if state:
            raise click.ClickException(problem)
        say(f"Warning: {problem}", err=True)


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
@temporal_options
@timeout_option("5m")
def abort(operation: str, item: str, reason: str, release: bool, instance: str, timeout: timedelta) -> None:
    """Cancel an operation, wait for its clean-up, and leave it failed.

    A failed operation keeps its place under the limit until `retry` or `abort --release`. A stuck one cannot
    clean up, so it is terminated and its place is freed. A retry that is waiting for a place is withdrawn.

    \b
    longwatch abort Upgrade node-1 --reason "wrong kernel"
    """
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteOperation(session.client, instance, operation, item)
        seen = await _find(remote)
        abortable = (*UNDER_WAY, "retrying")
        if seen.listing.state in abortable:
            await remote.handle.signal(ABORT, one_line(reason, 200), rpc_timeout=RPC_TIMEOUT)
            session.note_on_failure = (
                "Temporal has kept the abort signal; `longwatch operations` shows the clean-up"
            )
            seen = await _wait(remote, lambda now: now.listing.state not in abortable)
            session.note_on_failure = ""
        state = seen.listing.state
        if state == "stuck":
            await remote.handle.terminate(reason=STUCK_ABORTED, rpc_timeout=RPC_TIMEOUT)
            await _tell_key(remote, seen, "terminated", STUCK_ABORTED)
            say(f"{remote} was stuck, so it was terminated. Its clean-up did not run: check {item} by hand.")
        elif state in ("done", "cancelled"):
            raise click.ClickException(f"{remote} has ended already ({state})")
        else:
            say(f"{remote} is failed: {seen.listing.error}")
        if release or state == "stuck":
            await _tell_key(remote, seen, "released")
            say("Its place is free. `longwatch retry` runs it again.")
        else:
            say("It keeps its place until `longwatch retry`, or `longwatch abort --release`.")

    session.run(converse)


@click.command()
@_operation_arguments
@temporal_options
@timeout_option("1m")
def retry(operation: str, item: str, instance: str, timeout: timedelta) -> None:
    """Run a failed operation again from its first step, once its key has a place for it."""
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteOperation(session.client, instance, operation, item)
        seen = await _find(remote)
        if seen.listing.state not in ("failed", "retrying"):
            raise click.ClickException(f"{remote} is {seen.listing.state}; only a failed one can be retried")
        if seen.is_open:
            await remote.handle.signal(RETRY, rpc_timeout=RPC_TIMEOUT)
        else:
            await _tell_key(remote, seen, "terminated", seen.listing.error)
            await _tell_key(remote, seen, "retry")
        session.note_on_failure = (
            "the request stands, and the key serves it once it has a place and is not suspended"
        )
        await _wait(remote, lambda now: now.listing.token != seen.listing.token)
        say(f"{remote} is running again")

    session.run(converse)


async def _find(remote: RemoteOperation) -> Seen:
    seen = await remote.look()
    if not seen:
        raise click.ClickException(
            f"instance {remote.instance} has no operation {remote}; `longwatch operations` lists them"
        )
    if seen.listing.state == "unknown":
        raise click.ClickException(f"cannot read {remote}; {CODEC_ADVICE}")
    return seen


async def _wait(remote: RemoteOperation, condition: Callable[[Seen], bool]) -> Seen:
    pauses = Backoff(0.05, 0.5)
    while not condition(seen := await _find(remote)):
        await pauses.wait()
    return seen


async def _tell_key(remote: RemoteOperation, seen: Seen, news: News, error: str = "") -> None:
    try:
        await remote.tell_key(seen.listing, news, error)
    except RPCError as failure:
        if failure.status != RPCStatusCode.NOT_FOUND:
            raise
        key = f"{seen.listing.controller} {seen.listing.key}"
        raise click.ClickException(
            f"the key of {remote} has no open workflow; run `longwatch reconcile {key}` and try again"
        ) from None
