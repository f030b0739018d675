"""Owner references and finalizers."""

from longwatch.kube.client import Kube
from longwatch.kube.errors import Conflict, NotFound
from longwatch.kube.kinds import Json, Kind
from longwatch.kube.resources import Metadata, Resource, parse

_ATTEMPTS = 8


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


async def add_finalizer(kube: Kube, kind: Kind, obj: Json | Resource, finalizer: str) -> Json | None:
    """Add a finalizer and keep everyone else's. Returns the written object, or None with no write.

    Raises NotFound if the object is gone, Conflict if another has taken its name, and Invalid if its
    deletion has begun.
    """
    return await _set_finalizer(kube, kind, _resource(obj).metadata, finalizer, present=True)


async def remove_finalizer(kube: Kube, kind: Kind, obj: Json | Resource, finalizer: str) -> Json | None:
    """Remove a finalizer and keep everyone else's. Returns the written object, or None with no write.

    An object that is gone needs none, and a new object under its name is left alone.
    """
    try:
        return await _set_finalizer(kube, kind, _resource(obj).metadata, finalizer, present=False)
    except NotFound:
        return None


async def _set_finalizer(
    kube: Kube, kind: Kind, seen: Metadata, finalizer: str, *, present: bool
) -> Json | None:
    if not seen.uid or not seen.resource_version:
        raise ValueError("the object has no uid or resourceVersion: pass one that was read from the server")
    attempts = 0
    while (finalizer in seen.finalizers) != present:
        wanted = [*seen.finalizers, finalizer] if present else [f for f in seen.finalizers if f != finalizer]
        try:
            # The patch replaces the whole list, so it must be the list that was read.
            return await kube.patch(
                kind,
                seen.name,
                seen.namespace,
                {"metadata": {"finalizers": wanted}},
                uid=seen.uid,
                resource_version=seen.resource_version,
            )
        except Conflict:
            attempts += 1
            current = await kube.get(kind, seen.name, seen.namespace, model=Resource, metadata_only=True)
            if current is None or current.metadata.uid != seen.uid:
                if present:
                    raise
                return None
            if attempts == _ATTEMPTS:
                raise
            seen = current.metadata
    return None


def _resource(obj: Json | Resource) -> Resource:
    return obj if isinstance(obj, Resource) else parse(Resource, obj)
