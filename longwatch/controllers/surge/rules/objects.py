"""Reads budgets and EvictionAutoScalers, and builds the writes to an EvictionAutoScaler."""

from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge.rules.plan import Change, Obstacle, change_to
from longwatch.kube import (
    Finalizer,
    InvalidSelector,
    Json,
    Selector,
    annotations_of,
    find_condition,
    is_condition_true,
    owner_reference,
    set_condition,
)

FINALIZER = "eviction-autoscaler.azure.com/surge-revert"
DEGRADED_REASONS = (
    "AutoscalerAtMaximum",
    "AutoscalerPaused",
    "BudgetAllowsNoDisruption",
    "BudgetSyncFailed",
    "EmptyTarget",
    "InvalidAnnotation",
    "InvalidSurgeConfiguration",
    "InvalidTarget",
    "MissingTarget",
    "NoPdb",
    "OverlappingBudgets",
    "PodUnschedulable",
    "PodsNotCreated",
    "PodsNotReady",
    "RolloutInProgress",
    "SharedBudget",
    "SurgeContested",
    "SurgeForbidden",
    "SurgeNotReady",
    "SurgeTooSmall",
    "TargetAtZero",
    "TargetNotCovered",
    "UnsupportedAutoscalerConfiguration",
)


def selector_of(budget: Json | None) -> Selector:
    """An invalid selector selects nothing, as it does for evictions."""
    try:
        return Selector.parse((budget or {}).get("spec", {}).get("selector"))
    except InvalidSelector:
        return Selector.parse(None)


def template_labels(deployment: Json) -> Json:
    return deployment.get("spec", {}).get("template", {}).get("metadata", {}).get("labels") or {}


def covers(budget: Json | None, deployment: Json) -> bool:
    return selector_of(budget).matches(template_labels(deployment))


def has_terms(budget: Json) -> bool:
    """False for the selector `{}`, which selects every pod in the namespace."""
    return bool(str(selector_of(budget)))


def may_overlap(budget: Json, other: Json) -> bool:
    """False if no pod could match both, because they want different values for one label."""
    ours, theirs = ((each["spec"].get("selector") or {}).get("matchLabels") or {} for each in (budget, other))
    return all(theirs.get(label, value) == value for label, value in ours.items())


def is_current(budget: Json) -> bool:
    """Whether Kubernetes has worked out the budget's status since its spec last changed."""
    observed: int = (budget.get("status") or {}).get("observedGeneration", 0)
    return bool(observed >= budget["metadata"].get("generation", 0))


def allows_disruption(budget: Json) -> bool:
    return is_current(budget) and bool(budget["status"].get("disruptionsAllowed"))


def sync_failure(budget: Json) -> str | None:
    """The disruption controller's message, if it could not work out the budget's status."""
    condition = find_condition((budget.get("status") or {}).get("conditions"), "DisruptionAllowed") or {}
    return condition.get("message") or "SyncFailed" if condition.get("reason") == "SyncFailed" else None


def is_pending(pod: Json) -> bool:
    """The Eviction API deletes a pending pod without looking at any budget."""
    return bool(pod.get("status", {}).get("phase") == "Pending")


def refuses(budget: Json, pod: Json) -> bool:
    """Whether the Eviction API would refuse to evict this live pod on account of the budget."""
    if is_pending(pod) or allows_disruption(budget):
        return False
    if is_condition_true(pod, "Ready"):
        return True
    status = budget.get("status") or {}
    enough_healthy = status.get("currentHealthy", 0) >= status.get("desiredHealthy", 0) > 0
    return not enough_healthy and budget["spec"].get("unhealthyPodEvictionPolicy") != "AlwaysAllow"


def owner_of(obj: Json, kind: str) -> str | None:
    owners = obj["metadata"].get("ownerReferences", ())
    return next((owner["name"] for owner in owners if owner["kind"] == kind), None)


def replica_set_of(pod: Json) -> str | None:
    return owner_of(pod, "ReplicaSet")


def target_of(autoscaler: Json | None) -> str | None:
    spec = (autoscaler or {}).get("spec") or {}
    return (spec.get("targetName") or None) if spec.get("targetKind") == "deployment" else None


def is_generated(autoscaler: Json) -> bool:
    """Whether we or Azure's controller made it for its budget. Otherwise a user wrote it."""
    return annotations_of(autoscaler).get("ownedBy") == EVICTION_AUTOSCALER.name and (
        owner_of(autoscaler, "PodDisruptionBudget") == autoscaler["metadata"]["name"]
    )


def unfinished_eviction(autoscaler: Json) -> Json | None:
    """The eviction that the spec announces, until the status records it as handled."""
    last: Json | None = (autoscaler.get("spec") or {}).get("lastEviction")
    return last if last and last != (autoscaler.get("status") or {}).get("lastEviction") else None


def eviction_time(autoscaler: Json) -> float:
    try:
        return datetime.fromisoformat(autoscaler["spec"]["lastEviction"]["evictionTime"].upper()).timestamp()
    except (KeyError, ValueError):
        return 0


def create(budget: Json, target: str) -> Change:
    name, body = budget["metadata"]["name"], _aim(target)
    body["metadata"]["annotations"]["ownedBy"] = EVICTION_AUTOSCALER.name
    body["metadata"] |= {
        "name": name,
        "namespace": budget["metadata"]["namespace"],
        "ownerReferences": [owner_reference(budget)],
    }
    return Change(EVICTION_AUTOSCALER.name, name, body, verb="create")


def retarget(autoscaler: Json, target: str) -> Change:
    return change_to(autoscaler, _aim(target))


def set_finalizer(autoscaler: Json, *, present: bool) -> list[Change]:
    patch = Finalizer(EVICTION_AUTOSCALER, FINALIZER).patch(autoscaler, present=present)
    return [replace(change_to(autoscaler, patch), part="begin" if present else "end")] if patch else []


def set_status(autoscaler: Json, now: float, state: Obstacle | str, **fields: Any) -> list[Change]:
    """The write, if one is needed, that sets these fields and exactly one of Ready and Degraded."""
    old = autoscaler.get("status") or {}
    type, reason = ("Degraded", state.reason) if isinstance(state, Obstacle) else ("Ready", "Reconciled")
    kept = [c for c in old.get("conditions", ()) if c["type"] not in {"Ready", "Degraded"} - {type}]
    conditions = set_condition(kept, type, True, reason, str(state), now=datetime.fromtimestamp(now, UTC))
    new: Json = {"minReplicas": 0, "deploymentGeneration": 0} | old | fields | {"conditions": conditions}
    if new == old:
        return []
    # A merge would keep the parts of an earlier eviction that this one lacks.
    if "lastEviction" in fields:
        new["lastEviction"] = dict.fromkeys(old.get("lastEviction") or ()) | new["lastEviction"]
    newly_degraded = type == "Degraded" and (find_condition(kept, type) or {}).get("reason") != reason
    change = change_to(autoscaler, {"status": new})
    return [replace(change, subresource="status", counted_as=reason if newly_degraded else "")]


def _aim(target: str) -> Json:
    return {
        "metadata": {"annotations": {"target": target}},
        "spec": {"targetKind": "deployment", "targetName": target},
    }
