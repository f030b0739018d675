"""The surge controller's reads and writes."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace

from longwatch import Context
from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    REPLICA_SET,
    Forbidden,
    Invalid,
    InvalidName,
    Json,
    KindMissing,
    by_name,
    is_terminating,
)
from longwatch.rules import surge_objects as objects
from longwatch.rules.eviction import EVICTION_AUTOSCALER
from longwatch.rules.surge import Clocks, SurgePlan, decide, is_enabled
from longwatch.rules.surge_marks import HOLDER, SCALED_OBJECT, Change, holder
from longwatch.rules.surge_objects import SurgeSettings, World
from longwatch.rules.surge_sizing import Obstacle

_KINDS = {
    kind.name: kind for kind in (EVICTION_AUTOSCALER, DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER, SCALED_OBJECT)
}


async def plan_surge(ctx: Context, clocks: Clocks) -> SurgePlan:
    world = await _read(ctx)
    plan = decide(world, ctx.settings(SurgeSettings), clocks, time.time())
    if plan.fault and (about := world.autoscaler or world.budget):
        await ctx.fault(about, plan.fault, plan.message)
    return plan


async def apply_surge(ctx: Context, plan: SurgePlan) -> SurgePlan:
    """Write in order, and stop at the first failure: each write relies on those before it."""
    versions: dict[str | None, str | None] = {}
    for change in plan.changes:
        # A second write to an object follows on from our own first.
        version = versions.get(change.uid, change.resource_version)
        try:
            written = await _write(ctx, replace(change, resource_version=version))
            versions[change.uid] = written.get("metadata", {}).get("resourceVersion")
        except (Forbidden, Invalid) as error:
            if change.part != "begin":
                raise
            await _report(ctx, Obstacle("SurgeForbidden", str(error)))
            # Asking again would not help, but a surge in force still needs its timer.
            return replace(plan, message=str(error), again=plan.again if plan.surged else None)
    return plan


async def scale_back(ctx: Context, clocks: Clocks) -> SurgePlan:
    return await apply_surge(ctx, await plan_surge(ctx, clocks))


async def _write(ctx: Context, change: Change) -> Json:
    kind, uid, version = _KINDS[change.kind], change.uid, change.resource_version
    if change.verb == "create":
        return await ctx.kube.create(kind, change.body)
    if change.verb == "delete":
        await ctx.kube.delete(kind, change.name, ctx.namespace, uid=uid, resource_version=version)
        return {}
    written = await ctx.kube.patch(
        kind,
        change.name,
        ctx.namespace,
        change.body,
        subresource=change.subresource,
        uid=uid,
        resource_version=version,
    )
    if change.event_reason:
        note = f"{change.event_note} for the budget {ctx.name}"
        await ctx.kube.post_event(written, change.event_reason, note)
    return written


async def _report(ctx: Context, obstacle: Obstacle) -> None:
    if autoscaler := await ctx.kube.get(EVICTION_AUTOSCALER, ctx.name, ctx.namespace):
        await ctx.fault(autoscaler, obstacle.reason, obstacle.message)
        for change in objects.set_status(autoscaler, time.time(), obstacle):
            await _write(ctx, change)


async def _read(ctx: Context) -> World:
    kube, namespace = ctx.kube, ctx.namespace
    assert namespace
    home, budget, autoscaler, raised = await asyncio.gather(
        kube.get(NAMESPACE, namespace, metadata_only=True),
        kube.get(POD_DISRUPTION_BUDGET, ctx.name, namespace),
        kube.get(EVICTION_AUTOSCALER, ctx.name, namespace),
        kube.list(DEPLOYMENT, namespace, labels=HOLDER + holder(ctx.name)),
    )
    if budget and is_terminating(budget):
        budget = None
    world = World(ctx.name, home, budget, autoscaler, by_name(raised))
    target = objects.target_of(autoscaler)
    if target and target not in world.deployments:
        with suppress(InvalidName):  # No Deployment can have such a name.
            if found := await kube.get(DEPLOYMENT, target, namespace):
                world = replace(world, deployments={**world.deployments, target: found})
    active = bool(budget and (autoscaler or _opts_in(ctx, home)))
    unresolved = active and not world.knows_target()
    if unresolved:
        world = await _with_owners(ctx, await _with_pods(ctx, world))
    # After the Deployments: an autoscaler is marked before its Deployment is, and cleared after it.
    scalers = await asyncio.gather(_scaled_objects(ctx), kube.list(HORIZONTAL_POD_AUTOSCALER, namespace))
    world = replace(world, scalers=[*scalers[0], *scalers[1]])
    # A rollout wakes the key again and again, so its pods are listed only when they could matter.
    if budget and active and (world.mid_drain() or objects.is_blocked(budget)):
        nodes = await kube.list(NODE, fields="spec.unschedulable=true", metadata_only=True)
        world = replace(world, cordoned=frozenset(by_name(nodes)))
        if not unresolved and (nodes or world.mid_drain()):
            world = await _with_pods(ctx, world)
            if not world.knows_target():  # The displaced pods are another Deployment's.
                world = await _with_owners(ctx, world)
    return world


async def _with_pods(ctx: Context, world: World) -> World:
    return replace(
        world, pods=await ctx.kube.list(POD, ctx.namespace, labels=objects.selector_of(world.budget))
    )


async def _with_owners(ctx: Context, world: World) -> World:
    kube, namespace = ctx.kube, ctx.namespace
    deployments, replica_sets = await asyncio.gather(
        kube.list(DEPLOYMENT, namespace), kube.list(REPLICA_SET, namespace, metadata_only=True)
    )
    in_use = {objects.replica_set_of(pod) for pod in world.pods}
    owners = {
        objects.owner_of(each, "Deployment") for name, each in by_name(replica_sets).items() if name in in_use
    }
    # Those already read stay as they were, so that none is newer than its autoscaler.
    named = {**by_name(deployments), **world.deployments}
    return replace(world, deployments=named, owners=frozenset(name for name in named if name in owners))


async def _scaled_objects(ctx: Context) -> list[Json]:
    try:
        return await ctx.kube.list(SCALED_OBJECT, ctx.namespace)
    except KindMissing:
        return []


def _opts_in(ctx: Context, namespace: Json | None) -> bool:
    try:
        return bool(is_enabled(namespace, ctx.settings(SurgeSettings)))
    except ValueError:
        return False  # The plan reports it.
