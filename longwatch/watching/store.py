"""What the watcher remembers of the cluster: only the declared fields, as compact JSON."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import orjson

from longwatch.kube import Json, Kind
from longwatch.settings import Settings, SettingsType, as_model

Index = TypeVar("Index")
_Objects = list[Json]


class Store:
    """One watch's objects by namespace and name. Bytes take a fifth of the memory of dictionaries."""

    def __init__(self) -> None:
        self._objects: dict[str, dict[str, bytes]] = {}
        self._indexes: dict[str | None, dict[object, Any]] = {}

    def get(self, namespace: str, name: str) -> bytes | None:
        return self._objects.get(namespace, {}).get(name)

    def put(self, namespace: str, name: str, data: bytes | None) -> bytes | None:
        """Store an object, or forget it if `data` is None. Returns what was there."""
        names = self._objects.setdefault(namespace, {})
        old = names.get(name)
        if data is None:
            names.pop(name, None)
            if not names:
                del self._objects[namespace]
        else:
            names[name] = data
        if old != data and self._indexes:
            self._indexes.pop(namespace, None)
            self._indexes.pop(None, None)
        return old

    def names(self) -> dict[str, set[str]]:
        return {namespace: set(names) for namespace, names in self._objects.items()}

    def values(self, namespace: str | None = None) -> Iterator[bytes]:
        """Safe to consume while the store changes."""
        for each in list(self._objects) if namespace is None else [namespace]:
            yield from list(self._objects.get(each, {}).values())

    def index(self, build: Callable[[_Objects], Index], namespace: str | None) -> Index:
        if namespace is not None and namespace not in self._objects:
            # Nothing would ever evict the entry of a namespace that has since gone.
            return build([])
        built = self._indexes.setdefault(namespace, {})
        if build not in built:
            built[build] = build([orjson.loads(data) for data in self.values(namespace)])
        index: Index = built[build]
        return index


class Cache:
    """The objects that a controller watches, cut down to their declared fields. Longwatch makes it.

    It is for mapping an object to keys, and is complete before the first such call. Treat what it returns
    as read-only. Of several watches on one kind, it holds the first.
    """

    def __init__(self, stores: Mapping[Kind, Store], settings: Settings) -> None:
        self._stores, self._settings = stores, settings

    def settings(self, model: type[SettingsType]) -> SettingsType:
        """The controller's settings as the watcher was given them, which must be a `model`."""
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

    def _store(self, kind: Kind) -> Store:
        if kind not in self._stores:
            raise LookupError(f"the cache holds no {kind.name}; add a Watch for it")
        return self._stores[kind]
