"""The pass's main step. It stores each object's batch, and then writes each node's status."""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from longwatch import Context
from longwatch.controllers.rollout import metrics
from longwatch.controllers.rollout.activities.admission import with_gates_and_pods
from longwatch.controllers.rollout.activities.glance import digest
from longwatch.controllers.rollout.activities.reads import read_cluster, read_rival
from longwatch.controllers.rollout.activities.upkeep import Upkeep, keep_up
from longwatch.controllers.rollout.activities.writes import delete_run, write_node, write_status
from longwatch.controllers.rollout.messages import Due, KnownOperations, Look, Picked
from longwatch.controllers.rollout.rules.fleet.lulls import lull
from longwatch.controllers.rollout.rules.fleet.node_updates import (
    Mark,
    node_marks,
    stray_runs,
    unowned_reboots,
)
from longwatch.controllers.rollout.rules.fleet.plan import Cluster, Plan, plan_fleet
from longwatch.controllers.rollout.rules.spec.kinds import name_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.status.stored import StatusUpdate, report
from longwatch.controllers.rollout.settings import NO_AGENT_IMAGE, RolloutSettings
from longwatch.kube import Conflict, KubeError, NotFound, find_condition, remove_finalizer

# A pass leaves the other nodes to the next one, because it may act on what it has read for only 30 s.
_MOST_MARKS, _MOST_MARKING_SECONDS = 500, 10
# Marking a whole fleet must not hold up the stages that are starting meanwhile.
_MARKS_AT_ONCE = 16
_LONGEST_NOTE = 1000


async def pick_nodes(ctx: Context, look: Look) -> Picked:
    settings, operations = ctx.settings(RolloutSettings), look.operations
    if not settings.rollout_agent_image:
        return Picked(refusal=NO_AGENT_IMAGE)
    if ctx.kube.namespaces:
        return Picked(refusal="rollout cannot run with --namespaces, because a drain must see every pod")
    if rival := await read_rival(ctx.kube):
        metrics.publish([])
        return Picked(rival=rival)

    cluster = await read_cluster(ctx.kube, settings)
    plans = plan_fleet(cluster, failed=operations.failed)
    upkeep: dict[str, Upkeep] = {}
    names = {name_of(node) for node in cluster.nodes}
    for plan in plans:
        async with _isolating_errors(ctx, plan.rollout):
            upkeep[plan.rollout.uid] = await keep_up(
                ctx, plan, names, is_busy=plan.rollout.name in operations.running
            )
    kept_up = {(plan.rollout.uid, plan.rollout.generation) for plan in plans if plan.rollout.uid in upkeep}
    if has_changed := any(each.changed for each in upkeep.values()):
        cluster = await read_cluster(ctx.kube, settings)
    # An object is gated while it must not begin a new batch. Its current batch goes on.
    gated = {each.name for each in cluster.rollouts if each.uid in upkeep and upkeep[each.uid].needs_quiet}
    if has_changed or gated:
        plans = plan_fleet(cluster, gated=gated, failed=operations.failed)
    if has_changed:
        # A node that has vanished since the upkeep must be noted before its place is given away.
        gone = names - (names := {name_of(node) for node in cluster.nodes})
        if gone:
            raise Conflict(f"node {min(gone)} was deleted meanwhile")
    cluster, plans = await with_gates_and_pods(
        ctx, cluster, plans, partial(plan_fleet, gated=gated, failed=operations.failed)
    )

    # The batch is stored before any node is marked, and a node is marked before its operation starts.
    reports: list[StatusUpdate] = []
    stored: dict[str, Plan] = {}
    for plan in plans:
        if (plan.rollout.uid, plan.rollout.generation) in kept_up and not plan.is_leaving:
            async with _isolating_errors(ctx, plan.rollout):
                found, stored[plan.rollout.uid] = await _report(ctx, plan, upkeep[plan.rollout.uid], look)
                reports.append(found)
    metrics.publish(reports)
    await ctx.each(list(stray_runs(cluster, plans)), lambda stray: delete_run(ctx, *stray))
    untouched = {plan.rollout.name for plan in plans if not plan.is_leaving}
    untouched -= {each.plan.rollout.name for each in reports}
    written = [stored.get(plan.rollout.uid, plan) for plan in plans]
    unmarked = await _mark_nodes(ctx, node_marks(cluster, written, datetime.now(UTC), untouched))
    await _remove_finalizers(
        ctx, cluster, plans, {name for mark in unmarked for name in mark.releases}, operations
    )

    behind = {mark.edit.name for mark in unmarked}
    served = {each.plan.rollout.name for each in reports} - gated
    due = [
        _due(
            plan,
            *(_nodes_with_work(plan, behind) if plan.rollout.name in served else ()),
            # After an error nothing is known of the object, so whatever runs for it goes on.
            *(_nodes_of(plan, look.running) if plan.rollout.name in untouched else ()),
            *(
                name
                for name in _nodes_of(plan, operations.failed)
                if name in names and _stays_failed(plan, name)
            ),
        )
        for plan in plans
    ]
    states = map(_summary, reports)
    objects = {each.uid: each.obj for each in (*cluster.rollouts, *(plan.rollout for plan in written))}
    must_look_again = bool(cluster.closed_gates or unowned_reboots(cluster, plans))
    # A pass that lists nothing could not report a fault again.
    has_faults = any(condition.is_fault for each in reports for condition in each.conditions)
    is_settled = not (unmarked or untouched or gated or must_look_again or has_faults)
    return Picked(
        [each for each in due if each.nodes],
        "; ".join(states) or "no Skyhook or NodeWright",
        len(cluster.nodes),
        unfinished=bool(unmarked),
        must_look_again=must_look_again,
        lull=lull(cluster, plans, digest(objects.values())) if is_settled else None,
    )


