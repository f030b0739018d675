"""What the pass brings up to date for an object before it picks nodes: metadata, reboots and ConfigMaps."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field

from longwatch import Context
from longwatch.controllers.rollout.activities.reads import namespace_of, read_runs
from longwatch.controllers.rollout.activities.writes import delete_run, edit_node, write_config_map
from longwatch.controllers.rollout.rules.fleet import config
from longwatch.controllers.rollout.rules.fleet.plan import Plan, uninstallable
from longwatch.controllers.rollout.rules.node import manifests, package_state
from longwatch.controllers.rollout.rules.node.edits import NodeEdit
from longwatch.controllers.rollout.rules.node.package_state import State
from longwatch.controllers.rollout.rules.spec.kinds import VANISHED, name_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.spec.options import UNINSTALLABLE
from longwatch.controllers.rollout.rules.spec.packages import Package
from longwatch.controllers.rollout.rules.status.stored import departed_nodes, rebooted_nodes
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import CONFIG_MAP, Json, KubeError, annotations_of, by_name


@dataclass
class Upkeep:
    """What `keep_up` did, and what it had to leave.

    Attributes:
        changed: It wrote to the object or its nodes, so the cluster must be read again.
        needs_quiet: A config change is ready, and waits for the object's operations to be cancelled.
    """

    changed: bool = False
    needs_quiet: bool = False
    config_waits: list[str] = field(default_factory=list)


async def keep_up(ctx: Context, plan: Plan, names: set[str], *, is_busy: bool) -> Upkeep:
    """`names` are those of all nodes."""
    upkeep = Upkeep()
    if plan.is_leaving:
        return upkeep
    upkeep.changed = await _write_metadata(ctx, plan.rollout)
    if not plan.is_invalid:
        upkeep.changed |= await _note_vanished_nodes(ctx, plan.rollout, names)
        await _for_all(ctx, departed_nodes(plan), lambda node: _forget_node(ctx, plan.rollout, node))
        await _keep_config_maps(ctx, plan, upkeep, is_busy)
        if ctx.settings(RolloutSettings).rollout_reapply_on_reboot and not plan.rollout.deleting:
            upkeep.changed |= await _reset_rebooted_nodes(ctx, plan)
    return upkeep


async def _write_metadata(ctx: Context, rollout: Rollout) -> bool:
    """The finalizer comes before any work. The spec is never written, so the generation stays."""
    if rollout.deleting:
        return False
    form, stored = rollout.form, annotations_of(rollout.obj)
    wanted = {form.key("version"): stored.get(form.key("version")) or form.operator_version}
    annotations: Json = wanted if rollout.problem else wanted | {UNINSTALLABLE: uninstallable(rollout)}
    metadata = (form.finalizer.patch(rollout.obj, present=True) or {}).get("metadata", {})
    if changed := {key: value for key, value in annotations.items() if stored.get(key) != value}:
        metadata["annotations"] = changed
    if metadata:
        version = rollout.obj["metadata"]["resourceVersion"]
        await ctx.kube.patch(form.kind, rollout.name, None, {"metadata": metadata}, resource_version=version)
    return bool(metadata)


async def _note_vanished_nodes(ctx: Context, rollout: Rollout, names: set[str]) -> bool:
    """A deleted node's annotations live on in its ConfigMap, which is written before each reboot."""

    async def was_rebooting(node: str) -> bool:
        files = await ctx.kube.get(CONFIG_MAP, manifests.node_files_name(rollout, node), namespace_of(ctx))
        return f'"{rollout.keys.reboot}":' in ((files or {}).get("data") or {}).get("annotations.json", "")

    new = [node for node in rollout.members.keys() - names if await was_rebooting(node)]
    if (vanished := sorted({*rollout.vanished, *new} - names)) == sorted(rollout.vanished):
        return False
    patch = {"metadata": {"annotations": {VANISHED: ",".join(vanished) or None}}}
    await ctx.kube.patch(rollout.form.kind, rollout.name, None, patch, uid=rollout.uid)
    return True


async def _forget_node(ctx: Context, rollout: Rollout, node: str) -> None:
    for run in await read_runs(ctx, rollout, node):
        if not run.terminating:
            await delete_run(ctx, rollout.form, run)
    await ctx.kube.delete(CONFIG_MAP, manifests.node_files_name(rollout, node), namespace_of(ctx))


async def _reset_rebooted_nodes(ctx: Context, plan: Plan) -> bool:
    rollout, boot_ids = plan.rollout, rebooted_nodes(plan)

    def forget(edit: NodeEdit) -> None:
        # The agent will skip a reboot that 0.2.0 or NVIDIA's operator had it make, and those left no note.
        state, settings = (
            package_state.read_state(edit.node, rollout.keys) or {},
            ctx.settings(RolloutSettings),
        )
        for package in rollout.packages.values() if rollout.keys.rebooted not in edit.annotations else ():
            if state.get(package.key, {}).get("stage") == "post-interrupt":
                launch = manifests.Launch(
                    rollout, settings, edit.name, package, "interrupt", rollout.generation
                )
                edit.note_reboot(rollout.keys, launch.agent_id)
        edit.annotate(rollout.keys.state, None)
        edit.forget_status(rollout.keys)

    async def reset(node: str) -> None:
        await edit_node(ctx, node, forget)
        for run in await read_runs(ctx, rollout, node):
            if run.is_open:
                await delete_run(ctx, rollout.form, run)
        note = f"detected reboot, resetting node [{node}] to be reapplied"
        await ctx.kube.post_event(rollout.obj, "Reboot", note)

    if boot_ids:
        await _for_all(ctx, boot_ids, reset)
        # Saved last, so that a crash repeats a reset and never loses one.
        await _patch_status(ctx, rollout, {"nodeBootIds": boot_ids})
    return bool(boot_ids)


