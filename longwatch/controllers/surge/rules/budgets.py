"""Creates budgets for Deployments, and keeps up those that we or Azure's controller generated.

A generated budget has its Deployment's name, so one key serves both. Its count always follows the
Deployment, because a frozen one would block drains after a scale-down. Creating and deleting budgets take
`--surge-create-budgets`.
"""

from dataclasses import replace

from longwatch.controllers.eviction import EVICTION_AUTOSCALER, read_switch
from longwatch.controllers.surge.rules import objects
from longwatch.controllers.surge.rules.marks import Workload
from longwatch.controllers.surge.rules.pins import is_pinned
from longwatch.controllers.surge.rules.plan import Change, Obstacle, SurgePlan, change_to, describe, notice_on
from longwatch.controllers.surge.rules.scalers import floor, maximum
from longwatch.controllers.surge.rules.settings import creates_budgets
from longwatch.controllers.surge.rules.sizing import allowance
from longwatch.controllers.surge.rules.world import World
from longwatch.kube import POD_DISRUPTION_BUDGET, Json, annotations_of, is_terminating, owner_reference

CREATE = "eviction-autoscaler.azure.com/pdb-create"
BUDGET_CREATED, BUDGET_UPDATED, BUDGET_DELETED = "created", "updated", "deleted"


def is_ours(budget: Json | None) -> bool:
    """Whether the budget is ours to keep up. A user takes it over by removing this annotation."""
    return budget is not None and annotations_of(budget).get("ownedBy") == EVICTION_AUTOSCALER.name


def deployment_of(budget: Json) -> str:
    """The name of the Deployment that a budget of ours follows."""
    return objects.owner_of(budget, "Deployment") or str(budget["metadata"]["name"])


def asks_for_budget(deployment: Json) -> bool | None:
    """What its annotation says, or else whether it allows no unavailable pod. None for a malformed one."""
    try:
        annotated = read_switch(deployment, CREATE)
    except ValueError:
        return None
    strategy = deployment.get("spec", {}).get("strategy") or {}
    unavailable = (strategy.get("rollingUpdate") or {}).get("maxUnavailable")
    implied = strategy.get("type") == "Recreate" or unavailable in (0, "0", "0%")
    return implied if annotated is None else annotated


def lacks_budget(world: World) -> bool:
    """Whether the Deployment of the key's name should get a budget, as far as what was read shows."""
    deployment = world.deployments.get(world.name)
    if not deployment or not world.namespace or not creates_budgets(world.namespace, world.settings):
        return False
    leaving = is_terminating(deployment) or is_terminating(world.namespace)
    covered = any(objects.covers(each, deployment) for each in (world.budget, *(world.budgets or ())))
    return not leaving and not covered and asks_for_budget(deployment) is not False


def with_upkeep(plan: SurgePlan, world: World, *, opted_out: bool) -> SurgePlan:
    """Put the write to the budget, if one is needed, ahead of the plan's own."""
    changes = []
    if world.budget and not is_ours(world.budget):
        changes = _hand_over(world.budget)
    elif world.budget:
        changes = _maintain(world, world.budget, opted_out)
    if lacks_budget(world):
        deployment = world.deployments[world.name]
        try:
            changes = [_create(world, deployment)]
            plan = replace(plan, message=f"{describe(deployment)} gets a budget")
        except Obstacle as obstacle:
            notice = notice_on(deployment, obstacle.reason, f"no budget was created: {obstacle.message}")
            plan = replace(plan, notices=[*plan.notices, notice])
    return replace(plan, changes=changes + plan.changes)


def _create(world: World, deployment: Json) -> Change:
    """Raises Obstacle rather than create a budget that would block a drain for good."""
    if asks_for_budget(deployment) is None:
        raise Obstacle("InvalidAnnotation", f'the annotation {CREATE} must be "true" or "false"')
    if world.budget or len(world.other_budgets) < len(world.budgets or ()):
        raise Obstacle("BudgetNameTaken", f"the budget {world.name} exists and selects other pods")
    if cause := _why_no_surge(world, world.workloads[world.name]):
        raise Obstacle("BudgetCouldNotBeFreed", f"no surge could free it, because {cause}")
    metadata = {
        "name": world.name,
        "namespace": deployment["metadata"]["namespace"],
        "annotations": {"ownedBy": EVICTION_AUTOSCALER.name, "target": world.name},
        "ownerReferences": [owner_reference(deployment)],
    }
    spec = {
        "minAvailable": _baseline(world.workloads[world.name]),
        "selector": deployment["spec"]["selector"],
    }
    body = {"metadata": metadata, "spec": spec}
    for name, other in world.deployments.items():
        if name != world.name and objects.covers(body, other):
            raise Obstacle("SharedBudget", f"its selector also matches the pods of {describe(other)}")
    return Change(POD_DISRUPTION_BUDGET.name, world.name, body, verb="create", counted_as=BUDGET_CREATED)


