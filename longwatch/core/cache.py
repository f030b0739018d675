"""What the watcher remembers of the cluster: only the declared fields, as compact JSON."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import orjson

from longwatch.core.settings import Settings, SettingsType, as_model
from longwatch.kube import Json, Kind

Index = TypeVar("Index")
_Objects = list[Json]
# Raw deflate with a 4 KiB window and small tables, which take only microseconds to set up for each object.
_WINDOW, _MEMORY_LEVEL = -12, 3


class ObjectStore:
    """One watch's objects by namespace and name, as JSON.

    Objects of one watch are much alike, so each is deflated with the first as its dictionary.
    """

    def __init__(self) -> None:
        self._objects: dict[str, dict[str, bytes]] = {}
        self._indexes: dict[str | None, dict[object, Any]] = {}
        self._first = b""

    def get(self, namespace: str, name: str) -> bytes | None:
        deflated = self._objects.get(namespace, {}).get(name)
        return deflated and self._inflate(deflated)

    def put(self, namespace: str, name: str, data: bytes | None) -> bytes | None:
        """ObjectStore an object, or forget it if `data` is None. Returns what was there."""
        if (old := self.get(namespace, name)) == data:
            return old
        names = self._objects.setdefault(namespace, {})
        if data is None:
            del names[name]
            if not names:
                del self._objects[namespace]
        else:
            names[name] = self._deflate(data)
        self._indexes.pop(namespace, None)
        self._indexes.pop(None, None)
        return old

    def names(self) -> dict[str, set[str]]:
        return {namespace: set(names) for namespace, names in self._objects.items()}

    def values(self, namespace: str | None = None) -> Iterator[bytes]:
        """Safe to consume while the store changes."""
        for each in list(self._objects) if namespace is None else [namespace]:
            yield from map(self._inflate, list(self._objects.get(each, {}).values()))

    def index(self, build: Callable[[_Objects], Index], namespace: str | None) -> Index:
        if namespace is not None and namespace not in self._objects:
            # Not cached, because nothing would ever evict the entry of a namespace that no longer exists.
            return build([])
        built = self._indexes.setdefault(namespace, {})
        if build not in built:
            built[build] = build([orjson.loads(data) for data in self.values(namespace)])
        index: Index = built[build]
        return index

    def _deflate(self, data: bytes) -> bytes:
        self._first = self._first or data
        stream = zlib.compressobj(wbits=_WINDOW, memLevel=_MEMORY_LEVEL, zdict=self._first)
        # A copy, because zlib's result is cut from a larger buffer.
        return bytes(memoryview(stream.compress(data) + stream.flush()))

    def _inflate(self, deflated: bytes) -> bytes:
        return zlib.decompressobj(_WINDOW, zdict=self._first).decompress(deflated)


class Cache:
    """The objects that a controller watches, cut down to their declared fields.

    The watcher passes it to key functions, and fills it before the first call. Treat what it returns as
    read-only. If a controller has several watches on one kind, the cache holds the objects of the first.
    """

    def __init__(self, stores: Mapping[Kind, ObjectStore], settings: Settings) -> None:
        self._stores, self._settings = stores, settings

    def settings(self, model: type[SettingsType]) -> SettingsType:
        """The controller's settings in the watcher's process. They must be an instance of `model`."""
        return as_model(self._settings, model)

    def get(self, kind: Kind, name: str, namespace: str | None = None) -> Json | None:
        """One object, or None."""
        data = self._store(kind).get(namespace or "", name)
        return orjson.loads(data) if data else None

    def list(self, kind: Kind, namespace: str | None = None) -> _Objects:
        """The objects of one namespace, or of all."""
        return self.index(kind, list, namespace)

    def index(self, kind: Kind, build: Callable[[_Objects], Index], namespace: str | None = None) -> Index:
        """`build(self.list(kind, namespace))`, remembered until one of those objects changes.

        Use it for a lookup table or for parsed selectors. Pass the same function each time, not a lambda.
        """
        return self._store(kind).index(build, namespace)

    def _store(self, kind: Kind) -> ObjectStore:
        if kind not in self._stores:
            raise LookupError(f"the cache holds no {kind.name}; add a Watch for it")
        return self._stores[kind]
