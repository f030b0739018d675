"""`longwatch dev`."""

from contextlib import ExitStack, suppress
from pathlib import Path

import click

from longwatch.cli.common.controllers import controllers_option, find_controllers
from longwatch.cli.common.options import logging_options, option, variable_of
from longwatch.cli.common.setting_flags import WithSettings, configured, given_settings


def _names(names: str) -> str:
    find_controllers(names)
    return names


@click.command(cls=WithSettings)
@controllers_option(_names, default="all")
@option(
    "--crds",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Install the CRDs in this folder instead of Longwatch's own.",
)
@option(
    "--clusters",
    type=click.IntRange(0, 8),
    default=0,
    help="Also start this many member clusters, with profiles in the namespace fleet. Beside the controller "
    "fleet, each runs rollout.",
)
@logging_options
def dev(controllers: str, crds: Path | None, clusters: int, **logging: str) -> None:
    """Run controllers on a throwaway local cluster.

    It starts Kubernetes with three simulated nodes, and Temporal with its Web UI. Your kube context,
    Temporal profile and AWS account are not used. Ctrl-C ends it and removes its data.
    """
    from longwatch.local.playground import CLUSTER_NAMESPACE, LONGWATCH, directions, members_of, playground
    from longwatch.local.stack import Stack
    from longwatch.process.children import Child

    names = [controller.name for controller in configured(find_controllers(controllers))]
    flags, aws = given_settings() | logging, "cloudmap" in names
    click.echo("Starting Kubernetes and Temporal on 127.0.0.1...", err=True)

    def serve(stack: Stack, **more: str) -> Child:
        # In a process of their own, the controllers see the stack's environment and none of the user's.
        env = stack.env() | {variable_of(name): value for name, value in (more | flags).items()}
        return running.enter_context(Child([*LONGWATCH, "run"], env=env))

    with suppress(KeyboardInterrupt), ExitStack() as running:
        hub = running.enter_context(playground(crds, aws=aws))
        members = running.enter_context(members_of(hub, clusters, crds))
        listed = "".join(f"\n  {name}  {member.kubeconfig}" for name, member in members.items())
        listed = listed and f"\n\nThe members' kubeconfigs:\n{listed}"
        click.echo(f"\n{directions(hub, aws=aws)}{listed}\n\nCtrl-C stops everything.\n")
        for member in members.values() if "fleet" in names else ():
            serve(member, controllers="rollout", rollout_agent_image="registry.example.com/agent:1.0.0")
        child = serve(hub, controllers=controllers, cluster_namespaces=CLUSTER_NAMESPACE if members else "")
        raise click.ClickException(f"the controllers stopped, with exit code {child.wait()}")