def _maintain(world: World, budget: Json, opted_out: bool) -> list[Change]:
    deployment = world.deployments.get(deployment_of(budget))
    if not deployment or is_terminating(deployment):
        return []  # The garbage collector deletes the budget.
    owners = budget["metadata"].get("ownerReferences") or []
    is_owned = any(owner["uid"] == deployment["metadata"]["uid"] for owner in owners)
    if not is_owned and (owners or not was_generated(budget)):
        return []
    workload = world.workloads[deployment_of(budget)]
    cannot_surge = bool(_why_no_surge(world, workload))
    unwanted = was_generated(budget) and (
        opted_out or cannot_surge or asks_for_budget(deployment) is False or _is_superseded(world, deployment)
    )
    if unwanted and world.settings.surge_create_budgets and not is_pinned(budget):
        return [replace(change_to(budget, {}), verb="delete", part="end", counted_as=BUDGET_DELETED)]
    if opted_out or is_pinned(budget):
        return []
    spec: Json = {}
    count, present = _baseline(workload), budget["spec"].get("minAvailable")
    # A budget that would not be created today may only be loosened.
    if count != present and (
        not (unwanted or cannot_surge) or (isinstance(present, int) and count < present)
    ):
        spec = {"minAvailable": count, "maxUnavailable": None}
    selector = deployment["spec"]["selector"]
    # Azure's controller copies only matchLabels, which can select other Deployments' pods too.
    labels_only = {key: value for key, value in selector.items() if key == "matchLabels"}
    if selector != labels_only == budget["spec"].get("selector") and was_generated(budget):
        spec["selector"] = selector
    body: Json = {"spec": spec} if spec else {}
    if not is_owned:
        body["metadata"] = {"ownerReferences": [owner_reference(deployment)]}
    return [replace(change_to(budget, body), counted_as=BUDGET_UPDATED)] if body else []


def _hand_over(budget: Json) -> list[Change]:
    """Remove the owner reference of a generated budget that a user has taken over, so that it stays."""
    owners = budget["metadata"].get("ownerReferences") or []
    kept = [
        each for each in owners if (each["kind"], each["name"]) != ("Deployment", budget["metadata"]["name"])
    ]
    if kept == owners or not was_generated(budget):
        return []
    return [change_to(budget, {"metadata": {"ownerReferences": kept or None}})]


def was_generated(budget: Json) -> bool:
    """False for a user's own budget that was only annotated as ours. Such a budget is never deleted."""
    return bool(annotations_of(budget).get("target") == budget["metadata"]["name"])


def _is_superseded(world: World, deployment: Json) -> bool:
    """Whether another budget covers the Deployment. Of two generated ones, the older stays."""

    def age(budget: Json) -> tuple[str, str]:
        return budget["metadata"].get("creationTimestamp", ""), budget["metadata"]["name"]

    assert world.budget
    others = (other for other in world.other_budgets if not is_terminating(other))
    return any(
        objects.covers(other, deployment)
        and (not is_ours(other) or (age(other) < age(world.budget) and objects.has_terms(other)))
        for other in others
    )


def _baseline(workload: Workload) -> int:
    """The replicas, or the autoscaler's floor, as they are without a surge."""
    return workload.surge.original if workload.surge else floor(workload.primary)


def _why_no_surge(world: World, workload: Workload) -> str | None:
    assert workload.deployment
    baseline = _baseline(workload)
    try:
        allowance(workload.deployment, baseline, world.settings.zero_surge_override)
    except Obstacle as obstacle:
        return obstacle.message
    for scaler in workload.scalers:
        if (limit := maximum(scaler)) is not None and limit <= baseline:
            return f"the minimum of {describe(scaler)} is also its maximum"
    return None
