"""The whole cluster at one moment: match nodes to objects, order the objects, and pick batches.

`plan_fleet` only computes, so a preview can run it on objects that are not in the cluster.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

from longwatch.controllers.eviction import is_tolerated
from longwatch.controllers.rollout.rules.fleet.batches import (
    Batch,
    BatchState,
    Candidate,
    CompartmentStatus,
    advance,
)
from longwatch.controllers.rollout.rules.fleet.room import Allowance, Picker, Room, find_room
from longwatch.controllers.rollout.rules.node import drain, gates, package_state, reboots
from longwatch.controllers.rollout.rules.node.decision import is_ignored
from longwatch.controllers.rollout.rules.node.gates import Reason
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.controllers.rollout.rules.node.taints import (
    LIFECYCLE_KEYS,
    keeps_pods_off,
    node_tolerations,
    taints_of,
)
from longwatch.controllers.rollout.rules.spec.kinds import (
    NODEWRIGHT,
    SKYHOOK,
    Form,
    NodeKeys,
    name_of,
    some_of,
)
from longwatch.controllers.rollout.rules.spec.objects import SPEC_INVALID, Problem, Rollout
from longwatch.controllers.rollout.rules.spec.options import UNINSTALLABLE
from longwatch.controllers.rollout.rules.spec.packages import Budget
from longwatch.controllers.rollout.rules.spec.policy import (
    Compartment,
    Policy,
    by_budget,
    by_policy,
    find_policy,
)
from longwatch.controllers.rollout.rules.spec.versions import is_older
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import Json, annotations_of, find_condition, is_condition_true, labels_of

_ZONE = "topology.kubernetes.io/zone"
# A `Standing`'s state, stages and drains.
_Work = tuple[package_state.State | None, dict[str, str], bool]


@dataclass(frozen=True)
class Cluster:
    """What the rules decide from.

    Attributes:
        policies: Has an item for each form whose CRD is installed.
        pods: Those that bear on which nodes go next. They are read only when some are to be picked.
        closed_gates: By object, a gate that had to be read and was closed.
    """

    settings: RolloutSettings
    rollouts: Sequence[Rollout]
    nodes: Sequence[Json]
    policies: Mapping[Form, Mapping[str, Json]]
    runs: Mapping[Form, Sequence[Run]] = field(default_factory=dict)
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    pods: Sequence[Json] = ()
    closed_gates: Mapping[str, Reason] = field(default_factory=dict)

    def is_superseded(self, rollout: Rollout) -> bool:
        """A Skyhook is left alone once there is a NodeWright of the same name."""
        return rollout.form is SKYHOOK and any(
            other.form is NODEWRIGHT and other.name == rollout.name for other in self.rollouts
        )


@dataclass(frozen=True)
class Standing:
    """Where one node stands with one object.

    Attributes:
        state: Its entries, or None if they cannot be read.
        stages: The next stage of each unfinished package.
        obstacle: Why it is not eligible: ignored, malformed, unmigrated, order, taint or dependency.
        drains: An unfinished package needs it out of service.
    """

    node: Json
    state: package_state.State | None
    stages: dict[str, str]
    candidate: Candidate
    obstacle: str | None
    is_ignored: bool
    is_tainted: bool
    has_runs: bool
    drains: bool

    @property
    def is_done(self) -> bool:
        return self.state is not None and not self.stages

    def is_down_after_update(self, keys: NodeKeys) -> bool:
        """A node with no entries has had its packages uninstalled, or has never had any."""
        if not self.candidate.finished or self.is_ignored or is_condition_true(self.node, "Ready"):
            return False
        done = find_condition((self.node.get("status") or {}).get("conditions"), keys.not_ready) or {}
        if self.state or done.get("status") != "False":
            return bool(self.state)
        went_down = reboots.ready_changed_at(self.node)
        return went_down is None or went_down >= datetime.fromisoformat(done["lastTransitionTime"])


@dataclass(frozen=True)
class Gate:
    """Why the next batch, which would be `nodes`, does not start. `condition` goes into the status."""

    reason: Reason
    nodes: list[str]

    @property
    def condition(self) -> str:
        return self.reason.name

    @property
    def message(self) -> str:
        batch = f"The next batch ({some_of(self.nodes)})" if self.nodes else "The rollout"
        return f"{batch} waits for {self.reason.waits_for}."


@dataclass(frozen=True)
class Plan:
    """One object's nodes, oldest first, and its batches. With an invalid spec it has neither."""

    rollout: Rollout
    problem: Problem | None
    nodes: dict[str, Standing] = field(default_factory=dict)
    batches: list[tuple[Compartment, Batch]] = field(default_factory=list)
    waits_for_whole_object: bool = False
    gate: Gate | None = None
    room: Room | None = None
    allowances: dict[str, Allowance] = field(default_factory=dict)

    @property
    def is_invalid(self) -> bool:
        return self.rollout.problem is not None

    @cached_property
    def is_complete(self) -> bool:
        is_finished = all(each.candidate.finished for each in self.nodes.values())
        return not self.is_invalid and not self.rollout.vanished and is_finished

    @property
    def picked(self) -> list[str]:
        return [name for _, batch in self.batches for name in batch.picked]

    @property
    def lack_of_room(self) -> Reason | None:
        """Why a compartment that has nodes to update is working on none."""
        idle = (
            batch
            for _, batch in self.batches
            if all(self.nodes[name].candidate.status == "erroring" for name in batch.admitted)
            if not batch.picked
        )
        return next((batch.limit for batch in idle if batch.limit), None)

    @cached_property
    def admitted(self) -> dict[str, None]:
        """The nodes that may be worked on, as an ordered set."""
        return {} if self.rollout.is_held else {name: None for _, b in self.batches for name in b.admitted}

    @cached_property
    def is_leaving(self) -> bool:
        """Whether the object is being deleted, and has nothing left to uninstall."""
        has_nothing_to_do = not self.rollout.packages or all(each.is_done for each in self.nodes.values())
        return self.rollout.deleting and has_nothing_to_do

    def is_unfinished_on(self, node: Json) -> bool:
        if self.is_leaving:
            return False
        if self.is_invalid:
            return self.rollout.selects(node)
        return name_of(node) in self.nodes and not self.nodes[name_of(node)].candidate.finished

    def node_status(self, name: str) -> str:
        standing = self.nodes[name]
        if self.rollout.paused:
            return "paused"
        if self.rollout.disabled and not self.is_complete:
            return "disabled"
        if standing.candidate.finished:
            return "complete"
        if name in self.admitted:
            return "erroring" if standing.candidate.status == "erroring" else "in_progress"
        return "waiting" if standing.obstacle in (None, "order") else "blocked"


