"""Describes a write for the engine, and builds the preconditions that a write carries."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import orjson

from longwatch.kube.kinds import Json, Kind

_NOT_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


@dataclass(frozen=True)
class Write:
    verb: str
    kind: Kind
    namespace: str | None
    name: str
    subresource: str | None
    body: Any = field(repr=False)
    cluster: str = ""

    def __str__(self) -> str:
        what = "/".join(filter(None, (self.kind.name, self.subresource)))
        where = f" in cluster {self.cluster}" if self.cluster else ""
        return f"{self.verb} {what} {'/'.join(filter(None, (self.namespace, self.name)))}{where}"

    def encoded(self) -> bytes:
        content = orjson.dumps(self.body, option=orjson.OPT_UTC_Z)
        if self.verb != "apply":
            return content
        # The server reads an apply as YAML, which rejects or alters some characters unless escaped.
        return _NOT_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", content.decode()).encode()

    def imagined(self, current: Json | None) -> Json:
        """Estimate the server's answer for a dry run. Every patch is treated as a merge patch."""
        metadata = {"name": self.name, "uid": "dry-run", "resourceVersion": "0", "generation": 1}
        if self.namespace:
            metadata["namespace"] = self.namespace
        new = {"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": metadata}
        body = orjson.loads(self.encoded())
        return _merged(current or new, body if isinstance(body, dict) else {})


def _merged(obj: Json, patch: Json) -> Json:
    merged = dict(obj)
    for name, value in patch.items():
        if value is None:
            merged.pop(name, None)
        elif isinstance(value, dict):
            merged[name] = _merged(old if isinstance(old := obj.get(name), dict) else {}, value)
        else:
            merged[name] = value
    return merged


@dataclass(frozen=True)
class Interceptor:
    before: Callable[[Write], None]
    after: Callable[[Write], None]
    send: bool = True
    prepare: Callable[[], Awaitable[None]] | None = None


def preconditions(uid: str | None, resource_version: str | None) -> Json:
    if uid == "" or resource_version == "":
        # The server reads an empty precondition as none, and would write to whatever is there.
        raise ValueError(
            "a uid or resource_version precondition is empty: pass the one that was read, or None"
        )
    return {key: value for key, value in (("uid", uid), ("resourceVersion", resource_version)) if value}


def delete_options(uid: str | None, resource_version: str | None, grace_period: int | None) -> Json:
    options: Json = {}
    if required := preconditions(uid, resource_version):
        options["preconditions"] = required
    if grace_period is not None:
        options["gracePeriodSeconds"] = grace_period
    return options


def guarded(patch: Json | list[Json], required: Json) -> Json | list[Json]:
    """The patch with its preconditions inside, which is the only place where the server takes them."""
    if not required:
        return patch
    if isinstance(patch, list):
        # A failed `test` operation looks like any other bad patch. Setting the field gives a clear conflict.
        return [*patch, *({"op": "add", "path": f"/metadata/{k}", "value": v} for k, v in required.items())]
    return {**patch, "metadata": {**(patch.get("metadata") or {}), **required}}
