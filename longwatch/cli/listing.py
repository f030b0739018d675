"""`longwatch get`."""

import time
from contextlib import suppress
from datetime import timedelta

import click
from temporalio.client import Client
from temporalio.service import RPCError

from longwatch.cli.choosing import built_in
from longwatch.cli.naming import Named, named
from longwatch.cli.options import instance_option, option
from longwatch.cli.output import age, output_option, say, say_json, say_table
from longwatch.cli.session import Session, timeout_option
from longwatch.declaration import Controller, key_shape
from longwatch.keys import namespace_of, workflow_id
from longwatch.kube import Json
from longwatch.remote import no_worker
from longwatch.visibility import open_keys
from longwatch.watching.backlog import describe_queue
from longwatch.wire import Listing
from longwatch.workflows.report import timestamp

_STATES = ("pending", "idle", "failing", "stalled", "suspended", "unknown")
_HEADER = ("CONTROLLER", "KEY", "STATE", "PASSES", "LAST PASS", "ERROR")
_WORRYING_WAIT = 3.0


def _states(text: str) -> tuple[str, ...]:
    states = tuple(state.strip() for state in text.split(","))
    for state in states:
        if state not in _STATES:
            raise ValueError(f"{state!r} is not one of {', '.join(_STATES)}")
    return states


@click.command()
@click.argument("controller", type=named, required=False)
@option("--namespace", "-n", metavar="NAME", help="Only keys in this Kubernetes namespace.")
@option("--state", type=_states, metavar="A,B", help=f"Only keys in these states: {', '.join(_STATES)}.")
@option("--no-header", is_flag=True, help="Leave out the header.")
@output_option
@instance_option
@timeout_option("5m")
def get(
    controller: Named | None,
    namespace: str | None,
    state: tuple[str, ...] | None,
    no_header: bool,
    output: str,
    instance: str,
    timeout: timedelta,
) -> None:
    """List the keys that have an open workflow. Needs no worker.

    \b
    longwatch get --state failing,stalled
    longwatch get surge -n shop -o json
    """
    session = Session(timeout)

    async def read() -> tuple[dict[tuple[str, str], Listing], str]:
        keys = open_keys(session.client, instance, controller.name if controller else None)
        # A workflow that continues as new between two pages can be listed twice.
        found = {(name, listing.key): listing async for name, listing in keys}
        if not found and controller and not controller.declaration:
            await controller.workflow_type(session.client, instance)
        return found, await _warning(session.client, instance)

    found, warning = session.run(read)
    declared = built_in() if namespace else {}
    if controller and controller.declaration:
        declared[controller.name] = controller.declaration
    chosen = [
        (name, listing)
        for (name, key), listing in sorted(found.items())
        if listing.state in (state or (listing.state,))
        and (not namespace or _namespace(key, declared.get(name)) == namespace)
    ]
    if output == "json":
        say_json([_as_json(instance, name, listing) for name, listing in chosen])
    elif chosen:
        now = time.time()
        say_table([*([] if no_header else [_HEADER]), *(_row(name, one, now) for name, one in chosen)])
    else:
        say(f"No {'matching ' if found else ''}keys in instance {instance}.", err=True)
    if warning:
        say(f"Warning: {warning}", err=True)


async def _warning(client: Client, instance: str) -> str:
    """Without it, the keys of an instance whose workers are down would all look healthy."""
    with suppress(RPCError):
        queue = await describe_queue(client, instance)
        waited = queue.stats.approximate_backlog_age.ToTimedelta().total_seconds()
        if not queue.pollers:
            return no_worker(instance)
        if queue.stats.approximate_backlog_count and waited > _WORRYING_WAIT:
            return (
                f"work has waited {age(waited)} on task queue {instance}: "
                "no worker is polling, or the workers are behind"
            )
    return ""


def _namespace(key: str, controller: Controller | None) -> str | None:
    return namespace_of(key, key_shape(controller) if controller else "namespace")


def _row(controller: str, listing: Listing, now: float) -> tuple[str, ...]:
    last_pass = "-" if listing.last_pass is None else f"{age(now - listing.last_pass)} ago"
    return controller, listing.key, listing.state, str(listing.passes), last_pass, listing.error


def _as_json(instance: str, controller: str, listing: Listing) -> Json:
    return {
        "controller": controller,
        "key": listing.key,
        "state": listing.state,
        "passes": listing.passes,
        "last_pass": None if listing.last_pass is None else timestamp(listing.last_pass),
        "error": listing.error,
        "workflow_id": workflow_id(instance, controller, listing.key),
    }
