"""The watches that all of a worker's operations share. They report changes to what a step has read.

Each distinct read has a watch of its own, until a kind has many in one namespace. Then one watch serves them
all, and the worker does the selecting.
"""

import asyncio
import contextvars
import math
import re
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import structlog

from longwatch.kube import Json, Kind, Kube, informer, key_of, labels_of, reading
from longwatch.kube.errors import Expired
from longwatch.kube.members import Members
from longwatch.kube.reading import Read

NARROW_WATCHES = 8
# A subscription begins after its read, so it is first shown the changes of the last this many seconds.
_REPLAYED = 5.0
# An operation's next step is likely to need the same watch.
_KEPT_WHILE_UNUSED = 10.0
_LABEL = re.compile(r"[\w./-]+=[\w.-]*")
_FIELD = re.compile(r"(metadata\.name|spec\.nodeName)=[\w.-]+")

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Change:
    """`terms` are the selector terms that the object satisfies, with a dot before those on fields."""

    object: Json
    is_gone: bool
    key: str
    terms: frozenset[str]
    heard_at: float


@dataclass(eq=False)
class Subscription:
    """Follows one read.

    Attributes:
        on_change: Takes each later change, and whether the read would now return that object.
        on_gap: Is called when changes may have been missed.
    """

    read: Read
    on_change: Callable[[Change, bool], None]
    on_gap: Callable[[], None]
    watch: "_Watch | None" = None

    def __post_init__(self) -> None:
        self._terms, self._keys = _terms_of(self.read) or frozenset(), set(self.read.keys)

    @property
    def is_live(self) -> bool:
        return self.watch is not None and self.watch.is_open

    def close(self) -> None:
        if self.watch:
            self.watch.subscriptions.discard(self)
            self.watch.used_at, self.watch = time.monotonic(), None

    def offer(self, change: Change) -> None:
        matches = self._terms <= change.terms
        # An object that has lost a label matches no longer.
        if (matches or change.key in self._keys) and _is_later(change, self.read):
            self._keys.add(change.key)
            self.on_change(change, matches and not change.is_gone)


@dataclass(frozen=True)
class _Scope:
    read: Read
    with_content: bool


@dataclass(eq=False)
class _Watch:
    task: "asyncio.Task[None]" = field(init=False)
    subscriptions: set[Subscription] = field(default_factory=set)
    # It has every change that was made after `complete_since`.
    recent: deque[Change] = field(default_factory=deque)
    complete_since: float = field(default_factory=time.monotonic)
    used_at: float = -math.inf
    is_open: bool = False

    def add(self, subscription: Subscription) -> None:
        self.subscriptions.add(subscription)
        subscription.watch = self

    def hear(self, obj: Json, is_gone: bool) -> None:
        change = Change(obj, is_gone, key_of(obj), _terms_satisfied_by(obj), time.monotonic())
        self.recent.append(change)
        while self.recent[0].heard_at < change.heard_at - _REPLAYED:
            self.complete_since = self.recent.popleft().heard_at
        for subscription in list(self.subscriptions):
            subscription.offer(change)

    def begin_again(self) -> None:
        # Versions may have gone back, as after a restore of etcd.
        self.recent.clear()
        self.complete_since = time.monotonic()
        for subscription in list(self.subscriptions):
            subscription.on_gap()


