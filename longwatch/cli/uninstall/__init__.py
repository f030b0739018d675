"""`longwatch uninstall`."""

import sys
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TypeVar

import click
from temporalio.client import Client

from longwatch.cli.common.controllers import controllers_option
from longwatch.cli.common.options import cluster_options, option, state_namespace_option
from longwatch.cli.common.output import counted, indented, say
from longwatch.cli.common.session import Session, run_within, temporal_options, timeout_option
from longwatch.cli.common.setting_flags import WithSettings, configured
from longwatch.cli.uninstall.installation import Installation
from longwatch.cli.uninstall.survey import Survey, take_survey
from longwatch.cli.uninstall.undoing import undo
from longwatch.core.declaration import Controller
from longwatch.process.connections import ClusterChoice, connect_cluster
from longwatch.process.errors import NotUp
from longwatch.process.logs import configure_logging
from longwatch.records.store import Store

T = TypeVar("T")


@click.command(cls=WithSettings)
@controllers_option()
@temporal_options
@cluster_options
@state_namespace_option("the pod's namespace, or that of the kubeconfig's context")
@option("--yes", is_flag=True, help="Do not ask.")
@option(
    "--skip-temporal", is_flag=True, help="End no workflow, because Temporal is gone, as the embedded one is."
)
@option(
    "--abandon-operations",
    is_flag=True,
    help="Go on while operations are under way. Their holds are released, and their clean-up does not run.",
)
@timeout_option("10m")
def uninstall(
    controllers: list[Controller],
    instance: str,
    kubeconfig: str | None,
    context: str | None,
    namespaces: tuple[str, ...] | None,
    state_namespace: str | None,
    yes: bool,
    skip_temporal: bool,
    abandon_operations: bool,
    timeout: timedelta,
) -> None:
    """Undo what a stopped instance has left in the cluster and in Temporal. Lists it first, and asks.

    Give it the flags that name the instance's controllers and namespaces, and the controllers' settings.
    While workers run, or a node or an operation is halfway, it only lists and says what is in the way.
    After an interruption, run it again.

    \b
    longwatch uninstall --controllers cordon,surge --state-namespace longwatch
    """
    controllers = configured(controllers, to_run=False)
    configure_logging("warning", "auto")

    def run(work: Callable[[Installation], Awaitable[T]]) -> T:
        """Each half has its own connections and its own timeout, because a person may take long to answer."""

        async def connected(client: Client | None) -> T:
            async with await connect_cluster(ClusterChoice(kubeconfig, context, namespaces or ())) as kube:
                store = Store(kube, state_namespace or kube._own_namespace, instance)
                return await work(Installation(controllers, kube, store, client, abandon_operations))

        if skip_temporal:
            return run_within(timeout, connected(None))
        session = Session(timeout)
        try:
            return session.run(lambda: connected(session.client))
        except NotUp as error:
            raise NotUp(f"{error}; if it is gone, as the embedded one is, give --skip-temporal") from None

    shown = run(take_survey)
    _show(shown)
    _refuse(shown)
    if not (changes := shown.changes()):
        say(f"Nothing of instance {instance} is left to undo.")
        return
    if not yes and not sys.stdin.isatty():
        raise click.ClickException("nothing was changed: there is no terminal to ask on, so give --yes")
    if not yes and not click.confirm(f"Uninstall instance {instance} from {shown.server}?"):
        raise click.ClickException("nothing was changed")

    async def confirmed(installation: Installation) -> None:
        current = await take_survey(installation, shown.leases)
        _refuse(current)
        if new := current.changes() - changes:
            raise click.ClickException(
                f"nothing was changed, because there is more to undo than was listed, such as: {min(new)}"
            )
        await undo(installation, current)

    run(confirmed)
    say(f"Uninstalled instance {instance}: {counted(len(changes), 'change')}.")


def _show(survey: Survey) -> None:
    for title, is_undone in (("To undo:", True), ("Left as it is:", False)):
        lines = [
            f"{part}: {leftover.description}"
            for part, leftovers in survey.parts()
            for leftover in leftovers
            if bool(leftover.undo) == is_undone
        ]
        say(*([title, *indented(lines)] if lines else ()))


def _refuse(survey: Survey) -> None:
    if survey.obstacles:
        say("In the way:", *indented(survey.obstacles), err=True)
        raise click.ClickException("nothing was changed")
