"""The surge controller's steps: one that plans, and two that make the planned writes."""

import time
from dataclasses import replace

from longwatch import Context
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge import metrics
from longwatch.controllers.surge.reading import read_world
from longwatch.controllers.surge.rules import objects, ownership
from longwatch.controllers.surge.rules.decisions import decide
from longwatch.controllers.surge.rules.marks import HAND_BACK, is_marked
from longwatch.controllers.surge.rules.plan import Change, Clocks, Obstacle, SurgePlan
from longwatch.controllers.surge.rules.scalers import SCALED_OBJECT
from longwatch.controllers.surge.rules.settings import SurgeSettings
from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    POD_DISRUPTION_BUDGET,
    Conflict,
    Forbidden,
    Invalid,
    Json,
    Kube,
)

_KINDS = {
    kind.name: kind
    for kind in (
        EVICTION_AUTOSCALER,
        DEPLOYMENT,
        HORIZONTAL_POD_AUTOSCALER,
        SCALED_OBJECT,
        POD_DISRUPTION_BUDGET,
    )
}
# No watched object changes when a right is granted, so a refused write is tried again on a timer.
_RETRY_REFUSED_WITHIN = 30.0
_HAND_BACK_ATTEMPTS = 8


async def plan_surge(ctx: Context, clocks: Clocks) -> SurgePlan:
    world = await read_world(ctx)
    plan = decide(world, clocks, time.time())
    if plan.fault and (about := world.autoscaler or world.budget):
        await ctx.fault(about, plan.fault, plan.message)
    for notice in plan.notices:
        await ctx.fault(notice.about, notice.reason, notice.message)
    return plan


async def apply_surge(ctx: Context, plan: SurgePlan) -> SurgePlan:
    """Make the writes in order, and stop at the first failure, because each relies on those before it.

    The exceptions are a refused write to the budget and a refused hand-back. They are reported, and must
    not keep a surge from beginning or a finalizer from being removed.
    """
    written: dict[str | None, Json] = {}
    budget_refused = False
    for change in plan.changes:
        if change.needs_budget_write and budget_refused:
            continue
        try:
            last = written.get(change.uid) if change.uid else None
            written[change.uid] = await write(ctx.kube, ctx.namespace, change, last, budget=ctx.name)
        except (Forbidden, Invalid) as error:
            if change.part == "begin":
                await _degrade(ctx, Obstacle("SurgeForbidden", str(error)), plan.clocks)
                clocks = plan.clocks if plan.surged else replace(plan.clocks, surged_at=None)
                plan = replace(_to_be_retried(ctx, plan), message=str(error), clocks=clocks)
                break
            if change.kind != POD_DISRUPTION_BUDGET.name and change.verb != HAND_BACK:
                raise
            await ctx.fault(_identity(ctx, change), "WriteForbidden", str(error))
            plan, budget_refused = _to_be_retried(ctx, plan), budget_refused or change.verb != HAND_BACK
        else:
            if not ctx.dry_run:
                metrics.count(change, plan.clocks)
    return _with_blocked_pods_counted(ctx, plan)


async def scale_back(ctx: Context, clocks: Clocks) -> SurgePlan:
    """Plan again and then write, because what a write takes away may be needed again by now."""
    return await apply_surge(ctx, await plan_surge(ctx, clocks))


async def write(
    kube: Kube, namespace: str | None, change: Change, last: Json | None = None, *, budget: str = ""
) -> Json:
    """Make one write. `last` is the result of this step's previous write to the same object."""
    kind, uid = _KINDS[change.kind], change.uid
    version = last["metadata"]["resourceVersion"] if last else change.resource_version
    if change.verb == "create":
        return await kube.create(kind, change.body)
    if change.verb == "delete":
        await kube.delete(kind, change.name, namespace, uid=uid, resource_version=version)
        return {}
    if change.verb == HAND_BACK:
        return await _hand_back(kube, namespace, change, last)
    written = await kube.patch(
        kind,
        change.name,
        namespace,
        change.body,
        subresource=change.subresource,
        uid=uid,
        resource_version=version,
    )
    if change.event_reason:
        whose = f" for the budget {budget}" if budget and kind != POD_DISRUPTION_BUDGET else ""
        await kube.post_event(written, change.event_reason, change.event_note + whose)
    return written


async def _hand_back(kube: Kube, namespace: str | None, change: Change, obj: Json | None) -> Json:
    """Return the count to its owners, starting from the object as it is now.

    The patch replaces all of managedFields. Conflicts are normal here, because the scale-back has just made
    other controllers update the object's status.
    """
    kind, attempts = _KINDS[change.kind], 0
    while True:
        obj = obj or await kube.get(kind, change.name, namespace)
        if not obj or obj["metadata"]["uid"] != change.uid or is_marked(obj):
            return {}
        if not (patch := ownership.hand_back(obj)):
            return obj
        try:
            version = obj["metadata"]["resourceVersion"]
            return await kube.patch(kind, change.name, namespace, patch, resource_version=version)
        except Conflict:
            obj, attempts = None, attempts + 1
            if attempts == _HAND_BACK_ATTEMPTS:
                raise


async def _degrade(ctx: Context, obstacle: Obstacle, clocks: Clocks) -> None:
    if autoscaler := await ctx.kube.get(EVICTION_AUTOSCALER, ctx.name, ctx.namespace):
        await ctx.fault(autoscaler, obstacle.reason, obstacle.message)
        for change in objects.set_status(autoscaler, time.time(), obstacle):
            await write(ctx.kube, ctx.namespace, change)
            metrics.count(change, clocks)


def _to_be_retried(ctx: Context, plan: SurgePlan) -> SurgePlan:
    delay = min(ctx.settings(SurgeSettings).cooldown.total_seconds(), _RETRY_REFUSED_WITHIN)
    return replace(plan, again=min(plan.again or delay, delay), gone=False)


def _with_blocked_pods_counted(ctx: Context, plan: SurgePlan) -> SurgePlan:
    """Count the pods that have become blocked. Their number is in the status that was just written."""
    new = plan.blocked_pods - plan.clocks.blocked_pods
    if new <= 0 or ctx.dry_run:
        return plan
    metrics.BLOCKED_EVICTIONS.inc(new)
    return replace(plan, clocks=replace(plan.clocks, blocked_pods=plan.blocked_pods))


def _identity(ctx: Context, change: Change) -> Json:
    metadata = {"name": change.name, "namespace": ctx.namespace, "uid": change.uid}
    return {"apiVersion": _KINDS[change.kind].api_version, "kind": change.kind, "metadata": metadata}
