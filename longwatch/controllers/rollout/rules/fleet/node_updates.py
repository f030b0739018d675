"""What the pass writes on each node: statuses, conditions, the runtime-required taint, and clean-up."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from longwatch.controllers.rollout.rules.fleet.plan import Cluster, Plan
from longwatch.controllers.rollout.rules.node.admission import admission_of
from longwatch.controllers.rollout.rules.node.edits import NodeEdit, conditions_of
from longwatch.controllers.rollout.rules.node.reboots import Reboot
from longwatch.controllers.rollout.rules.node.records import is_rebooting
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.controllers.rollout.rules.node.taints import runtime_required_taints
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, Form, NodeKeys, name_of
from longwatch.kube import Json, annotations_of, labels_of

_TRACE = re.compile(
    r"([^/]+)/(?:(?:status|cordon|drainStart|drainBlocked)_(.+)|([^/]+)/(?:NotReady|Erroring))"
)
_BY_GROUP = {form.group: form for form in FORMS.values()}


@dataclass(frozen=True)
class Mark:
    """A node that needs a write. Until it is stored, the objects in `releases` keep their finalizer."""

    edit: NodeEdit
    releases: set[str]


def node_marks(
    cluster: Cluster, plans: Sequence[Plan], now: datetime, untouched: Collection[str] = ()
) -> list[Mark]:
    """The nodes that differ from the plans, with those that are being worked on first.

    Each plan's object must have the status that follows from it. Those in `untouched` keep their keys.
    """
    kept = _kept_everywhere(cluster, plans, untouched)
    marks = [_mark(cluster, plans, kept, NodeEdit(node, now)) for node in cluster.nodes]
    admitted = {name for plan in plans for name in plan.admitted}
    marks = [mark for mark in marks if mark.edit.patches()]
    return sorted(marks, key=lambda mark: (not mark.releases, mark.edit.name not in admitted))


def stray_runs(cluster: Cluster, plans: Sequence[Plan]) -> Iterator[tuple[Form, Run]]:
    """The runs whose node or object is gone, or whose node is no longer selected."""
    kept = _kept_everywhere(cluster, plans, ())
    selected = {(plan.rollout.form, plan.rollout.name): plan.nodes for plan in plans if not plan.is_leaving}
    for form, runs in cluster.runs.items():
        for run in runs:
            owner = form, run.rollout
            if not run.terminating and owner not in kept and run.node not in selected.get(owner, ()):
                yield form, run


def _kept_everywhere(
    cluster: Cluster, plans: Sequence[Plan], untouched: Collection[str]
) -> set[tuple[Form, str]]:
    """The objects whose keys stay on every node, because this pass cannot tell which nodes they select."""
    superseded = [each for each in cluster.rollouts if cluster.is_superseded(each) and not each.deleting]
    invalid = [plan.rollout for plan in plans if plan.is_invalid and not plan.is_leaving]
    waiting = [plan.rollout for plan in plans if plan.rollout.name in untouched]
    return {(rollout.form, rollout.name) for rollout in (*superseded, *invalid, *waiting)}


def _mark(cluster: Cluster, plans: Sequence[Plan], kept: set[tuple[Form, str]], edit: NodeEdit) -> Mark:
    releases = set()
    for form in cluster.policies:
        releases |= _settle_taint(cluster, form, [plan for plan in plans if plan.rollout.form is form], edit)
    traces = {(form, name) for form, name in traces_on(edit.node) if form in cluster.policies} - kept
    for plan in plans:
        rollout = plan.rollout
        if edit.name in plan.nodes and not plan.is_leaving and (rollout.form, rollout.name) not in kept:
            traces.discard((rollout.form, rollout.name))
            standing = plan.nodes[edit.name]
            edit.set_status(rollout.keys, plan.node_status(edit.name))
            edit.set_conditions(rollout.keys, standing.state, standing.is_done)
            if standing.candidate.finished and rollout.keys.out in edit.annotations:
                edit.clear_leftovers(rollout.keys)
            if edit.name not in plan.admitted:
                edit.end_drain(rollout.keys)
            elif not standing.candidate.finished:
                edit.store(rollout.keys.admission, admission_of(rollout, edit.node))
    namesakes = {plan.rollout.name for plan in plans if edit.name in plan.nodes and not plan.is_leaving}
    for form, name in traces:
        keys = NodeKeys(form, name)
        if name in namesakes or not _is_in_a_reboot(cluster, edit.node, keys):
            edit.release(keys, has_namesake=name in namesakes)
    for form in cluster.policies:
        edit.summarize(form)
    return Mark(edit, releases | {name for _, name in traces})


def unowned_reboots(cluster: Cluster, plans: Sequence[Plan]) -> list[str]:
    """The nodes that an object which no longer selects them has left in a reboot."""
    served = {plan.rollout.name: plan.nodes for plan in plans if not plan.is_leaving}
    return [
        name_of(node)
        for node in filter(is_rebooting, cluster.nodes)
        if any(
            name_of(node) not in served.get(name, ()) and NodeKeys(form, name).reboot in annotations_of(node)
            for form, name in traces_on(node)
        )
    ]


def _is_in_a_reboot(cluster: Cluster, node: Json, keys: NodeKeys) -> bool:
    """Such a node stays cordoned, and so keeps its place, even if its object has been deleted."""
    reboot = Reboot.read(annotations_of(node), keys.reboot)
    pods = (pod for pod in cluster.pods if pod["spec"].get("nodeName") == name_of(node))
    return reboot is not None and reboot.is_under_way(node, pods, cluster.now)


def traces_on(node: Json) -> Iterator[tuple[Form, str]]:
    """The objects that have left something on the node that must not outlive them."""
    for key in (*annotations_of(node), *labels_of(node), *(each["type"] for each in conditions_of(node))):
        if "nvidia.com/" in key and (match := _TRACE.fullmatch(key)) and match[1] in _BY_GROUP:
            yield _BY_GROUP[match[1]], match[2] or match[3]


def _settle_taint(cluster: Cluster, form: Form, plans: Sequence[Plan], edit: NodeEdit) -> set[str]:
    """Add or lift the runtime-required taint. Returns the objects whose deletion lifts it."""
    cordon_key = form.key("runtimeRequiredCordon")
    if not edit.unschedulable:
        edit.annotate(cordon_key, None)
    required = [
        plan for plan in plans if plan.rollout.spec.runtime_required and plan.rollout.selects(edit.node)
    ]
    if not required:
        return set()
    taints = runtime_required_taints(form, cluster.settings)
    ours = [(taint["key"], taint["effect"]) for taint in taints]
    others = [taint for taint in edit.taints if (taint["key"], taint["effect"]) not in ours]
    staying = [plan.rollout.spec for plan in required if not plan.rollout.deleting and not plan.is_invalid]
    if others == edit.taints:
        is_new = not any(key.startswith(form.key("")) for key in annotations_of(edit.node))
        if is_new and any(spec.auto_taint_new_nodes for spec in staying):
            edit.taints = [*others, taints[0]]
            # A taint's key may hold a slash and be too long for the name of an annotation.
            name = f"autoTaint_{taints[0]['key']}".replace("/", "_")[:63].rstrip("-_.")
            edit.annotate(form.key(name), "true")
    elif not any(plan.is_unfinished_on(edit.node) for plan in required):
        edit.taints = others
        if any(spec.runtime_required_cordon_after for spec in staying):
            edit.unschedulable = True
            edit.annotate(cordon_key, "true")
        return {plan.rollout.name for plan in required if plan.is_leaving}
    return set()