def plan_fleet(cluster: Cluster, *, gated: Collection[str] = (), failed: Collection[str] = ()) -> list[Plan]:
    """A plan for each object that is served, in the order in which the objects go.

    Args:
        gated: The objects that may not pick a new batch now. Their current batches go on.
        failed: The `<object>/<node>` whose operation has failed. Those nodes count as erroring.
    """
    nodes = sorted(
        cluster.nodes, key=lambda node: (node["metadata"].get("creationTimestamp", ""), name_of(node))
    )
    plans: list[Plan] = []
    room = find_room(
        [each for each in cluster.rollouts if not cluster.is_superseded(each)], nodes, cluster.pods
    )
    for rollout in sorted(cluster.rollouts, key=lambda each: (each.spec.priority, each.name)):
        if not cluster.is_superseded(rollout):
            earlier = [plan for plan in plans if not plan.rollout.disabled and not plan.is_leaving]
            plans.append(_plan(cluster, rollout, nodes, earlier, room, rollout.name not in gated, failed))
            room = plans[-1].room or room
    return plans


def uninstallable(rollout: Rollout) -> str | None:
    """The value that the object's `UNINSTALLABLE` annotation should have."""
    return ",".join(each.key for each in rollout.packages.values() if each.uninstall.enabled) or None


