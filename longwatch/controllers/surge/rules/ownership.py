"""Gives a count back to the field managers that owned it before a surge.

Whoever changes a field becomes its owner in `metadata.managedFields`, and the next server-side apply of
another value then fails with a conflict. So the write that changes a count also notes the previous owners
in an annotation, and a last write after the surge puts them back. That has to be a write of its own,
because the scale-back makes us the owner again.
"""

import json
from copy import deepcopy

from longwatch.controllers.surge.rules.scalers import floor_field
from longwatch.kube import Json, annotations_of

OWNERS = "surge.longwatch/count-owners"
MANAGER = "longwatch-surge"

# What identifies an entry of managedFields.
_IDENTITY = ("manager", "operation", "apiVersion", "subresource")


def note_owners(obj: Json, surge_annotation: str) -> Json:
    """The annotation, if one is needed, for a write that is about to change the count.

    An owner of both the count and `surge_annotation` is Azure's controller, which must not get it back.
    """
    owners = [entry for entry in _entries(obj) if _owns_count(entry, obj)]
    if not _entries(obj) or (owners and all(entry["manager"] == MANAGER for entry in owners)):
        return {}
    noted = [
        {key: entry[key] for key in _IDENTITY if entry.get(key)}
        for entry in owners
        if entry["manager"] != MANAGER and not _owns(entry, "metadata", "annotations", surge_annotation)
    ]
    return {OWNERS: json.dumps(noted, separators=(",", ":"))}


def is_borrowed(obj: Json) -> bool:
    """Whether we own the count, or a note of its owners is left on the object."""
    return OWNERS in annotations_of(obj) or _we_own_count(obj)


def hand_back(obj: Json) -> Json | None:
    """The patch that removes our entry and the note, and restores the noted owners. None if it is done.

    Where the note is missing, as after a surge of 0.1.0, the count is left with no owner, so that anyone can
    apply it. If someone has set the count since we did, it stays theirs.
    """
    if not is_borrowed(obj):
        return None
    entries = deepcopy([entry for entry in _entries(obj) if entry["manager"] != MANAGER])
    if _we_own_count(obj):
        for owner in _noted(obj):
            entry = next((each for each in entries if _is_same(each, owner)), None)
            if not entry:  # The server drops an entry once it owns nothing.
                entries.append(entry := owner | {"fieldsType": "FieldsV1"})
            entry.setdefault("fieldsV1", {}).setdefault("f:spec", {})[f"f:{floor_field(obj)}"] = {}
    # One empty entry is the documented way to ask for none.
    metadata: Json = {"managedFields": entries or [{}]}
    if OWNERS in annotations_of(obj):
        metadata["annotations"] = {OWNERS: None}
    return {"metadata": metadata}


def _entries(obj: Json) -> list[Json]:
    return obj["metadata"].get("managedFields") or []


def _owns(entry: Json, *path: str) -> bool:
    fields = entry.get("fieldsV1") or {}
    for name in path[:-1]:
        fields = fields.get(f"f:{name}") or {}
    return f"f:{path[-1]}" in fields


def _owns_count(entry: Json, obj: Json) -> bool:
    return _owns(entry, "spec", floor_field(obj))


def _we_own_count(obj: Json) -> bool:
    return any(entry["manager"] == MANAGER and _owns_count(entry, obj) for entry in _entries(obj))


def _is_same(entry: Json, owner: Json) -> bool:
    """A manager has one entry for all its applies, and one for its updates in each API version."""
    keys = [key for key in _IDENTITY if key != "apiVersion" or owner["operation"] != "Apply"]
    return all(entry.get(key) == owner.get(key) for key in keys)


def _noted(obj: Json) -> list[Json]:
    """Anyone can edit the annotation, so whatever is not a field manager's identity is ignored."""
    try:
        noted = json.loads(annotations_of(obj).get(OWNERS, ""))
    except (ValueError, RecursionError):
        return []
    return [
        owner
        for owner in (noted if isinstance(noted, list) else ())
        if isinstance(owner, dict)
        and {"manager", "operation", "apiVersion"} <= set(owner) <= set(_IDENTITY)
        and all(isinstance(value, str) and 0 < len(value) <= 128 for value in owner.values())
        and owner["operation"] in ("Apply", "Update")
        and owner["manager"] != MANAGER
    ]
