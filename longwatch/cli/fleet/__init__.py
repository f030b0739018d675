"""`longwatch fleet`. Its commands talk only to Kubernetes, which holds the whole record of a run."""

import click

from longwatch.cli.fleet import preview, status


@click.group(commands=[preview.preview, status.status, status.approve])
def fleet() -> None:
    """Preview, follow and approve rollouts across clusters. Needs no Temporal."""
