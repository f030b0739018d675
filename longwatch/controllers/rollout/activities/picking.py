"""The pass's one step. It stores each object's batch, and then writes each node's status."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.rollout import metrics
from longwatch.controllers.rollout.activities.reads import read_cluster, read_rival
from longwatch.controllers.rollout.activities.upkeep import Upkeep, keep_up
from longwatch.controllers.rollout.activities.writes import delete_run, write_node, write_status
from longwatch.controllers.rollout.messages import Due, Look, Operations, Survey
from longwatch.controllers.rollout.rules.fleet import Cluster, Plan, plan_fleet
from longwatch.controllers.rollout.rules.marks import Mark, node_marks, stray_runs
from longwatch.controllers.rollout.rules.objects import Rollout
from longwatch.controllers.rollout.rules.status import Report, report
from longwatch.controllers.rollout.settings import NO_AGENT_IMAGE, RolloutSettings
from longwatch.kube import Conflict, KubeError, NotFound, remove_finalizer

# A pass leaves the other nodes to the next one, because it may act on what it has read for only 30 s.
_MOST_MARKS, _MOST_MARKING_SECONDS = 500, 10
# Marking a whole fleet must not hold up the stages that are starting meanwhile.
_MARKS_AT_ONCE = 4


async def pick_nodes(ctx: Context, look: Look) -> Survey:
    settings, operations = ctx.settings(RolloutSettings), look.operations
    if not settings.rollout_agent_image:
        return Survey(refusal=NO_AGENT_IMAGE)
    if ctx.kube.namespaces:
        return Survey(refusal="rollout cannot run with --namespaces, because a drain must see every pod")
    if rival := await read_rival(ctx.kube):
        metrics.publish([])
        return Survey(rival=rival)

    cluster = await read_cluster(ctx.kube, settings)
    plans = plan_fleet(cluster, failed=operations.failed)
    upkeep: dict[str, Upkeep] = {}
    for plan in plans:
        async with _isolating_errors(ctx, plan.rollout):
            upkeep[plan.rollout.uid] = await keep_up(
                ctx, plan, is_busy=plan.rollout.name in operations.running
            )
    kept_up = {(plan.rollout.uid, plan.rollout.generation) for plan in plans if plan.rollout.uid in upkeep}
    if has_changed := any(each.changed for each in upkeep.values()):
        cluster = await read_cluster(ctx.kube, settings)
    # An object is gated while it must not begin a new batch. Its current batch goes on.
    gated = {each.name for each in cluster.rollouts if each.uid in upkeep and upkeep[each.uid].needs_quiet}
    if has_changed or gated:
        plans = plan_fleet(cluster, gated=gated, failed=operations.failed)

    # The batch is stored before any node is marked, and a node is marked before its operation starts.
    reports: list[Report] = []
    for plan in plans:
        if (plan.rollout.uid, plan.rollout.generation) in kept_up and not plan.is_leaving:
            async with _isolating_errors(ctx, plan.rollout):
                reports.append(await _report(ctx, plan, upkeep[plan.rollout.uid], look))
    metrics.publish(reports)
    await ctx.each(list(stray_runs(cluster, plans)), lambda stray: delete_run(ctx, *stray))
    untouched = {plan.rollout.name for plan in plans if not plan.is_leaving}
    untouched -= {each.plan.rollout.name for each in reports}
    unmarked = await _mark_nodes(ctx, node_marks(cluster, plans, datetime.now(UTC), untouched))
    await _remove_finalizers(
        ctx, cluster, plans, {name for mark in unmarked for name in mark.releases}, operations
    )

    behind = {mark.edit.name for mark in unmarked}
    served = {each.plan.rollout.name for each in reports} - gated
    due = [_due(plan, behind, operations, is_served=plan.rollout.name in served) for plan in plans]
    states = map(_summary, reports)
    return Survey(
        [each for each in due if each.nodes],
        "; ".join(states) or "no Skyhook or NodeWright",
        len(cluster.nodes),
        unfinished=bool(unmarked),
        has_deferred=look.in_burst and any(each.can_wait for each in reports),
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


async def _report(ctx: Context, plan: Plan, upkeep: Upkeep, look: Look) -> Report:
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
    if not (look.in_burst and found.can_wait):
        await write_status(ctx, rollout, found.status)
    for fault in found.faults:
        await ctx.fault(rollout.obj, fault.type, fault.message)
    old, new = rollout.status.get("status"), found.status["status"]
    if old and old != new:
        await ctx.kube.post_event(
            rollout.obj, "State", f"{rollout.form.name} transitioned [{old}] -> [{new}]"
        )
    for compartment, batch in plan.batches if rollout.spec.deployment_policy else ():
        if len(batch.picked) > compartment.ceiling:
            note = (
                f"Compartment {compartment.name} starts {len(batch.picked)} nodes "
                f"at once, over its ceiling of {compartment.ceiling}. A budget does not cap a strategy."
            )
            await ctx.kube.post_event(rollout.obj, "BatchExceedsCeiling", note, warning=True)
    return found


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
    ctx: Context, cluster: Cluster, plans: list[Plan], unreleased: set[str], operations: Operations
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


def _due(plan: Plan, unmarked: set[str], operations: Operations, *, is_served: bool) -> Due:
    rollout = plan.rollout
    nodes = [*(_nodes_with_work(plan, unmarked) if is_served else ()), *_failed_members(plan, operations)]
    return Due(rollout.form.name, rollout.name, rollout.uid, rollout.generation, list(dict.fromkeys(nodes)))


def _failed_members(plan: Plan, operations: Operations) -> list[str]:
    """These stay wanted through a pause or an error, until a retry or an edit to the spec.

    The key forgets a failed operation that is not wanted, and would then start an aborted node again.
    """
    rollout = plan.rollout
    if plan.is_leaving or not rollout.is_observed:
        return []
    return [
        name
        for name in rollout.members
        if f"{rollout.name}/{name}" in operations.failed
        and (plan.is_invalid or (name in plan.nodes and not plan.nodes[name].is_ignored))
    ]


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


def _summary(found: Report) -> str:
    return f"{found.plan.rollout.name}: {found.status['status']}, {found.status.get('completeNodes', '0/0')}"
