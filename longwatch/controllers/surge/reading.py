"""Reads what a pass of the surge controller needs, and leaves out what cannot affect it."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from longwatch import Context
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge.rules import budgets, objects
from longwatch.controllers.surge.rules.marks import HOLDER, holder
from longwatch.controllers.surge.rules.scalers import SCALED_OBJECT
from longwatch.controllers.surge.rules.settings import SurgeSettings, creates_budgets, opts_in
from longwatch.controllers.surge.rules.world import World
from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    REPLICA_SET,
    InvalidName,
    Json,
    Kind,
    KindMissing,
    Kube,
    by_name,
    is_terminating,
)

# If the pods are on more nodes than this, one list of all nodes replaces a request for each.
_NODES_READ_BY_NAME = 50


async def read_world(ctx: Context) -> World:
    kube, namespace, settings = ctx.kube, ctx.namespace, ctx.settings(SurgeSettings)
    home, budget, autoscaler, raised = await asyncio.gather(
        kube.get(NAMESPACE, namespace or "", metadata_only=True),
        kube.get(POD_DISRUPTION_BUDGET, ctx.name, namespace),
        kube.get(EVICTION_AUTOSCALER, ctx.name, namespace),
        kube.list(DEPLOYMENT, namespace, labels=HOLDER + holder(ctx.name)),
    )
    if budget and is_terminating(budget):
        budget = None
    world = World(ctx.name, settings, home, budget, autoscaler, by_name(raised))
    world = await _for_upkeep(ctx, await _with_deployment(ctx, world, objects.target_of(autoscaler)))
    active = bool(budget and (autoscaler or opts_in(home, settings)))
    unresolved = active and not world.knows_target()
    if unresolved:
        world = await _with_owners(ctx, await _with_pods(ctx, world))
    # These are read after the Deployments, because a surge marks the autoscaler first and clears it last.
    scalers = await asyncio.gather(
        list_if_served(kube, SCALED_OBJECT, namespace), kube.list(HORIZONTAL_POD_AUTOSCALER, namespace)
    )
    world = replace(world, scalers=[*scalers[0], *scalers[1]])
    if not budget or not active:
        return world
    # A rollout wakes the key again and again, so pods and nodes are read only if a drain could be blocked.
    if not world.mid_drain() and objects.allows_disruption(budget):
        world = await _with_budgets(ctx, world)
        if not any(objects.may_overlap(budget, other) for other in world.other_budgets):
            return world
    world = await _with_nodes(ctx, world if unresolved else await _with_pods(ctx, world))
    if not unresolved and not world.knows_target():  # Some displaced pods are another workload's.
        world = await _with_owners(ctx, world)
    return await _with_budgets(ctx, world) if world.displaced else world


async def _for_upkeep(ctx: Context, world: World) -> World:
    """Add what it takes to keep up a generated budget, or to create one."""
    if world.budget and budgets.is_ours(world.budget):
        world = await _with_deployment(ctx, world, budgets.deployment_of(world.budget))
        if world.settings.surge_create_budgets:
            world = await _with_budgets(ctx, world)
    if creates_budgets(world.namespace, world.settings):
        world = await _with_deployment(ctx, world, world.name)
        if budgets.lacks_budget(world):
            world = await _with_budgets(ctx, world)
        if budgets.lacks_budget(world):
            world = _and_deployments(world, await ctx.kube.list(DEPLOYMENT, ctx.namespace))
    return world


async def _with_deployment(ctx: Context, world: World, name: str | None) -> World:
    if name and name not in world.deployments:
        with suppress(InvalidName):  # No Deployment can have such a name.
            if found := await ctx.kube.get(DEPLOYMENT, name, ctx.namespace):
                return _and_deployments(world, [found])
    return world


def _and_deployments(world: World, deployments: list[Json]) -> World:
    """Those already read stay as they were, so that none is newer than its autoscaler."""
    return replace(world, deployments={**by_name(deployments), **world.deployments})


async def _with_budgets(ctx: Context, world: World) -> World:
    if world.budgets is not None:
        return world
    return replace(world, budgets=await ctx.kube.list(POD_DISRUPTION_BUDGET, ctx.namespace))


async def _with_pods(ctx: Context, world: World) -> World:
    selector = objects.selector_of(world.budget)
    return replace(world, pods=await ctx.kube.list(POD, ctx.namespace, labels=selector))


async def _with_nodes(ctx: Context, world: World) -> World:
    """The API server cannot select nodes by taint, so this reads the nodes that the pods are on."""
    names = {pod["spec"].get("nodeName") for pod in world.live} - {None}
    if len(names) > _NODES_READ_BY_NAME:
        return replace(world, nodes=by_name(await ctx.kube.list(NODE)))
    found = await asyncio.gather(*(ctx.kube.get(NODE, name) for name in names))
    return replace(world, nodes=by_name(filter(None, found)))


async def _with_owners(ctx: Context, world: World) -> World:
    kube, namespace = ctx.kube, ctx.namespace
    deployments, replica_sets = await asyncio.gather(
        kube.list(DEPLOYMENT, namespace), kube.list(REPLICA_SET, namespace, metadata_only=True)
    )
    in_use = {objects.replica_set_of(pod) for pod in world.pods}
    owners = {
        objects.owner_of(each, "Deployment") for name, each in by_name(replica_sets).items() if name in in_use
    }
    world = _and_deployments(world, deployments)
    return replace(world, owners=frozenset(name for name in world.deployments if name in owners))


async def list_if_served(kube: Kube, kind: Kind, namespace: str | None = None) -> list[Json]:
    try:
        return await kube.list(kind, namespace)
    except KindMissing:
        return []
