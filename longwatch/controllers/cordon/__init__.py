"""cordon: announces the evictions that a cordoned node's pods are about to face."""

from collections.abc import Iterable

from longwatch import Cache, Controller, Right, Watch
from longwatch.controllers.cordon.activities import mark_pods, match_pods, record_evictions
from longwatch.controllers.cordon.workflow import CordonWorkflow
from longwatch.controllers.eviction import (
    DRAIN_FIELDS,
    ENABLE,
    EVICTION_AUTOSCALER,
    DrainSettings,
    drain_taints,
    draining_nodes,
    is_cordoned,
)
from longwatch.kube import EVENT, NAMESPACE, NODE, POD, POD_DISRUPTION_BUDGET, Json, key_of


def _if_tainted(node: Json, cache: Cache) -> list[str]:
    return [key_of(node)] if drain_taints(node, cache.settings(DrainSettings)) else []


def _if_cordoned(node: Json, cache: Cache) -> list[str]:
    return [key_of(node)] if is_cordoned(node) else []


def _nodes_for_autoscaler(autoscaler: Json, cache: Cache) -> Iterable[str]:
    """Every draining node, because knowing which ones hold its pods would take a watch on all pods."""
    return draining_nodes(cache)


def _nodes_for_budget(budget: Json, cache: Cache) -> Iterable[str]:
    metadata = budget["metadata"]
    has_autoscaler = cache.get(EVICTION_AUTOSCALER, metadata["name"], metadata["namespace"])
    return draining_nodes(cache) if has_autoscaler else []


def _nodes_for_namespace(namespace: Json, cache: Cache) -> Iterable[str]:
    has_autoscalers = cache.list(EVICTION_AUTOSCALER, namespace["metadata"]["name"])
    return draining_nodes(cache) if has_autoscalers else []


cordon = Controller(
    "cordon",
    watches=[
        # These share one stream. They are apart so that the taint which Kubernetes adds to every cordoned
        # node does not cause a second pass.
        Watch(NODE, fields=DRAIN_FIELDS, keys=_if_tainted),
        Watch(NODE, fields=["spec.unschedulable"], keys=_if_cordoned),
        Watch(EVICTION_AUTOSCALER, fields=[], keys=_nodes_for_autoscaler),
        Watch(POD_DISRUPTION_BUDGET, fields=["spec.selector"], keys=_nodes_for_budget),
        Watch(NAMESPACE, fields=[f"metadata.annotations[{ENABLE}]"], keys=_nodes_for_namespace),
    ],
    workflow=CordonWorkflow,
    steps=[match_pods, mark_pods, record_evictions],
    first_read=match_pods,
    rights=[
        Right(NODE, "get"),
        Right(NAMESPACE, "get"),
        Right(POD, "list"),
        Right(POD, "patch", subresource="status"),
        Right(POD_DISRUPTION_BUDGET, "list"),
        Right(EVICTION_AUTOSCALER, "list patch"),
        Right(EVENT, "create patch"),
    ],
    settings=DrainSettings(),
)
