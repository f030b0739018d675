"""`longwatch rollout status`."""

import asyncio
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import click

from longwatch.cli.common.following import finish, follow, watch_options, why_nobody_works
from longwatch.cli.common.options import instance_option
from longwatch.cli.common.output import age, counted, indented, say, say_table
from longwatch.cli.common.web_ui import default_ui_url, ui_url_option, workflow_url
from longwatch.cli.rollout.cluster import MOST_ROWS, read_plan, rollout_options, run
from longwatch.cli.rollout.preview import batch_name
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.controllers.rollout.rules.spec.kinds import some_of
from longwatch.controllers.rollout.rules.status.progress import NodeProgress, Progress, progress
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.core.text import one_line
from longwatch.core.wire.operations import operation_id
from longwatch.kube import POD, Kube, KubeError
from longwatch.process.connections import ClusterChoice, temporal_config

_LOG_LINES, _MOST_LOGS, _MOST_BATCHES = 50, 3, 3


@click.command()
@click.argument("name")
@watch_options
@ui_url_option
@instance_option
@rollout_options
def status(
    name: str,
    watch: bool,
    output: str,
    ui_url: str | None,
    instance: str,
    kubeconfig: str | None,
    context: str | None,
    settings: RolloutSettings,
    timeout: timedelta | None,
) -> None:
    """Show a rollout's progress by batch and node, and what it waits for.

    --watch goes on through approvals, closed windows and pauses. With it, JSON is one object a line.

    \b
    longwatch rollout status kernel-update --watch --timeout 8h
    """
    temporal = temporal_config()
    base = ui_url or default_ui_url(temporal["target_host"])

    def link(rollout: str, node: NodeProgress) -> str | None:
        if not base or not (node.stage or node.status == "complete"):
            return None
        workflow = operation_id(instance, UpdateNode.__name__, f"{rollout}/{node.name}")
        return workflow_url(base, temporal.get("namespace") or "default", workflow)

    async def converse(kube: Kube) -> Progress:
        async def look() -> Progress:
            found = await _read(kube, settings, name)
            return replace(found, nodes=[replace(node, url=link(found.name, node)) for node in found.nodes])

        return await follow(look, news, output) if watch else await look()

    finish(run(ClusterChoice(kubeconfig, context), timeout, converse), show, watch, output)


async def _read(kube: Kube, settings: RolloutSettings, name: str) -> Progress:
    plan, warning = await asyncio.gather(
        read_plan(kube, settings, name), why_nobody_works(kube, "rollout", "all")
    )
    labels = {plan.rollout.form.key("name"): plan.rollout.name}
    pods = (
        await kube.list(POD, labels=labels, fields="status.phase!=Succeeded") if plan.rollout.members else []
    )
    found = progress(plan, pods)
    if found.state != "complete":
        found = replace(found, warning=warning)
    failed = [node for node in found.nodes if node.failed][:MOST_ROWS]
    logs = {node.name: node for node in await asyncio.gather(*(_with_log(kube, node) for node in failed))}
    nodes = [logs.get(node.name, node) for node in found.nodes]
    return replace(found, nodes=[replace(node, log=list(map(one_line, node.log))) for node in nodes])


async def _with_log(kube: Kube, node: NodeProgress) -> NodeProgress:
    if not (it := node.failed):
        return node
    try:
        text = await kube.logs(
            it.pod, it.namespace, container=it.container, tail_lines=_LOG_LINES, previous=it.previous
        )
    except KubeError as error:
        text = "\n".join(node.log) or f"(cannot read the log: {error})"
    return replace(node, log=text.splitlines()[-_LOG_LINES:])


def news(found: Progress) -> str:
    busy = [
        f"{node.name}: {node.stage}" + (f" ({node.waiting_for})" if node.waiting_for else "")
        for node in found.nodes
        if node.stage
    ]
    return found.warning or found.message or some_of(busy, 2)


def show(found: Progress) -> None:
    counts = Counter(node.status for node in found.nodes if node.status != "complete")
    others = "".join(f", {count} {status.replace('_', ' ')}" for status, count in counts.items())
    say(
        f"{found.kind} {found.name}, generation {found.generation}: {found.state}",
        *([f"{found.complete}/{found.selected} nodes complete{others}"] if found.state != "invalid" else []),
        *filter(None, [found.message, found.warning]),
    )
    _show_batches(found)
    # Failed nodes come first, and then those that have been at their stage for longest.
    nodes = [node for node in found.nodes if node.stage or node.status == "blocked"]
    nodes.sort(key=lambda node: (node.status != "erroring", not node.stage, node.since or ""))
    if nodes:
        say("")
        say_table([("NODE", "STATUS", "STAGE", "FOR", "WAITING FOR"), *map(_row, nodes[:MOST_ROWS])])
        if len(nodes) > MOST_ROWS:
            say(f"... and {len(nodes) - MOST_ROWS} more; -o json lists every node")
    for node in [node for node in nodes if node.failed or node.log][:_MOST_LOGS]:
        source = f" ({it.namespace}/{it.pod}, {it.container})" if (it := node.failed) else ""
        say("", f"Last log lines on {node.name}{source}:", *indented(node.log or ["(none)"]))
    linked = [node for node in nodes if node.stage] or [n for n in found.nodes if n.status == "complete"]
    if linked:
        links = [f"{node.name}  {node.url}" for node in linked[:_MOST_LOGS] if node.url]
        say("", "Timelines:", *indented(links or ["set --ui-url for links"]))


def _show_batches(found: Progress) -> None:
    done = [node.name for node in found.nodes if node.status == "complete"]
    rows = [("done", "complete", counted(len(done), "node"), some_of(done))] if done else []
    near = [batch for batch in found.batches if batch.number <= _MOST_BATCHES][:MOST_ROWS]
    busy = {batch.compartment for batch in found.batches if batch.under_way}
    for batch in near:
        position = ("current", "next", "next+1", "next+2")[batch.number - (batch.compartment in busy)]
        state = "under way" if batch.under_way else "needs approval" if batch.needs_approval else "to come"
        rows.append(
            (batch_name(batch, position), state, counted(len(batch.nodes), "node"), some_of(batch.nodes))
        )
    if later := [batch for batch in found.batches if batch not in near]:
        nodes = [node for batch in later for node in batch.nodes]
        rows.append((f"{len(later)} more", "to come", counted(len(nodes), "node"), some_of(nodes)))
    if rows:
        say("")
        say_table([("BATCH", "STATE", "SIZE", "NODES"), *rows])


def _row(node: NodeProgress) -> tuple[str, ...]:
    elapsed = node.since and age((datetime.now(UTC) - datetime.fromisoformat(node.since)).total_seconds())
    return node.name, node.status, one_line(node.stage, 50) or "-", elapsed or "-", node.waiting_for
