"""Sending a command's signal to a key, and telling the user whether it arrived if the command then fails."""

from longwatch.cli.common.naming import Named
from longwatch.cli.common.options import option
from longwatch.cli.common.session import Session
from longwatch.client.keys import RemoteKey
from longwatch.client.operations import RemoteOperation
from longwatch.client.signals import signal_if_open, signal_with_start, start_and_signal
from longwatch.client.steering import Refused
from longwatch.core.text import one_line
from longwatch.core.wire.keys import Start

reason_option = option(
    "--reason",
    type=lambda text: one_line(text, 200),
    metavar="TEXT",
    default="",
    show_default=False,
    help="Why you are doing this. It is recorded in the workflow's history.",
)


async def send(session: Session, remote: RemoteKey, controller: Named, signal: str, reason: str) -> None:
    """Signal the key's workflow, and start it if it is not open."""
    client, instance = remote.client, remote.instance
    declaration, workflow_type = controller.declaration, ""
    if controller.is_built_in or not declaration:
        if await send_if_open(session, remote, signal, reason):
            return
        workflow_type = await controller.workflow_type(client, instance)
    session.note_on_failure = in_doubt(signal)
    if declaration and workflow_type in ("", f"longwatch.{controller.name}"):
        await signal_with_start(client, instance, declaration, remote.key, signal, reason)
    else:
        # The workflow learns the rest of the declaration from its first step's result.
        start = Start(remote.key)
        await start_and_signal(client, instance, controller.name, workflow_type, start, signal, reason)
    session.note_on_failure = _kept(signal)


async def send_if_open(session: Session, remote: RemoteKey, signal: str, reason: str) -> bool:
    """Signal the key's workflow. Returns False if it is not open."""
    session.note_on_failure = in_doubt(signal)
    is_open = await signal_if_open(remote.client, remote.handle.id, signal, reason)
    session.note_on_failure = _kept(signal) if is_open else ""
    return is_open


async def send_to_operation(session: Session, remote: RemoteOperation, signal: str, reason: str) -> None:
    session.note_on_failure = in_doubt(signal)
    if not await signal_if_open(remote.client, remote.handle.id, signal, reason):
        raise Refused(f"{remote} has ended already")
    session.note_on_failure = _kept(signal)


def in_doubt(signal: str) -> str:
    return f"the {signal} signal may not have arrived, and is safe to send again"


def _kept(signal: str) -> str:
    return f"Temporal has kept the {signal} signal, so there is no need to send it again"
