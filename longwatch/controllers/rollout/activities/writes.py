"""The writes that the steps share."""

from collections.abc import Callable
from datetime import UTC, datetime

import structlog

from longwatch import Context
from longwatch.controllers.rollout.activities.reads import namespace_of
from longwatch.controllers.rollout.rules.node.edits import NodeEdit, merge_patch
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.controllers.rollout.rules.spec.kinds import Form, name_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.status.stored import trimmed_managed_fields
from longwatch.kube import CONFIG_MAP, NODE, Conflict, Json, Kube, KubeError

_ATTEMPTS = 5

log = structlog.get_logger()


async def write_node(ctx: Context, edit: NodeEdit) -> Json:
    return await store_edit(ctx.kube, edit)


async def store_edit(kube: Kube, edit: NodeEdit) -> Json:
    """Store an edit, and return the node. Raises Conflict if the node has changed since it was read."""
    node = edit.node
    for subresource, patch in edit.patches():
        version = node["metadata"]["resourceVersion"]
        node = await kube.patch(
            NODE, edit.name, None, patch, type="strategic", subresource=subresource, resource_version=version
        )
    return node


async def edit_node(ctx: Context, name: str, change: Callable[[NodeEdit], None]) -> None:
    """Read a node, change it and store it, again after a conflict. A node that is gone needs nothing."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        if not (node := await ctx.kube.get(NODE, name)):
            return
        change(edit := NodeEdit(node, datetime.now(UTC)))
        try:
            await write_node(ctx, edit)
            return
        except Conflict:
            if not attempts_left:
                raise


async def write_status(ctx: Context, rollout: Rollout, status: Json) -> Json:
    """Returns the new metadata. Raises Conflict after any change, since that may be a reset of the status."""
    metadata: Json = rollout.obj["metadata"]
    if patch := merge_patch(rollout.status, status):
        version = metadata["resourceVersion"]
        stored = await ctx.kube.patch(
            rollout.form.kind,
            rollout.name,
            None,
            {"status": patch},
            subresource="status",
            resource_version=version,
        )
        metadata = await _trim_managed_fields(ctx, rollout, stored["metadata"])
    return metadata


async def _trim_managed_fields(ctx: Context, rollout: Rollout, metadata: Json) -> Json:
    if (kept := trimmed_managed_fields(metadata.get("managedFields") or [])) is not None:
        patch, version = {"metadata": {"managedFields": kept}}, metadata["resourceVersion"]
        try:
            stored = await ctx.kube.patch(
                rollout.form.kind, rollout.name, None, patch, resource_version=version
            )
            metadata = stored["metadata"]
        except KubeError as error:
            # It only saves time, so it must not stop a rollout. The next write of the status tries again.
            if not isinstance(error, Conflict):
                log.warning("cannot trim managedFields", rollout=rollout.name, error=str(error))
    return metadata


async def write_config_map(ctx: Context, wanted: Json, live: Json | None) -> Json:
    """Create or update a ConfigMap. Others' labels and annotations stay."""
    if live is None:
        return await ctx.kube.create(CONFIG_MAP, wanted)
    patch: Json = {}
    if data := merge_patch(live.get("data") or {}, wanted["data"]):
        patch["data"] = data
    old, new = live["metadata"], wanted["metadata"]
    metadata = {field: (old.get(field) or {}) | new[field] for field in ("labels", "annotations")}
    metadata["ownerReferences"] = new["ownerReferences"]
    if changed := {field: value for field, value in metadata.items() if value != old.get(field)}:
        patch["metadata"] = changed
    if not patch:
        return live
    return await ctx.kube.patch(CONFIG_MAP, name_of(live), old["namespace"], patch, uid=old["uid"])


async def delete_run(ctx: Context, form: Form, run: Run) -> None:
    """An unfinished Job stays visible until its pods are gone, so that no other starts beside them."""
    foreground = form.uses_jobs and run.outcome == "running"
    uid = run.obj["metadata"]["uid"]
    await ctx.kube.delete(form.runs_as, run.name, namespace_of(ctx), uid=uid, foreground=foreground)
