"""`longwatch dev`."""

from contextlib import suppress
from pathlib import Path

import click

from longwatch.cli.choosing import WithSettings, configured, find_controllers, given_settings
from longwatch.cli.options import logging_options, option, variable_of


def _names(names: str) -> str:
    find_controllers(names)
    return names


@click.command(cls=WithSettings)
@option(
    "--controllers",
    type=_names,
    metavar="NAMES",
    default="all",
    help="Built-in controllers, all, or module:name for your own. Separate them with commas.",
)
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
    from longwatch.local.processes import Child

    aws = any(controller.name == "cloudmap" for controller in configured(find_controllers(controllers)))
    flags = given_settings() | logging | {"controllers": controllers}
    click.echo("Starting Kubernetes and Temporal on 127.0.0.1...", err=True)
    with suppress(KeyboardInterrupt), playground(crds, aws=aws) as stack:
        click.echo(f"\n{directions(stack, aws=aws)}\n\nCtrl-C stops everything.\n")
        # In a process of their own, the controllers see the stack's environment and none of the user's.
        env = stack.env() | {variable_of(name): value for name, value in flags.items()}
        with Child([*LONGWATCH, "run"], env=env) as child:
            raise click.ClickException(f"the controllers stopped, with exit code {child.wait()}")
