"""`longwatch dev`."""

from contextlib import suppress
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
@logging_options
def dev(controllers: str, crds: Path | None, **logging: str) -> None:
    """Run controllers on a throwaway local cluster.

    It starts Kubernetes with three simulated nodes, and Temporal with its Web UI. Your kube context,
    Temporal profile and AWS account are not used. Ctrl-C ends it and removes its data.
    """
    from longwatch.local.playground import LONGWATCH, directions, playground
    from longwatch.process.children import Child

    aws = any(controller.name == "cloudmap" for controller in configured(find_controllers(controllers)))
    flags = given_settings() | logging | {"controllers": controllers}
    click.echo("Starting Kubernetes and Temporal on 127.0.0.1...", err=True)
    with suppress(KeyboardInterrupt), playground(crds, aws=aws) as stack:
        click.echo(f"\n{directions(stack, aws=aws)}\n\nCtrl-C stops everything.\n")
        # In a process of their own, the controllers see the stack's environment and none of the user's.
        env = stack.env() | {variable_of(name): value for name, value in flags.items()}
        with Child([*LONGWATCH, "run"], env=env) as child:
            raise click.ClickException(f"the controllers stopped, with exit code {child.wait()}")
