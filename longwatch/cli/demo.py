"""`longwatch demo`."""

import click

from longwatch.cli.common.options import option


@click.command()
@option("--keep", is_flag=True, help="Stay up afterwards, for the Web UI and kubectl, until Ctrl-C.")
def demo(keep: bool) -> None:
    """Watch a kernel update survive a killed worker, then each other controller at work.

    It runs on a throwaway local cluster, and exits with 1 if anything that it claims does not hold. Your
    kube context, Temporal profile and AWS account are not used.
    """
    from longwatch.local.demo import play

    play(keep=keep)
