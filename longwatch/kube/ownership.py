"""Owner references and finalizers."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import overload

from longwatch.kube.client import Kube
from longwatch.kube.errors import Conflict, NotFound
from longwatch.kube.kinds import Json, Kind
from longwatch.kube.metadata import is_terminating
from longwatch.kube.resources import M, Metadata, Resource, parse

_ATTEMPTS = 8
_CleanUp = Callable[[Json], Awaitable[object]]


def owner_reference(owner: Json | Resource) -> Json:
    """The entry for `metadata.ownerReferences` that makes `owner` an object's controller."""
    resource = _resource(owner)
    identity = {
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "name": resource.metadata.name,
        "uid": resource.metadata.uid,
    }
    if missing := [field for field, value in identity.items() if not value]:
        raise ValueError(
            f"the owner has no {', '.join(missing)}: pass an object that was read from the server"
        )
    return {**identity, "controller": True, "blockOwnerDeletion": True}


@dataclass(frozen=True)
class Finalizer:
    """A finalizer on objects of one kind. It delays their deletion until a controller has cleaned up.

    `get` is the whole pattern in one call. A controller that plans in one step and writes in another uses
    `is_on` and `patch`, which make no request.
    """

    kind: Kind
    name: str

    @overload
    async def get(
        self,
        kube: Kube,
        name: str,
        namespace: str | None = None,
        *,
        clean_up: _CleanUp | None = None,
        model: None = None,
    ) -> Json | None: ...
    @overload
    async def get(
        self,
        kube: Kube,
        name: str,
        namespace: str | None = None,
        *,
        clean_up: _CleanUp | None = None,
        model: type[M],
    ) -> M | None: ...
    async def get(
        self,
        kube: Kube,
        name: str,
        namespace: str | None = None,
        *,
        clean_up: _CleanUp | None = None,
        model: type[M] | None = None,
    ) -> Json | M | None:
        """Get the object and make sure that it has the finalizer. None if it is gone or being deleted.

        For an object that is being deleted, it awaits `clean_up(obj)` and then removes the finalizer. If
        `clean_up` raises, the finalizer stays, so it must be safe to run again. It is given plain JSON, so
        that an object that does not fit `model` can still be deleted. Needs `get` and `patch`.

        Without `clean_up` the finalizer stays, and the pass removes it by returning `Gone(finalizer=...)`.
        """
        attempts = 0
        while obj := await kube.get(self.kind, name, namespace):
            if is_terminating(obj):
                if clean_up and self.is_on(obj):
                    await clean_up(obj)
                    await remove_finalizer(kube, self.kind, obj, self.name)
                break
            try:
                if patch := self.patch(obj, present=True):
                    obj = await kube.patch(self.kind, name, namespace, patch)
                return obj if model is None else parse(model, obj)
            except (Conflict, NotFound):
                if (attempts := attempts + 1) == _ATTEMPTS:
                    raise
        return None

    def is_on(self, obj: Json | Resource) -> bool:
        """Whether the object has this finalizer."""
        if isinstance(obj, Resource):
            return self.name in obj.metadata.finalizers
        return self.name in (obj["metadata"].get("finalizers") or ())

    def patch(self, obj: Json | Resource, *, present: bool) -> Json | None:
        """The merge patch that adds or removes this finalizer and keeps the others. None if none is needed.

        It carries the object's uid and resourceVersion, so it raises Conflict if the object has changed.
        """
        if self.is_on(obj) == present:
            return None
        seen = _from_server(obj)
        others = [name for name in seen.finalizers if name != self.name]
        finalizers = [*others, self.name] if present else others
        return {
            "metadata": {"finalizers": finalizers, "uid": seen.uid, "resourceVersion": seen.resource_version}
        }


async def add_finalizer(kube: Kube, kind: Kind, obj: Json | Resource, finalizer: str) -> Json | None:
    """Add a finalizer and keep everyone else's. Returns the written object, or None with no write.

    Raises NotFound if the object is gone, Conflict if another has taken its name, and Invalid if its
    deletion has begun.
    """
    return await _set_finalizer(kube, Finalizer(kind, finalizer), obj, present=True)


async def remove_finalizer(kube: Kube, kind: Kind, obj: Json | Resource, finalizer: str) -> Json | None:
    """Remove a finalizer and keep everyone else's. Returns the written object, or None with no write.

    It does nothing if the object is gone, or if a new object has taken its name.
    """
    try:
        return await _set_finalizer(kube, Finalizer(kind, finalizer), obj, present=False)
    except NotFound:
        return None


async def _set_finalizer(
    kube: Kube, finalizer: Finalizer, obj: Json | Resource, *, present: bool
) -> Json | None:
    seen, attempts = _from_server(obj), 0
    while patch := finalizer.patch(obj, present=present):
        try:
            return await kube.patch(finalizer.kind, seen.name, seen.namespace, patch)
        except Conflict:
            attempts += 1
            current = await kube.get(finalizer.kind, seen.name, seen.namespace, metadata_only=True)
            if current is None or current["metadata"]["uid"] != seen.uid:
                if present:
                    raise
                return None
            if attempts == _ATTEMPTS:
                raise
            obj = current
    return None


def _from_server(obj: Json | Resource) -> Metadata:
    metadata = _resource(obj).metadata
    if not metadata.uid or not metadata.resource_version:
        raise ValueError("the object has no uid or resourceVersion: pass one that was read from the server")
    return metadata


def _resource(obj: Json | Resource) -> Resource:
    return obj if isinstance(obj, Resource) else parse(Resource, obj)