@asynccontextmanager
async def _isolating_errors(ctx: Context, rollout: Rollout) -> AsyncIterator[None]:
    """One object's error fails the pass, after the other objects have been served."""
    try:
        yield
    except KubeError as error:
        if type(error) is Conflict:
            raise
        ctx.report_error(f"{rollout.form.name} {rollout.name}: {error}")
        await ctx.kube.post_event(rollout.obj, "ReconcileFailed", str(error), warning=True)


async def _report(ctx: Context, plan: Plan, upkeep: Upkeep, look: Look) -> tuple[StatusUpdate, Plan]:
    rollout, prefix = plan.rollout, f"{plan.rollout.name}/"
    found = report(
        plan,
        datetime.now(UTC),
        keep_boot_ids=ctx.settings(RolloutSettings).rollout_reapply_on_reboot,
        config_waits=upkeep.config_waits,
        failures={
            i.removeprefix(prefix): error
            for i, error in look.operations.failed.items()
            if i.startswith(prefix)
        },
    )
    metadata = await write_status(ctx, rollout, found.status)
    for each in found.conditions:
        stored = find_condition(rollout.status.get("conditions"), each.type) or {}
        if each.is_fault:
            await ctx.fault(rollout.obj, each.type, each.message)
        elif each.is_holdup and stored.get("message") != each.message:
            await ctx.kube.post_event(rollout.obj, each.type, _ending(each.message), warning=True)
    old, new = rollout.status.get("status"), found.status["status"]
    if old and old != new:
        await ctx.kube.post_event(
            rollout.obj, "State", f"{rollout.form.name} transitioned [{old}] -> [{new}]"
        )
    return found, found.as_stored(metadata)


def _ending(message: str) -> str:
    """An Event's note is short, so it has the cause and as much of the end of the output as fits."""
    cause, _, output = message.partition("\n")
    room = _LONGEST_NOTE - len(cause)
    return f"{cause}\n{output[-room:]}" if output and room > 0 else cause


async def _mark_nodes(ctx: Context, marks: list[Mark]) -> list[Mark]:
    """Returns the marks that are left for the next pass."""
    written, deadline = set(), time.monotonic() + _MOST_MARKING_SECONDS

    async def write(mark: Mark) -> None:
        if time.monotonic() >= deadline:
            return
        # In a large cluster some node has always changed. That must not make the whole pass start again.
        with suppress(Conflict, NotFound):
            await write_node(ctx, mark.edit)
            written.add(mark.edit.name)

    await ctx.each(marks[:_MOST_MARKS], write, concurrency=_MARKS_AT_ONCE)
    return [mark for mark in marks if mark.edit.name not in written]


async def _remove_finalizers(
    ctx: Context, cluster: Cluster, plans: list[Plan], unreleased: set[str], operations: KnownOperations
) -> None:
    """Remove a deleted object's finalizer once its nodes are released and its operations have ended."""
    leaving = [
        plan.rollout for plan in plans if plan.is_leaving and plan.rollout.name not in operations.running
    ]
    superseded = [each for each in cluster.rollouts if each.deleting and cluster.is_superseded(each)]
    for rollout in (*leaving, *superseded):
        if rollout.name not in unreleased:
            async with _isolating_errors(ctx, rollout):
                await remove_finalizer(ctx.kube, rollout.form.kind, rollout.obj, rollout.form.finalizer.name)


def _due(plan: Plan, *nodes: str) -> Due:
    rollout = plan.rollout
    return Due(rollout.form.name, rollout.name, rollout.uid, rollout.generation, list(dict.fromkeys(nodes)))


def _nodes_of(plan: Plan, items: Iterable[str]) -> list[str]:
    prefix = f"{plan.rollout.name}/"
    return [item.removeprefix(prefix) for item in items if item.startswith(prefix)]


def _stays_failed(plan: Plan, node: str) -> bool:
    """A failed node stays wanted through a pause, an error or the loss of its label, until a retry."""
    standing = plan.nodes.get(node)
    return not plan.is_leaving and not (standing and (standing.is_ignored or standing.candidate.finished))


def _nodes_with_work(plan: Plan, unmarked: set[str]) -> list[str]:
    return [
        name
        for name, each in plan.nodes.items()
        # Until the node's status says that it is admitted, an operation would stop at once.
        if (
            name in plan.admitted
            and (name not in unmarked or each.candidate.status in ("in_progress", "erroring"))
        )
        # A stage that is under way has its result recorded, even if nothing more may start.
        or (each.has_runs and each.state is not None)
        # An operation that has just marked its node complete is given time to end by itself.
        or (each.candidate.finished and name in plan.rollout.members)
    ]


def _summary(found: StatusUpdate) -> str:
    parts = [found.status["status"], found.status.get("completeNodes", "0/0")]
    parts += [each.type for each in found.conditions if each.is_holdup]
    return f"{found.plan.rollout.name}: {', '.join(parts)}"
