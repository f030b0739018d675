"""`longwatch get`."""

import time
from collections.abc import Iterator
from datetime import timedelta

import click

from longwatch.cli.common.controllers import find_controller, installed
from longwatch.cli.common.naming import Named, named
from longwatch.cli.common.options import option, some_choices
from longwatch.cli.common.output import age, counted, output_option, say, say_json, say_table
from longwatch.cli.common.plugins import CODEC_ADVICE
from longwatch.cli.common.session import Session, temporal_options, timeout_option
from longwatch.cli.suspend import suspension_line
from longwatch.client.keys import no_worker
from longwatch.client.listing import InstanceState, ListedKey, instance_state, listed_keys
from longwatch.client.visibility import open_executions, open_executions_of_all_instances
from longwatch.core.declaration import Controller, key_shape
from longwatch.core.keys import namespace_of, split_id
from longwatch.core.text import iso_time
from longwatch.core.wire.keys import KEY_STATES
from longwatch.kube import Json

_HEADER = ("INSTANCE", "CONTROLLER", "KEY", "STATE", "PASSES", "LAST PASS", "ERROR")
# A backlog older than this many seconds is worth a warning.
_WORRYING_WAIT = 3.0


@click.command()
@click.argument("controller", type=named, required=False)
@option("--namespace", "-n", metavar="NAME", help="Only keys in this Kubernetes namespace.")
@option(
    "--state",
    type=some_choices(KEY_STATES),
    metavar="A,B",
    help=f"Only keys in these states: {', '.join(KEY_STATES)}.",
)
@option("--all-instances", is_flag=True, help="List the keys of every instance in the Temporal namespace.")
@option("--no-header", is_flag=True, help="Leave out the header.")
@output_option
@temporal_options
@timeout_option("5m")
def get(
    controller: Named | None,
    namespace: str | None,
    state: tuple[str, ...] | None,
    all_instances: bool,
    no_header: bool,
    output: str,
    instance: str,
    timeout: timedelta,
) -> None:
    """List the keys that have an open workflow. Needs no worker.

    \b
    longwatch get --state failing,stalled,stuck
    longwatch get surge -n shop -o json
    """
    session = Session(timeout)
    found, instances = session.run(lambda: _read(session, None if all_instances else instance, controller))
    in_scope = _in_namespace(found, namespace, controller) if namespace else found
    # A key that cannot be read may be in any state, so no filter hides it.
    chosen = [key for key in in_scope if not state or key.listing.state in state or key.is_unreadable]
    if output == "json":
        say_json([_as_json(key, all_instances) for key in chosen])
    elif chosen:
        now = time.time()
        rows = [*([] if no_header else [_HEADER]), *(_row(key, now) for key in chosen)]
        say_table([row if all_instances else row[1:] for row in rows])
    else:
        where = "any instance" if all_instances else f"instance {instance}"
        say(f"No {'matching ' if found else ''}keys in {where}.", err=True)
    say(*_stuck_warning(in_scope), *_instance_warnings(instances, controller), err=True)
    if unreadable := sum(key.is_unreadable for key in chosen):
        problem = f"cannot read the state of {counted(unreadable, 'key')}; {CODEC_ADVICE}"
        if state and "unknown" not in state:
            raise click.ClickException(problem)
        say(f"Warning: {problem}", err=True)


async def _read(
    session: Session, instance: str | None, controller: Named | None
) -> tuple[list[ListedKey], dict[str, InstanceState]]:
    """The keys of one instance, or of all if it is None, and the state of each instance."""
    client, name = session.client, controller.name if controller else None
    if instance:
        executions = [execution async for execution in open_executions(client, instance, name)]
        names = [instance]
        if not executions and controller:
            await controller.check_known(client, instance)
    else:
        everything = open_executions_of_all_instances(client)
        executions = [one async for one in everything if name in (None, split_id(one.id)[1])]
        names = sorted({execution.task_queue for execution in executions})
    instances = {one: await instance_state(client, one) for one in names}
    return await listed_keys(client, executions, instances), instances


def _in_namespace(keys: list[ListedKey], namespace: str, named: Named | None) -> list[ListedKey]:
    try:
        declared = {
            name: find_controller(name) for name in {key.controller for key in keys} & set(installed())
        }
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if named and named.declaration:
        declared[named.name] = named.declaration
    return [key for key in keys if _namespace(key.listing.key, declared.get(key.controller)) == namespace]


def _namespace(key: str, controller: Controller | None) -> str | None:
    return namespace_of(key, key_shape(controller) if controller else "namespace")


def _stuck_warning(keys: list[ListedKey]) -> Iterator[str]:
    """Printed even if --state leaves them out, since a search for failing keys should not miss these."""
    if stuck := [key for key in keys if key.listing.state == "stuck"]:
        first = stuck[0]
        yield (
            f"Warning: {counted(len(stuck), 'stuck key')}. "
            f"For {first.controller} {first.listing.key} in instance {first.instance}, {first.remedy}"
        )


def _instance_warnings(instances: dict[str, InstanceState], controller: Named | None) -> Iterator[str]:
    """Without these, an instance that does no work at all would look healthy."""
    for instance, state in instances.items():
        for suspension in state.suspensions.values():
            if not controller or suspension.covers(controller.name):
                yield f"Warning: {suspension_line(instance, suspension)}"
        if state.has_no_worker:
            yield f"Warning: {no_worker(instance)}"
        elif state.backlog_age > _WORRYING_WAIT:
            yield (
                f"Warning: work has waited {age(state.backlog_age)} on task queue {instance}: "
                "no worker is polling, or the workers are behind"
            )


def _row(key: ListedKey, now: float) -> tuple[str, ...]:
    listing = key.listing
    passes = "-" if key.is_unreadable else str(listing.passes)
    if listing.running_since is not None:
        last_pass = f"started {age(now - listing.running_since)} ago"
    else:
        last_pass = "-" if listing.last_pass is None else f"{age(now - listing.last_pass)} ago"
    return key.instance, key.controller, listing.key, listing.state, passes, last_pass, listing.error


def _as_json(key: ListedKey, with_instance: bool) -> Json:
    listing = key.listing
    always = {
        "controller": key.controller,
        "key": listing.key,
        "state": listing.state,
        "passes": listing.passes,
        "last_pass": None if listing.last_pass is None else iso_time(listing.last_pass),
        "error": listing.error,
        "workflow_id": key.workflow_id,
    }
    where_they_apply = {
        "instance": with_instance and key.instance,
        "running_since": listing.running_since and iso_time(listing.running_since),
        "remedy": key.remedy,
    }
    return always | {name: value for name, value in where_they_apply.items() if value}
