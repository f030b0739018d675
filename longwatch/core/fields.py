"""Parses the field paths that a watch declares, and cuts an object down to those fields."""

import re
from collections.abc import Iterable
from functools import reduce
from itertools import pairwise
from typing import Any, TypeAlias

import orjson

from longwatch.kube import Json

# A map's key, a list's index, "*", "prefix/*", or the (field, value) that picks items out of a list.
_Segment: TypeAlias = str | tuple[str, str]
# None keeps the whole value.
FieldTree: TypeAlias = "dict[_Segment, FieldTree | None]"

# Quotes, slices, unions, comparisons and other wildcards are not supported, so they must not match.
_SEGMENT = re.compile(
    r"""(?:^|\.)(?P<name>\*|[^.\[\]\s*{}]+)
    | \[(?P<key>(?:[\w.-]+/)?\*|(?![-\d:,]*[:,][-\d:,]*\])[^\[\]=<>?*'"]+)\]
    | \[(?P<field>[\w/-]+)=(?![=\s'"])(?![^\]]*[,&]\s*\w+=)(?P<value>[^\[\]*]*)\]""",
    re.VERBOSE,
)
_POSITION = re.compile(r"\*|0|-?[1-9][0-9]*")
_FLAT_MAPS = (["metadata", "labels"], ["metadata", "annotations"])


def field_tree(paths: Iterable[str]) -> FieldTree:
    """Merge the paths into one tree. Raises ValueError for a path that could never match."""
    tree: FieldTree = {}
    for path in paths:
        branch: FieldTree | None = None
        for segment in reversed(_segments(path)):
            # An item that is picked by a field keeps that field.
            branch = {segment: _merge(branch, {segment[0]: None}) if isinstance(segment, tuple) else branch}
        tree = _merge(tree, branch) or {}
    return tree


def project(value: Any, tree: "FieldTree | None") -> Any:
    """Keep what `tree` names. A parent left empty is dropped too, so that adding one is not a change."""
    if tree is None:
        return value
    if isinstance(value, list):
        return _project_items(value, tree) or None
    if not isinstance(value, dict):
        return None
    if wildcards := [each for each in tree if isinstance(each, str) and each[-1] == "*"]:
        tree = {
            key: reduce(
                _merge, (tree[each] for each in wildcards if key.startswith(each[:-1])), tree.get(key, {})
            )
            for key in value
            if key in tree or any(key.startswith(each[:-1]) for each in wildcards)
        }
    kept: Json = {}
    for key, subtree in tree.items():
        if key in value:
            child = value[key] if subtree is None else project(value[key], subtree)
            if child is not None:
                kept[key] = child  # type: ignore[index]
    return kept or None


def _project_items(items: list[Any], tree: FieldTree) -> list[Any]:
    filters = [segment for segment in tree if isinstance(segment, tuple)]
    positions = [segment for segment in tree if isinstance(segment, str) and _POSITION.fullmatch(segment)]
    of_every_item = {key: tree[key] for key in tree if key not in filters and key not in positions}
    kept: list[Any] = []
    keeps_indexes = any(position != "*" for position in positions)
    for index, item in enumerate(items):
        subtrees = [tree[each] for each in filters if _has_value(item, *each)]
        if positions:
            subtrees += [
                tree[each] for each in positions if each in ("*", str(index), str(index - len(items)))
            ]
        if of_every_item:
            subtrees.append(of_every_item)
        if subtrees and (picked := project(item, reduce(_merge, subtrees))) is not None:
            if keeps_indexes:
                # Placeholders keep the item at its index, for key functions and so that a move is a change.
                kept += [{} if isinstance(other, dict) else None for other in items[len(kept) : index]]
            kept.append(picked)
    return kept


def _has_value(item: Any, field: str, text: str) -> bool:
    """A number or a boolean is compared as JSON writes it."""
    value = item.get(field) if isinstance(item, dict) else None
    return (orjson.dumps(value).decode() if isinstance(value, int | float) else value) == text


def _merge(one: "FieldTree | None", other: "FieldTree | None") -> "FieldTree | None":
    if one is None or other is None:
        return None
    return one | {key: _merge(one[key], sub) if key in one else sub for key, sub in other.items()}


def _segments(path: str) -> list[_Segment]:
    matches = list(_SEGMENT.finditer(path))
    segments: list[_Segment] = [m["name"] or m["key"] or (m["field"], m["value"]) for m in matches]
    if not path or "".join(m[0] for m in matches) != path or path[0] in ".[$" or _never_matches(segments):
        raise ValueError(
            f"{path!r} is not a field path; write it like spec.replicas, metadata.labels[example.com/team], "
            "spec.containers[0].image, spec.containers[*].image or status.conditions[type=Ready].status"
        )
    return segments


def _never_matches(segments: list[_Segment]) -> bool:
    """True for a label whose dots were read as separators, and for a path that takes a map for a list."""
    return (segments[:2] in _FLAT_MAPS and len(segments) > 3) or any(
        isinstance(first, tuple) and (isinstance(second, tuple) or second.lstrip("-").isdigit())
        for first, second in pairwise(segments)
    )
