"""`longwatch run`, `watcher` and `worker`."""

from datetime import timedelta
from typing import Any

import click

from longwatch.cli.choosing import controllers_option
from longwatch.cli.options import (
    cluster_options,
    combined,
    instance_option,
    logging_options,
    option,
    positive_duration,
)
from longwatch.cli.setting_flags import WithSettings, configured
from longwatch.connections import ClusterChoice
from longwatch.declaration import Controller, check_installed
from longwatch.endpoints import BindAddress, parse_bind_address
from longwatch.logs import configure_logging
from longwatch.service import Service, ServiceOptions
from longwatch.shutdown import run_until_signalled

# One set for all three, so that a deployment can pass the same flags to both of its halves.
_service_options = combined(
    controllers_option(),
    instance_option,
    cluster_options,
    option(
        "--resync",
        type=positive_duration,
        metavar="DURATION",
        default="10h",
        help="How often the watcher wakes every key.",
    ),
    option(
        "--max-concurrent-activities",
        type=click.IntRange(min=1),
        default=100,
        help="Steps that a worker runs at once: this many local activities, and as many ordinary ones.",
    ),
    option(
        "--health-probe-bind-address",
        type=parse_bind_address,
        metavar="ADDRESS",
        help="Serve /healthz and /readyz here, such as :8081. Closed when unset or 0.",
    ),
    option(
        "--metrics-bind-address",
        type=parse_bind_address,
        metavar="ADDRESS",
        help="Serve /metrics here, such as :8080. Closed when unset or 0.",
    ),
    logging_options,
)


@click.command(cls=WithSettings)
@_service_options
def run(**flags: Any) -> None:
    """Run the watcher and the worker in one process."""
    _serve(watcher=True, worker=True, **flags)


@click.command(cls=WithSettings)
@_service_options
def watcher(**flags: Any) -> None:
    """Watch the cluster and signal the keys that changed. Only reads."""
    _serve(watcher=True, worker=False, **flags)


@click.command(cls=WithSettings)
@_service_options
def worker(**flags: Any) -> None:
    """Run the workflows and their steps."""
    _serve(watcher=False, worker=True, **flags)


def _serve(
    *,
    watcher: bool,
    worker: bool,
    controllers: list[Controller],
    instance: str,
    kubeconfig: str | None,
    context: str | None,
    namespaces: tuple[str, ...] | None,
    resync: timedelta,
    max_concurrent_activities: int,
    health_probe_bind_address: BindAddress | None,
    metrics_bind_address: BindAddress | None,
    log_level: str,
    log_encoding: str,
) -> None:
    try:
        for controller in controllers if worker else ():
            check_installed(controller)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    options = ServiceOptions(
        controllers=configured(controllers),
        watcher=watcher,
        worker=worker,
        instance=instance,
        cluster=ClusterChoice(kubeconfig, context, namespaces or ()),
        resync=resync,
        max_concurrent_activities=max_concurrent_activities,
        health_probe_address=health_probe_bind_address,
        metrics_address=metrics_bind_address,
    )
    configure_logging(log_level, log_encoding)
    run_until_signalled(Service(options).run)
