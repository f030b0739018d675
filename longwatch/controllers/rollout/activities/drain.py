"""The operation's steps that drain and uncordon a node."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from itertools import takewhile

from longwatch import Context
from longwatch.controllers.eviction import is_cordoned
from longwatch.controllers.rollout.activities.gates import closed_gate
from longwatch.controllers.rollout.activities.reads import namespace_of, read_current, read_node
from longwatch.controllers.rollout.activities.surroundings import with_placement
from longwatch.controllers.rollout.activities.writes import edit_node, write_node
from longwatch.controllers.rollout.messages import Next, Visit
from longwatch.controllers.rollout.rules.node import drain, holdups, package_state
from longwatch.controllers.rollout.rules.node.decision import NodeView, is_admitted
from longwatch.controllers.rollout.rules.node.edits import NodeEdit
from longwatch.controllers.rollout.rules.node.manifests import whole_seconds
from longwatch.controllers.rollout.rules.spec.kinds import NodeKeys, name_of, some_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.spec.packages import DrainConfig
from longwatch.kube import NODE, POD, POD_DISRUPTION_BUDGET, Json, is_terminating, key_of, timestamp

# A budget's refusal is the cue for some operators to move the pod, so the eviction is sent all the same, and
# again after this many seconds. A wait looks every 30 s.
_PAUSE_BETWEEN_CUES = 25
# By pod uid, when this worker last sent an eviction that it expected to be in vain.
_cued_at: dict[str, float] = {}


async def uncordon(ctx: Context, visit: Visit) -> None:
    """Remove this object's cordon annotation. The node is uncordoned once no object has one on it."""
    if rollout := await read_current(ctx, visit, await ctx.kube.get(NODE, visit.node)):

        def change(edit: NodeEdit) -> None:
            state = package_state.read_state(edit.node, rollout.keys)
            has_work = state is None or package_state.runnable(
                rollout, package_state.unfinished(rollout, state)
            )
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
    _note_holdups(edit, visit.keys, {holdups.PROTECTED: f"waiting for {names} to end"})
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
    config, keys, view = due.drain.config, visit.keys, await with_placement(ctx, view)
    if not (leaving := drain.leaving_pods(view, keys, config, namespace_of(ctx))):
        return True
    names = some_of(sorted(map(key_of, leaving)))
    if (left := drain.time_left(view.node, keys, config, view.now)) is not None and left <= timedelta():
        ctx.waiting_for(f"someone to remove {names}, because the drain timed out")
        # If it has only just timed out, the wait ends so that `run_stages` can mark the node erroring.
        return (due.drain.seconds_left or 0) > 0
    if await closed_gate(ctx, visit, view.node):
        return True

    to_evict, held = await _sort_pods(ctx, view, leaving, config)
    edit = NodeEdit(view.node, view.now)
    edit.begin(keys)
    if is_first_look := not drain.drain_start(edit.annotations, keys):
        edit.annotate(keys.drain_start, timestamp(view.now))
    if not to_evict:
        _note_holdups(edit, keys, _shortened(held))
    if to_evict or edit.patches():
        if not (rollout := await _read_if_admitted(ctx, visit, view)):
            return True
        # The node is written first, so that no gate can stop it once a pod has gone.
        edit = NodeEdit(await write_node(ctx, edit), view.now)
        if is_first_look:
            await _announce(ctx, rollout, view.node)
        refusals = await asyncio.gather(*(_evict(ctx, pod, config) for pod in to_evict))
        for pod, refusal in zip(to_evict, refusals, strict=True):
            if refusal:
                held.setdefault(key_of(pod), (holdups.BUDGET, refusal))
            else:
                held.pop(key_of(pod), None)
        _note_holdups(edit, keys, _shortened(held))
        await write_node(ctx, edit)
    reasons = some_of((text for _, text in held.values()), 2)
    ctx.waiting_for(f"pods to be gone: {names}" + (f" ({reasons})" if reasons else ""))
    return False


async def _sort_pods(
    ctx: Context, view: NodeView, pods: list[Json], config: DrainConfig
) -> tuple[list[Json], dict[str, tuple[str, str]]]:
    """The pods to send an eviction for, and by pod the reason and the message of what holds it.

    Reading the budgets explains a refusal, and wakes the wait when a budget has room.
    """
    live = [pod for pod in pods if not is_terminating(pod)]
    namespaces = [] if config.disable_eviction else list({pod["metadata"]["namespace"] for pod in live})
    listed = await asyncio.gather(*(ctx.kube.list(POD_DISRUPTION_BUDGET, each) for each in namespaces))
    budgets = dict(zip(namespaces, listed, strict=True))
    to_evict, held = [], {}
    for pod in sorted(pods, key=key_of):
        key = key_of(pod)
        if is_terminating(pod):
            if overdue := drain.why_not_ended(pod, view.now):
                held[key] = holdups.NOT_ENDING, overdue
        elif key in view.placement.wait and not config.disable_eviction:
            held[key] = holdups.BUDGET, view.placement.wait[key]
        elif found := drain.obstacle(pod, config, budgets.get(pod["metadata"]["namespace"], [])):
            held[key] = found
            if found[0] == holdups.BUDGET and _is_time_to_cue(pod):
                to_evict.append(pod)
        elif key in view.placement.move and (back := drain.why_it_is_back(pod, view.now)):
            held[key] = holdups.BUDGET, back
        else:
            to_evict.append(pod)
    return to_evict, held


def _is_time_to_cue(pod: Json) -> bool:
    now, uid = time.monotonic(), pod["metadata"]["uid"]
    for old in list(takewhile(lambda each: now - _cued_at[each] > _PAUSE_BETWEEN_CUES, _cued_at)):
        del _cued_at[old]
    return _cued_at.setdefault(uid, now) == now


def _shortened(held: Mapping[str, tuple[str, str]]) -> dict[str, str]:
    texts = defaultdict(list)
    for reason, text in held.values():
        texts[reason].append(text)
    return {reason: some_of(each, 3) for reason, each in texts.items()}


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
    return view if view and is_cordoned(view.node) and view.is_still(due.seen, visit.keys) else None


async def _read_if_admitted(ctx: Context, visit: Visit, view: NodeView) -> Rollout | None:
    rollout = await read_current(ctx, visit, view.node)
    return rollout if rollout and is_admitted(rollout, view.node) and rollout.selects(view.node) else None


async def _announce(ctx: Context, rollout: Rollout, node: Json) -> None:
    state = package_state.read_state(node, rollout.keys) or {}
    for name, stage in package_state.runnable(rollout, package_state.unfinished(rollout, state)).items():
        if package_state.needs_drain(rollout, package := rollout.packages[name], stage, state):
            note = f"draining node [{name_of(node)}] package [{package.title}] from [skyhook:{rollout.name}]"
            await ctx.kube.post_event(node, "Interrupt", note)
            return


def _note_holdups(edit: NodeEdit, keys: NodeKeys, messages: Mapping[str, str]) -> None:
    noted = holdups.read_holdups(edit.annotations, keys).items()
    others = {k: v for k, v in noted if k not in (holdups.PROTECTED, *holdups.OF_THE_DRAIN)}
    edit.set_holdups(keys, {**others, **messages})
