"""clusterprofile: gives each namespace a ClusterProfile for every cluster that its bound sets select."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from longwatch import Cache, Controller, Right, Watch
from longwatch.controllers.clusterprofile import rules
from longwatch.controllers.clusterprofile.activities import (
    create_profiles,
    delete_profiles,
    plan_profiles,
    update_profiles,
)
from longwatch.controllers.clusterprofile.rules import (
    BINDING,
    CLUSTER,
    CLUSTER_SET,
    PROFILE,
    PROFILE_V1ALPHA2,
)
from longwatch.controllers.clusterprofile.uninstalling import leftovers
from longwatch.controllers.clusterprofile.workflow import ClusterProfileWorkflow
from longwatch.kube import EVENT, NAMESPACE, InvalidSelector, Json, Selector, by_name, labels_of


def _namespaces_by_set(bindings: list[Json]) -> dict[str, set[str]]:
    namespaces = defaultdict(set)
    for binding in bindings:
        if name := rules.set_named_by(binding):
            namespaces[name].add(binding["metadata"]["namespace"])
    return dict(namespaces)


def _selectors_by_set(sets: list[Json]) -> dict[str, Selector]:
    # The profiles of a set with an invalid selector stay and are updated, so any cluster may matter to it.
    selectors = dict.fromkeys(by_name(sets), Selector.parse({}))
    for cluster_set in sets:
        with suppress(InvalidSelector):
            selectors[cluster_set["metadata"]["name"]] = rules.selector_of(cluster_set)
    return selectors


def _namespaces_for_set(cluster_set: Json, cache: Cache) -> set[str]:
    return cache.index(BINDING, _namespaces_by_set).get(cluster_set["metadata"]["name"], set())


def _namespaces_for_cluster(cluster: Json, cache: Cache) -> Iterator[str]:
    labels, selectors = labels_of(cluster), cache.index(CLUSTER_SET, _selectors_by_set)
    for name, namespaces in cache.index(BINDING, _namespaces_by_set).items():
        if name in selectors and selectors[name].matches(labels):
            yield from namespaces


def _namespace_for_profile(profile: Json, cache: Cache) -> list[str]:
    """Another manager's profile matters only if it may hold a name that one of ours needs."""
    name, namespace = profile["metadata"]["name"], profile["metadata"]["namespace"]
    matters = rules.is_ours(profile) or (cache.list(BINDING, namespace) and cache.get(CLUSTER, name))
    return [namespace] if matters else []


def _status_fields(claims: str, *conditions: str) -> list[str]:
    parts = [f"conditions[type={c}].{part}" for c in conditions for part in ("status", "reason", "message")]
    return [f"status.{path}" for path in ("version.kubernetes", claims, *parts)]


_PROFILE_FIELDS = [
    "spec.clusterManager.name",
    "spec.displayName",
    *(f"metadata.labels[{key}]" for key in (rules.MANAGER_LABEL, rules.NAME_LABEL, rules.SET_LABEL)),
    *_status_fields("properties", *rules.CONDITIONS),
]

clusterprofile = Controller(
    "clusterprofile",
    keyed_by="namespace",
    watches=[
        Watch(BINDING, fields=["spec.clusterSet", "status.conditions[type=Bound].status"]),
        Watch(CLUSTER_SET, fields=["spec.clusterSelector"], keys=_namespaces_for_set),
        Watch(
            CLUSTER,
            fields=["metadata.labels", *_status_fields("clusterClaims", *rules.CONDITIONS.values())],
            keys=_namespaces_for_cluster,
        ),
        Watch(PROFILE_V1ALPHA2, alternative=PROFILE, fields=_PROFILE_FIELDS, keys=_namespace_for_profile),
        Watch(PROFILE, alternative=PROFILE_V1ALPHA2, fields=_PROFILE_FIELDS, keys=_namespace_for_profile),
    ],
    workflow=ClusterProfileWorkflow,
    steps=[plan_profiles, create_profiles, delete_profiles, update_profiles],
    rights=[
        Right(NAMESPACE, "get"),
        Right(BINDING, "list"),
        Right(CLUSTER_SET, "list"),
        Right(CLUSTER, "list"),
        Right(PROFILE, "list create patch delete"),
        Right(PROFILE, "patch", subresource="status"),
        Right(EVENT, "create patch"),
    ],
    leftovers=leftovers,
)
