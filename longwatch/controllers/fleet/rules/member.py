"""What is written to one cluster, and what its object and its nodes say about the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from longwatch.kube import (
    Json,
    Kind,
    Selector,
    annotations_of,
    find_condition,
    is_terminating,
    key_of,
    labels_of,
)

OWNER = "fleet.longwatch/owner"
_KINDS = {
    (kind.api_version, kind.name): kind
    for name in ("NodeWright", "Skyhook")
    for kind in [Kind(f"{name.lower()}.nvidia.com/v1alpha1", name, f"{name.lower()}s", namespaced=False)]
}
# With one of these conditions, a rollout goes no further until a person acts.
HALTS = {
    *("SpecInvalid", "DependencyGraphInvalid", "OptionInvalid", "DeploymentPolicyNotFound", "StageRefused"),
    *("NodeStateMalformed", "NodeStateNotMigrated", "RolloutStopped", "SoakFailed", "OperationFailed"),
    *("NodeVanished", "UpdatedNodesDown"),
}
_SCALED_DOWN = {"ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"}


@dataclass(frozen=True)
class Written:
    kind: Kind
    name: str
    uid: str
    generation: int
    had_finalizer: bool


@dataclass(frozen=True)
class News:
    """NVIDIA's operator stamps a generation only as it turns complete, so never one that needs no work."""

    state: Literal["complete", "still complete", "halted"]
    cause: str = ""


@dataclass(frozen=True)
class Soak:
    """The two times are the latest among the nodes when it began, so the hub's clock plays no part."""

    seconds: float
    created: str
    ready: str


def check_template(template: Json) -> Kind:
    """Raises ValueError."""
    if not (kind := _KINDS.get((str(template.get("apiVersion")), str(template.get("kind"))))):
        raise ValueError(f"the template must be a {' or a '.join(f'{k} of {v}' for v, k in _KINDS)}")
    metadata, spec = template.get("metadata"), template.get("spec")
    if not (isinstance(spec, dict) and isinstance(metadata, dict) and isinstance(metadata.get("name"), str)):
        raise ValueError("the template needs a metadata.name and a spec")
    for field in sorted(template.keys() - {"apiVersion", "kind", "metadata", "spec"}):
        raise ValueError(f"the template cannot have the field {field!r:.80}")
    for field in sorted(metadata.keys() - {"name"}):
        if field not in ("labels", "annotations"):
            raise ValueError(f"the template's metadata cannot have the field {field!r:.80}")
        if not isinstance(values := metadata[field], dict) or not all(
            isinstance(v, str) for v in values.values()
        ):
            raise ValueError(f"the template's {field} must be a map of text; put each value in quotes")
    Selector.parse(spec.get("nodeSelectors"))
    return kind


def owner_of(hub_uid: str, key: str) -> str:
    """A FleetRollout that is made again takes its objects back. One of that name on another hub does not."""
    return f"{hub_uid[:8]}/{key}"


def manifest(template: Json, owner: str, current: Json | None) -> Json:
    """The object to apply. Raises ValueError if someone else has made the current one."""
    if current and annotations_of(current).get(OWNER) != owner:
        raise ValueError(f"its object was made by someone else; annotation {OWNER}={owner} hands it over")
    metadata = template["metadata"]
    # No object has this version, so the server either creates one or answers with a conflict.
    version = current["metadata"]["resourceVersion"] if current else "1"
    annotations = metadata.get("annotations", {}) | {OWNER: owner}
    return template | {"metadata": metadata | {"annotations": annotations, "resourceVersion": version}}


def check_unchanged(obj: Json | None, written: Written) -> Json:
    """Raises ValueError if the object is no longer the one that we wrote."""
    if not obj or obj["metadata"]["uid"] != written.uid or is_terminating(obj):
        raise ValueError(f"{written.kind.name} {written.name} was deleted on the cluster")
    # NVIDIA's operator rewrites the spec in its own form when it adds its finalizer.
    fields = (entry.get("fieldsV1", {}) for entry in obj["metadata"].get("managedFields", ()))
    rewrites = any("f:spec" in each and "f:finalizers" in each.get("f:metadata", {}) for each in fields)
    if obj["metadata"]["generation"] - written.generation > (rewrites and not written.had_finalizer):
        raise ValueError(f"the spec of {written.kind.name} {written.name} was edited on the cluster")
    return obj


def selector_of(obj: Json) -> Selector:
    return Selector.parse(obj["spec"].get("nodeSelectors") or {})


def news_of(obj: Json, erroring_nodes: Sequence[Json]) -> News | None:
    """None while it goes on. Raises ValueError if it has no node, and so says nothing about the update."""
    status, conditions = obj.get("status") or {}, _current_conditions(obj)
    is_stamped = status.get("observedGeneration") == obj["metadata"]["generation"]
    is_ready = (find_condition(conditions, "Ready") or {}).get("status") == "True"
    if status.get("status") == "complete" and (is_stamped or is_ready):
        if status.get("completeNodes") == "0/0":
            raise ValueError(f"{obj['kind']} {key_of(obj)} selects none of the cluster's nodes")
        return News("complete" if is_stamped else "still complete")
    halts = [c["message"] for c in conditions if c["status"] == "True" and HALTS & {c["type"], c["reason"]}]
    halts += [f"node {key_of(node)} has failed" for node in erroring_nodes[:1] if conditions]
    return News("halted", halts[0]) if halts else None


def progress(obj: Json) -> str:
    if not (conditions := _current_conditions(obj)):
        return "`rollout` or NVIDIA's operator to see it"
    told = (
        c
        for c in conditions
        if c["type"] == "Ready" or (c["status"] == "True" and c["type"] != "ApplyPackage")
    )
    # Later lines can hold a package's output.
    return "its rollout: " + "; ".join(dict.fromkeys(c["message"].partition("\n")[0] for c in told))


def _current_conditions(obj: Json) -> list[Json]:
    """Without the prefix that NVIDIA's operator gives to some types."""
    conditions, generation = (obj.get("status") or {}).get("conditions") or (), obj["metadata"]["generation"]
    current = (each for each in conditions if each.get("observedGeneration") == generation)
    return [each | {"type": each["type"].rpartition("/")[2]} for each in current]


def begin_soak(seconds: float, nodes: Sequence[Json]) -> Soak:
    created = max((node["metadata"]["creationTimestamp"] for node in nodes), default="")
    return Soak(
        seconds, created, max((_ready(node).get("lastTransitionTime", "") for node in nodes), default="")
    )


def check_healthy(soak: Soak, kind: Kind, nodes: Sequence[Json]) -> None:
    """Raises ValueError. Nodes that an autoscaler adds or removes meanwhile do not count."""
    if not nodes:
        raise ValueError("all of its selected nodes are gone")
    for node in nodes:
        taints = {taint["key"] for taint in node.get("spec", {}).get("taints", ())}
        is_passing = node["metadata"]["creationTimestamp"] > soak.created or taints & _SCALED_DOWN
        if is_passing or is_terminating(node) or labels_of(node).get(f"{kind.group}/ignore") == "true":
            continue
        if _ready(node).get("status") != "True":
            raise ValueError(f"node {key_of(node)} is not Ready")
        if _ready(node).get("lastTransitionTime", "") > soak.ready:
            raise ValueError(f"node {key_of(node)} was not Ready for a time")


def _ready(node: Json) -> Json:
    return find_condition((node.get("status") or {}).get("conditions"), "Ready") or {}
