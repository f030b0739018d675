"""Decides, from an object's `managedFields`, whether a server-side apply would change it.

When in doubt it answers that the apply would change the object, for example where the server or a webhook
rewrites a value. The cost of that is one request that changes nothing.
"""

import base64
from typing import Any

import orjson

from longwatch.kube.kinds import SECRET, Json, Kind
from longwatch.kube.units import parse_quantity

# These identify the object or are set by the server, so no manager owns them.
_UNOWNED = ("name", "namespace", "uid", "resourceVersion", "generation", "creationTimestamp")
_QUANTITY_MAPS = (("resources", "limits"), ("resources", "requests"))
_ABSENT = object()


def is_applied(kind: Kind, body: Json, current: Json, manager: str, subresource: str | None) -> bool:
    """Whether `manager` owns exactly the fields of `body` in `current`, and they have the same values."""
    wanted = orjson.loads(orjson.dumps(body, option=orjson.OPT_UTC_Z))
    del wanted["apiVersion"], wanted["kind"]
    metadata = wanted.pop("metadata")
    for precondition in ("uid", "resourceVersion"):
        if metadata.get(precondition) not in (None, current["metadata"].get(precondition)):
            return False
    if owned_metadata := {name: value for name, value in metadata.items() if name not in _UNOWNED}:
        wanted["metadata"] = owned_metadata
    if kind == SECRET:
        current = current | {"stringData": _decoded(current.get("data") or {})}
    for entry in current["metadata"].get("managedFields") or ():
        ours = (entry.get("manager"), entry.get("operation")) == (manager, "Apply")
        if ours and entry.get("subresource") == subresource:
            same_version = entry.get("apiVersion") == kind.api_version
            return same_version and _same(wanted, current, entry.get("fieldsV1") or {}, kind)
    return False


def _same(wanted: Any, current: Any, owned: Json, kind: Kind, parents: tuple[str, ...] = ()) -> bool:
    members = {name: fields for name, fields in owned.items() if name != "."}
    if not members:
        # The value is owned as a whole. The server leaves out a map or a list that is empty.
        if current is _ABSENT:
            return wanted in ({}, [])
        # Only built-in kinds rewrite a quantity, and their groups have no dot.
        is_quantity = parents[-3:-1] in _QUANTITY_MAPS and "." not in kind.group
        return _equal(wanted, current) or (is_quantity and _same_quantity(wanted, current))
    if isinstance(wanted, dict) and isinstance(current, dict):
        return members.keys() == {f"f:{name}" for name in wanted} and all(
            _same(value, current.get(name, _ABSENT), members[f"f:{name}"], kind, (*parents, name))
            for name, value in wanted.items()
        )
    if isinstance(wanted, list) and isinstance(current, list):
        ours = [(item, fields) for item in current if (fields := _fields_of(item, members)) is not None]
        return len(wanted) == len(members) == len(ours) and all(
            _same(item, *present, kind, parents) for item, present in zip(wanted, ours, strict=True)
        )
    return False


def _same_quantity(wanted: Any, current: Any) -> bool:
    """Whether two quantities are equal, such as `1000m` and the `1` that the server stores for it."""
    try:
        return parse_quantity(wanted) == parse_quantity(current)
    except ValueError:
        return False


def _fields_of(item: Any, members: dict[str, Json]) -> Json | None:
    """What we own in a list's item. An item is named by its value (`v:`) or by its key fields (`k:`)."""
    for member, fields in members.items():
        name = orjson.loads(member[2:])
        if member.startswith("v:") and _equal(item, name):
            return fields
        if member.startswith("k:") and isinstance(item, dict) and name.items() <= item.items():
            return fields
    return None


def _equal(one: Any, other: Any) -> bool:
    # Compared as JSON, because Python holds that True equals 1.
    return orjson.dumps(one, option=orjson.OPT_SORT_KEYS) == orjson.dumps(other, option=orjson.OPT_SORT_KEYS)


def _decoded(data: dict[str, str]) -> dict[str, str]:
    """A Secret's data as `stringData`, which the server accepts but never returns."""
    return {name: base64.b64decode(value).decode(errors="replace") for name, value in data.items()}
