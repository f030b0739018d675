"""`longwatch rollout preview`."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from datetime import timedelta
from typing import BinaryIO

import click
from pydantic import ValidationError

from longwatch.cli.common.options import combined, option
from longwatch.cli.common.output import counted, output_option, say, say_json, say_table
from longwatch.cli.common.session import timeout_option
from longwatch.cli.rollout.cluster import MOST_ROWS, read_cluster, rollout_options, run
from longwatch.cli.rollout.manifests import read_manifests
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.rollout.activities.health import closed_gates
from longwatch.controllers.rollout.activities.reads import list_if_served
from longwatch.controllers.rollout.rules.fleet.forecast import Forecast
from longwatch.controllers.rollout.rules.spec.kinds import some_of
from longwatch.controllers.rollout.rules.spec.policy import DEFAULT
from longwatch.controllers.rollout.rules.status import preview as rules
from longwatch.controllers.rollout.rules.status.preview import Disruption, Outage, Preview, Workloads
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import POD, POD_DISRUPTION_BUDGET, Json, Kube, key_of
from longwatch.process.connections import ClusterChoice

_INTERRUPTS = {
    "reboot": "reboot",
    "restartAllServices": "restart all services",
    "service": "restart services",
}


file_options = combined(
    option(
        "--filename",
        "-f",
        type=click.File("rb"),
        required=True,
        help="YAML or JSON, or - for standard input.",
    ),
    option("--fail-on-block", is_flag=True, help="Exit with 1 if a gate is closed or anything would block."),
)


@click.command()
@file_options
@option("--rollout-prometheus-url", default="", metavar="URL", help="Where to ask a `block-on` query.")
@option("--rollout-prometheus-token-file", default="", metavar="FILE", help="A bearer token for it.")
@option("--rollout-prometheus-ca-file", default="", metavar="FILE", help="The authority of its certificate.")
@output_option
@rollout_options
@timeout_option("5m")
def preview(
    filename: BinaryIO,
    fail_on_block: bool,
    output: str,
    kubeconfig: str | None,
    context: str | None,
    settings: RolloutSettings,
    timeout: timedelta,
    **prometheus: str,
) -> None:
    """Show the batches, drains and reboots that applying a file would cause, and what would block them.

    It only reads. The file holds new or edited NodeWrights or Skyhooks, and perhaps their policies. Fails if
    one of them is invalid, or has a field that Longwatch does not know.

    \b
    longwatch rollout preview -f kernel-update.yaml
    """
    try:
        settings = RolloutSettings(**settings.model_dump(exclude_unset=True), **prometheus)
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise click.BadParameter(why, param_hint="--rollout-prometheus-url") from None
    try:
        manifests = read_manifests(filename)
    except ValueError as error:
        raise click.ClickException(f"{filename.name}: {error}") from None

    previews = run(
        ClusterChoice(kubeconfig, context), timeout, lambda kube: read_previews(kube, settings, manifests)
    )
    if output == "json":
        say_json([asdict(each) for each in previews])
    else:
        for index, each in enumerate(previews):
            say(*[""] * bool(index))
            show(each)
    if fault := fault_of(previews, fail_on_block):
        raise click.ClickException(fault)


async def read_previews(kube: Kube, settings: RolloutSettings, manifests: list[Json]) -> list[Preview]:
    cluster, pods, budgets, autoscalers = await asyncio.gather(
        read_cluster(kube, settings),
        kube.list(POD, fields="status.phase!=Succeeded,status.phase!=Failed"),
        kube.list(POD_DISRUPTION_BUDGET),
        list_if_served(kube, EVICTION_AUTOSCALER),
    )
    if missing := {m["apiVersion"] for m in manifests} - {f.kind.api_version for f in cluster.policies}:
        raise click.ClickException(f"the cluster does not serve {min(missing)}; install NVIDIA's CRDs")
    surged = frozenset(map(key_of, autoscalers or ()))
    closed = {
        each.name: await closed_gates(kube, settings, each.options)
        for each in rules.as_applied(cluster, manifests).values()
    }
    return rules.preview(replace(cluster, pods=pods), manifests, Workloads(budgets, surged), closed)


def fault_of(previews: list[Preview], fail_on_block: bool) -> str:
    if invalid := next((each for each in previews if each.problem), None):
        return f"{invalid.kind} {invalid.name} would start nothing: {invalid.problem}"
    for each in previews:
        if unknown := ", ".join(each.unknown_fields):
            return f"{each.kind} {each.name}: Longwatch does not know {unknown}; check the spelling"
        if fail_on_block and each.is_blocked:
            return f"{each.kind} {each.name} would be blocked"
    return ""


def show(found: Preview) -> None:
    title, nodes = f"{found.kind} {found.name} ({found.change})", found.nodes.values()
    if found.problem:
        say(f"{title}: invalid")
        return
    drains, reboots = sum(each.drains for each in nodes), sum(each.interrupt == "reboot" for each in nodes)
    say(
        f"{title}: {counted(found.selected, 'node')} selected, {found.up_to_date} up to date, "
        f"{len(nodes)} to update, {drains} to drain, {reboots} to reboot",
        *found.notes,
    )
    if found.batches:
        say("")
        rows = [row for batch in found.batches for row in _rows(found, batch)]
        say_table([("BATCH", "STARTS", "LIMIT", "DISRUPTION", "NODES"), *rows[:MOST_ROWS]])
        if len(rows) > MOST_ROWS:
            say(f"... {len(found.batches)} batches in all; -o json lists them")
        limits = {batch.limit: batch.why for batch in reversed(found.batches) if batch.limit}
        say(*(f"{limit}: {why}" for limit, why in reversed(limits.items())))
    if found.outages:
        say("", "These workloads have all their ready pods in one batch:")
        outages = [(each.workload, str(each.pods), batch_name(each, each.batch)) for each in found.outages]
        say_table([("WORKLOAD", "PODS", "BATCH"), *outages[:MOST_ROWS]])
        if len(outages) > MOST_ROWS:
            say(f"... and {len(outages) - MOST_ROWS} more; -o json lists them")
    if found.gates:
        say("", "These gates are closed now:", *(f"  {each.reason}: {each.message}" for each in found.gates))
    if not found.is_blocked:
        say("", "Nothing blocks it now.")
    if found.blockers:
        say("", "As the cluster is now, these will block:")
        # The first blocker of each reason comes first, so that no reason is cut from a long table.
        firsts = {each.reason: each for each in reversed(found.blockers)}
        blockers = list(dict.fromkeys([*reversed(firsts.values()), *found.blockers]))
        shown = [(each.node, each.reason, each.message) for each in blockers[:MOST_ROWS]]
        say_table([("NODE", "REASON", "DETAIL"), *sorted(shown)])
        if rest := Counter(each.reason for each in blockers[MOST_ROWS:]):
            say(
                f"... and {', '.join(f'{n} more {reason}' for reason, n in rest.items())}; -o json lists them"
            )


def batch_name(batch: Forecast | Outage, position: object) -> str:
    return str(position) if batch.compartment == DEFAULT else f"{batch.compartment} {position}"


def _rows(found: Preview, batch: Forecast) -> Iterator[tuple[str, ...]]:
    starts = "at once" if batch.number == 1 else f"after {batch.number - 1}"
    starts = "under way" if batch.under_way else "on approval" if batch.needs_approval else starts
    alike = defaultdict(list)
    for node in batch.nodes:
        alike[_words(found.nodes[node])].append(node)
    for words, nodes in alike.items():
        yield batch_name(batch, batch.number), starts, batch.limit or "-", words, some_of(nodes)


def _words(disruption: Disruption) -> str:
    words = ["drain" if disruption.drains else "", _INTERRUPTS.get(disruption.interrupt or "", "")]
    return ", ".join(filter(None, words)) or "none"