class SharedWatches:
    def __init__(
        self, kube: Kube, only_by_name: Collection[Kind] = (), members: Members | None = None
    ) -> None:
        """The kinds in `only_by_name` never get a watch on a whole namespace, for lack of the right."""
        self._kube, self._only_by_name, self._members = kube, only_by_name, members or Members(kube)
        self._watches: dict[_Scope, _Watch] = {}

    async def run(self) -> None:
        """Close the unused watches, and all of them when cancelled."""
        try:
            while True:
                await asyncio.sleep(_KEPT_WHILE_UNUSED / 2)
                for scope, watch in list(self._watches.items()):
                    if watch.task.done():
                        watch.task.result()
                    if not watch.subscriptions and watch.used_at < time.monotonic() - _KEPT_WHILE_UNUSED:
                        self._watches.pop(scope).task.cancel()
        finally:
            for watch in self._watches.values():
                watch.task.cancel()

    def subscribe(self, subscription: Subscription) -> None:
        read = subscription.read
        scope, replaced = self._scope_for(read)
        if watch := self._watches.get(scope):
            watch.add(subscription)
            if read.asked_at < watch.complete_since:
                subscription.on_gap()
            else:
                for change in watch.recent:
                    subscription.offer(change)
            return
        watch = self._watches[scope] = _Watch()
        watch.add(subscription)
        # One object's version can be old, and a watch on a whole namespace would replay all since.
        following = self._follow(scope, watch, None if replaced else read.version)
        watch.task = asyncio.create_task(following, context=contextvars.Context())
        for old in map(self._watches.pop, replaced):
            old.task.cancel()
            for each in old.subscriptions:
                watch.add(each)

    def _scope_for(self, read: Read) -> tuple[_Scope, list[_Scope]]:
        """The watch that should serve a read, and the narrow ones whose place it takes."""
        with_content = read.cached or "spec." in (read.fields or "")
        whole = _Scope(Read(read.kind, read.namespace, cluster=read.cluster), with_content)
        narrow = _Scope(replace(whole.read, labels=read.labels, fields=read.fields), with_content)
        if narrow in self._watches or _terms_of(read) is None or read.kind in self._only_by_name:
            return narrow, []
        if whole in self._watches:
            return whole, []
        siblings = [
            scope
            for scope in self._watches
            if scope.read.cluster == read.cluster
            if (scope.read.kind, scope.read.namespace) == (read.kind, read.namespace)
            if scope.with_content == with_content and _terms_of(scope.read) is not None
        ]
        return (whole, siblings) if narrow == whole or len(siblings) >= NARROW_WATCHES else (narrow, [])

    async def _follow(self, scope: _Scope, watch: _Watch, since: str | None) -> None:
        read, last_error = scope.read, ""
        async for event in informer.follow(
            self._members.client(read.cluster) if read.cluster else self._kube,
            read.kind,
            namespace=read.namespace,
            labels=read.labels,
            fields=read.fields,
            metadata_only=not scope.with_content,
            since=since,
            only_changes=True,
        ):
            watch.is_open = isinstance(event, informer.Alive | informer.Changed | informer.Deleted)
            if isinstance(event, informer.Changed | informer.Deleted):
                watch.hear(event.object, isinstance(event, informer.Deleted))
            elif isinstance(event, informer.ListDone):
                watch.begin_again()
            # An object that has not changed for long is too old to watch from, and then a list follows.
            elif isinstance(event, informer.Interrupted) and not isinstance(event.error, Expired):
                if str(event.error) != last_error:
                    log.warning(
                        "cannot watch what a wait read, so it looks only every 30 s", error=str(event.error)
                    )
                last_error = str(event.error)


def _terms_of(read: Read) -> frozenset[str] | None:
    """None if only the server can evaluate the read's selectors."""
    labels, fields = (text.split(",") if text else [] for text in (read.labels, read.fields))
    if all(map(_LABEL.fullmatch, labels)) and all(map(_FIELD.fullmatch, fields)):
        return frozenset([*labels, *(f".{term}" for term in fields)])
    return None


def _terms_satisfied_by(obj: Json) -> frozenset[str]:
    spec = obj.get("spec")
    node = spec.get("nodeName") if isinstance(spec, dict) else None
    fields = f".metadata.name={obj['metadata'].get('name')}", f".spec.nodeName={node or ''}"
    return frozenset([*fields, *map("=".join, labels_of(obj).items())])


def _is_later(change: Change, read: Read) -> bool:
    changed, answered = reading.version_of(change.object) or "", read.version or ""
    # An aggregated API server may use resourceVersions that are not numbers.
    if changed.isdecimal() and answered.isdecimal():
        return int(changed) > int(answered)
    return change.heard_at >= read.asked_at
