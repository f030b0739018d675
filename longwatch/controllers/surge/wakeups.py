"""Maps each watched object to the keys that it wakes. These functions run in the watcher."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from longwatch import Cache
from longwatch.controllers.eviction import EVICTION_AUTOSCALER, drain_taints, draining_nodes, is_cordoned
from longwatch.controllers.surge.rules import budgets
from longwatch.controllers.surge.rules.marks import named_holders
from longwatch.controllers.surge.rules.objects import selector_of, target_of, template_labels
from longwatch.controllers.surge.rules.scalers import aimed_at
from longwatch.controllers.surge.rules.settings import SurgeSettings, creates_budgets, is_enabled
from longwatch.kube import (
    DEPLOYMENT,
    NAMESPACE,
    POD,
    POD_DISRUPTION_BUDGET,
    Json,
    Selector,
    find_condition,
    key_of,
    labels_of,
)

_Labels = Mapping[str, str]


def for_tainted_node(node: Json, cache: Cache) -> Iterable[str]:
    return _budgets_on(node, cache) if drain_taints(node, cache.settings(SurgeSettings)) else ()


def for_cordoned_node(node: Json, cache: Cache) -> Iterable[str]:
    return _budgets_on(node, cache) if is_cordoned(node) else ()


def for_pod(pod: Json, cache: Cache) -> Iterable[str]:
    """A pod matters if it is on a draining node, or cannot be scheduled while its budget has one that is."""
    if not (draining := draining_nodes(cache)):
        return ()
    namespace = pod["metadata"]["namespace"]
    if pod.get("spec", {}).get("nodeName") in draining:
        return _selecting([labels_of(pod)], namespace, cache) if _takes_part(namespace, cache) else ()
    scheduled = find_condition(pod.get("status", {}).get("conditions"), "PodScheduled") or {}
    if scheduled.get("reason") != "Unschedulable":
        return ()
    return _selecting([labels_of(pod)], namespace, cache) & _in_a_drain(namespace, cache)


def for_budget_status(budget: Json, cache: Cache) -> Iterable[str]:
    return [key_of(budget)] if _takes_part(budget["metadata"]["namespace"], cache) else ()


def for_budget_selector(budget: Json, cache: Cache) -> Iterator[str]:
    """The other keys that a budget affects: those that share its displaced pods, and generated budgets."""
    namespace, selector = budget["metadata"]["namespace"], selector_of(budget)
    yield from _selecting(filter(selector.matches, _displaced(namespace, cache)), namespace, cache)
    if cache.settings(SurgeSettings).surge_create_budgets:
        for deployment in cache.list(DEPLOYMENT, namespace):
            if selector.matches(template_labels(deployment)):
                yield from _for_upkeep(deployment, cache)


def for_namespace(namespace: Json, cache: Cache) -> Iterator[str]:
    name = namespace["metadata"]["name"]
    yield from map(key_of, [*cache.list(POD_DISRUPTION_BUDGET, name), *cache.list(EVICTION_AUTOSCALER, name)])
    if _creates_budgets(name, cache):
        for deployment in cache.list(DEPLOYMENT, name):
            yield from _for_upkeep(deployment, cache)


def for_deployment(deployment: Json, cache: Cache) -> Iterable[str]:
    return [*_concerned(deployment, deployment["metadata"]["name"], cache), *_for_upkeep(deployment, cache)]


def for_template(deployment: Json, cache: Cache) -> Iterable[str]:
    return _selecting([template_labels(deployment)], deployment["metadata"]["namespace"], cache)


def for_rollout(deployment: Json, cache: Cache) -> Iterable[str]:
    """A rollout's progress matters only during a drain or a surge."""
    namespace = deployment["metadata"]["namespace"]
    aiming = set(_aiming_at(deployment["metadata"]["name"], namespace, cache))
    return [*_holding(deployment), *(aiming and aiming & _in_a_drain(namespace, cache))]


def for_scaler(scaler: Json, cache: Cache) -> Iterable[str]:
    name = aimed_at(scaler)
    deployment = cache.get(DEPLOYMENT, name, scaler["metadata"]["namespace"]) if name else None
    return [*_concerned(scaler, name, cache), *(_for_upkeep(deployment, cache) if deployment else ())]


