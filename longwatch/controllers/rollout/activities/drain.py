"""The operation's steps that cordon, drain and uncordon a node."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from longwatch import Context
from longwatch.controllers.eviction import is_cordoned
from longwatch.controllers.rollout.activities.reads import namespace_of, read_current, read_node
from longwatch.controllers.rollout.activities.writes import edit_node, write_node
from longwatch.controllers.rollout.messages import Next, Visit
from longwatch.controllers.rollout.rules import drain, entries
from longwatch.controllers.rollout.rules.edits import NodeEdit, read_blocked
from longwatch.controllers.rollout.rules.forms import NodeKeys, name_of, some_of
from longwatch.controllers.rollout.rules.gates import must_wait_for_window
from longwatch.controllers.rollout.rules.manifests import whole_seconds
from longwatch.controllers.rollout.rules.objects import Rollout
from longwatch.controllers.rollout.rules.spec import DrainConfig
from longwatch.controllers.rollout.rules.turns import NodeView, is_admitted
from longwatch.kube import POD, POD_DISRUPTION_BUDGET, Json, is_terminating, key_of, timestamp


async def cordon(ctx: Context, visit: Visit) -> None:
    if rollout := await read_current(ctx, visit):

        def change(edit: NodeEdit) -> None:
            is_too_late = must_wait_for_window(rollout, edit.node, datetime.now(UTC))
            if is_admitted(rollout, edit.node) and rollout.selects(edit.node) and not is_too_late:
                edit.cordon(rollout.keys)

        await edit_node(ctx, visit.node, change)


async def uncordon(ctx: Context, visit: Visit) -> None:
    """Remove this object's cordon annotation. The node is uncordoned once no object has one on it."""
    if rollout := await read_current(ctx, visit):

        def change(edit: NodeEdit) -> None:
            state = entries.read_state(edit.node, rollout.keys)
            has_work = state is None or entries.runnable(rollout, entries.unfinished(rollout, state))
            if is_admitted(rollout, edit.node) and not has_work:
                edit.uncordon(rollout.keys)

        await edit_node(ctx, visit.node, change)


async def protected_pods_ended(ctx: Context, visit: Visit, due: Next) -> bool:
    """Wait for the pods that `podNonInterruptLabels` selects."""
    if not due.drain or not any(due.drain.protected.values()):
        return True
    view = await _read_if_unchanged(ctx, visit, due)
    if not view or not (pods := drain.protected_pods(view.pods, due.drain.protected)):
        return True
    names = some_of(sorted(map(key_of, pods)))
    ctx.waiting_for(f"protected pods to end: {names}")
    edit = NodeEdit(view.node, view.now)
    _note_holdups(edit, visit.keys, {drain.PROTECTED: f"waiting for {names} to end"})
    if edit.patches():
        if not await _read_if_admitted(ctx, visit, view):
            return True
        await write_node(ctx, edit)
    return False


async def drained(ctx: Context, visit: Visit, due: Next) -> bool:
    """Evict the node's pods, and wait until they are gone."""
    view = await _read_if_unchanged(ctx, visit, due)
    if not view or not due.drain or drain.protected_pods(view.pods, due.drain.protected):
        return True
    config, keys = due.drain.config, visit.keys
    if not (leaving := drain.leaving_pods(view.pods, config, namespace_of(ctx))):
        return True
    names = some_of(sorted(map(key_of, leaving)))
    if (left := drain.time_left(view.node, keys, config, view.now)) is not None and left <= timedelta():
        ctx.waiting_for(f"someone to remove {names}, because the drain timed out")
        # If it has only just timed out, the wait ends so that `run_stages` can mark the node erroring.
        return (due.drain.seconds_left or 0) > 0

    free, holdups = await _sort_pods(ctx, [pod for pod in leaving if not is_terminating(pod)], config)
    edit = NodeEdit(view.node, view.now)
    if is_first_look := not drain.drain_start(edit.annotations, keys):
        edit.annotate(keys.drain_start, timestamp(view.now))
    _note_holdups(edit, keys, {reason: some_of(texts, 3) for reason, texts in holdups.items()})
    if free or edit.patches():
        if not (rollout := await _read_if_admitted(ctx, visit, view)):
            return True
        if is_first_look:
            await _announce(ctx, rollout, view.node)
        if refusals := [
            text for text in await asyncio.gather(*(_evict(ctx, pod, config) for pod in free)) if text
        ]:
            holdups[drain.BUDGET] += refusals
        _note_holdups(edit, keys, {reason: some_of(texts, 3) for reason, texts in holdups.items()})
        await write_node(ctx, edit)
    reasons = some_of((text for texts in holdups.values() for text in texts), 2)
    ctx.waiting_for(f"pods to be gone: {names}" + (f" ({reasons})" if reasons else ""))
    return False


async def _sort_pods(
    ctx: Context, pods: list[Json], config: DrainConfig
) -> tuple[list[Json], dict[str, list[str]]]:
    """The pods that can be evicted now, and what holds the others, by reason.

    Reading the budgets spares evictions that would be refused, and wakes the wait when a budget has room.
    """
    namespaces = [] if config.disable_eviction else list({pod["metadata"]["namespace"] for pod in pods})
    listed = await asyncio.gather(*(ctx.kube.list(POD_DISRUPTION_BUDGET, each) for each in namespaces))
    budgets = dict(zip(namespaces, listed, strict=True))
    free, holdups = [], defaultdict(list)
    for pod in sorted(pods, key=key_of):
        if found := drain.obstacle(pod, config, budgets.get(pod["metadata"]["namespace"], [])):
            holdups[found[0]].append(found[1])
        else:
            free.append(pod)
    return free, holdups


async def _evict(ctx: Context, pod: Json, config: DrainConfig) -> str | None:
    name, namespace, uid = name_of(pod), pod["metadata"]["namespace"], pod["metadata"]["uid"]
    grace = None if config.grace_period is None else whole_seconds(config.grace_period)
    if config.disable_eviction:
        await ctx.kube.delete(POD, name, namespace, uid=uid, grace_period=grace)
        return None
    return await ctx.kube.evict(name, namespace, uid=uid, grace_period=grace)


async def _read_if_unchanged(ctx: Context, visit: Visit, due: Next) -> NodeView | None:
    """None if the operation must go back to its stages: one has ended, or the node is not cordoned."""
    view = await read_node(ctx, visit)
    return view if view and is_cordoned(view.node) and view.fingerprint(visit.keys) == due.seen else None


async def _read_if_admitted(ctx: Context, visit: Visit, view: NodeView) -> Rollout | None:
    rollout = await read_current(ctx, visit)
    return rollout if rollout and is_admitted(rollout, view.node) and rollout.selects(view.node) else None


async def _announce(ctx: Context, rollout: Rollout, node: Json) -> None:
    state = entries.read_state(node, rollout.keys) or {}
    for name, stage in entries.runnable(rollout, entries.unfinished(rollout, state)).items():
        if entries.needs_drain(rollout, package := rollout.packages[name], stage, state):
            note = f"draining node [{name_of(node)}] package [{package.title}] from [skyhook:{rollout.name}]"
            await ctx.kube.post_event(node, "Interrupt", note)
            return


def _note_holdups(edit: NodeEdit, keys: NodeKeys, messages: Mapping[str, str]) -> None:
    pulls = {k: v for k, v in read_blocked(edit.annotations, keys).items() if k == drain.PULL_FAILED}
    edit.set_blocked(keys, {**pulls, **messages})
