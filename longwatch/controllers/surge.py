"""surge: adds replicas while a PodDisruptionBudget blocks a drain, and takes them back afterwards."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from longwatch import Cache, Controller, Right, Watch
from longwatch.activities.surge import apply_surge, plan_surge, scale_back
from longwatch.kube import (
    DEPLOYMENT,
    EVENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    REPLICA_SET,
    Json,
    Selector,
    key_of,
)
from longwatch.rules.eviction import ENABLE, EVICTION_AUTOSCALER
from longwatch.rules.surge import is_enabled
from longwatch.rules.surge_marks import (
    HELD_BY,
    MARKER,
    ORIGINAL,
    PAUSED,
    PAUSED_REPLICAS,
    SCALED_OBJECT,
    aimed_at,
    named_holders,
)
from longwatch.rules.surge_objects import FINALIZER, SurgeSettings, selector_of, target_of, template_labels
from longwatch.workflows.surge import SurgeWorkflow

_MARKS = ["metadata.labels", *(f"metadata.annotations[{name}]" for name in (MARKER, ORIGINAL, HELD_BY))]
_PAUSES = [f"metadata.annotations[{name}]" for name in (PAUSED, PAUSED_REPLICAS)]


def _by_target(autoscalers: list[Json]) -> dict[str | None, list[str]]:
    keys = defaultdict(list)
    for autoscaler in autoscalers:
        keys[target_of(autoscaler)].append(key_of(autoscaler))
    return keys


def _selectors(budgets: list[Json]) -> dict[str, Selector]:
    return {key_of(budget): selector_of(budget) for budget in budgets}


def _takes_part(namespace: str, cache: Cache) -> bool:
    with suppress(ValueError):
        if (said := is_enabled(cache.get(NAMESPACE, namespace), cache.settings(SurgeSettings))) is not None:
            return said
    return bool(cache.list(EVICTION_AUTOSCALER, namespace))


def _for_budget_status(budget: Json, cache: Cache) -> list[str]:
    return [key_of(budget)] if _takes_part(budget["metadata"]["namespace"], cache) else []


def _for_node(node: Json, cache: Cache) -> Iterable[str]:
    """Knowing which budgets have pods on the node would take a watch on every pod."""
    if cache.get(NODE, node["metadata"]["name"]):
        budgets = cache.list(POD_DISRUPTION_BUDGET)
        blocked = (budget for budget in budgets if not budget.get("status", {}).get("disruptionsAllowed"))
        return [key for budget in blocked for key in _for_budget_status(budget, cache)]
    autoscalers = cache.list(EVICTION_AUTOSCALER)
    return [key_of(each) for each in autoscalers if FINALIZER in each["metadata"].get("finalizers", ())]


def _for_namespace(namespace: Json, cache: Cache) -> Iterable[str]:
    name = namespace["metadata"]["name"]
    return map(key_of, [*cache.list(POD_DISRUPTION_BUDGET, name), *cache.list(EVICTION_AUTOSCALER, name)])


def _for_template(deployment: Json, cache: Cache) -> list[str]:
    selectors = cache.index(POD_DISRUPTION_BUDGET, _selectors, deployment["metadata"]["namespace"])
    labels = template_labels(deployment)
    return [key for key, selector in selectors.items() if selector.matches(labels)]


def _concerned(obj: Json, deployment: str | None, cache: Cache) -> list[str]:
    namespace = obj["metadata"]["namespace"]
    aiming = cache.index(EVICTION_AUTOSCALER, _by_target, namespace).get(deployment, []) if deployment else []
    return [*aiming, *(f"{namespace}/{name}" for name in named_holders(obj))]


def _for_deployment(deployment: Json, cache: Cache) -> list[str]:
    return _concerned(deployment, deployment["metadata"]["name"], cache)


def _for_scaler(scaler: Json, cache: Cache) -> list[str]:
    return _concerned(scaler, aimed_at(scaler), cache)


surge = Controller(
    "surge",
    watches=[
        Watch(EVICTION_AUTOSCALER, fields=["spec", "metadata.finalizers"]),
        # A budget's counts move with its pods, so they stand in for a watch on pods.
        Watch(
            POD_DISRUPTION_BUDGET,
            fields=[
                "spec.selector",
                "status.observedGeneration",
                "status.disruptionsAllowed",
                "status.currentHealthy",
            ],
            keys=_for_budget_status,
        ),
        Watch(POD_DISRUPTION_BUDGET, fields=["metadata.generation"]),
        Watch(NODE, field_selector="spec.unschedulable=true", fields=[], keys=_for_node),
        Watch(NAMESPACE, fields=[f"metadata.annotations[{ENABLE}]"], keys=_for_namespace),
        Watch(DEPLOYMENT, fields=["metadata.generation", "metadata.labels"], keys=_for_deployment),
        Watch(DEPLOYMENT, fields=["spec.template.metadata.labels"], keys=_for_template),
        Watch(
            HORIZONTAL_POD_AUTOSCALER,
            fields=["spec.scaleTargetRef", "spec.minReplicas", "spec.maxReplicas", *_MARKS],
            keys=_for_scaler,
        ),
        Watch(
            SCALED_OBJECT,
            fields=["spec.scaleTargetRef", "spec.minReplicaCount", "spec.maxReplicaCount", *_MARKS, *_PAUSES],
            keys=_for_scaler,
            optional=True,
        ),
    ],
    workflow=SurgeWorkflow,
    steps=[plan_surge, apply_surge, scale_back],
    rights=[
        Right(NAMESPACE, "get"),
        Right(NODE, "list"),
        Right(POD, "list"),
        Right(REPLICA_SET, "list"),
        Right(POD_DISRUPTION_BUDGET, "get"),
        # Where owner references are policed, blockOwnerDeletion takes this.
        Right(POD_DISRUPTION_BUDGET, "update", subresource="finalizers"),
        Right(EVICTION_AUTOSCALER, "get create patch delete"),
        Right(EVICTION_AUTOSCALER, "patch", subresource="status"),
        Right(DEPLOYMENT, "get list patch"),
        Right(HORIZONTAL_POD_AUTOSCALER, "list patch"),
        Right(SCALED_OBJECT, "list patch"),
        Right(EVENT, "create patch"),
    ],
    settings=SurgeSettings(),
)
