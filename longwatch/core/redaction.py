"""Hides Secret data in what a dry run prints."""

import base64
import re
from contextlib import suppress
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
# A shorter value, such as a port, is hidden only where it is a word of its own.
_SHORTEST_INSIDE_A_WORD = 6


class SecretValues:
    """The values of the Secrets that a pass has read or written, which it may have copied elsewhere."""

    def __init__(self) -> None:
        self._values: set[str] = set()

    def note(self, secret: Json) -> None:
        for text in _texts(secret.get("stringData")):
            self._values |= {text.strip(), base64.b64encode(text.encode()).decode()}
        for encoded in _texts(secret.get("data")):
            self._values.add(encoded)
            with suppress(ValueError):
                self._values.add(base64.b64decode(encoded).decode().strip())

    def hidden_in(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.hidden_in(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.hidden_in(item) for item in value]
        if not isinstance(value, str):
            return value
        # The longest goes first, since one value can hold another.
        found = sorted((each for each in self._values if each and each in value), key=len, reverse=True)
        return re.sub("|".join(map(_pattern, found)), HIDDEN, value) if found else value


def _texts(data: object) -> list[str]:
    return [value for value in data.values() if isinstance(value, str)] if isinstance(data, dict) else []


def _pattern(value: str) -> str:
    return re.escape(value) if len(value) >= _SHORTEST_INSIDE_A_WORD else rf"(?<!\w){re.escape(value)}(?!\w)"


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
