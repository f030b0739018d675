"""Which ClusterProfiles a namespace should hold, and what each should say."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import NamedTuple

from longwatch.kube import (
    CLUSTER_PROFILE,
    CLUSTER_PROFILE_V1ALPHA2,
    InvalidSelector,
    Json,
    Kind,
    Selector,
    by_name,
    find_condition,
    is_terminating,
    labels_of,
    set_condition,
)

_HUB = "cluster.open-cluster-management.io"
CLUSTER = Kind(f"{_HUB}/v1", "ManagedCluster", "managedclusters", namespaced=False)
CLUSTER_SET = Kind(f"{_HUB}/v1beta2", "ManagedClusterSet", "managedclustersets", namespaced=False)
BINDING = Kind(f"{_HUB}/v1beta2", "ManagedClusterSetBinding", "managedclustersetbindings")
PROFILE, PROFILE_V1ALPHA2 = CLUSTER_PROFILE, CLUSTER_PROFILE_V1ALPHA2

MANAGER = "open-cluster-management"
MEMBER_LABEL = f"{_HUB}/clusterset"
MANAGER_LABEL = "x-k8s.io/cluster-manager"
NAME_LABEL = "open-cluster-management.io/cluster-name"
SET_LABEL = "multicluster.x-k8s.io/clusterset"
# A profile's condition, and the cluster's condition that it copies.
CONDITIONS = {"ControlPlaneHealthy": "ManagedClusterConditionAvailable", "Joined": "ManagedClusterJoined"}

_LONGEST_LABEL_VALUE = 63
_MOST_TASKS = 2500
# With this many clusters, waiting for a consistent list delays a namespace's first profiles noticeably.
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
    """The writes for one namespace. If the namespace needs no workflow, `gone` says why."""

    gone: str = ""
    wanted: int = 0
    create: list[NewProfile] = field(default_factory=list)
    delete: list[OldProfile] = field(default_factory=list)
    update: list[str] = field(default_factory=list)
    faulty: bool = False
    # Made from the API server's cache, so it deletes nothing and a consistent pass must follow.
    provisional: bool = False
    # How many of the namespace's sets have a binding whose `Bound` is absent or Unknown.
    undecided: int = 0


Task = NewProfile | OldProfile | str


class Selection(NamedTuple):
    """What a namespace's bindings select."""

    # The clusters that must have a profile, by name.
    wanted: dict[str, Json]
    # The sets whose selectors are invalid, each with the error.
    broken: list[tuple[Json, str]]
    # The clusters that only undecided bindings select. Their profiles are neither created nor deleted.
    in_doubt: frozenset[str] = frozenset()

    def drops(self, name: str) -> bool:
        """Whether this cluster's profile is certainly unwanted. A broken set might select any cluster."""
        return not self.broken and name not in self.wanted and name not in self.in_doubt


def is_ours(profile: Json) -> bool:
    """Whether we manage the profile. The spec decides, because it is immutable and the label is not."""
    return bool(profile["spec"]["clusterManager"]["name"] == MANAGER)


def bound_sets(bindings: Iterable[Json]) -> set[str]:
    return {name for each in bindings if (name := set_named_by(each)) and _bound(each) == "True"}


def undecided_sets(bindings: list[Json]) -> set[str]:
    """The sets whose bindings the hub has neither accepted nor refused, as after a restore from backup."""
    named = {name for each in bindings if (name := set_named_by(each)) and _bound(each) == "Unknown"}
    return named - bound_sets(bindings)


def set_named_by(binding: Json) -> str | None:
    name: str | None = binding.get("spec", {}).get("clusterSet")
    return name


def selector_of(cluster_set: Json) -> Selector:
    """The label selector for the set's clusters. Raises InvalidSelector."""
    choice = cluster_set.get("spec", {}).get("clusterSelector", {})
    kind, name = choice.get("selectorType"), cluster_set["metadata"]["name"]
    if kind == "LabelSelector":
        return Selector.parse(choice.get("labelSelector"))
    if kind and kind != "ExclusiveClusterSetLabel":
        raise InvalidSelector(f"selectorType {kind!r:.80} is not ExclusiveClusterSetLabel or LabelSelector")
    return Selector.parse({"matchLabels": {MEMBER_LABEL: name}} if _fits_a_label(name) else None)


def server_side_filter(bound: set[str], sets: Iterable[Json]) -> Selector | None:
    """The selector that covers every cluster a pass needs, or None if that takes a union of several."""
    selectors, broken = _evaluate(bound, sets)
    return selectors.pop() if len(selectors) == 1 and not broken else None


def select(
    bound: set[str], sets: list[Json], clusters: Collection[Json], undecided: Collection[str] = ()
) -> Selection:
    """An undecided set allows only what would be right whether its binding turns out True or False."""

    def members(selectors: set[Selector]) -> dict[str, Json]:
        living = (cluster for cluster in clusters if not is_terminating(cluster))
        return by_name(each for each in living if any(one.matches(labels_of(each)) for one in selectors))

    (certain, broken), (possible, also_broken) = _evaluate(bound, sets), _evaluate(undecided, sets)
    wanted = members(certain)
    return Selection(wanted, broken + also_broken, frozenset(members(possible).keys() - wanted.keys()))


def tasks(
    selection: Selection, clusters: Mapping[str, Json], profiles: Mapping[str, Json], now: datetime
) -> list[Task]:
    """The profiles to create, the profiles to delete, and the names of those to update."""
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
    """Sort creates, then deletes, then updates, so that every profile exists before any is filled in."""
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
    """A plan that is safe to make from cached lists: one batch of updates, or a large namespace's creates."""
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
    """The merge patch that restores our labels and the display name. It is empty if they are correct."""
    name, present = profile["metadata"]["name"], labels_of(profile)
    wanted = _labels(NewProfile(name, _exclusive_set(cluster)))
    patch: Json = {}
    if labels := {key: value for key, value in wanted.items() if present.get(key) != value}:
        patch["metadata"] = {"labels": labels}
    if profile["spec"].get("displayName") != name:
        patch["spec"] = {"displayName": name}
    return patch


def status_patch(profile: Json, cluster: Json, now: datetime) -> Json:
    """The merge patch that copies the cluster's status to the profile. It is empty if nothing differs."""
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


def has_repeated_claim(cluster: Json) -> bool:
    status = cluster.get("status", {})
    return len(_properties(status)) < sum(map(_is_complete, status.get("clusterClaims", ())))


def _bound(binding: Json) -> str:
    condition = find_condition(binding.get("status", {}).get("conditions"), "Bound")
    return str(condition["status"]) if condition else "Unknown"


def _evaluate(bound: Collection[str], sets: Iterable[Json]) -> tuple[set[Selector], list[tuple[Json, str]]]:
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
    """v1alpha2 refuses two properties of one name, so the first claim of each name counts."""
    values: dict[str, str] = {}
    for claim in filter(_is_complete, source.get("clusterClaims", ())):
        values.setdefault(claim["name"], claim["value"])
    return [{"name": name, "value": value} for name, value in values.items()]


def _conditions(conditions: list[Json], source: Json, now: datetime) -> list[Json]:
    for ours, theirs in CONDITIONS.items():
        if found := find_condition(source.get("conditions"), theirs):
            conditions = set_condition(
                conditions, ours, found["status"], found["reason"], found["message"], now=now
            )
        else:
            conditions = [condition for condition in conditions if condition["type"] != ours]
    return conditions
