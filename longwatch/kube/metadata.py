"""Reads the metadata of plain JSON objects. A map that the server left out is returned as empty."""

from collections.abc import Iterable, Mapping

from longwatch.kube.kinds import Json


def key_of(obj: Json) -> str:
    """`namespace/name`, or the name alone of a cluster-scoped object. This is the object's own key."""
    namespace, name = obj["metadata"].get("namespace"), obj["metadata"]["name"]
    return f"{namespace}/{name}" if namespace else str(name)


def labels_of(obj: Json) -> Mapping[str, str]:
    """The object's labels, never None."""
    return obj["metadata"].get("labels") or {}


def annotations_of(obj: Json) -> Mapping[str, str]:
    """The object's annotations, never None."""
    return obj["metadata"].get("annotations") or {}


def is_terminating(obj: Json) -> bool:
    """Whether its deletion has begun. It then stays only for its finalizers or its grace period."""
    return bool(obj["metadata"].get("deletionTimestamp"))


def by_name(objects: Iterable[Json]) -> dict[str, Json]:
    """Objects of one namespace, or cluster-scoped ones, by name and in their order."""
    return {obj["metadata"]["name"]: obj for obj in objects}
