"""`longwatch plan`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import timedelta

import click

from longwatch.cli.common.controllers import find_controller
from longwatch.cli.common.naming import Named
from longwatch.cli.common.options import cluster_namespaces_option, cluster_options, provider_file_option
from longwatch.cli.common.output import indented, output_option, say, say_json, yaml_lines
from longwatch.cli.common.passes import fault_line, outcome_line
from longwatch.cli.common.session import run_within, timeout_option
from longwatch.cli.common.setting_flags import WithSettings, configured
from longwatch.core.declaration import Controller, check_installed
from longwatch.core.text import format_duration
from longwatch.dry_run.engine import DryRun, dry_run
from longwatch.kube.members import Members
from longwatch.process.connections import ClusterChoice, check_cluster, connect_cluster
from longwatch.process.logs import configure_logging

_VERBS = {
    "write": "Would",
    "external": "Would, outside Kubernetes:",
    "call": "Would call",
    "wait": "Would wait",
    "operation": "Would start",
    "note": "Note:",
}


def _installed(name: str) -> Controller:
    controller = find_controller(name)
    check_installed(controller)
    return controller


@click.command(cls=WithSettings)
@click.argument("controller", type=_installed)
@click.argument("key")
@output_option
@cluster_options
@cluster_namespaces_option
@provider_file_option
@timeout_option("5m")
def plan(
    controller: Controller,
    key: str,
    output: str,
    kubeconfig: str | None,
    context: str | None,
    namespaces: tuple[str, ...] | None,
    cluster_namespaces: tuple[str, ...] | None,
    clusterprofile_provider_file: str | None,
    timeout: timedelta,
) -> None:
    """Print what a pass would write. Only reads, and needs no Temporal.

    CONTROLLER is a built-in's name or module:name. Fails if the pass would fail or stall.

    \b
    longwatch plan cordon node-1 --context staging
    """
    (controller,) = configured([controller])
    Named(controller.name, controller).check_key(key, namespaces or ())
    configure_logging("warning", "auto")
    choice = ClusterChoice(kubeconfig, context, namespaces or ())

    async def run() -> DryRun:
        async with (
            await connect_cluster(choice) as kube,
            Members(kube, cluster_namespaces or (), clusterprofile_provider_file) as members,
        ):
            await check_cluster(kube)
            return await dry_run(controller, key, kube, members)

    # A `print` in someone's pass must not end up in the JSON.
    with redirect_stdout(sys.stderr):
        result = run_within(timeout, run())
    if output == "json":
        say_json({"controller": controller.name, "key": key} | asdict(result))
    else:
        say(*_lines(result))
    if result.outcome in ("failed", "stalled"):
        verb = "fail" if result.outcome == "failed" else "stall"
        raise click.ClickException(f"the pass would {verb}: {result.message}")


def _lines(result: DryRun) -> list[str]:
    lines = []
    for skipped in result.skipped:
        body = [] if skipped.body is None else yaml_lines(skipped.body)
        lines += [f"{_VERBS[skipped.type]} {skipped.description}", *indented(body, 4), ""]
    lines += [f"Fault:    {fault_line(asdict(fault))}" for fault in result.faults]
    after = "" if result.after is None else f" in {format_duration(timedelta(seconds=result.after))}"
    writes = sum(skipped.type in ("write", "external") for skipped in result.skipped)
    return [
        *lines,
        f"Outcome:  {outcome_line(result.outcome + after, result.message)}",
        f"Writes:   {writes} planned, none sent",
    ]
