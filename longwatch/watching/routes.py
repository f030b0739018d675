"""From a change in the cluster to the keys of one controller that it wakes."""

import asyncio
from collections.abc import AsyncIterator

import orjson
import structlog

from longwatch import metrics
from longwatch.declaration import Controller, Watch, key_shape
from longwatch.fields import field_tree, project
from longwatch.keys import KeyedBy, check_key, is_in_scope
from longwatch.kube import Json, Kind, key_of
from longwatch.text import explain, frames_of
from longwatch.watching.store import Cache, Store
from longwatch.watching.wakeups import Wakeups
from longwatch.wire import Cause

_ALWAYS = ("metadata.name", "metadata.namespace", "metadata.uid", "metadata.deletionTimestamp")
_OWNERS = "metadata.ownerReferences"
_ANY_CHANGE = ("metadata.resourceVersion", "metadata.labels", _OWNERS)
_METADATA = field_tree([*_ALWAYS, *_ANY_CHANGE])
_OBJECTS_PER_TURN = 200

log = structlog.get_logger()


class Routes:
    """All the watches of one controller."""

    def __init__(self, controller: Controller, namespaces: tuple[str, ...], wakeups: Wakeups) -> None:
        self.controller, self.namespaces, self.wakeups = controller, namespaces, wakeups
        self.shape = key_shape(controller)
        self.routes = [Route(watch, self) for watch in controller.watches]
        self.cache = Cache(
            {route.watch.kind: route.store for route in reversed(self.routes)}, controller.settings
        )
        # Until every watch has listed, a key function would see half a cluster. The sweep makes up for it.
        self.live = False

    async def every_key(self) -> AsyncIterator[str]:
        if self.controller.sentinel:
            yield self.controller.sentinel
            return
        seen: set[str] = set()
        for route in self.routes:
            for position, data in enumerate(route.store.values(), 1):
                for key in route.keys(orjson.loads(data)) - seen:
                    seen.add(key)
                    yield key
                if position % _OBJECTS_PER_TURN == 0:
                    await asyncio.sleep(0)


class Route:
    """One watch of one controller."""

    def __init__(self, watch: Watch, siblings: Routes) -> None:
        self.watch, self.siblings, self.store = watch, siblings, Store()
        declared = _ANY_CHANGE if watch.fields is None else watch.fields
        self._fields = field_tree([*_ALWAYS, *declared, *([_OWNERS] if watch.owner else [])])
        self.metadata_only = set(self._fields) == {"metadata"}
        self._seen = metrics.EVENTS.labels(siblings.controller.name)
        self._filtered = metrics.FILTERED.labels(siblings.controller.name)
        self._last_error = ""

    def update(self, namespace: str, name: str, obj: Json | None) -> None:
        """Take in an object's new state, or None for a deletion."""
        new = None if obj is None else self._cut_down(obj)
        old = self.store.put(namespace, name, new)
        if not self.siblings.live:
            return
        self._seen.inc()
        if old == new:
            self._filtered.inc()
            return
        before, after = (orjson.loads(data) if data else None for data in (old, new))
        # Before the key functions, which may spoil what they are given.
        change = self._change(before, after)
        keys = self.keys(before) | self.keys(after)
        if not keys:
            self._filtered.inc()
            return
        cause = Cause("event", f"{self.watch.kind.name} {_join(namespace, name)} {change}")
        for key in keys:
            self.siblings.wakeups.wake(self.siblings.controller, key, cause)

    def keys(self, obj: Json | None) -> set[str]:
        """A key function's mistake is logged, and costs neither the other keys nor the watch."""
        if not obj:
            return set()
        own_key = key_of(obj)
        try:
            mapped = self._map(obj)
        except Exception as error:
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
            data = orjson.dumps(project(obj, self._fields), option=orjson.OPT_SORT_KEYS)
        except orjson.JSONEncodeError:
            # Nested too deeply to keep, so every change to this one object counts.
            data = orjson.dumps(project(obj, _METADATA))
        # orjson's own buffer is far larger than its content.
        return bytes(memoryview(data))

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

    def _report(self, about: str, error: Exception) -> None:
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
