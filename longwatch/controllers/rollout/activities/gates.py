"""The operation's waits at the gates, and for the soak."""

import asyncio
from datetime import UTC, datetime
from itertools import chain

from longwatch import Context
from longwatch.controllers.rollout.activities.health import closed_gates
from longwatch.controllers.rollout.activities.reads import read_current, read_node
from longwatch.controllers.rollout.activities.writes import write_node
from longwatch.controllers.rollout.messages import Next, Soak, Visit
from longwatch.controllers.rollout.rules.node import gates, package_state, soak
from longwatch.controllers.rollout.rules.node.decision import is_admitted
from longwatch.controllers.rollout.rules.node.edits import NodeEdit, has_begun
from longwatch.controllers.rollout.rules.node.gates import Reason
from longwatch.controllers.rollout.rules.spec.kinds import FORMS
from longwatch.controllers.rollout.rules.spec.options import Options, read_options
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import NODE, POD, Json, annotations_of


async def window_opened(ctx: Context, visit: Visit, due: Next) -> bool:
    """True once every gate is open, or one of the node's stages has ended meanwhile."""
    view = await read_node(ctx, visit, all_pods=False)
    if not view or not (closed := await closed_gate(ctx, visit, view.node)):
        return True
    ctx.waiting_for(closed.waits_for)
    return not view.is_still(due.seen, visit.keys)


async def closed_gate(
    ctx: Context, visit: Visit, node: Json, options: Options | None = None
) -> Reason | None:
    """What keeps a node from its first eviction."""
    if held := gates.hold(node):
        return held
    if has_begun(annotations_of(node), visit.keys):
        return None
    options = options or await _read_options(ctx, visit)
    if closed := gates.window(options, datetime.now(UTC)):
        return closed
    if gates.is_control_plane(node):
        peers = await asyncio.gather(
            *(ctx.kube.list(NODE, labels=each) for each in gates.CONTROL_PLANE_LABELS)
        )
        if closed := gates.control_plane_is_up(visit.keys.form, visit.node, chain(*peers)):
            return closed
    return next(iter(await closed_gates(ctx.kube, ctx.settings(RolloutSettings), options)), None)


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
    state = package_state.read_state(node, keys)
    if record != before or package_state.write_state(state or {}) != seen.state:
        rollout = await read_current(ctx, visit, node)
        if not rollout or not is_admitted(rollout, node) or state is None:
            return Soak("over")
        if package_state.unfinished(rollout, state):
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
    return Soak(record.phase, left, package_state.write_state(state or {}))


async def _read_options(ctx: Context, visit: Visit) -> Options:
    """Read on every look, because an edit to an annotation does not restart the operation."""
    obj = await ctx.kube.get(FORMS[visit.form].kind, visit.rollout, metadata_only=True)
    return read_options(obj)[0] if obj else Options()
