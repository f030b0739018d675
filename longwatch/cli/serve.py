"""`longwatch run`, `watcher` and `worker`."""

import gc
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click

from longwatch.cli.common.controllers import controllers_option
from longwatch.cli.common.options import (
    cluster_namespaces_option,
    cluster_options,
    combined,
    instance_option,
    logging_options,
    option,
    positive_duration,
    provider_file_option,
    state_namespace_option,
)
from longwatch.cli.common.plugins import chosen_plugins, temporal_plugin_option
from longwatch.cli.common.setting_flags import WithSettings, configured
from longwatch.core.declaration import Controller, check_installed
from longwatch.kube.auth.profiles import read_providers
from longwatch.process.connections import ClusterChoice
from longwatch.process.embedded import EmbeddedTemporal
from longwatch.process.endpoints import BindAddress, parse_bind_address
from longwatch.process.logs import configure_logging
from longwatch.process.shutdown import run_until_signalled
from longwatch.service import Service, ServiceOptions
from longwatch.workflows.search_attributes import NAMES

# As with Go's flags, both --flag and --flag=false work.
_switch = partial(option, type=bool, is_flag=False, flag_value=True, metavar="[BOOL]")

# The three commands share their flags, so that the watcher and the worker can be given the same ones.
_service_options = combined(
    controllers_option(),
    instance_option,
    temporal_plugin_option,
    cluster_options,
    state_namespace_option("the pod's namespace, or that of the kubeconfig's context"),
    cluster_namespaces_option,
    provider_file_option,
    option(
        "--resync",
        type=positive_duration,
        metavar="DURATION",
        default="10h",
        help="How often the watcher lists everything again and wakes every key.",
    ),
    option(
        "--max-concurrent-activities",
        type=click.IntRange(min=1),
        default=100,
        help="Local activities that a worker runs at once, and as many ordinary ones. Slow steps are exempt.",
    ),
    _switch(
        "--longwatch-search-attributes",
        help="Set LongwatchController and LongwatchState on workflows, for the Web UI's filters.",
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


def _folder(text: str) -> Path:
    # An unset shell variable must not mean the current folder.
    if not text:
        raise ValueError("it is empty")
    return Path(text)


@click.command(cls=WithSettings)
@_service_options
@option(
    "--embedded-temporal",
    type=_folder,
    metavar="DIR",
    help="Also run a Temporal server with its Web UI, on loopback only, and keep its data in this folder.",
)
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
    state_namespace: str | None,
    cluster_namespaces: tuple[str, ...] | None,
    clusterprofile_provider_file: str | None,
    resync: timedelta,
    max_concurrent_activities: int,
    longwatch_search_attributes: bool | None,
    health_probe_bind_address: BindAddress | None,
    metrics_bind_address: BindAddress | None,
    log_level: str,
    log_encoding: str,
    embedded_temporal: Path | None = None,
) -> None:
    try:
        for controller in controllers if worker else ():
            check_installed(controller)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if worker and clusterprofile_provider_file:
        # The plugin reads it too, but by then this process would have turned ready.
        read_providers(clusterprofile_provider_file)
    search_attributes = bool(longwatch_search_attributes)
    options = ServiceOptions(
        controllers=configured(controllers),
        watcher=watcher,
        worker=worker,
        instance=instance,
        cluster=ClusterChoice(kubeconfig, context, namespaces or ()),
        state_namespace=state_namespace,
        cluster_namespaces=cluster_namespaces or (),
        provider_file=clusterprofile_provider_file,
        resync=resync,
        max_concurrent_activities=max_concurrent_activities,
        health_probe_address=health_probe_bind_address,
        metrics_address=metrics_bind_address,
        temporal_plugins=chosen_plugins(),
        search_attributes=search_attributes,
        embedded=EmbeddedTemporal(embedded_temporal, NAMES if search_attributes else ())
        if embedded_temporal
        else None,
    )
    configure_logging(log_level, log_encoding)
    gc.freeze()
    service = Service(options)
    run_until_signalled(service.run, service.temporal_answers)
