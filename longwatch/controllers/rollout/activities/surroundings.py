"""What an operation reads beyond its node, and only if the node has a pod or a volume that calls for it."""

import asyncio
from dataclasses import replace

from longwatch import Context
from longwatch.controllers.eviction import is_drained
from longwatch.controllers.rollout.rules.node import drain, placement, runs
from longwatch.controllers.rollout.rules.node.decision import NodeView, attached_volumes
from longwatch.controllers.rollout.rules.node.placement import Placement
from longwatch.controllers.rollout.rules.node.records import holder_of
from longwatch.controllers.rollout.rules.spec.kinds import name_of
from longwatch.kube import NODE, POD, POD_DISRUPTION_BUDGET, Json, Kind, is_condition_true, key_of

CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
VOLUME = Kind("v1", "PersistentVolume", "persistentvolumes", namespaced=False)
VOLUME_ATTACHMENT = Kind("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments", namespaced=False)
# The pods of this many nodes are read to find room for one of Longwatch's.
_MOST_PLACES = 10


async def with_placement(ctx: Context, view: NodeView) -> NodeView:
    if not holder_of(view.node):
        return view
    stay, move, wait = set(), set(), {}
    for pod in (each for each in view.pods if is_drained(each) and not runs.is_stage_pod(each, None)):
        if placement.is_own(pod) and not await _has_another_place(ctx, pod):
            stay.add(key_of(pod))
        elif placement.tolerates_cordon(pod) and is_condition_true(pod, "Ready"):
            for budget, hosts in await _budgets_that_need(ctx, pod):
                move.add(key_of(pod))
                if why := placement.why_it_waits(pod, budget, hosts):
                    wait[key_of(pod)] = why
    return replace(view, placement=Placement(frozenset(stay), frozenset(move), wait))


async def with_volumes(ctx: Context, view: NodeView) -> NodeView:
    if not attached_volumes(view.node):
        return view
    attachments = [each["spec"] for each in await ctx.kube.list(VOLUME_ATTACHMENT)]
    own = (each["source"] for each in attachments if each["nodeName"] == name_of(view.node))
    attached = {name for source in own if (name := source.get("persistentVolumeName"))}
    used = await asyncio.gather(*(_volume_names(ctx, pod) for pod in view.pods if not runs.has_ended(pod)))
    return replace(view, volumes=sorted(attached.difference(*used)))


async def _volume_names(ctx: Context, pod: Json) -> list[str]:
    namespace = pod["metadata"]["namespace"]
    claims = await asyncio.gather(*(ctx.kube.get(CLAIM, name, namespace) for name in drain.claims_of(pod)))
    return [name for claim in claims if claim and (name := claim["spec"].get("volumeName"))]


async def _has_another_place(ctx: Context, pod: Json) -> bool:
    volumes = await asyncio.gather(*(ctx.kube.get(VOLUME, name) for name in await _volume_names(ctx, pod)))
    nodes = await ctx.kube.list(NODE, labels=pod["spec"].get("nodeSelector"))
    for node in placement.other_places(pod, nodes, [each for each in volumes if each])[:_MOST_PLACES]:
        pods = await ctx.kube.list(POD, fields={"spec.nodeName": name_of(node)})
        if placement.has_room(node, [pod, *(each for each in pods if not runs.has_ended(each))]):
            return True
    return False


async def _budgets_that_need(ctx: Context, pod: Json) -> list[tuple[Json, list[Json]]]:
    """The budgets that cannot spare the pod, each with the node of every other ready pod that it covers."""
    namespace, found = pod["metadata"]["namespace"], []
    for budget in await ctx.kube.list(POD_DISRUPTION_BUDGET, namespace):
        if placement.covers(budget, pod):
            names = placement.other_hosts(pod, budget, await ctx.kube.list(POD, namespace))
            hosts = [each for each in await asyncio.gather(*(ctx.kube.get(NODE, n) for n in names)) if each]
            if not placement.can_spare(pod, budget, hosts):
                found.append((budget, hosts))
    return found
