"""cordon: announces the evictions that a cordoned node's pods are about to face."""

from longwatch import Cache, Controller, Right, Watch
from longwatch.activities.cordon import mark_pods, match_pods, record_evictions
from longwatch.kube import EVENT, NAMESPACE, NODE, POD, POD_DISRUPTION_BUDGET, Json, key_of
from longwatch.rules.eviction import ENABLE, EVICTION_AUTOSCALER, CooldownSettings
from longwatch.workflows.cordon import CordonWorkflow


def _cordoned_nodes(_: Json, cache: Cache) -> list[str]:
    """All of them: knowing which hold the selected pods would take a watch on every pod."""
    return [key_of(node) for node in cache.list(NODE)]


def _nodes_for_budget(budget: Json, cache: Cache) -> list[str]:
    metadata = budget["metadata"]
    has_autoscaler = cache.get(EVICTION_AUTOSCALER, metadata["name"], metadata["namespace"])
    return _cordoned_nodes(budget, cache) if has_autoscaler else []


def _nodes_for_namespace(namespace: Json, cache: Cache) -> list[str]:
    has_autoscalers = cache.list(EVICTION_AUTOSCALER, namespace["metadata"]["name"])
    return _cordoned_nodes(namespace, cache) if has_autoscalers else []


cordon = Controller(
    "cordon",
    watches=[
        # A cordon is an arrival in this selection and an uncordon a departure. Heartbeats change no field.
        Watch(NODE, field_selector="spec.unschedulable=true", fields=[]),
        Watch(EVICTION_AUTOSCALER, fields=[], keys=_cordoned_nodes),
        Watch(POD_DISRUPTION_BUDGET, fields=["spec.selector"], keys=_nodes_for_budget),
        Watch(NAMESPACE, fields=[f"metadata.annotations[{ENABLE}]"], keys=_nodes_for_namespace),
    ],
    workflow=CordonWorkflow,
    steps=[match_pods, mark_pods, record_evictions],
    rights=[
        Right(NODE, "get"),
        Right(NAMESPACE, "get"),
        Right(POD, "list"),
        Right(POD, "patch", subresource="status"),
        Right(POD_DISRUPTION_BUDGET, "list"),
        Right(EVICTION_AUTOSCALER, "list patch"),
        Right(EVENT, "create patch"),
    ],
    settings=CooldownSettings(),
)