def _plan(
    cluster: Cluster,
    rollout: Rollout,
    nodes: list[Json],
    earlier: list[Plan],
    room: Room,
    may_pick: bool,
    failed: Collection[str],
) -> Plan:
    nodes = [node for node in nodes if rollout.selects(node)]
    if problem := rollout.problem or _dropped_while_installed(rollout, nodes):
        return Plan(replace(rollout, problem=problem), problem)
    waits_for_all = any(plan.rollout.spec.sequencing == "all" and not plan.is_complete for plan in earlier)
    tolerations = node_tolerations(rollout, cluster.settings)
    busy = {
        run.node for run in cluster.runs.get(rollout.form, ()) if run.rollout == rollout.name and run.is_open
    }
    work = _work_on(rollout, nodes)
    standings = {
        name_of(node): _standing(
            rollout,
            node,
            work[name_of(node)],
            tolerations,
            # A node that is out of service may hold the place that the earlier object needs to finish.
            must_wait=(waits_for_all and not _is_held_by(rollout, node))
            or any(plan.is_unfinished_on(node) for plan in earlier),
            pods=room.pods.get(name_of(node), []),
            has_runs=name_of(node) in busy,
            has_failed=f"{rollout.name}/{name_of(node)}" in failed,
        )
        for node in nodes
    }
    policy = find_policy(rollout, cluster.policies.get(rollout.form, {}))
    if isinstance(policy, Problem) and not rollout.deleting:
        return Plan(rollout, policy, standings, [], waits_for_all)
    plan = Plan(rollout, None, standings, [], waits_for_all, None, room)
    any_finished = any(each.candidate.finished for each in standings.values())
    approval = gates.approval(rollout, any_finished=any_finished)
    is_rolling = rollout.options.pace == "rolling" and not approval
    moved_on = _with_batches(plan, policy, may_pick=may_pick and not rollout.is_held, is_rolling=is_rolling)
    # Approval comes before the window, so that it can be given by day.
    closed = approval or gates.window(rollout.options, cluster.now) or cluster.closed_gates.get(rollout.name)
    if vanished := gates.vanished_nodes(rollout):
        gate = Gate(vanished, [])
    elif closed and moved_on.picked:
        gate = Gate(closed, moved_on.picked)
    else:
        return moved_on
    return replace(_with_batches(plan, policy, may_pick=False, is_rolling=False), gate=gate)


def _with_batches(plan: Plan, policy: Policy | Problem | None, *, may_pick: bool, is_rolling: bool) -> Plan:
    assert plan.room
    rollout, standings, room = plan.rollout, plan.nodes, plan.room.copy()
    nodes = [standing.node for standing in standings.values()]
    resets = rollout.spec.deployment_policy_options.reset_batch_state_on_completion
    if isinstance(policy, Policy):
        compartments = by_policy(policy, nodes)
        resets = policy.reset_batch_state_on_completion if resets is None else resets
    else:
        # An object whose policy was deleted with it uninstalls from one node at a time.
        compartments = by_budget(Budget(count=1) if policy else rollout.spec.interruption_budget, nodes)
    is_complete = all(standing.candidate.finished for standing in standings.values())
    stored, batches = rollout.status.get("compartmentStatuses") or {}, []
    allowances = {each.name: _allowance(plan, room, each) for each in compartments}
    for compartment in compartments:
        before = CompartmentStatus.model_validate(stored.get(compartment.name) or {})
        if resets and rollout.changed_versions:
            before = CompartmentStatus()
        candidates = [standings[name].candidate for name in compartment.nodes]
        # An object that is paused takes no place for the nodes that it would admit.
        picker = Picker(room.copy() if rollout.is_held else room, allowances[compartment.name])
        batch = (
            Batch(BatchState())
            if resets and is_complete
            else advance(compartment, before, candidates, picker, may_pick=may_pick, is_rolling=is_rolling)
        )
        batches.append((compartment, batch))
    return replace(plan, batches=batches, room=room, allowances=allowances)


def _allowance(plan: Plan, room: Room, compartment: Compartment) -> Allowance:
    rollout = plan.rollout

    def drains(name: str) -> bool:
        return plan.nodes[name].drains

    def evicts(name: str) -> bool:
        pods = drain.evictable_pods(room.pods.get(name, ()), rollout.spec.drain_config, None)
        return bool(pods) and drains(name)

    budget = max(1, compartment.ceiling) if rollout.spec.has_budget else None
    down = frozenset(
        name for name in compartment.nodes if plan.nodes[name].is_down_after_update(rollout.keys)
    )
    return Allowance(rollout.form, rollout.name, frozenset(compartment.nodes), budget, down, drains, evicts)


