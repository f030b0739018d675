"""`longwatch reconcile`, `suspend` and `resume`."""

from datetime import timedelta

import click
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from longwatch.cli.naming import Named, key_arguments
from longwatch.cli.options import instance_option, option
from longwatch.cli.output import say
from longwatch.cli.passes import outcome_line, pass_lines
from longwatch.cli.session import Session, timeout_option
from longwatch.remote import RemoteKey
from longwatch.signals import RPC_TIMEOUT, signal_with_start, start_and_signal
from longwatch.text import one_line
from longwatch.wire import RECONCILE, RESUME, SUSPEND, Start

_reason_option = option(
    "--reason",
    type=lambda text: one_line(text, 200),
    metavar="TEXT",
    default="",
    show_default=False,
    help="Why, for the record in the workflow's history.",
)


@click.command()
@key_arguments
@_reason_option
@instance_option
@timeout_option("5m")
def reconcile(controller: Named, key: str, reason: str, instance: str, timeout: timedelta) -> None:
    """Run a pass now and wait for it. Fails if that pass fails or stalls.

    \b
    longwatch reconcile surge shop/web --reason "raised the quota"
    """
    controller.check_key(key)
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteKey(session.client, instance, controller.name, key, patient=False)
        await _send(session, remote, controller, RECONCILE, reason or "longwatch reconcile")
        _, served = await remote.next_pass()
        say(*pass_lines(served))
        if served["outcome"] in ("failed", "stalled"):
            raise click.ClickException(f"{remote} {outcome_line(served['outcome'], served['message'])}")

    session.run(converse)


@click.command()
@key_arguments
@_reason_option
@instance_option
@timeout_option("1m")
def suspend(controller: Named, key: str, reason: str, instance: str, timeout: timedelta) -> None:
    """Start no pass for a key until `resume`.

    A key with no open workflow gets one, suspended, so that a later event finds it so.
    """
    controller.check_key(key)
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteKey(session.client, instance, controller.name, key, patient=False)
        execution = await remote.execution()
        await _send(session, remote, controller, SUSPEND, reason)
        status = await remote.status()
        if status["state"] != "suspended":
            raise click.ClickException(f"{remote} was suspended, but someone has resumed it since")
        say(f"{remote} is suspended")
        if not execution or execution.status != WorkflowExecutionStatus.RUNNING:
            say("It had no open workflow, so one was started to hold the suspension.")
        if status["running"]:
            say("A pass that began earlier is still running, and may write until it ends.")

    session.run(converse)


@click.command()
@key_arguments
@_reason_option
@instance_option
@timeout_option("1m")
def resume(controller: Named, key: str, reason: str, instance: str, timeout: timedelta) -> None:
    """End a key's suspension. A pass follows, which this does not wait for."""
    controller.check_key(key)
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteKey(session.client, instance, controller.name, key, patient=False)
        if not await _send_if_open(session, remote, RESUME, reason):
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

    session.run(converse)


async def _send(session: Session, remote: RemoteKey, controller: Named, signal: str, reason: str) -> None:
    """Signal the key's workflow, starting it if need be."""
    client, instance = remote.client, remote.instance
    if controller.declaration:
        session.standing = _in_doubt(signal)
        await signal_with_start(client, instance, controller.declaration, remote.key, signal, reason)
    elif not await _send_if_open(session, remote, signal, reason):
        workflow_type = await controller.workflow_type(client, instance)
        session.standing = _in_doubt(signal)
        # The first step's result tells the workflow the rest of the declaration.
        start = Start(remote.key)
        await start_and_signal(client, instance, controller.name, workflow_type, start, signal, reason)
    session.standing = _kept(signal)


async def _send_if_open(session: Session, remote: RemoteKey, signal: str, reason: str) -> bool:
    session.standing = _in_doubt(signal)
    try:
        await remote.handle.signal(signal, reason, rpc_timeout=RPC_TIMEOUT)
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise
        session.standing = ""
        return False
    session.standing = _kept(signal)
    return True


def _in_doubt(signal: str) -> str:
    return f"the {signal} signal may not have arrived, and is safe to send again"


def _kept(signal: str) -> str:
    return f"Temporal has kept the {signal} signal, so there is no need to send it again"
