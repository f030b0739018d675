"""Lists a kind and then watches it. It keeps the last resourceVersion and no objects, and does not log."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field

from longwatch.kube import reading
from longwatch.kube.backoff import Backoff
from longwatch.kube.client import Kube
from longwatch.kube.errors import (
    ApiError,
    Expired,
    Forbidden,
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
# A watch that the server ends sooner than this, with nothing new, has failed.
_SHORT_WATCH = 0.9
# After this many failures in a row, list again. The watch may be stuck on one event, or the server may have
# been away for long enough to be restored from a snapshot and to pass our resourceVersion again.
_FAILURES_BEFORE_RELIST = 3
# A watch that ends within this many seconds of its requested timeout has simply expired.
_ON_SCHEDULE = 2.0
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
    """The list is complete: an object that was not listed since ListStarted does not exist."""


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
    """The server does not serve the kind. This is sent once, and ListStarted follows when it does."""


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
    since: str | None = None,
    only_changes: bool = False,
) -> AsyncGenerator[Event]:
    """Yield a list of the selected objects, then each change, and a new list if changes may have been missed.

    It never ends, and reports errors as events. A connection that is silent for `silence` seconds is
    replaced. A client that is limited to some namespaces must name one for a namespaced kind. A caller
    that has read the objects passes that resourceVersion as `since`, and gets no first list. With
    `only_changes`, a list is only a ListDone, which marks the moment from which changes are reported.
    """
    query = reading.selection(labels, fields)
    return _Informer(kube, kind, namespace, query, metadata_only, silence, since, only_changes).run()


@dataclass
class _Informer:
    kube: Kube
    kind: Kind
    namespace: str | None
    query: dict[str, str]
    metadata_only: bool
    silence: float
    version: str | None = None
    only_changes: bool = False
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_DELAY, LONGEST_DELAY))
    failures: int = 0
    # Whether the last watch ended in a way that a restore of etcd could have caused.
    cut_off: bool = False

    async def run(self) -> AsyncGenerator[Event]:
        absent = False
        while True:
            try:
                async with aclosing(self._list() if self.version is None else self._watch()) as events:
                    async for event in events:
                        absent = False
                        yield event
                        del event  # Otherwise a whole page stays in memory while the next is parsed.
            except KindMissing:
                self.version = None
                self.backoff.reset()
                if not absent:
                    yield KindAbsent()
                absent = True
                await asyncio.sleep(KIND_POLL * random.uniform(0.5, 1))
            except KubeError as error:
                # A list would only add to the load of a server that is throttling.
                self.failures += not (isinstance(error, ApiError) and error.status == 429)
                if _version_is_lost(error) or self.failures >= _FAILURES_BEFORE_RELIST:
                    self.version = None
                absent = False
                yield Interrupted(error)
                await self.backoff.wait()

    def _note_recovery(self) -> None:
        self.backoff.reset()
        self.failures = 0

    def _target(self, verb: str) -> Target:
        target = self.kube._target(verb, self.kind, self.namespace)
        if self.kube.namespaces and self.kind.namespaced and self.namespace is None:
            raise OutOfScope(f"cannot {target} everywhere: follow each of {', '.join(self.kube.namespaces)}")
        return target

    async def _list(self) -> AsyncGenerator[Event]:
        if self.only_changes:
            self.version, self.failures, self.cut_off = await self._current_version(), 0, False
            yield ListDone()
            return
        target, version = self._target("list"), None
        listing = reading.pages(
            self.kube._transport, target, self.query, metadata_only=self.metadata_only, timeout=self.silence
        )
        async with aclosing(listing):
            async for page in listing:
                if not page.resource_version:
                    raise _unwatchable(target)
                if version is None:
                    yield ListStarted()
                version = page.resource_version
                yield Listed(page.objects)
                del page
        # The backoff is not reset, because lists may keep working while every watch fails.
        self.version, self.failures, self.cut_off = version, 0, False
        yield ListDone()

    async def _watch(self) -> AsyncGenerator[Event]:
        target, start = self._target("watch"), self.version or ""
        was_cut_off, self.cut_off = self.cut_off, True
        # Not every kind gets bookmarks, so ask the server to end the watch before it counts as silent.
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
            if was_cut_off:
                await self._check_server_is_not_behind(start)
            try:
                yield Alive()
                async for chunk in chunks:
                    for line in _complete_lines(target, pending, chunk):
                        yield self._event(target, line)
                        if time.monotonic() > turn + _LONGEST_TURN:
                            await asyncio.sleep(0)
                            turn = time.monotonic()
            except (ApiError, Unreadable):
                # The connection itself is intact, so this is still the same server.
                self.cut_off = False
                raise
            except Unreachable:
                if time.monotonic() > opened + min(self.silence, LONGEST_DELAY):
                    self._note_recovery()
                raise
        if pending.strip():
            raise Unreachable(f"cannot {target}: the stream ended in the middle of an event")
        lasted = time.monotonic() - opened
        if lasted < _SHORT_WATCH and self.version == start:
            raise Unreachable(f"cannot {target}: the server ended the watch at once")
        self._note_recovery()
        self.cut_off = abs(lasted - lifetime) > _ON_SCHEDULE
        await asyncio.sleep(FIRST_DELAY - lasted)

    async def _check_server_is_not_behind(self, version: str) -> None:
        """After a restore of etcd, a watch from a newer resourceVersion gets no error and no events."""
        try:
            current = await self._current_version()
        except Forbidden:
            # Without the right to list, the watch is all that there is.
            return
        # An aggregated API server may use resourceVersions that are not numbers.
        if current.isdecimal() and version.isdecimal() and int(current) < int(version):
            raise Expired(
                f"cannot {self._target('watch')} from resourceVersion {version}: "
                f"the server is back at {current}, as after a restore of etcd"
            )

    async def _current_version(self) -> str:
        target = self._target("list")
        metadata = await reading.list_metadata(self.kube._transport, target, self.query)
        if not metadata.get("resourceVersion"):
            raise _unwatchable(target)
        return str(metadata["resourceVersion"])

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
            self.version = str(version)
            self._note_recovery()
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


def _unwatchable(target: Target) -> Unreadable:
    return Unreadable(f"cannot {target}: the list has no resourceVersion, so it cannot be watched")


def _version_is_lost(error: KubeError) -> bool:
    # "Too large" means that the server is behind our resourceVersion, as after a restore of etcd.
    return isinstance(error, Expired) or (
        isinstance(error, ApiError) and "Too large resource version" in error.message
    )