def _work_on(rollout: Rollout, nodes: list[Json]) -> dict[str, _Work]:
    """Most nodes have the same entries, so they share what is worked out from those."""
    texts = {name_of(node): annotations_of(node).get(rollout.keys.state) for node in nodes}
    work = {}
    for text, node in {texts[name_of(node)]: node for node in nodes}.items():
        state = package_state.read_state(node, rollout.keys)
        stages = package_state.unfinished(rollout, state or {})
        work[text] = state, stages, package_state.will_drain(rollout, state or {})
    return {name: work[text] for name, text in texts.items()}


def _standing(
    rollout: Rollout,
    node: Json,
    work: _Work,
    tolerations: list[Json],
    *,
    must_wait: bool,
    pods: list[Json],
    has_runs: bool,
    has_failed: bool,
) -> Standing:
    keys, annotations = rollout.keys, annotations_of(node)
    state, stages, drains = work
    status, picked_at = annotations.get(keys.status, ""), rollout.members.get(name_of(node))
    is_done = state is not None and not stages
    # NVIDIA's operator may have finished the node, and knows nothing of the record that it is out of service.
    has_cordon = (
        keys.cordon in annotations if is_done and status == "complete" else _is_held_by(rollout, node)
    )
    # A member is finished when its operation says so, which comes after the uncordon.
    finished = is_done and not has_cordon and (picked_at is None or status == "complete")
    # A node that is out of service keeps its place under any taint, since CNIs and clouds add their own in a
    # reboot. Any other node under way tolerates not-ready and unreachable.
    is_interrupted = bool({*package_state.INTERRUPTS, "post-interrupt"} & {*stages.values()})
    is_out = has_cordon or (picked_at is not None and is_interrupted)
    has_begun = picked_at is not None and (has_runs or status in ("in_progress", "erroring"))
    is_tainted = not is_out and not all(
        is_tolerated(taint, tolerations) or (has_begun and taint["key"] in LIFECYCLE_KEYS)
        for taint in filter(keeps_pods_off, taints_of(node))
    )
    obstacles = {
        "ignored": is_ignored(rollout.form, node),
        "malformed": state is None,
        "unmigrated": _is_unmigrated(rollout, annotations),
        "order": must_wait and not is_done,
        "taint": is_tainted and not is_done,
        "dependency": bool(stages) and not has_cordon and not package_state.runnable(rollout, stages),
    }
    obstacle = None if finished else next((name for name, applies in obstacles.items() if applies), None)
    status = "erroring" if has_failed else status
    is_protected = bool(pods and drain.protected_pods(pods, rollout.spec.pod_non_interrupt_labels))
    candidate = Candidate(
        name_of(node),
        finished,
        obstacle is None,
        status,
        has_cordon or has_runs,
        picked_at,
        labels_of(node).get(_ZONE, ""),
        is_protected,
    )
    return Standing(
        node, state, stages, candidate, obstacle, obstacles["ignored"], is_tainted, has_runs, drains
    )


def _is_held_by(rollout: Rollout, node: Json) -> bool:
    return rollout.keys.cordon in annotations_of(node) or rollout.keys.out in annotations_of(node)


def _is_unmigrated(rollout: Rollout, annotations: Mapping[str, str]) -> bool:
    """Every package would run again on a node whose state is only under the Skyhook form's prefix."""
    if rollout.form is not NODEWRIGHT or rollout.keys.state in annotations:
        return False
    return annotations.get(NodeKeys(SKYHOOK, rollout.name).state, "{}") != "{}"


def _dropped_while_installed(rollout: Rollout, nodes: list[Json]) -> Problem | None:
    """Such a package could never be uninstalled, because its scripts come from the spec."""
    for key in filter(None, annotations_of(rollout.obj).get(UNINSTALLABLE, "").split(",")):
        name, _, version = key.partition("|")
        package = rollout.spec.packages.get(name)
        if package is None or is_older(package.version, version):
            holders = [name_of(n) for n in nodes if key in (package_state.read_state(n, rollout.keys) or {})]
            if holders:
                message = (
                    f"package {name} {version} has uninstall.enabled and is still on {some_of(holders)}; "
                    "restore it and set uninstall.apply before you remove or downgrade it"
                )
                return Problem(SPEC_INVALID, message)
    return None
