"""`longwatch rollout`. Its commands talk only to Kubernetes, which holds the whole record of a rollout."""

import click

from longwatch.cli.rollout.approving import approve
from longwatch.cli.rollout.previewing import preview
from longwatch.cli.rollout.watching import status


@click.group(commands=[preview, status, approve])
def rollout() -> None:
    """Preview, follow and approve node rollouts. Needs no Temporal."""
