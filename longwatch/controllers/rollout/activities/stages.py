"""The operation's steps that run a node's stages."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.rollout.activities.gates import closed_gate
from longwatch.controllers.rollout.activities.reads import namespace_of, read_current, read_node
from longwatch.controllers.rollout.activities.surroundings import with_placement, with_volumes
from longwatch.controllers.rollout.activities.writes import (
    delete_run,
    edit_node,
    write_config_map,
    write_node,
)
from longwatch.controllers.rollout.messages import Drain, Next, Visit, Work
from longwatch.controllers.rollout.rules.node import drain, holdups, manifests, package_state, soak
from longwatch.controllers.rollout.rules.node.decision import NodeView, Turn, is_admitted
from longwatch.controllers.rollout.rules.node.edits import NodeEdit
from longwatch.controllers.rollout.rules.node.manifests import Launch
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.controllers.rollout.rules.node.stages import take_turn
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import CONFIG_MAP, JOB, NODE, Forbidden, Invalid, Json, NotFound, annotations_of

# A turn is one round of reading the node, deciding and writing. A step takes turns until there is nothing
# to write, so this limit stops it if another controller keeps undoing the writes.
_MOST_TURNS = 12


class KeepsChanging(Exception):
    pass


async def stage_ended(ctx: Context, visit: Visit, due: Next) -> bool:
    """True once a stage has ended or failed, or someone has changed the node's state."""
    view = await read_node(ctx, visit, all_pods=False, cached=True)
    ctx.waiting_for(due.waiting_for)
    return view is None or not view.is_still(due.seen, visit.keys)


async def complete(ctx: Context, visit: Visit) -> None:
    """Uncordon the node and mark it complete, which frees its place in the batch."""
    node = await ctx.kube.get(NODE, visit.node)
    rollout = await read_current(ctx, visit, node)
    if not rollout or not node or not is_admitted(rollout, node):
        return
    state = package_state.read_state(node, rollout.keys)
    now = datetime.now(UTC)
    if state is None or package_state.unfinished(rollout, state) or not soak.is_over(rollout, node, now):
        return
    edit = NodeEdit(node, now)
    edit.uncordon(rollout.keys)
    edit.annotate(rollout.keys.soak, None)
    edit.set_status(rollout.keys, "complete")
    edit.set_conditions(rollout.keys, state, is_done=True)
    edit.summarize(rollout.form)
    # The node comes last, because the pass stops wanting this operation as soon as it sees that write.
    await _write_node_files(ctx, rollout, edit.metadata)
    await write_node(ctx, edit)


async def run_stages(ctx: Context, work: Work) -> Next:
    """Record the results of the stages that have ended, and cordon the node or start those that are due."""
    visit, order = work.visit, work.order
    view = await read_node(ctx, visit)
    rollout = await read_current(ctx, visit, view.node if view else None)
    for _ in range(_MOST_TURNS):
        if rollout is None or view is None:
            return Next("stop")
        if order is None and is_admitted(rollout, view.node):
            order = rollout.node_order(visit.node)
        turn = await _decide(ctx, visit, rollout, view)
        if not turn.has_writes:
            return _next(rollout, view, turn, order)
        files = await asyncio.gather(*(_package_files(ctx, launch) for launch in turn.start))
        if None in files:
            # The end of this operation wakes the pass, which makes the ConfigMap again.
            return Next("stop")
        await _carry_out(ctx, rollout, turn, order or 0, [each or [] for each in files])
        if turn.action == "uncordon":
            # The steps that follow read the node for themselves.
            return _next(rollout, view, turn, order)
        if turn.start and (due := await _wait_for_what_started(ctx, visit, rollout, order)):
            return due
        view = await read_node(ctx, visit)
    raise KeepsChanging(f"the stages of {visit.item} keep changing; is another controller editing them?")


async def _wait_for_what_started(
    ctx: Context, visit: Visit, rollout: Rollout, order: int | None
) -> Next | None:
    """A cached view will do if it leaves only a wait, since that ends at any difference from the view."""
    if not (view := await read_node(ctx, visit, all_pods=False, cached=True)):
        return None
    turn = take_turn(rollout, ctx.settings(RolloutSettings), view)
    return _next(rollout, view, turn, order) if turn.action == "wait" and not turn.has_writes else None


async def _decide(ctx: Context, visit: Visit, rollout: Rollout, view: NodeView) -> Turn:
    """Gates, other nodes and volumes are read only when they can matter."""
    settings, state = ctx.settings(RolloutSettings), package_state.read_state(view.node, rollout.keys)
    if is_admitted(rollout, view.node) and package_state.will_drain(rollout, state or {}):
        closed = await closed_gate(ctx, visit, view.node, rollout.options)
        view = await with_placement(ctx, replace(view, closed_gate=closed.waits_for if closed else ""))
    turn = take_turn(rollout, settings, view)
    if any(launch.is_reboot for launch in turn.start) and (view := await with_volumes(ctx, view)).volumes:
        return take_turn(rollout, settings, view)
    return turn


def _next(rollout: Rollout, view: NodeView, turn: Turn, order: int | None) -> Next:
    seen, spec = view.fingerprint(rollout.keys, with_old_runs=turn.waits_for_a_name), rollout.spec
    left = None if turn.time_left is None else turn.time_left.total_seconds()
    due = Next(turn.action, order, seen, turn.waiting_for, soaks=rollout.options.soak is not None)
    if turn.action != "drain":
        return replace(due, seconds_left=left, title=turn.title)
    is_held = bool(drain.protected_pods(view.pods, spec.pod_non_interrupt_labels))
    return replace(due, drain=Drain(spec.pod_non_interrupt_labels, spec.drain_config, left, is_held))


