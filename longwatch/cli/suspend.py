"""`longwatch suspend` and `resume`, for one key, for one operation or with --all."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import click

from longwatch.cli.common.naming import Named, controller_or_operation
from longwatch.cli.common.options import combined, option
from longwatch.cli.common.output import age, counted, indented, say
from longwatch.cli.common.sending import in_doubt, reason_option, send, send_if_open, send_to_operation
from longwatch.cli.common.session import Session, temporal_options, timeout_option
from longwatch.client.keys import RemoteKey, no_worker
from longwatch.client.listing import instance_state
from longwatch.client.operation_status import ask_status
from longwatch.client.operations import RemoteOperation
from longwatch.client.signals import is_open
from longwatch.client.steering import find
from longwatch.client.suspensions import (
    LEASE,
    WHOLE_INSTANCE,
    Suspension,
    covering,
    read_suspensions,
    record_change,
    wake_held,
)
from longwatch.core.wire import RESUME, SUSPEND
from longwatch.core.wire.operations import ENDED
from longwatch.kube.backoff import Backoff

_KEYS_NAMED = 10

_target = combined(
    click.argument(
        "controller", type=controller_or_operation, metavar="[CONTROLLER|OPERATION]", required=False
    ),
    click.argument("key", metavar="[KEY|ITEM]", required=False),
    option("--all", "every", is_flag=True, help="Every key of CONTROLLER, or without one, of the instance."),
)


@dataclass(frozen=True)
class _Actions:
    """What a command does for each kind of target."""

    on_operation: Callable[[Session, str, str, str, str], Coroutine[Any, Any, None]]
    on_key: Callable[[Session, str, Named, str, str], Coroutine[Any, Any, None]]
    on_all: Callable[[Session, str, Named | None, str], Coroutine[Any, Any, None]]

    def run(
        self,
        session: Session,
        instance: str,
        named: Named | str | None,
        key: str | None,
        every: bool,
        reason: str,
    ) -> None:
        if isinstance(named, str):
            item = _one_item(named, key, every)
            session.run(lambda: self.on_operation(session, instance, named, item, reason))
        elif one := _one_key(named, key, every):
            session.run(lambda: self.on_key(session, instance, *one, reason))
        else:
            session.run(lambda: self.on_all(session, instance, named, reason))


@click.command()
@_target
@reason_option
@temporal_options
@timeout_option("1m")
def suspend(
    controller: Named | str | None,
    key: str | None,
    every: bool,
    reason: str,
    instance: str,
    timeout: timedelta,
) -> None:
    """Stop a key from writing until `resume`. A step that is under way may finish.

    A key with no open workflow gets a suspended one. --all also holds for keys that appear later.

    With OPERATION and ITEM, stop that one operation before its next step, and stop its waits' timeouts.

    \b
    longwatch suspend cordon node-1 --reason "incident 42"
    longwatch suspend Upgrade node-1
    longwatch suspend --all cordon
    longwatch suspend --all
    """
    actions = _Actions(_suspend_operation, _suspend_key, _suspend_all)
    actions.run(Session(timeout), instance, controller, key, every, reason)


@click.command()
@_target
@reason_option
@temporal_options
@timeout_option("1m")
def resume(
    controller: Named | str | None,
    key: str | None,
    every: bool,
    reason: str,
    instance: str,
    timeout: timedelta,
) -> None:
    """End a suspension. A pass follows, which this does not wait for.

    Each `resume` undoes the `suspend` that had the same arguments. So --all leaves the keys that were
    suspended one by one as they are, and lists them.

    With OPERATION and ITEM, that one operation goes on, even if its key is suspended.
    """
    actions = _Actions(_resume_operation, _resume_key, _resume_all)
    actions.run(Session(timeout), instance, controller, key, every, reason)


def suspension_line(instance: str, suspension: Suspension) -> str:
    """What is suspended, since when and why, and the command that ends it."""
    why = f" ({suspension.reason})" if suspension.reason else ""
    command = f"longwatch resume --all {suspension.controller}".strip()
    return (
        f"{_every_key(instance, suspension.controller)} was suspended "
        f"{age(time.time() - suspension.since)} ago{why}; `{command}` ends that"
    )


def _one_key(controller: Named | None, key: str | None, every: bool) -> tuple[Named, str] | None:
    """The key that the arguments name, or None for --all."""
    if every and key is None:
        return None
    if every or not controller or key is None:
        raise click.UsageError("give either CONTROLLER and KEY, or --all with an optional CONTROLLER")
    controller.check_key(key)
    return controller, key


def _one_item(operation: str, item: str | None, every: bool) -> str:
    if every or item is None:
        raise click.UsageError(
            f"{operation!r} cannot name a controller; if it is an operation, give its ITEM and no --all"
        )
    return item


async def _suspend_operation(session: Session, instance: str, operation: str, item: str, reason: str) -> None:
    remote = RemoteOperation(session.client, instance, operation, item)
    _check_can_be_held(remote, (await find(remote)).listing.state)
    await send_to_operation(session, remote, SUSPEND, reason)
    status = await ask_status(remote)
    _check_can_be_held(remote, status["state"])
    if status["state"] != "suspended":
        raise click.ClickException(f"{remote} was suspended, but someone has resumed it since")
    say(f"{remote} is suspended")
    deadline, pauses = time.monotonic() + LEASE, Backoff(0.02, 0.5)
    while await remote.is_recording():
        if time.monotonic() > deadline:
            say(
                "Warning: the cluster has no record of that yet, so it would end with the workflow.", err=True
            )
            break
        await pauses.wait()
    if status["step"]:
        say(f"It is at the step {status['step']}, which may still finish. No other starts until `resume`.")


async def _resume_operation(session: Session, instance: str, operation: str, item: str, reason: str) -> None:
    remote = RemoteOperation(session.client, instance, operation, item)
    before = (await find(remote)).listing
    _check_can_be_held(remote, before.state)
    await send_to_operation(session, remote, RESUME, reason)
    if suspension := covering(await read_suspensions(session.client, instance), before.controller):
        raise click.ClickException(
            f"{remote} has no suspension of its own any more, but {suspension_line(instance, suspension)}"
        )
    # A step that a worker has turned away takes some seconds to hear of this.
    pauses = Backoff(0.1, 1)
    while (await ask_status(remote))["state"] == "suspended":
        session.note_on_failure = f"{remote} took the resume signal, but is still or again suspended"
        await pauses.wait()
    say(f"{remote} is resumed")


def _check_can_be_held(remote: RemoteOperation, state: str) -> None:
    """In these states the signals would be taken, but would change nothing."""
    if state in ENDED:
        raise click.ClickException(f"{remote} has ended already ({state})")
    advice = {
        "failed": "it runs no step until `longwatch retry`",
        "retrying": "it has not started yet, and `longwatch abort` withdraws the retry",
        "aborting": "no suspension holds its clean-up, which `longwatch abort --force` ends",
    }
    if state in advice:
        raise click.ClickException(f"{remote} is {state}; {advice[state]}")


async def _suspend_key(session: Session, instance: str, controller: Named, key: str, reason: str) -> None:
    remote = RemoteKey(session.client, instance, controller.name, key, patient=False)
    execution = await remote.execution()
    await send(session, remote, controller, SUSPEND, reason)
    status = await remote.status()
    if status["state"] != "suspended":
        raise click.ClickException(f"{remote} was suspended, but someone has resumed it since")
    say(f"{remote} is suspended")
    if not await _is_recorded(remote):
        say(
            "Warning: the cluster has no record of that yet, so it would end with the key's workflow.",
            err=True,
        )
    if not execution or not is_open(execution):
        say("It had no open workflow, so one was started to hold the suspension.")
    if status["running"]:
        say("A pass is under way. Its current step may finish, and it then waits before its next write.")


async def _is_recorded(remote: RemoteKey) -> bool:
    deadline, pauses = time.monotonic() + LEASE, Backoff(0.02, 0.5)
    while not (await remote.status()).get("suspension_recorded"):
        if time.monotonic() > deadline:
            return False
        await pauses.wait()
    return True


async def _resume_key(session: Session, instance: str, controller: Named, key: str, reason: str) -> None:
    remote = RemoteKey(session.client, instance, controller.name, key, patient=False)
    was_open = await send_if_open(session, remote, RESUME, reason)
    if suspension := covering(await read_suspensions(session.client, instance), controller.name):
        raise click.ClickException(
            f"{remote} has no suspension of its own any more, but {suspension_line(instance, suspension)}"
        )
    if not was_open:
        if not await remote.execution():
            raise click.ClickException(
                f"{remote} has no workflow in instance {instance}; "
                "`longwatch get --state suspended` lists the keys to resume"
            )
        say(f"{remote} is not suspended: its workflow is closed, and the next event starts another")
    elif (await remote.status())["state"] == "suspended":
        raise click.ClickException(f"{remote} was resumed, but someone has suspended it since")
    else:
        say(f"{remote} is resumed")


async def _suspend_all(session: Session, instance: str, controller: Named | None, reason: str) -> None:
    client, scope = session.client, controller.name if controller else WHOLE_INSTANCE
    if controller:
        await controller.check_known(client, instance)
    session.note_on_failure = in_doubt(SUSPEND)
    await record_change(client, instance, SUSPEND, scope, reason)
    session.note_on_failure = f"the suspension is recorded, and takes effect within {LEASE:.0f} s"
    await asyncio.sleep(LEASE)
    if scope not in await read_suspensions(client, instance):
        raise click.ClickException("the suspension was recorded, but someone has ended it since")
    say(f"Suspended {_every_key(instance, scope)}, including those that appear later.")
    say("No step starts from now on. Steps that are under way may finish.")
    if (await instance_state(client, instance)).has_no_worker:
        # Otherwise a misspelt instance would look like a success.
        say(f"Warning: {no_worker(instance)}", err=True)


async def _resume_all(session: Session, instance: str, controller: Named | None, reason: str) -> None:
    client, scope = session.client, controller.name if controller else WHOLE_INSTANCE
    was_suspended = scope in await read_suspensions(client, instance)
    if was_suspended:
        session.note_on_failure = in_doubt(RESUME)
        await record_change(client, instance, RESUME, scope, reason)
    elif controller:
        await controller.check_known(client, instance)
    remaining = await read_suspensions(client, instance)
    if suspension := covering(remaining, scope):
        raise click.ClickException(f"no key was resumed, because {suspension_line(instance, suspension)}")
    session.note_on_failure = "the suspension has ended, and keys notice that by themselves within minutes"
    # This is done even if nothing was suspended, so that repeating an interrupted command completes it.
    by_hand = await wake_held(client, instance, scope, remaining, reason)
    if was_suspended:
        say(f"Ended the suspension of {_every_key(instance, scope)}.")
    else:
        say(f"There was no suspension of {_every_key(instance, scope)}.")
    if not controller:
        say(*(f"Still in force: {suspension_line(instance, other)}" for other in remaining.values()))
    if by_hand:
        more = [f"and {len(by_hand) - _KEYS_NAMED} more"] if len(by_hand) > _KEYS_NAMED else []
        say(f"Still suspended until `longwatch resume CONTROLLER KEY`: {counted(len(by_hand), 'key')}")
        say(*indented([*by_hand[:_KEYS_NAMED], *more]))


def _every_key(instance: str, controller: str) -> str:
    return (
        f"every key of {controller} in instance {instance}"
        if controller
        else f"every key of instance {instance}"
    )
