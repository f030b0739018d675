"""Keeps a surge from harming the other workloads under the same budget.

A budget counts all its pods together, so the evictions that a surge of one Deployment allows can be spent on
any of them. A surge is safe while that cannot leave another workload without a ready pod.
"""

from longwatch.controllers.eviction import is_drained
from longwatch.controllers.surge.rules.plan import Obstacle, describe
from longwatch.controllers.surge.rules.sizing import needs
from longwatch.controllers.surge.rules.world import World, pods_of, workload_of
from longwatch.kube import Json, is_condition_true

_ADVICE = "give each workload a budget of its own"


def at_risk(world: World, deployment: Json, count: int) -> dict[str, list[Json]]:
    """The ready pods of each other workload that the budget would let go all at once, at this count."""
    assert world.budget
    total = count + world.other_pods(deployment)
    allowed = total - needs(world.budget, total)
    risks = {}
    for name, pods in world.other_workloads(deployment).items():
        ready = [pod for pod in pods if is_condition_true(pod, "Ready")]
        # An unready pod uses up one of the allowed disruptions, so it counts here as an evicted one does.
        if ready and len(pods) <= allowed and all(map(is_drained, ready)):
            risks[name] = ready
    return risks


def endangered(world: World, deployment: Json, count: int) -> Obstacle | None:
    """The obstacle, if a workload at risk has all its ready pods on nodes that are being drained."""
    for name, ready in at_risk(world, deployment, count).items():
        if all(map(world.is_displaced, ready)):
            return Obstacle(
                "SharedBudget",
                f"the budget also covers {name}, which a surge of {describe(deployment)} would let the "
                f"drain leave with no ready pod; {_ADVICE}",
            )
    return None


def not_the_targets(world: World, deployment: Json) -> Obstacle | None:
    """The obstacle, if none of the blocked pods is one that the Deployment's new replicas would replace."""
    if pods_of(deployment, world.blocked):
        return None
    owner = workload_of(world.blocked[0]) or "no workload"
    return Obstacle(
        "SharedBudget",
        f"it belongs to {owner}, which a surge of {describe(deployment)} cannot replace; {_ADVICE}",
    )


def replicas_to_add(world: World, deployment: Json) -> int:
    """One for each blocked pod. If some are other workloads', the drain gets one eviction at a time."""
    only_its_own = len(pods_of(deployment, world.blocked)) == len(world.blocked)
    return len(world.blocked) if only_its_own else 1
