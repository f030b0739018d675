"""What the pass reads only when it is about to pick nodes: gates, and the pods that bear on the choice."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace

from longwatch import Context
from longwatch.controllers.rollout.activities.health import closed_gates
from longwatch.controllers.rollout.activities.reads import namespace_of
from longwatch.controllers.rollout.rules.fleet.node_updates import unowned_reboots
from longwatch.controllers.rollout.rules.fleet.plan import Cluster, Plan
from longwatch.controllers.rollout.rules.node import manifests, package_state
from longwatch.controllers.rollout.rules.node.gates import STAGE_REFUSED, Reason
from longwatch.controllers.rollout.rules.spec.kinds import OWN_POD
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.kube import POD, AlreadyExists, ApiError, Json, Kube, Selector, key_of

_ACTIVE = "status.phase!=Succeeded,status.phase!=Failed"


async def with_gates_and_pods(
    ctx: Context, cluster: Cluster, plans: list[Plan], replan: Callable[[Cluster], list[Plan]]
) -> tuple[Cluster, list[Plan]]:
    """Plan again until no object picks a node without its gates and its pods having been read.

    A gate that stops one object can leave room for another.
    """
    if unowned_reboots(cluster, plans):
        cluster = replace(cluster, pods=await ctx.kube.list(POD, namespace_of(ctx), fields=_ACTIVE))
    read: set[str] = set()
    while due := [plan for plan in plans if (plan.picked or plan.gate) and plan.rollout.name not in read]:
        read |= {plan.rollout.name for plan in due}
        found = await asyncio.gather(*(_closed_gate(ctx, cluster, plan) for plan in due))
        closed = {plan.rollout.name: gate for plan, gate in zip(due, found, strict=True) if gate}
        pods = {
            key_of(pod): pod for pod in (*cluster.pods, *await read_pods(ctx.kube, [p.rollout for p in due]))
        }
        cluster = replace(cluster, pods=list(pods.values()), closed_gates={**cluster.closed_gates, **closed})
        plans = replan(cluster) if closed or pods else plans
    return cluster, plans


async def read_pods(kube: Kube, rollouts: Sequence[Rollout]) -> list[Json]:
    """Longwatch's own pods and the protected ones. An object with no budget needs all pods."""
    draining = [
        rollout
        for rollout in rollouts
        if any(each.interrupt or each.config_interrupts for each in rollout.packages.values())
    ]
    if not all(rollout.spec.has_budget for rollout in draining):
        return await kube.list(POD, fields=_ACTIVE)
    selectors = [each.spec.pod_non_interrupt_labels for each in draining if not each.problem]
    selectors = [each for each in selectors if any(each.values())]
    selectors += [{"matchLabels": {OWN_POD: "true"}}] if draining else []
    listed = await asyncio.gather(
        *(kube.list(POD, labels=Selector.parse(s), fields=_ACTIVE) for s in selectors)
    )
    return list({key_of(pod): pod for pods in listed for pod in pods}.values())


async def _closed_gate(ctx: Context, cluster: Cluster, plan: Plan) -> Reason | None:
    if not plan.picked:
        return None
    closed = await closed_gates(ctx.kube, cluster.settings, plan.rollout.options)
    return closed[0] if closed else await _refusal_of_a_stage(ctx, cluster, plan, plan.picked[0])


async def _refusal_of_a_stage(ctx: Context, cluster: Cluster, plan: Plan, node: str) -> Reason | None:
    """Ask the API server whether it would admit the node's pods, before anything is cordoned."""
    rollout = plan.rollout
    for name, stage in plan.nodes[node].stages.items():
        stage = "apply" if stage in package_state.INTERRUPTS else stage
        launch = manifests.Launch(
            rollout, cluster.settings, node, rollout.packages[name], stage, rollout.generation
        )
        try:
            await ctx.kube.create(POD, manifests.trial_pod(launch), dry_run=True)
        except AlreadyExists:
            continue
        except ApiError as error:
            return Reason(STAGE_REFUSED, f"the API server to admit the pods of {name}: {error.message}")
    return None
