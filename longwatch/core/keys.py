"""Keys, and the workflow ids made from them."""

import hashlib
import re
from collections.abc import Sequence
from typing import Literal

from longwatch.core.text import one_line

KeyedBy = Literal["namespace/name", "name", "namespace"]

# The width of the workflow id column in Temporal's SQL stores.
_LONGEST_ID = 255
_LONGEST_NAME = 253


class InvalidKey(ValueError):
    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"invalid key {one_line(key, 80)!r}: {reason}")


class KeyOutOfScope(InvalidKey):
    """The key is in a namespace that this process was not given."""


def check_key(key: str, keyed_by: KeyedBy | None = None) -> None:
    """Raise InvalidKey if the key cannot name a Kubernetes object, or does not have the shape `keyed_by`."""
    parts = key.split("/")
    if len(parts) > 2 or (keyed_by and len(parts) != len(keyed_by.split("/"))):
        raise InvalidKey(key, f"expected <{keyed_by or 'name> or <namespace/name'}>")
    for part in parts:
        if part in ("", ".", "..") or "%" in part or not part.isprintable():
            raise InvalidKey(key, "that cannot be the name of a Kubernetes object")
        if len(part) > _LONGEST_NAME:
            raise InvalidKey(key, f"a name has at most {_LONGEST_NAME} characters")


def namespace_of(key: str, keyed_by: KeyedBy) -> str | None:
    return None if keyed_by == "name" else key.partition("/")[0]


def is_in_scope(key: str, keyed_by: KeyedBy, namespaces: Sequence[str]) -> bool:
    return not namespaces or namespace_of(key, keyed_by) in (None, *namespaces)


def id_prefix(instance: str, controller: str) -> str:
    return f"{instance}/{controller}/"


def workflow_id(instance: str, controller: str, key: str) -> str:
    return within_id_limit(id_prefix(instance, controller) + key)


def within_id_limit(workflow_id: str) -> str:
    full = workflow_id.encode()
    if len(full) <= _LONGEST_ID:
        return full.decode()
    # No key contains "%", so a shortened id can be recognised and never equals another key's full id.
    suffix = "%" + hashlib.sha256(full).hexdigest()[:16]
    return full[: _LONGEST_ID - len(suffix)].decode(errors="ignore") + suffix


def split_id(workflow_id: str) -> tuple[str, str, str]:
    """The instance, the controller and the key in an id. The key is cut short if the id was."""
    instance, controller, key, *_ = *workflow_id.split("/", 2), "", ""
    return instance, controller, key


def check_instance(instance: str) -> None:
    """Check an instance's name. A slash would let ids collide, and a long name leaves no room for keys."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,99}", instance):
        raise ValueError(
            f"{one_line(instance, 80)!r} cannot be an instance or its task queue: "
            "use up to 100 letters, digits and the characters . _ : @ -"
        )
