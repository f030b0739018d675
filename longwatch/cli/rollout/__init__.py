"""`longwatch rollout`. Its commands talk only to Kubernetes, which holds the whole record of a rollout."""

import click

from longwatch.cli.rollout import approve, preview, status


@click.group(commands=[preview.preview, status.status, approve.approve])
def rollout() -> None:
    """Preview, follow and approve node rollouts. Needs no Temporal."""
