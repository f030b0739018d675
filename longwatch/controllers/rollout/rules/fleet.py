"""The whole cluster at one moment: match nodes to objects, order the objects, and pick batches.

`plan_fleet` only computes, so a preview can run it on objects that are not in the cluster.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property

from longwatch.controllers.eviction import is_tolerated
from longwatch.controllers.rollout.rules import entries
from longwatch.controllers.rollout.rules.batches import (
    Batch,
    BatchState,
    Candidate,
    CompartmentStatus,
    advance,
)
from longwatch.controllers.rollout.rules.forms import (
    NODEWRIGHT,
    SKYHOOK,
    Form,
    NodeKeys,
    name_of,
    some_of,
)
from longwatch.controllers.rollout.rules.gates import Gate, closed_gate
from longwatch.controllers.rollout.rules.objects import SPEC_INVALID, Problem, Rollout
from longwatch.controllers.rollout.rules.options import UNINSTALLABLE
from longwatch.controllers.rollout.rules.policy import Compartment, Policy, by_budget, by_policy, find_policy
from longwatch.controllers.rollout.rules.runs import Run
from longwatch.controllers.rollout.rules.spec import Budget
from longwatch.controllers.rollout.rules.taints import (
    LIFECYCLE_KEYS,
    node_tolerations,
    taints_of,
)
from longwatch.controllers.rollout.rules.turns import is_ignored
from longwatch.controllers.rollout.rules.values import is_older
from longwatch.controllers.rollout.settings import RolloutSettings
from longwatch.kube import Json, annotations_of


@dataclass(frozen=True)
class Cluster:
    """What the rules decide from. `policies` has an item for each form whose CRD is installed."""

    settings: RolloutSettings
    rollouts: Sequence[Rollout]
    nodes: Sequence[Json]
    policies: Mapping[Form, Mapping[str, Json]]
    runs: Mapping[Form, Sequence[Run]] = field(default_factory=dict)
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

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
    """

    node: Json
    state: entries.State | None
    stages: dict[str, str]
    candidate: Candidate
    obstacle: str | None
    is_ignored: bool
    is_tainted: bool
    has_runs: bool

    @property
    def is_done(self) -> bool:
        return self.state is not None and not self.stages


@dataclass(frozen=True)
class Plan:
    """One object's nodes, oldest first, and its batches. With an invalid spec it has neither."""

    rollout: Rollout
    problem: Problem | None
    nodes: dict[str, Standing] = field(default_factory=dict)
    batches: list[tuple[Compartment, Batch]] = field(default_factory=list)
    waits_for_whole_object: bool = False
    gate: Gate | None = None

    @property
    def is_invalid(self) -> bool:
        return self.rollout.problem is not None

    @cached_property
    def is_complete(self) -> bool:
        return not self.is_invalid and all(each.candidate.finished for each in self.nodes.values())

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
    for rollout in sorted(cluster.rollouts, key=lambda each: (each.spec.priority, each.name)):
        if not cluster.is_superseded(rollout):
            earlier = [plan for plan in plans if not plan.rollout.disabled and not plan.is_leaving]
            plans.append(_plan(cluster, rollout, nodes, earlier, rollout.name not in gated, failed))
    return plans


def uninstallable(rollout: Rollout) -> str | None:
    """The value that the object's `UNINSTALLABLE` annotation should have."""
    return ",".join(each.key for each in rollout.packages.values() if each.uninstall.enabled) or None


def _plan(
    cluster: Cluster,
    rollout: Rollout,
    nodes: list[Json],
    earlier: list[Plan],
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
    standings = {
        name_of(node): _standing(
            rollout,
            node,
            tolerations,
            must_wait=waits_for_all or any(plan.is_unfinished_on(node) for plan in earlier),
            has_runs=name_of(node) in busy,
            has_failed=f"{rollout.name}/{name_of(node)}" in failed,
        )
        for node in nodes
    }
    policy = find_policy(rollout, cluster.policies.get(rollout.form, {}))
    if isinstance(policy, Problem) and not rollout.deleting:
        return Plan(rollout, policy, standings, [], waits_for_all)
    batches = _batches(rollout, policy, standings, may_pick and not rollout.is_held)
    picked = [name for _, batch in batches for name in batch.picked]
    any_finished = any(each.candidate.finished for each in standings.values())
    if gate := closed_gate(rollout, picked, cluster.now, any_finished=any_finished):
        batches = _batches(rollout, policy, standings, may_pick=False)
    return Plan(rollout, None, standings, batches, waits_for_all, gate)


def _batches(
    rollout: Rollout, policy: Policy | Problem | None, standings: dict[str, Standing], may_pick: bool
) -> list[tuple[Compartment, Batch]]:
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
    for compartment in compartments:
        before = CompartmentStatus.model_validate(stored.get(compartment.name) or {})
        if resets and rollout.changed_versions:
            before = CompartmentStatus()
        candidates = [standings[name].candidate for name in compartment.nodes]
        is_reset = resets and is_complete
        batch = (
            Batch(BatchState()) if is_reset else advance(compartment, before, candidates, may_pick=may_pick)
        )
        batches.append((compartment, batch))
    return batches


def _standing(
    rollout: Rollout,
    node: Json,
    tolerations: list[Json],
    *,
    must_wait: bool,
    has_runs: bool,
    has_failed: bool,
) -> Standing:
    keys, annotations = rollout.keys, annotations_of(node)
    state = entries.read_state(node, keys)
    stages = entries.unfinished(rollout, state or {})
    status, picked_at = annotations.get(keys.status, ""), rollout.members.get(name_of(node))
    has_cordon = keys.cordon in annotations
    is_done = state is not None and not stages
    # A member is finished when its operation says so, which comes after the uncordon.
    finished = is_done and not has_cordon and (picked_at is None or status == "complete")
    # A node that is out of service keeps its place under any taint, since CNIs and clouds add their own in a
    # reboot. Any other node under way tolerates not-ready and unreachable.
    is_out = picked_at is not None and (
        has_cordon or bool({*entries.INTERRUPTS, "post-interrupt"} & {*stages.values()})
    )
    has_begun = picked_at is not None and (has_runs or status in ("in_progress", "erroring"))
    is_tainted = not is_out and not all(
        is_tolerated(taint, tolerations) or (has_begun and taint["key"] in LIFECYCLE_KEYS)
        for taint in taints_of(node)
    )
    obstacles = {
        "ignored": is_ignored(rollout, node),
        "malformed": state is None,
        "unmigrated": _is_unmigrated(rollout, annotations),
        "order": must_wait and not is_done,
        "taint": is_tainted and not is_done,
        "dependency": bool(stages) and not has_cordon and not entries.runnable(rollout, stages),
    }
    obstacle = None if finished else next((name for name, applies in obstacles.items() if applies), None)
    status = "erroring" if has_failed else status
    candidate = Candidate(
        name_of(node), finished, obstacle is None, status, has_cordon or has_runs, picked_at
    )
    return Standing(node, state, stages, candidate, obstacle, obstacles["ignored"], is_tainted, has_runs)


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
            holders = [name_of(n) for n in nodes if key in (entries.read_state(n, rollout.keys) or {})]
            if holders:
                message = (
                    f"package {name} {version} has uninstall.enabled and is still on {some_of(holders)}; "
                    "restore it and set uninstall.apply before you remove or downgrade it"
                )
                return Problem(SPEC_INVALID, message)
    return None