async def _keep_config_maps(ctx: Context, plan: Plan, upkeep: Upkeep, is_busy: bool) -> None:
    rollout, settings = plan.rollout, ctx.settings(RolloutSettings)
    labels = {rollout.form.key("name"): rollout.name}
    unused = by_name(await ctx.kube.list(CONFIG_MAP, namespace_of(ctx), labels=labels))
    for package in rollout.spec.packages.values():
        live = unused.pop(manifests.package_files_name(rollout, package), None)
        change = config.config_change(plan, rollout.packages.get(package.name, package), live)
        if change and change.action == "reconfigure" and not is_busy:
            await _reconfigure(ctx, plan, package, live, change.keys)
            upkeep.changed = True
            continue
        data: Mapping[str, str] = package.config_map
        if change and change.action != "store":
            upkeep.needs_quiet |= change.action == "reconfigure"
            why = change.waiting_for or "its operations are being stopped"
            upkeep.config_waits.append(
                f"the configMap of {package.name} has changed, and waits because {why}"
            )
            # For a first configMap this makes an empty ConfigMap, which keeps the change visible.
            data = (live or {}).get("data") or {}
        if data or change:
            await write_config_map(ctx, manifests.package_files(rollout, settings, package, data), live)
        elif live:
            unused[name_of(live)] = live
        if change and change.action == "store" and live:
            await _restart_failing_uninstalls(ctx, plan, package)
    for name, live in unused.items():
        if rollout.form.key("Package.Name") in annotations_of(live):
            await ctx.kube.delete(CONFIG_MAP, name, namespace_of(ctx), uid=live["metadata"]["uid"])


async def _reconfigure(
    ctx: Context, plan: Plan, package: Package, live: Json | None, keys: list[str]
) -> None:
    """Put a config change into effect. No operation of the object runs meanwhile."""
    rollout = plan.rollout
    if live is None or config.CHANGED_KEYS not in annotations_of(live):
        await _edit_states(ctx, plan, lambda state: config.keeping_own_interrupt(rollout, package, state))
        wanted = manifests.package_files(rollout, ctx.settings(RolloutSettings), package, package.config_map)
        wanted["metadata"]["annotations"][config.CHANGED_KEYS] = package_state.compact(keys)
        live = await write_config_map(ctx, wanted, live)
    await _patch_status(ctx, rollout, {"configUpdates": {package.name: keys}})
    labels = {rollout.form.key("package"): f"{package.name}-{package.version}"}
    for run in await read_runs(ctx, rollout, labels=labels):
        if run.is_open and run.stage in config.REPEATED_STAGES:
            await delete_run(ctx, rollout.form, run)
    await _edit_states(ctx, plan, lambda state: config.back_at_config(package, state))
    finished = {"metadata": {"annotations": {config.CHANGED_KEYS: None}}}
    await ctx.kube.patch(CONFIG_MAP, name_of(live), namespace_of(ctx), finished)


async def _restart_failing_uninstalls(ctx: Context, plan: Plan, package: Package) -> None:
    for node, standing in plan.nodes.items():
        entry = (standing.state or {}).get(package.key, {})
        if (entry.get("stage"), entry.get("state")) == ("uninstall", "erroring"):
            for run in await read_runs(ctx, plan.rollout, node):
                if (run.key, run.stage) == (package.key, "uninstall") and not run.terminating:
                    await delete_run(ctx, plan.rollout.form, run)


async def _edit_states(ctx: Context, plan: Plan, change: Callable[[State], State]) -> None:
    keys = plan.rollout.keys

    def edit_state(edit: NodeEdit) -> None:
        # It has the keys of the last config change.
        edit.annotate(keys.admission, None)
        if (state := package_state.read_state(edit.node, keys)) and (new := change(state)) != state:
            edit.annotate(keys.state, package_state.write_state(new))
            note = package_state.interrupt_note(plan.rollout, new, edit.annotations.get(keys.interrupt))
            edit.annotate(keys.interrupt, note)
            edit.set_conditions(keys, new, is_done=False)
            if edit.name not in plan.rollout.members:
                edit.set_status(keys, "waiting")
                edit.summarize(keys.form)

    # Members are read again in any case, because an operation may have just written to them.
    nodes = [
        n
        for n, each in plan.nodes.items()
        if each.state and (n in plan.rollout.members or change(each.state) != each.state)
    ]
    await _for_all(ctx, nodes, lambda node: edit_node(ctx, node, edit_state))


async def _patch_status(ctx: Context, rollout: Rollout, status: Json) -> None:
    await ctx.kube.patch(
        rollout.form.kind, rollout.name, None, {"status": status}, subresource="status", uid=rollout.uid
    )


async def _for_all(ctx: Context, nodes: Iterable[str], action: Callable[[str], Awaitable[None]]) -> None:
    """Raises unless the action succeeded on every node, since the write that follows relies on that."""
    nodes = list(nodes)
    if missed := len(nodes) - len(await ctx.each(nodes, action)):
        raise KubeError(f"could not update {missed} of {len(nodes)} nodes")
