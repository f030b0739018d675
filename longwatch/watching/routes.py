"""Maps a change in the cluster to the keys that it wakes in one controller."""

import asyncio
import logging

import orjson
import structlog

from longwatch.core.cache import Cache, ObjectStore
from longwatch.core.declaration import Controller, Watch, key_shape
from longwatch.core.fields import field_tree, project
from longwatch.core.keys import KeyedBy, check_key, is_in_scope
from longwatch.core.text import explain, frames_of
from longwatch.core.wire.keys import Cause
from longwatch.kube import Json, Kind, key_of
from longwatch.process import metrics
from longwatch.watching.wakeups import Wakeups

_ALWAYS = ("metadata.name", "metadata.namespace", "metadata.uid", "metadata.deletionTimestamp")
_OWNERS = "metadata.ownerReferences"
_ANY_CHANGE = ("metadata.resourceVersion", "metadata.labels", _OWNERS)
_METADATA = field_tree([*_ALWAYS, *_ANY_CHANGE])
_OBJECTS_PER_TURN = 200

log = structlog.get_logger()
trace = logging.getLogger(__name__)


class Routes:
    """All the watches of one controller."""

    def __init__(self, controller: Controller, namespaces: tuple[str, ...], wakeups: Wakeups) -> None:
        self.controller, self.namespaces, self.wakeups = controller, namespaces, wakeups
        self.shape = key_shape(controller)
        self.routes = [
            Route(watch, self)
            for watch in controller.watches
            if not watch.only_if or getattr(controller.settings, watch.only_if)
        ]
        self.cache = Cache(
            {route.watch.kind: route.store for route in reversed(self.routes)}, controller.settings
        )
        # False until every watch has listed, because a key function would see an incomplete cache.
        # Events wake nothing until then, and a sweep of all keys follows.
        self.live = False

    async def every_key(self) -> list[str]:
        """After the first lists, the keys whose objects changed most recently come first."""
        if self.controller.sentinel:
            return [self.controller.sentinel]
        newest: dict[str, int] = {}
        for route in self.routes:
            versions, route.versions = route.versions, {}
            for position, data in enumerate(route.store.values(), 1):
                obj = orjson.loads(data)
                version = versions.get(key_of(obj), 0)
                for key in route.keys(obj):
                    newest[key] = max(newest.get(key, 0), version)
                if position % _OBJECTS_PER_TURN == 0:
                    await asyncio.sleep(0)
        return sorted(newest, key=newest.__getitem__, reverse=True)


class Route:
    """One watch of one controller."""

    def __init__(self, watch: Watch, siblings: Routes) -> None:
        self.watch, self.siblings, self.store = watch, siblings, ObjectStore()
        declared = _ANY_CHANGE if watch.fields is None else watch.fields
        self._fields = field_tree([*_ALWAYS, *declared, *([_OWNERS] if watch.owner else [])])
        self.metadata_only = set(self._fields) == {"metadata"}
        self._seen = metrics.EVENTS.labels(siblings.controller.name)
        self._filtered = metrics.FILTERED.labels(siblings.controller.name)
        self._last_error = ""
        # Each object's resourceVersion, from the first list until the sweep that follows.
        self.versions: dict[str, int] = {}

    def update(self, namespace: str, name: str, obj: Json | None) -> None:
        """Take in an object's new state, or None for a deletion."""
        new = None if obj is None else self._cut_down(obj)
        old = self.store.put(namespace, name, new)
        if not self.siblings.live:
            # An aggregated API server may use resourceVersions that are not numbers.
            if obj and (version := obj["metadata"].get("resourceVersion", "")).isdecimal():
                self.versions[_join(namespace, name)] = int(version)
            return
        self._seen.inc()
        change, keys, had = "no watched field changed", set[str](), set[str]()
        if old != new:
            before, after = (orjson.loads(data) if data else None for data in (old, new))
            # This comes first, because a key function may modify the object that it is given.
            change = self._change(before, after)
            had = self.keys(before)
            keys = had | self.keys(after)
        controller, kind = self.siblings.controller, self.watch.kind.name
        if trace.isEnabledFor(logging.DEBUG):
            about = {"controller": controller.name, "kind": kind, "object": _join(namespace, name)}
            trace.debug("watch event", extra=about | {"change": change, "keys": sorted(keys)})
        if not keys:
            self._filtered.inc()
            return
        own_key = _join(namespace, name)
        cause = Cause("event", f"{kind} {own_key} {change}")
        for key in keys:
            self.siblings.wakeups.wake(controller, key, cause, is_first=key == own_key and key not in had)

    def keys(self, obj: Json | None) -> set[str]:
        """The keys that an object wakes. An error in a key function is logged, and the watch goes on."""
        if not obj:
            return set()
        own_key = key_of(obj)
        try:
            mapped = self._map(obj)
        except (Exception, SystemExit) as error:
            self._report(own_key, error)
            return set()
        keys, shape = set(), self.siblings.shape
        for key in mapped:
            try:
                check_key(key, shape)
            except Exception as error:
                self._report(own_key, error)
            else:
                keys.add(key)
        return {key for key in keys if is_in_scope(key, shape, self.siblings.namespaces)}

    def _cut_down(self, obj: Json) -> bytes:
        try:
            return orjson.dumps(project(obj, self._fields), option=orjson.OPT_SORT_KEYS)
        except orjson.JSONEncodeError:
            # The object is nested too deeply to encode. Keep its resourceVersion, so every change counts.
            return orjson.dumps(project(obj, _METADATA))

    def _change(self, old: Json | None, new: Json | None) -> str:
        if old and new:
            return "changed" if old["metadata"].get("uid") == new["metadata"].get("uid") else "replaced"
        if selector := selection_of(self.watch):
            return f"{'entered' if new else 'left'} the selection {selector}"
        return "created" if new else "deleted"

    def _map(self, obj: Json) -> list[str]:
        siblings, metadata = self.siblings, obj["metadata"]
        if self.watch.keys:
            keys = self.watch.keys(obj, siblings.cache)
            return [keys] if isinstance(keys, str) else list(keys)
        if siblings.controller.sentinel:
            return [siblings.controller.sentinel]
        if self.watch.owner:
            return _owner_keys(metadata, self.watch.owner, siblings.shape)
        return [_key(metadata.get("namespace"), metadata["name"], siblings.shape)]

    def _report(self, about: str, error: BaseException) -> None:
        if explain(error) != self._last_error:
            self._last_error = explain(error)
            log.error(
                "could not map an object to its keys",
                controller=self.siblings.controller.name,
                kind=self.watch.kind.name,
                object=about,
                error=self._last_error,
                frames=frames_of(error),
            )


def selection_of(watch: Watch) -> str:
    return ",".join(filter(None, (watch.label_selector, watch.field_selector)))


def _owner_keys(metadata: Json, owner: Kind, shape: KeyedBy) -> list[str]:
    return [
        _key(metadata.get("namespace") if owner.namespaced else None, reference["name"], shape)
        for reference in metadata.get("ownerReferences", ())
        if reference.get("controller")
        and reference["kind"] == owner.name
        and reference["apiVersion"].rpartition("/")[0] == owner.group
    ]


def _key(namespace: str | None, name: str, shape: KeyedBy) -> str:
    return {"name": name, "namespace": namespace or name}.get(shape) or _join(namespace, name)


def _join(namespace: str | None, name: str) -> str:
    return f"{namespace}/{name}" if namespace else name