async def _carry_out(ctx: Context, rollout: Rollout, turn: Turn, order: int, files: list[list[str]]) -> None:
    """The node is written first: a result is never lost with its run, and no run exists without its entry."""
    form = rollout.form
    node = await write_node(ctx, turn.edit)
    for run in turn.record:
        await _retire(ctx, rollout, run)
    for run in turn.delete:
        await delete_run(ctx, form, run)
    for run in (*turn.suspend, *turn.resume):
        await _patch_job(ctx, run, {"spec": {"suspend": not run.suspended}})
    # The files also tell the pass that the node was in a reboot, should the node vanish.
    is_new_reboot = (
        rollout.keys.reboot in turn.edit.annotations.keys() - annotations_of(turn.edit.node).keys()
    )
    if is_new_reboot or any(launch.is_reboot or not launch.interrupt for launch in turn.start):
        # From `apply` to `config`, the files need a write only if someone else has changed the node.
        is_config = not is_new_reboot and {run.stage for run in turn.record} == {"apply"}
        is_config &= {launch.stage for launch in turn.start} == {"config"}
        await _write_node_files(ctx, rollout, turn.edit.node["metadata"] if is_config else turn.edit.metadata)
    for launch, names in zip(turn.start, files, strict=True):
        await _create_run(ctx, launch, manifests.run_manifest(launch, order, names))
    await _announce(ctx, rollout, turn, node)


async def _create_run(ctx: Context, launch: Launch, manifest: Json) -> None:
    keys = launch.rollout.keys
    try:
        await ctx.kube.create(keys.form.runs_as, manifest)
    except (Forbidden, Invalid, NotFound) as error:
        refusal = {holdups.NOT_CREATED: f"{launch.stage} of {launch.package.name} was refused: {error}"}
        await edit_node(
            ctx,
            launch.node,
            lambda edit: edit.set_holdups(keys, holdups.read_holdups(edit.annotations, keys) | refusal),
        )
        raise


async def _retire(ctx: Context, rollout: Rollout, run: Run) -> None:
    """A finished Job is kept for its logs. A bare Pod is deleted, because its main container never ends."""
    form, settings = rollout.form, ctx.settings(RolloutSettings)
    if not form.uses_jobs:
        await delete_run(ctx, form, run)
        return
    kept = (
        settings.rollout_job_ttl_succeeded if run.outcome == "succeeded" else settings.rollout_job_ttl_failed
    )
    annotations, spec = (
        {form.key("state-recorded"): "true"},
        {"ttlSecondsAfterFinished": manifests.whole_seconds(kept)},
    )
    if run.over_allowance:
        annotations[form.key("restart-limit-exceeded")] = "true"
        # This makes Kubernetes stop the pod and fail the Job.
        spec["activeDeadlineSeconds"] = 1
    await _patch_job(ctx, run, {"metadata": {"annotations": annotations}, "spec": spec})


async def _patch_job(ctx: Context, run: Run, patch: Json) -> None:
    await ctx.kube.patch(JOB, run.name, namespace_of(ctx), patch, uid=run.obj["metadata"]["uid"])


async def _package_files(ctx: Context, launch: Launch) -> list[str] | None:
    """The files to mount, or None if the ConfigMap is missing. They lag the spec while an edit waits."""
    if launch.interrupt:
        return []
    name = manifests.package_files_name(launch.rollout, launch.package)
    if live := await ctx.kube.get(CONFIG_MAP, name, namespace_of(ctx)):
        return list(live.get("data") or ())
    return None if launch.package.config_map else []


async def _write_node_files(ctx: Context, rollout: Rollout, metadata: Json) -> None:
    wanted = manifests.node_files(rollout, ctx.settings(RolloutSettings), metadata)
    live = await ctx.kube.get(CONFIG_MAP, wanted["metadata"]["name"], namespace_of(ctx))
    await write_config_map(ctx, wanted, live)


async def _announce(ctx: Context, rollout: Rollout, turn: Turn, node: Json) -> None:
    """Some of the Events that NVIDIA's operator posts, in its words. The stages' pods have their own."""
    post, name, source = ctx.kube.post_event, turn.edit.name, f"[skyhook:{rollout.name}]"
    events = []
    for entry in turn.failures:
        result = f"Package [{entry['name']}:{entry['version']}] state erroring"
        events.append(post(node, "Apply", f"{result} on {source} stage [{entry['stage']}]"))
    for launch in turn.start:
        package, stage = f"package [{launch.package.title}]", f"stage [{launch.stage}]"
        if launch.interrupt:
            events.append(
                post(rollout.obj, "Interrupt", f"Interrupting node [{name}] {package} from {source}")
            )
        elif launch.stage not in ("config", "post-interrupt"):
            events.append(post(node, "Apply", f"Applying {package} from {source} {stage}"))
    if turn.drain_timed_out:
        note = f"The drain of node [{name}] for {source} timed out. The node stays cordoned."
        events += [post(about, "DrainTimeout", note, warning=True) for about in (node, rollout.obj)]
    await asyncio.gather(*events)
