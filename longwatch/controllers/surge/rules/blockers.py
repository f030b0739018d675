"""Finds what blocks a drain in a way that more replicas cannot fix."""

from longwatch.controllers.surge.rules import objects
from longwatch.controllers.surge.rules.plan import Obstacle, describe
from longwatch.controllers.surge.rules.world import World, pods_of
from longwatch.kube import Json, find_condition, is_condition_true, labels_of


def naming(pods: list[Json], obstacle: Obstacle) -> Obstacle:
    """The obstacle, with a message that begins by naming a pod that cannot be evicted."""
    if not pods:
        return obstacle
    first = f"pod {pods[0]['metadata']['name']} on node {pods[0]['spec']['nodeName']}"
    more = f" and {len(pods) - 1} more" if len(pods) > 1 else ""
    return Obstacle(obstacle.reason, f"{first}{more} cannot be evicted: {obstacle.message}")


def in_the_budget(world: World) -> Obstacle | None:
    """What is wrong with the budget itself, if a displaced pod is waiting on it."""
    assert world.budget
    guarded = [pod for pod in world.displaced if not objects.is_pending(pod)]
    for other in world.other_budgets:
        selector = objects.selector_of(other)
        if shared := [pod for pod in guarded if selector.matches(labels_of(pod))]:
            message = (
                f"both the budgets {world.name} and {other['metadata']['name']} select it, and Kubernetes "
                "evicts no pod that has two; delete one or narrow its selector"
            )
            return naming(shared, Obstacle("OverlappingBudgets", message))
    if not world.blocked:
        return None
    if failure := objects.sync_failure(world.budget):
        message = f"Kubernetes cannot work out the budget's status: {failure:.300}"
        return naming(world.blocked, Obstacle("BudgetSyncFailed", message))
    if cause := _allows_nothing(world.budget["spec"]):
        message = f"{cause} allows no eviction at any number of replicas"
        return naming(world.blocked, Obstacle("BudgetAllowsNoDisruption", message))
    return None


def _allows_nothing(spec: Json) -> str | None:
    least, most = spec.get("minAvailable"), spec.get("maxUnavailable")
    if least is None and most is None:
        return "a budget with neither minAvailable nor maxUnavailable"
    if most in (0, "0%"):
        return f"the budget's maxUnavailable: {most}"
    return "the budget's minAvailable: 100%" if least == "100%" else None


def is_rolling_out(world: World, deployment: Json) -> bool:
    """Whether a change of the replicas would be spread over several ReplicaSets.

    Kubernetes may then give a new replica to a broken ReplicaSet, and take it back from the healthy one.
    """
    if deployment["spec"].get("paused"):  # It has a second ReplicaSet only if it was paused half-way.
        return len({objects.replica_set_of(pod) for pod in pods_of(deployment, world.live)} - {None}) > 1
    status = deployment.get("status") or {}
    return bool(status.get("updatedReplicas", 0) < status.get("replicas", 0))


def rollout_failed(deployment: Json) -> bool:
    return _condition(deployment, "Progressing").get("reason") == "ProgressDeadlineExceeded"


def pods_cannot_start(world: World, deployment: Json) -> Obstacle | None:
    """Why a pod that the budget is waiting for cannot be scheduled or created, as Kubernetes reports it."""
    for pod in world.live:
        scheduled = _condition(pod, "PodScheduled")
        if scheduled.get("reason") == "Unschedulable" and not pod["spec"].get("nodeName"):
            message = f"the budget needs pod {pod['metadata']['name']}, which cannot be scheduled"
            return Obstacle("PodUnschedulable", f"{message}: {scheduled.get('message', ''):.300}")
    if is_condition_true(deployment, "ReplicaFailure"):
        cause = _condition(deployment, "ReplicaFailure").get("message", "")
        return Obstacle("PodsNotCreated", f"{describe(deployment)} cannot create its pods: {cause:.300}")
    return None


def first_unready(world: World) -> str:
    """The end of a message about a wait for pods."""
    for pod in world.live:
        if not is_condition_true(pod, "Ready"):
            return f"pod {pod['metadata']['name']} is not ready"
    return "some pods are missing"


def _condition(obj: Json, type: str) -> Json:
    return find_condition((obj.get("status") or {}).get("conditions"), type) or {}
