"""`longwatch rollout status`."""

import asyncio
import json
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

import click
from rich import progress as bars
from rich.table import Column

from longwatch.cli.common.options import instance_option, option, positive_duration
from longwatch.cli.common.output import age, counted, indented, output_option, say, say_json, say_table
from longwatch.cli.common.web_ui import default_ui_url, ui_url_option, workflow_url
from longwatch.cli.rollout.cluster import MOST_ROWS, read_plan, rollout_options, run
from longwatch.cli.rollout.preview import batch_name
from longwatch.client.suspensions import covering
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.controllers.rollout.rules.spec.kinds import some_of
from longwatch.controllers.rollout.rules.status.progress import NodeProgress, Progress, progress
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.core.text import one_line
from longwatch.core.wire.operations import operation_id
from longwatch.kube import POD, ApiError, Forbidden, Kube, KubeError, Unreachable, Unreadable
from longwatch.process.connections import ClusterChoice, temporal_config
from longwatch.records.store import instances_at_work

_LOG_LINES, _MOST_LOGS, _MOST_BATCHES = 50, 3, 3
# A node still reads `erroring` for a moment after the edit that repairs it, and so does a Skyhook's node
# between two attempts at a stage. A halt must last this long before --watch gives up.
HALT_PATIENCE = 10.0


@click.command()
@click.argument("name")
@option(
    "--watch", "-w", is_flag=True, help="Follow it. Exits with 0 when it is complete, and 1 when it halts."
)
@output_option
@ui_url_option
@instance_option
@rollout_options
@option(
    "--timeout", type=positive_duration, metavar="DURATION", help="Fail after this long. No limit by default."
)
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

        return await _follow(look, output) if watch else await look()

    found = run(ClusterChoice(kubeconfig, context), timeout, converse)
    if output == "text":
        show(found)
    elif not watch:
        say_json(asdict(found))
    if watch and found.state != "complete":
        raise click.ClickException(f"{found.name} is {found.state}: {found.message}")


async def _read(kube: Kube, settings: RolloutSettings, name: str) -> Progress:
    plan, warning = await asyncio.gather(read_plan(kube, settings, name), _why_nobody_works(kube))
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


async def _why_nobody_works(kube: Kube) -> str:
    try:
        instances = [each for each in await instances_at_work(kube) if "rollout" in each.controllers]
    except (Forbidden, Unreadable) as error:
        return f"It is not known whether a controller is at work: {error}"
    if not instances:
        return "No controller is at work: no worker that runs `rollout` has renewed its Lease."
    if all(
        "rollout/all" in each.suspended_keys or covering(each.suspensions, "rollout") for each in instances
    ):
        return "No controller is at work: `rollout` is suspended."
    return ""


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


async def _follow(look: Callable[[], Awaitable[Progress]], output: str) -> Progress:
    """Report each change until the rollout is complete, invalid or halted."""
    found, moving_at = await look(), time.monotonic()
    with _reporter(output) as report:
        pause = 1.0
        while True:
            report(found)
            if found.state != "halted":
                moving_at = time.monotonic()
            if found.state in ("complete", "invalid") or time.monotonic() - moving_at > HALT_PATIENCE:
                return found
            await asyncio.sleep(pause)
            began = time.monotonic()
            try:
                found = await look()
                # A look lists every node, so a large cluster is asked less often.
                pause = min(max(1.0, 4 * (time.monotonic() - began)), 30.0)
            except (Unreachable, ApiError) as error:
                # The rollout may well be rebooting the API server's own node.
                if isinstance(error, ApiError) and error.status < 500 and error.status != 429:
                    raise
                say(f"Warning: {error}; trying again", err=True)
                pause, moving_at = 5.0, time.monotonic() + 5.0


@contextmanager
def _reporter(output: str) -> Iterator[Callable[[Progress], None]]:
    """A live bar on a terminal. Elsewhere, a line for each change."""
    if output == "text" and sys.stdout.isatty():
        # The words get the room that is left, or a long line would push the bar off the screen.
        words = bars.TextColumn(
            "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
        )
        with bars.Progress(
            bars.BarColumn(24), bars.TimeElapsedColumn(), words, transient=True, expand=True
        ) as bar:
            task = bar.add_task("")
            yield lambda found: bar.update(
                task, total=found.selected, completed=found.complete, description=one_line(summary(found))
            )
        return
    last = ""

    def report(found: Progress) -> None:
        nonlocal last
        if (line := summary(found) if output == "text" else json.dumps(asdict(found))) != last:
            say(last := line)

    yield report


def summary(found: Progress) -> str:
    busy = [
        f"{node.name}: {node.stage}" + (f" ({node.waiting_for})" if node.waiting_for else "")
        for node in found.nodes
        if node.stage
    ]
    news = found.warning or found.message or some_of(busy, 2)
    return f"[{found.complete}/{found.selected}] {found.state}  {news}"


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
