"""One step for each phase of a node's update. It waits for the phase to end, and starts what follows."""

from longwatch import Context
from longwatch.controllers.rollout.activities.drain import drained
from longwatch.controllers.rollout.activities.gates import window_opened
from longwatch.controllers.rollout.activities.stages import KeepsChanging, run_stages, stage_ended
from longwatch.controllers.rollout.messages import Next, Visit, Work
from longwatch.kube import ApiError, Conflict


async def await_gates(ctx: Context, visit: Visit, due: Next) -> Next | None:
    return await _move_on(ctx, visit, due) if await window_opened(ctx, visit, due) else None


async def drain_node(ctx: Context, visit: Visit, due: Next) -> Next | None:
    return await _move_on(ctx, visit, due) if await drained(ctx, visit, due) else None


async def await_stages(ctx: Context, visit: Visit, due: Next) -> Next | None:
    following = await _move_on(ctx, visit, due) if await stage_ended(ctx, visit, due) else None
    # A cache that was behind can make it seem that something has changed.
    return None if following and (following.action, following.seen) == (due.action, due.seen) else following


async def _move_on(ctx: Context, visit: Visit, due: Next) -> Next:
    try:
        return await run_stages(ctx, Work(visit, due.order))
    except Conflict:
        raise
    except (ApiError, KeepsChanging):
        return Next("retry")
