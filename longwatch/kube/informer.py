"""List, then watch, for ever. It keeps no objects, only its place, and it does not log."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass

from longwatch.kube import reading
from longwatch.kube.client import Kube
from longwatch.kube.errors import (
    ApiError,
    Expired,
    KindMissing,
    KubeError,
    OutOfScope,
    Unreachable,
    Unreadable,
)
from longwatch.kube.kinds import Json, Kind
from longwatch.kube.refusals import from_status
from longwatch.kube.selectors import Selector
from longwatch.kube.targets import Target

FIRST_DELAY, LONGEST_DELAY = 0.2, 30.0
KIND_POLL = 2.0
_JITTER = 1.5
# A watch that the server ends sooner than this, with nothing new, has failed.
_SHORT_WATCH = 0.9
# A place at which the stream fails this often is given up for a fresh list.
_BAD_STREAMS = 3
_LONGEST_LINE = 64 * 2**20
_LONGEST_TURN = 0.01


@dataclass(frozen=True, slots=True)
class ListStarted:
    """A list begins. It replaces any list that has not reached ListDone."""


@dataclass(frozen=True, slots=True)
class Listed:
    objects: list[Json]


@dataclass(frozen=True, slots=True)
class ListDone:
    """What was listed since ListStarted is all there is."""


@dataclass(frozen=True, slots=True)
class Changed:
    object: Json


@dataclass(frozen=True, slots=True)
class Deleted:
    """The object is gone, or no longer selected."""

    object: Json


@dataclass(frozen=True, slots=True)
class Alive:
    """A watch opened, or a bookmark came."""


@dataclass(frozen=True, slots=True)
class KindAbsent:
    """The server does not serve the kind. Said once; ListStarted follows when it does."""


@dataclass(frozen=True, slots=True)
class Interrupted:
    """The informer is about to wait, and then to resume or list again."""

    error: KubeError


Event = ListStarted | Listed | ListDone | Changed | Deleted | Alive | KindAbsent | Interrupted


def follow(
    kube: Kube,
    kind: Kind,
    *,
    namespace: str | None = None,
    labels: str | Selector | None = None,
    fields: str | Mapping[str, str] | None = None,
    metadata_only: bool = False,
    silence: float = 90.0,
) -> AsyncGenerator[Event]:
    """Every change to the selected objects, or else a new list. Never ends, and reports errors as events.

    A connection that says nothing for `silence` seconds is replaced. A client that is limited to some
    namespaces follows a namespaced kind in one of them at a time.
    """
    return _Informer(kube, kind, namespace, reading.selection(labels, fields), metadata_only, silence).run()


@dataclass
class _Informer:
    kube: Kube
    kind: Kind
    namespace: str | None
    query: dict[str, str]
    metadata_only: bool
    silence: float
    version: str | None = None
    delay: float = FIRST_DELAY
    bad_streams: int = 0

    async def run(self) -> AsyncGenerator[Event]:
        absent = False
        while True:
            try:
                async with aclosing(self._list() if self.version is None else self._watch()) as events:
                    async for event in events:
                        absent = False
                        yield event
                        del event  # Or a whole page stays alive while the next is parsed.
            except KindMissing:
                self.version, self.delay = None, FIRST_DELAY
                if not absent:
                    yield KindAbsent()
                absent = True
                await asyncio.sleep(KIND_POLL * random.uniform(0.5, 1))
            except KubeError as error:
                if _place_is_lost(error) or self.bad_streams >= _BAD_STREAMS:
                    self.version = None
                absent = False
                yield Interrupted(error)
                await asyncio.sleep(self.delay * random.uniform(1, _JITTER))
                self.delay = min(self.delay * 2, LONGEST_DELAY / _JITTER)

    def _target(self, verb: str) -> Target:
        target = self.kube._target(verb, self.kind, self.namespace)
        if self.kube.namespaces and self.kind.namespaced and self.namespace is None:
            raise OutOfScope(f"cannot {target} everywhere: follow each of {', '.join(self.kube.namespaces)}")
        return target

    async def _list(self) -> AsyncGenerator[Event]:
        target, version = self._target("list"), None
        listing = reading.pages(
            self.kube._transport, target, self.query, metadata_only=self.metadata_only, timeout=self.silence
        )
        async with aclosing(listing):
            async for page in listing:
                if not page.resource_version:
                    raise Unreadable(
                        f"cannot {target}: the list has no resourceVersion, so it cannot be watched"
                    )
                if version is None:
                    yield ListStarted()
                version = page.resource_version
                yield Listed(page.objects)
                del page
        # The delay stays as it is: a list that works before each failed watch is no recovery.
        self.version, self.bad_streams = version, 0
        yield ListDone()

    async def _watch(self) -> AsyncGenerator[Event]:
        target, start = self._target("watch"), self.version or ""
        # Not every kind gets bookmarks, so the server is asked to end the watch before silence condemns it.
        lifetime = max(1, int(self.silence * random.uniform(0.7, 0.85)))
        query = self.query | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": start,
            "timeoutSeconds": str(lifetime),
        }
        chunks = self.kube._transport.stream(
            target, query, accept=reading.accept(self.metadata_only), silence=self.silence
        )
        pending = bytearray()
        async with aclosing(chunks):
            await anext(chunks)
            opened = turn = time.monotonic()
            try:
                yield Alive()
                async for chunk in chunks:
                    for line in _complete_lines(target, pending, chunk):
                        yield self._event(target, line)
                        if time.monotonic() > turn + _LONGEST_TURN:
                            await asyncio.sleep(0)
                            turn = time.monotonic()
            except (ApiError, Unreadable):
                self.bad_streams += 1
                raise
            except Unreachable:
                if time.monotonic() > opened + min(self.silence, LONGEST_DELAY):
                    self.delay = FIRST_DELAY
                raise
        if pending.strip():
            raise Unreachable(f"cannot {target}: the stream ended in the middle of an event")
        lasted = time.monotonic() - opened
        if lasted < _SHORT_WATCH and self.version == start:
            raise Unreachable(f"cannot {target}: the server ended the watch at once")
        self.delay = FIRST_DELAY
        await asyncio.sleep(FIRST_DELAY - lasted)

    def _event(self, target: Target, line: bytes) -> Event:
        event = reading.decode(target, line)
        change, obj = event.get("type"), event.get("object")
        if change == "ERROR" and isinstance(obj, dict):
            raise from_status(target, code if isinstance(code := obj.get("code"), int) else 500, obj)
        metadata = obj.get("metadata") if isinstance(obj, dict) else None
        version = metadata.get("resourceVersion") if isinstance(metadata, dict) else None
        if (
            change not in ("ADDED", "MODIFIED", "DELETED", "BOOKMARK")
            or not isinstance(obj, dict)
            or not version
        ):
            raise Unreadable(f"cannot {target}: the stream holds something that is not a watch event")
        if version != self.version:
            self.version, self.delay, self.bad_streams = str(version), FIRST_DELAY, 0
        if change == "BOOKMARK":
            return Alive()
        return (Deleted if change == "DELETED" else Changed)(reading.typed(self.kind, obj))


def _complete_lines(target: Target, pending: bytearray, chunk: bytes) -> list[bytes]:
    """The lines that `chunk` completes. The rest, which may end in half a character, stays in `pending`."""
    *lines, rest = chunk.split(b"\n")
    if lines:
        lines[0] = bytes(pending) + lines[0]
        pending.clear()
    pending += rest
    if len(pending) > _LONGEST_LINE:
        raise Unreadable(f"cannot {target}: an event is longer than {_LONGEST_LINE >> 20} MiB")
    return [line for line in lines if line and not line.isspace()]


def _place_is_lost(error: KubeError) -> bool:
    # "Too large" is a server that is behind us, as after etcd was restored from a backup.
    return isinstance(error, Expired) or (
        isinstance(error, ApiError) and "Too large resource version" in error.message
    )
