"""What the rollout controller leaves behind. Nodes are released as after a deletion, and keep packages."""

from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from functools import partial

from longwatch import Leftover, StepFailed
from longwatch.controllers.rollout.activities.reads import list_if_served, read_rival
from longwatch.controllers.rollout.activities.writes import store_edit
from longwatch.controllers.rollout.rules.fleet.node_updates import traces_on
from longwatch.controllers.rollout.rules.node.edits import NodeEdit
from longwatch.controllers.rollout.rules.node.package_state import read_state
from longwatch.controllers.rollout.rules.node.taints import runtime_required_taints, taints_of
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, NodeKeys, name_of, some_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout, read_rollout
from longwatch.controllers.rollout.rules.spec.options import UNINSTALLABLE
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import NODE, Json, Kube, annotations_of

_NODES_NAMED = 50
# Another stage always follows these.
_NEVER_LAST = ("apply", "upgrade", "interrupt")


async def leftovers(kube: Kube, settings: RolloutSettings) -> AsyncIterator[Leftover]:
    if kube.namespaces:
        return  # It does not run with --namespaces, so whatever is there is another instance's.
    nodes = await kube.list(NODE)
    if rival := await read_rival(kube):
        for leftover in _beside_the_operator(kube, nodes):
            yield leftover
        yield Leftover(
            f"Skyhooks, NodeWrights and their nodes' status: NVIDIA's operator runs, since {rival}"
        )
        return
    rollouts = [
        read_rollout(form, obj)
        for form in FORMS.values()
        for obj in await list_if_served(kube, form.kind) or ()
    ]
    _refuse_halfway([(node, keys) for node in nodes for keys in _keys_on(node) if _is_halfway(node, keys)])
    for leftover in (*_nodes(kube, nodes), *_objects(kube, rollouts), *_taints(nodes, settings)):
        yield leftover


def _keys_on(node: Json) -> list[NodeKeys]:
    found = sorted(set(traces_on(node)), key=lambda trace: (trace[0].name, trace[1]))
    return [NodeKeys(form, name) for form, name in found]


def _is_halfway(node: Json, keys: NodeKeys) -> bool:
    """A paused object's nodes all say `paused`, so the packages' stages count too."""
    annotations, state = annotations_of(node), read_state(node, keys)
    return (
        state is None
        or bool(annotations.keys() & {keys.cordon, keys.out, keys.soak})
        or annotations.get(keys.status) in ("in_progress", "erroring")
        or any(entry["state"] != "complete" or entry["stage"] in _NEVER_LAST for entry in state.values())
    )


def _refuse_halfway(found: list[tuple[Json, NodeKeys]]) -> None:
    if names := [f"{name_of(node)} ({keys.form.name} {keys.name})" for node, keys in found]:
        raise StepFailed(
            f"these nodes are halfway through a rollout: {some_of(names, _NODES_NAMED)}; "
            "while the controller runs, let them finish or delete that object"
        )


def _beside_the_operator(kube: Kube, nodes: list[Json]) -> Iterator[Leftover]:
    """The operator does not know what we added to the nodes that were out of service when it took over."""
    out = [(node, keys) for node in nodes for keys in _keys_on(node) if keys.out in annotations_of(node)]
    _refuse_halfway(
        [(node, keys) for node, keys in out if annotations_of(node).get(keys.status) != "complete"]
    )
    edits = {name_of(node): NodeEdit(node, datetime.now(UTC)) for node, _ in out}
    for node, keys in out:
        edits[name_of(node)].clear_leftovers(keys)
    for name, edit in edits.items():
        yield Leftover(f"Node {name}: put it back in service", partial(store_edit, kube, edit))


def _nodes(kube: Kube, nodes: list[Json]) -> Iterator[Leftover]:
    for node in nodes:
        edit, traces = NodeEdit(node, datetime.now(UTC)), _keys_on(node)
        for keys in traces:
            edit.release(keys)
            edit.summarize(keys.form)
        if edit.patches():
            names = ", ".join(f"{keys.form.name} {keys.name}" for keys in traces)
            what = f"remove the status labels, annotations and conditions of {names}"
            yield Leftover(f"Node {edit.name}: {what}", partial(store_edit, kube, edit))


def _objects(kube: Kube, rollouts: list[Rollout]) -> Iterator[Leftover]:
    for rollout in rollouts:
        form, title = rollout.form, f"{rollout.form.name} {rollout.name}"
        if patch := form.finalizer.patch(rollout.obj, present=False):
            if rollout.deleting and rollout.packages:
                raise StepFailed(
                    f"{title} is being deleted, and has packages to uninstall; let the controller finish that"
                )
            patch["metadata"]["annotations"] = {UNINSTALLABLE: None}
            undo = partial(kube.patch, form.kind, rollout.name, None, patch)
            yield Leftover(f"{title}: remove the finalizer {form.finalizer.name}", undo)
        if not rollout.deleting:
            yield Leftover(
                f"{title}: its packages stay installed, and its ConfigMaps and Jobs go when it does"
            )


def _taints(nodes: list[Json], settings: RolloutSettings) -> Iterator[Leftover]:
    """Lifting these would let pods onto nodes that lack their packages."""
    keys = {taint["key"] for form in FORMS.values() for taint in runtime_required_taints(form, settings)}
    if names := [name_of(node) for node in nodes if any(taint["key"] in keys for taint in taints_of(node))]:
        yield Leftover(
            f"The runtime-required taint, which nothing will lift, on {some_of(names, _NODES_NAMED)}"
        )
