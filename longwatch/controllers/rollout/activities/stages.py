"""The operation's steps that run a node's stages."""

import asyncio
from datetime import UTC, datetime

from longwatch import Context
from longwatch.controllers.rollout.activities.reads import namespace_of, read_current, read_node
from longwatch.controllers.rollout.activities.writes import delete_run, write_config_map, write_node
from longwatch.controllers.rollout.messages import Drain, Next, Visit, Work
from longwatch.controllers.rollout.rules import entries, manifests, soak
from longwatch.controllers.rollout.rules.edits import NodeEdit
from longwatch.controllers.rollout.rules.manifests import Launch
from longwatch.controllers.rollout.rules.objects import Rollout
from longwatch.controllers.rollout.rules.runs import Run
from longwatch.controllers.rollout.rules.stages import interrupt_follows, take_turn
from longwatch.controllers.rollout.rules.turns import Turn, is_admitted
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import CONFIG_MAP, JOB, NODE, Json

# A turn is one round of reading the node, deciding and writing. A step takes turns until there is nothing
# to write, so this limit stops it if another controller keeps undoing the writes.
_MOST_TURNS = 8


async def run_stages(ctx: Context, work: Work) -> Next:
    """Record the results of the stages that have ended, and start those that are due, except an interrupt."""
    return await _take_turns(ctx, work, may_interrupt=False)


async def interrupt(ctx: Context, work: Work) -> Next:
    """Like `run_stages`, but also start the packages' shared reboot or restart if the node is drained."""
    return await _take_turns(ctx, work, may_interrupt=True)


async def stage_ended(ctx: Context, visit: Visit, due: Next) -> bool:
    """True once a stage has ended or failed, or someone has changed the node's state."""
    view = await read_node(ctx, visit, all_pods=False)
    ctx.waiting_for(due.waiting_for)
    return view is None or view.fingerprint(visit.keys) != due.seen


async def complete(ctx: Context, visit: Visit) -> None:
    """Mark the node complete, which frees its place in the batch."""
    rollout, node = await asyncio.gather(read_current(ctx, visit), ctx.kube.get(NODE, visit.node))
    if not rollout or not node or not is_admitted(rollout, node):
        return
    state = entries.read_state(node, rollout.keys)
    now = datetime.now(UTC)
    if state is None or entries.unfinished(rollout, state) or not soak.is_over(rollout, node, now):
        return
    edit = NodeEdit(node, now)
    edit.annotate(rollout.keys.soak, None)
    edit.set_status(rollout.keys, "complete")
    edit.set_conditions(rollout.keys, state, is_done=True)
    edit.summarize(rollout.form)
    # The node comes last, because the pass stops wanting this operation as soon as it sees that write.
    await _write_node_files(ctx, rollout, edit)
    await ctx.kube.post_event(node, "State", f"{rollout.form.name} [{rollout.name}] complete.")
    await write_node(ctx, edit)


async def _take_turns(ctx: Context, work: Work, *, may_interrupt: bool) -> Next:
    visit, settings = work.visit, ctx.settings(RolloutSettings)
    rollout, view = await asyncio.gather(read_current(ctx, visit), read_node(ctx, visit))
    if rollout is None:
        return Next("stop")
    order = work.order
    for _ in range(_MOST_TURNS):
        if view is None:
            return Next("stop")
        if order is None and is_admitted(rollout, view.node):
            order = rollout.node_order(visit.node)
        turn = take_turn(rollout, settings, view, may_interrupt=may_interrupt)
        if not turn.has_writes:
            seen, soaks = view.fingerprint(rollout.keys), rollout.options.soak is not None
            follows = turn.action == "wait" and interrupt_follows(rollout, settings, view)
            return Next(turn.action, order, seen, turn.waiting_for, _drain(rollout, turn), soaks, follows)
        files = await asyncio.gather(*(_package_files(ctx, launch) for launch in turn.start))
        if None in files:
            # The end of this operation wakes the pass, which makes the ConfigMap again.
            return Next("stop")
        await _carry_out(ctx, rollout, turn, order or 0, [each or [] for each in files])
        view = await read_node(ctx, visit)
    raise RuntimeError(f"the stages of {visit.item} keep changing; is another controller editing them?")


def _drain(rollout: Rollout, turn: Turn) -> Drain | None:
    if turn.action != "drain":
        return None
    left = None if turn.drain_time_left is None else turn.drain_time_left.total_seconds()
    return Drain(rollout.spec.pod_non_interrupt_labels, rollout.spec.drain_config, left)


async def _carry_out(ctx: Context, rollout: Rollout, turn: Turn, order: int, files: list[list[str]]) -> None:
    """The node is written first: a result is never lost with its run, and no run exists without its entry."""
    form, kube = rollout.form, ctx.kube
    node = await write_node(ctx, turn.edit)
    for run in turn.record:
        await _retire(ctx, rollout, run)
    for run in turn.delete:
        await delete_run(ctx, form, run)
    for run in (*turn.suspend, *turn.resume):
        await _patch_job(ctx, run, {"spec": {"suspend": not run.suspended}})
    if any(not launch.interrupt for launch in turn.start):
        await _write_node_files(ctx, rollout, turn.edit)
    for launch, names in zip(turn.start, files, strict=True):
        await kube.create(form.runs_as, manifests.run_manifest(launch, order, names))
    await _announce(ctx, rollout, turn, node)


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


async def _write_node_files(ctx: Context, rollout: Rollout, edit: NodeEdit) -> None:
    wanted = manifests.node_files(rollout, ctx.settings(RolloutSettings), edit.metadata)
    live = await ctx.kube.get(CONFIG_MAP, wanted["metadata"]["name"], namespace_of(ctx))
    await write_config_map(ctx, wanted, live)


async def _announce(ctx: Context, rollout: Rollout, turn: Turn, node: Json) -> None:
    """The Events that NVIDIA's operator posts, in its words."""
    post, name, source = ctx.kube.post_event, turn.edit.name, f"[skyhook:{rollout.name}]"
    events = []
    for entry in turn.results:
        # The original leaves the stage out. Equal Events would form a series, which takes three writes each.
        result = f"Package [{entry['name']}:{entry['version']}] state {entry['state']}"
        events.append(post(node, "Apply", f"{result} on {source} stage [{entry['stage']}]"))
    for launch in turn.start:
        package, stage = f"package [{launch.package.title}]", f"stage [{launch.stage}]"
        if launch.interrupt:
            events.append(
                post(rollout.obj, "Interrupt", f"Interrupting node [{name}] {package} from {source}")
            )
        else:
            events.append(post(node, "Apply", f"Applying {package} from {source} {stage}"))
            events.append(post(rollout.obj, "Apply", f"Applying {package} to node [{name}] {stage}"))
    if turn.drain_timed_out:
        note = f"The drain of node [{name}] for {source} timed out. The node stays cordoned."
        events += [post(about, "DrainTimeout", note, warning=True) for about in (node, rollout.obj)]
    await asyncio.gather(*events)
