"""The operation's waits for the maintenance window and for the soak."""

import asyncio
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.rollout.activities.reads import read_current, read_node
from longwatch.controllers.rollout.activities.writes import write_node
from longwatch.controllers.rollout.messages import Next, Soak, Visit
from longwatch.controllers.rollout.rules import entries, soak
from longwatch.controllers.rollout.rules.edits import NodeEdit
from longwatch.controllers.rollout.rules.forms import FORMS
from longwatch.controllers.rollout.rules.options import Options, read_options
from longwatch.controllers.rollout.rules.turns import is_admitted
from longwatch.kube import NODE, POD, annotations_of


async def window_opened(ctx: Context, visit: Visit, due: Next) -> bool:
    """True once the node may be cordoned, or one of its stages has ended meanwhile."""
    options, view = await asyncio.gather(_read_options(ctx, visit), read_node(ctx, visit, all_pods=False))
    if not view or not options.window or options.window.is_open(view.now):
        return True
    ctx.waiting_for(f"the maintenance window, which opens {options.window.describe_opening(view.now)}")
    return view.fingerprint(visit.keys) != due.seen


async def soak_moved_on(ctx: Context, visit: Visit, seen: Soak) -> Soak | None:
    """Check the node's health and keep its record. Returns the soak's phase once that has changed."""
    options, node, pods = await asyncio.gather(
        _read_options(ctx, visit),
        ctx.kube.get(NODE, visit.node),
        ctx.kube.list(POD, fields={"spec.nodeName": visit.node}),
    )
    keys, now = visit.keys, datetime.now(UTC)
    if not node or options.soak is None:
        return Soak("over")
    if annotations_of(node).get(keys.status) not in ("in_progress", "erroring"):
        return Soak("over")
    before = soak.read_record(annotations_of(node), keys, visit.generation)
    record = soak.advance(before, soak.health(options, node, pods), visit.generation, now)
    state = entries.read_state(node, keys)
    if record != before or entries.write_state(state or {}) != seen.state:
        rollout = await read_current(ctx, visit)
        if not rollout or not is_admitted(rollout, node) or state is None:
            return Soak("over")
        if entries.unfinished(rollout, state):
            # Someone has asked for a stage to run again, which the next operation does.
            return Soak("over")
        edit = NodeEdit(node, now)
        edit.annotate(keys.soak, record.stored())
        edit.set_status(keys, "erroring" if record.phase == "failed" else "in_progress")
        edit.summarize(keys.form)
        await write_node(ctx, edit)
    if record.has_passed(options, now):
        return Soak("over")
    ctx.waiting_for(record.waiting_for(options))
    if record.phase == seen.phase:
        return None
    left = record.time_left(options, now).total_seconds() if record.phase == "soaking" else None
    return Soak(record.phase, left, entries.write_state(state or {}))


async def _read_options(ctx: Context, visit: Visit) -> Options:
    """Read on every look, because an edit to an annotation does not restart the operation."""
    obj = await ctx.kube.get(FORMS[visit.form].kind, visit.rollout, metadata_only=True)
    return read_options(obj)[0] if obj else Options()
