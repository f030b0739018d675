"""Keeps a surge from harming the other workloads under the same budget.

A budget counts all its pods together, so the evictions that a surge of one Deployment allows can be spent on
any of them. A surge is safe while that cannot leave another workload without a ready pod.
"""

from longwatch.controllers.eviction import is_drained
from longwatch.controllers.surge.rules.plan import Obstacle, describe
from longwatch.controllers.surge.rules.scalers import floor
from longwatch.controllers.surge.rules.sizing import needs
from longwatch.controllers.surge.rules.world import World, pods_of, workload_of
from longwatch.kube import Json

_ADVICE = "give each workload a budget of its own"


def endangered(world: World, deployment: Json, count: int) -> Obstacle | None:
    """The obstacle, if at this count the budget would let all the pods of another workload go at once.

    Where those pods run does not matter, because a second drain can evict them faster than a surge is undone.
    """
    assert world.budget
    others = world.other_pods(deployment)
    # A rollout runs more pods than the count, and the budget counts them too.
    total = max(count + others, len(world.live))
    allowed = total - needs(world.budget, total)
    for name, pods in world.other_workloads(deployment).items():
        # Unready pods count like ready ones, since they can become ready before the next pass.
        if len(pods) <= allowed and all(map(is_drained, pods)):
            return Obstacle(
                "SharedBudget",
                f"the budget also covers {name}, which a surge of {describe(deployment)} would let a "
                f"drain leave with no ready pod; {_ADVICE}",
            )
    return None


def short_of_pods(world: World, deployment: Json, start: int) -> Obstacle | None:
    """The obstacle, if a shared budget lacks pods, as it does while a StatefulSet replaces one.

    Replicas that made up for them would allow more evictions than were judged safe, once they are back.
    """
    assert world.budget
    if len(pods_of(deployment, world.pods)) == len(world.pods):
        return None
    if isinstance(least := world.budget["spec"].get("minAvailable"), int):
        expected = least - start
    else:
        # For any other budget, Kubernetes adds up the replicas of the workloads.
        expected = (world.budget.get("status") or {}).get("expectedPods", 0) - floor(deployment)
    missing = expected - world.other_pods(deployment)
    if missing <= 0:
        return None
    return Obstacle(
        "SharedBudget",
        f"the budget lacks {missing} of the pods that it expects, and a surge of {describe(deployment)} "
        f"in their place could endanger another workload when they return; wait for them, or {_ADVICE}",
    )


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
