"""The steps that Longwatch itself adds to a pass. They write to the key's object."""

from datetime import UTC, datetime

from longwatch.core.context import Context
from longwatch.core.declaration import Controller, primary_kind
from longwatch.kube import Finalizer, is_terminating, remove_finalizer, set_condition


async def drop_finalizer(ctx: Context, finalizer: Finalizer) -> None:
    """An object that has been made again under the key's name keeps its finalizer."""
    namespace = ctx.namespace if finalizer.kind.namespaced else None
    obj = await ctx.kube.get(finalizer.kind, ctx.name, namespace, metadata_only=True)
    if obj and is_terminating(obj):
        await remove_finalizer(ctx.kube, finalizer.kind, obj, finalizer.name)


async def write_condition(
    ctx: Context, controller: Controller, type: str, status: bool, reason: str, message: str
) -> None:
    if controller.sentinel:
        raise ValueError(f"a sentinel key has no object that could have the condition {type}")
    kind = primary_kind(controller)
    namespace = ctx.namespace if kind.namespaced else None
    if not (obj := await ctx.kube.get(kind, ctx.name, namespace)):
        return
    metadata, old = obj["metadata"], (obj.get("status") or {}).get("conditions")
    generation = metadata.get("generation")
    new = set_condition(
        old, type, status, reason, message, now=datetime.now(UTC), observed_generation=generation
    )
    if new != old:
        patch, version = {"status": {"conditions": new}}, metadata["resourceVersion"]
        await ctx.kube.patch(kind, ctx.name, namespace, patch, subresource="status", resource_version=version)
