"""Which ClusterProfiles a namespace should hold, and what each should say."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from longwatch.kube import (
    InvalidSelector,
    Json,
    Kind,
    Selector,
    by_name,
    find_condition,
    is_condition_true,
    is_terminating,
    labels_of,
    set_condition,
)

_HUB = "cluster.open-cluster-management.io"
CLUSTER = Kind(f"{_HUB}/v1", "ManagedCluster", "managedclusters", namespaced=False)
CLUSTER_SET = Kind(f"{_HUB}/v1beta2", "ManagedClusterSet", "managedclustersets", namespaced=False)
BINDING = Kind(f"{_HUB}/v1beta2", "ManagedClusterSetBinding", "managedclustersetbindings")
PROFILE = Kind("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "clusterprofiles")

MANAGER = "open-cluster-management"
MEMBER_LABEL = f"{_HUB}/clusterset"
MANAGER_LABEL = "x-k8s.io/cluster-manager"
NAME_LABEL = "open-cluster-management.io/cluster-name"
SET_LABEL = "multicluster.x-k8s.io/clusterset"
# A profile's condition, and the cluster's condition that it copies.
CONDITIONS = {"ControlPlaneHealthy": "ManagedClusterConditionAvailable", "Joined": "ManagedClusterJoined"}

_LONGEST_LABEL_VALUE = 63
_MOST_TASKS = 2500
# From here on, a consistent list of the clusters delays the first profiles noticeably.
_LARGE_FILLING = 500
_PLAN_BYTES = 400_000
_BYTES_BESIDE_A_NAME = 96


@dataclass(frozen=True)
class NewProfile:
    name: str
    cluster_set: str


@dataclass(frozen=True)
class OldProfile:
    name: str
    uid: str


@dataclass(frozen=True)
class ProfilePlan:
    """`gone` says why the namespace needs no workflow."""

    gone: str = ""
    wanted: int = 0
    create: list[NewProfile] = field(default_factory=list)
    delete: list[OldProfile] = field(default_factory=list)
    update: list[str] = field(default_factory=list)
    faulty: bool = False
    # Made from the API server's cache, so it holds only updates and a consistent pass must follow.
    provisional: bool = False


Task = NewProfile | OldProfile | str


class Selection(NamedTuple):
    """The clusters that a namespace wants by name, and the bound sets that could not be evaluated."""

    wanted: dict[str, Json]
    broken: list[tuple[Json, str]]

    def drops(self, name: str) -> bool:
        """A broken set may select any cluster, so beside one no profile is known to be unwanted."""
        return not self.broken and name not in self.wanted


def is_ours(profile: Json) -> bool:
    """By the spec, which cannot be changed. Anyone can edit the label."""
    return bool(profile["spec"]["clusterManager"]["name"] == MANAGER)


def bound_sets(bindings: Iterable[Json]) -> set[str]:
    return {name for each in bindings if (name := set_named_by(each)) and is_condition_true(each, "Bound")}


def set_named_by(binding: Json) -> str | None:
    name: str | None = binding.get("spec", {}).get("clusterSet")
    return name


def selector_of(cluster_set: Json) -> Selector:
    """Raises InvalidSelector."""
    choice = cluster_set.get("spec", {}).get("clusterSelector", {})
    kind, name = choice.get("selectorType"), cluster_set["metadata"]["name"]
    if kind == "LabelSelector":
        return Selector.parse(choice.get("labelSelector"))
    if kind and kind != "ExclusiveClusterSetLabel":
        raise InvalidSelector(f"selectorType {kind!r:.80} is not ExclusiveClusterSetLabel or LabelSelector")
    return Selector.parse({"matchLabels": {MEMBER_LABEL: name}} if _fits_a_label(name) else None)


def server_side_filter(bound: set[str], sets: Iterable[Json]) -> Selector | None:
    """The one selector that covers every cluster a pass needs, if there is one. A query has no union."""
    selectors, broken = _evaluate(bound, sets)
    return selectors.pop() if len(selectors) == 1 and not broken else None


def select(bound: set[str], sets: Iterable[Json], clusters: Iterable[Json]) -> Selection:
    selectors, broken = _evaluate(bound, sets)
    wanted = by_name(
        cluster
        for cluster in clusters
        if not is_terminating(cluster) and any(selector.matches(labels_of(cluster)) for selector in selectors)
    )
    return Selection(wanted, broken)


def tasks(
    selection: Selection, clusters: Mapping[str, Json], profiles: Mapping[str, Json], now: datetime
) -> list[Task]:
    """Profiles to create, profiles to delete, and the names of those to update."""
    found: list[Task] = []
    for name, cluster in selection.wanted.items():
        if name not in profiles:
            found.append(NewProfile(name, _exclusive_set(cluster)))
            if status_patch({}, cluster, now):
                found.append(name)
    for name, profile in profiles.items():
        if not is_ours(profile) or is_terminating(profile):
            continue
        if selection.drops(name):
            found.append(OldProfile(name, profile["metadata"]["uid"]))
        elif name in clusters and (
            status_patch(profile, clusters[name], now) or identity_patch(profile, clusters[name])
        ):
            found.append(name)
    return found


def turn(task: Task) -> str:
    """Sorts creates before deletes before updates, so that every profile exists before any is filled in."""
    return f"{1 if isinstance(task, NewProfile) else 2 if isinstance(task, OldProfile) else 3}/{_name(task)}"


def batch_limit(pending: Iterable[Task]) -> int:
    """As many tasks as fit in a plan, since each further batch lists every cluster again."""
    longest = max((len(_name(task)) for task in pending), default=0)
    return min(_MOST_TASKS, _PLAN_BYTES // (longest + _BYTES_BESIDE_A_NAME))


def plan_of(wanted: int, batch: list[Task]) -> ProfilePlan:
    return ProfilePlan(
        wanted=wanted,
        create=[task for task in batch if isinstance(task, NewProfile)],
        delete=[task for task in batch if isinstance(task, OldProfile)],
        update=[task for task in batch if isinstance(task, str)],
    )


def provisional_plan(wanted: int, found: list[Task]) -> ProfilePlan | None:
    """What cached lists may be acted on for: one batch of nothing but updates, or a large first filling."""
    plan, limit = plan_of(wanted, found), batch_limit(found)
    if len(plan.create) == wanted >= _LARGE_FILLING:
        return ProfilePlan(wanted=wanted, create=plan.create[:limit], provisional=True)
    return replace(plan, provisional=True) if 0 < len(plan.update) == len(found) <= limit else None


def manifest(namespace: str, profile: NewProfile) -> Json:
    labels = {key: value for key, value in _labels(profile).items() if value is not None}
    return {
        "metadata": {"name": profile.name, "namespace": namespace, "labels": labels},
        "spec": {"displayName": profile.name, "clusterManager": {"name": MANAGER}},
    }


def identity_patch(profile: Json, cluster: Json) -> Json:
    """The merge patch that puts our labels and the display name right. Empty if they are."""
    name, present = profile["metadata"]["name"], labels_of(profile)
    wanted = _labels(NewProfile(name, _exclusive_set(cluster)))
    patch: Json = {}
    if labels := {key: value for key, value in wanted.items() if present.get(key) != value}:
        patch["metadata"] = {"labels": labels}
    if profile["spec"].get("displayName") != name:
        patch["spec"] = {"displayName": name}
    return patch


def status_patch(profile: Json, cluster: Json, now: datetime) -> Json:
    """The merge patch that brings our part of the status in step with the cluster. Empty if it is."""
    present, source = profile.get("status", {}), cluster.get("status", {})
    changes: Json = {}
    if _version(present) != _version(source):
        changes["version"] = {"kubernetes": _version(source)}
    for part, wanted in (
        ("properties", _properties(source)),
        ("conditions", _conditions(present.get("conditions", []), source, now)),
    ):
        if present.get(part, []) != wanted:
            changes[part] = wanted or None
    return {"status": changes} if changes else {}


def has_incomplete_claim(cluster: Json) -> bool:
    return not all(map(_is_complete, cluster.get("status", {}).get("clusterClaims", ())))


def _evaluate(bound: set[str], sets: Iterable[Json]) -> tuple[set[Selector], list[tuple[Json, str]]]:
    selectors, broken = set(), []
    for cluster_set in sets:
        if cluster_set["metadata"]["name"] in bound:
            try:
                selectors.add(selector_of(cluster_set))
            except InvalidSelector as error:
                broken.append((cluster_set, str(error)))
    return selectors, broken


def _name(task: Task) -> str:
    return task if isinstance(task, str) else task.name


def _fits_a_label(name: str) -> bool:
    return len(name) <= _LONGEST_LABEL_VALUE


def _exclusive_set(cluster: Json) -> str:
    return labels_of(cluster).get(MEMBER_LABEL, "")


def _labels(profile: NewProfile) -> dict[str, str | None]:
    name = profile.name if _fits_a_label(profile.name) else None
    return {MANAGER_LABEL: MANAGER, NAME_LABEL: name, SET_LABEL: profile.cluster_set}


def _version(status: Json) -> str | None:
    return status.get("version", {}).get("kubernetes") or None


def _is_complete(claim: Json) -> bool:
    return bool(claim.get("name") and claim.get("value"))


def _properties(source: Json) -> list[Json]:
    claims = filter(_is_complete, source.get("clusterClaims", ()))
    return [{"name": claim["name"], "value": claim["value"]} for claim in claims]


def _conditions(conditions: list[Json], source: Json, now: datetime) -> list[Json]:
    for ours, theirs in CONDITIONS.items():
        if found := find_condition(source.get("conditions"), theirs):
            conditions = set_condition(
                conditions, ours, found["status"], found["reason"], found["message"], now=now
            )
        else:
            conditions = [condition for condition in conditions if condition["type"] != ours]
    return conditions
