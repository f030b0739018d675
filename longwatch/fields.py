"""Field paths, and cutting an object down to the fields that a watch declares."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

from longwatch.kube import Json

# A key, or the (field, value) that picks items out of a list.
_Segment: TypeAlias = str | tuple[str, str]
# None keeps the whole value.
FieldTree: TypeAlias = "dict[_Segment, FieldTree | None]"

_SEGMENT = re.compile(r"(?:^|\.)([^.\[\]\s]+)|\[([^\[\]=]+)(?:=([^\[\]]*))?\]")


def field_tree(paths: Iterable[str]) -> FieldTree:
    tree: FieldTree = {}
    for path in paths:
        *parents, leaf = _segments(path)
        branch: FieldTree | None = tree
        for segment in parents:
            branch = None if branch is None else branch.setdefault(segment, {})
        if branch is not None:
            branch[leaf] = None
    return tree


def project(value: Any, tree: "FieldTree | None") -> Any:
    """Keep what `tree` names. A parent left empty goes too, so that its mere arrival is no change."""
    if tree is None:
        return value
    if isinstance(value, list):
        return _project_items(value, tree) or None
    if not isinstance(value, dict):
        return None
    kept: Json = {}
    for key, subtree in tree.items():
        if key in value:
            child = value[key] if subtree is None else project(value[key], subtree)
            if child is not None:
                kept[key] = child  # type: ignore[index]
    return kept or None


def _project_items(items: list[Any], tree: FieldTree) -> list[Any]:
    kept = []
    for item in items:
        if not isinstance(item, dict):
            continue
        picked = project(item, tree) or {}
        for segment, subtree in tree.items():
            if isinstance(segment, tuple) and item.get(segment[0]) == segment[1]:
                picked |= {segment[0]: segment[1]} | (project(item, subtree) or {})
        if picked:
            kept.append(picked)
    return kept


def _segments(path: str) -> list[_Segment]:
    matches = list(_SEGMENT.finditer(path))
    if not matches or "".join(match[0] for match in matches) != path or path[0] in ".[":
        raise ValueError(
            f"{path!r} is not a field path; write it like spec.replicas, "
            "metadata.labels[example.com/team] or status.conditions[type=Ready].status"
        )
    return [m[1] or (m[2] if m[3] is None else (m[2], m[3])) for m in matches]
