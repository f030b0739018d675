"""`longwatch reconcile`."""

from datetime import timedelta

import click
from temporalio.client import WorkflowExecutionStatus

from longwatch.cli.common.naming import Named, key_arguments
from longwatch.cli.common.options import option
from longwatch.cli.common.output import say
from longwatch.cli.common.passes import outcome_line, pass_lines
from longwatch.cli.common.sending import reason_option, send
from longwatch.cli.common.session import Session, temporal_options, timeout_option
from longwatch.cli.suspend import suspension_line
from longwatch.client.keys import RemoteKey
from longwatch.client.restart import prepare_restart, restart
from longwatch.client.suspensions import covering, read_suspensions
from longwatch.core.wire import RECONCILE
from longwatch.workflows.key.workflow import workflow_class


@click.command()
@key_arguments
@option(
    "--restart",
    "restart_first",
    is_flag=True,
    help="First replace the key's workflow with a new one, which frees a stuck key. Keeps its state.",
)
@reason_option
@temporal_options
@timeout_option("5m")
def reconcile(
    controller: Named, key: str, restart_first: bool, reason: str, instance: str, timeout: timedelta
) -> None:
    """Run a pass now and wait for it. Fails if that pass fails or stalls.

    \b
    longwatch reconcile surge shop/web --reason "raised the quota"
    """
    controller.check_key(key)
    session = Session(timeout)

    async def converse() -> None:
        remote = RemoteKey(session.client, instance, controller.name, key, patient=False)
        suspension = covering(await read_suspensions(session.client, instance), controller.name)
        if restart_first:
            why = reason or "longwatch reconcile --restart"
            if await _restart(session, remote, controller, why) or suspension:
                say("It is still suspended, so its pass will run once it is resumed.")
                return
        else:
            await send(session, remote, controller, RECONCILE, reason or "longwatch reconcile")
        if suspension:
            raise click.ClickException(f"{suspension_line(instance, suspension)}, and the pass will run then")
        _, served = await remote.next_pass()
        say(*pass_lines(served))
        if served["outcome"] in ("failed", "stalled"):
            raise click.ClickException(f"{remote} {outcome_line(served['outcome'], served['message'])}")

    session.run(converse)


async def _restart(session: Session, remote: RemoteKey, controller: Named, reason: str) -> bool:
    """Replace the key's workflow and ask for a pass. Returns whether the key itself is suspended."""
    execution = await remote.execution()
    if not execution or execution.status == WorkflowExecutionStatus.COMPLETED:
        await send(session, remote, controller, RECONCILE, reason)
        say(f"{remote} had no open workflow, so one was started.")
        return False
    session.note_on_failure = "nothing was changed"
    handover = await prepare_restart(remote, execution)
    # The declaration is the better source, since a renamed workflow type is one way to get stuck.
    own = None if controller.is_built_in else controller.declaration
    declared = own and workflow_class(own).run  # type: ignore[attr-defined]
    session.note_on_failure = (
        "the key may have been restarted and left suspended; check with `longwatch describe`"
    )
    suspended = await restart(remote, execution, declared or execution.workflow_type, handover, reason)
    session.note_on_failure = "the key has been restarted, so there is no need to do it again"
    say(f"{remote} is restarted. Its old run was {execution.run_id}.")
    if handover.state.details:
        say("Kept: what the controller remembered")
    say(*(f"Not kept: {lost}" for lost in handover.lost))
    return suspended