def _budgets_on(node: Json, cache: Cache) -> Iterator[str]:
    for name in map(key_of, cache.list(NAMESPACE)):
        if cache.index(POD_DISRUPTION_BUDGET, _selectors, name) and _takes_part(name, cache):
            yield from _selecting(cache.index(POD, _labels_by_node, name).get(key_of(node), ()), name, cache)


def _displaced(namespace: str, cache: Cache) -> list[_Labels]:
    """The labels of the namespace's pods on draining nodes."""
    if not (draining := draining_nodes(cache)) or not _takes_part(namespace, cache):
        return []
    by_node = cache.index(POD, _labels_by_node, namespace)
    return [labels for node in draining & by_node.keys() for labels in by_node[node]]


def _in_a_drain(namespace: str, cache: Cache) -> set[str]:
    return _selecting(_displaced(namespace, cache), namespace, cache)


def _selecting(pods: Iterable[_Labels], namespace: str, cache: Cache) -> set[str]:
    """The keys of the budgets that select a pod with any of these labels."""
    selectors = cache.index(POD_DISRUPTION_BUDGET, _selectors, namespace)
    return {key for labels in pods for key, selector in selectors.items() if selector.matches(labels)}


def _for_upkeep(deployment: Json, cache: Cache) -> list[str]:
    """The keys that keep up the Deployment's generated budget, or would create it."""
    name, namespace = deployment["metadata"]["name"], deployment["metadata"]["namespace"]
    keys = cache.index(POD_DISRUPTION_BUDGET, _ours_by_deployment, namespace).get(name, [])
    asks = _creates_budgets(namespace, cache) and budgets.asks_for_budget(deployment) is not False
    return [*keys, key_of(deployment)] if asks else keys


def _concerned(obj: Json, deployment: str | None, cache: Cache) -> list[str]:
    aiming = _aiming_at(deployment, obj["metadata"]["namespace"], cache) if deployment else []
    return [*aiming, *_holding(obj)]


def _aiming_at(deployment: str, namespace: str, cache: Cache) -> list[str]:
    return cache.index(EVICTION_AUTOSCALER, _by_target, namespace).get(deployment, [])


def _holding(obj: Json) -> list[str]:
    return [f"{obj['metadata']['namespace']}/{name}" for name in named_holders(obj)]


def _takes_part(namespace: str, cache: Cache) -> bool:
    with suppress(ValueError):
        if (
            enabled := is_enabled(cache.get(NAMESPACE, namespace), cache.settings(SurgeSettings))
        ) is not None:
            return enabled
    return bool(cache.index(EVICTION_AUTOSCALER, _by_target, namespace))


def _creates_budgets(namespace: str, cache: Cache) -> bool:
    return creates_budgets(cache.get(NAMESPACE, namespace), cache.settings(SurgeSettings))


def _by_target(autoscalers: list[Json]) -> dict[str | None, list[str]]:
    keys = defaultdict(list)
    for autoscaler in autoscalers:
        keys[target_of(autoscaler)].append(key_of(autoscaler))
    return keys


def _selectors(in_namespace: list[Json]) -> dict[str, Selector]:
    return {key_of(budget): selector_of(budget) for budget in in_namespace}


def _ours_by_deployment(in_namespace: list[Json]) -> dict[str, list[str]]:
    keys = defaultdict(list)
    for budget in filter(budgets.is_ours, in_namespace):
        keys[budgets.deployment_of(budget)].append(key_of(budget))
    return keys


def _labels_by_node(pods: list[Json]) -> dict[str | None, list[_Labels]]:
    """Replicas have equal labels, so they share one dictionary to save memory."""
    distinct: dict[frozenset[tuple[str, str]], _Labels] = {}
    by_node = defaultdict(list)
    for pod in pods:
        labels = distinct.setdefault(frozenset(labels_of(pod).items()), labels_of(pod))
        by_node[pod.get("spec", {}).get("nodeName")].append(labels)
    return by_node
