"""Hides Secret data in the body of a write, wherever it appears, so that the body can be printed."""

from typing import Any

import orjson

from longwatch.kube import SECRET, Json
from longwatch.kube.writes import Write

HIDDEN = "(hidden)"
_SAFE_IN_A_SECRET = ("apiVersion", "kind", "type", "immutable")
_SAFE_IN_ITS_METADATA = (
    "name",
    "generateName",
    "namespace",
    "uid",
    "resourceVersion",
    "labels",
    "ownerReferences",
    "finalizers",
)


def shown_body(write: Write) -> Any:
    body = orjson.loads(write.encoded())
    to_a_secret = (write.kind.api_version, write.kind.name) == (SECRET.api_version, SECRET.name)
    if not to_a_secret or write.verb == "delete":
        return _without_secrets(body)
    if isinstance(body, list):
        return [_hidden_but(operation, ("op", "path", "from")) for operation in body]
    return _secret(body)


def _without_secrets(value: Any) -> Any:
    """Hide the Secrets nested in a value, since some kinds carry whole manifests."""
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") == SECRET.name and ("data" in value or "stringData" in value):
        return _secret(value)
    return {name: _without_secrets(item) for name, item in value.items()}


def _secret(body: Json) -> Json:
    shown: Json = _hidden_but(body, _SAFE_IN_A_SECRET)
    if "metadata" in body:
        # kubectl keeps a copy of the data in an annotation.
        shown["metadata"] = _hidden_but(body["metadata"], _SAFE_IN_ITS_METADATA)
    return shown


def _hidden_but(value: Any, safe: tuple[str, ...] = ()) -> Any:
    """Hide all values but those of the `safe` fields. Null is shown too, since it removes a field."""
    if isinstance(value, dict):
        return {name: item if name in safe else _hidden_but(item) for name, item in value.items()}
    return None if value is None else HIDDEN
