"""How far an object has come and what each of its nodes is doing, for `longwatch rollout status`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from longwatch.controllers.eviction import is_cordoned, is_tolerated
from longwatch.controllers.rollout.rules.fleet.forecast import Forecast, forecast
from longwatch.controllers.rollout.rules.fleet.plan import Plan, Standing
from longwatch.controllers.rollout.rules.fleet.room import NODES_DOWN
from longwatch.controllers.rollout.rules.node import drain, gates, holdups, package_state, runs, soak
from longwatch.controllers.rollout.rules.node.reboots import Reboot
from longwatch.controllers.rollout.rules.node.taints import CORDON, keeps_pods_off, taints_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.kube import Json, annotations_of, find_condition, is_condition_true, timestamp

_GATE_STATES = {
    gates.AWAITING_APPROVAL: "awaiting-approval",
    gates.OUTSIDE_WINDOW: "outside-window",
    gates.NODE_VANISHED: "halted",
    gates.STAGE_REFUSED: "halted",
}


@dataclass(frozen=True)
class FailedContainer:
    """`previous` means that it has been restarted since, so its log is that of the previous run."""

    namespace: str
    pod: str
    container: str
    previous: bool


@dataclass(frozen=True)
class NodeProgress:
    name: str
    status: str
    stage: str = ""
    since: str | None = None
    waiting_for: str = ""
    failed: FailedContainer | None = None
    log: list[str] = field(default_factory=list)
    url: str | None = None


@dataclass(frozen=True)
class Progress:
    """`state` is complete, running, waiting, awaiting-approval, outside-window, paused, halted or invalid."""

    kind: str
    name: str
    generation: int
    state: str
    message: str
    complete: int
    selected: int
    batches: list[Forecast]
    nodes: list[NodeProgress]
    # Says so if no controller is at work.
    warning: str = ""


def progress(plan: Plan, stage_pods: Sequence[Json]) -> Progress:
    rollout, pods = plan.rollout, defaultdict(list)
    for pod in sorted(stage_pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        pods[pod["spec"].get("nodeName")].append(pod)
    nodes = [_node(plan, name, pods[name]) for name in plan.nodes]
    complete = sum(each.candidate.finished for each in plan.nodes.values())
    state, message = _state(plan)
    kind, name, generation = rollout.form.name, rollout.name, rollout.generation
    return Progress(kind, name, generation, state, message, complete, len(nodes), forecast(plan), nodes)


def stored_gate(rollout: Rollout) -> gates.Reason | None:
    """A gate that only the controller can read, as its condition has it."""
    for name in (gates.STAGE_REFUSED, gates.REQUIREMENT_NOT_MET, gates.BLOCKED_BY_QUERY):
        if found := find_condition(rollout.status.get("conditions"), name):
            return gates.Reason(name, found["message"].partition(" waits for ")[2].removesuffix("."))
    return None


def why_not_eligible(rollout: Rollout, standing: Standing) -> tuple[str, str]:
    """A reason and a message for a node that has an obstacle."""
    tolerations = [CORDON, *rollout.spec.additional_tolerations]
    taints = [
        f"{t['key']}:{t['effect']}"
        for t in taints_of(standing.node)
        if keeps_pods_off(t) and not is_tolerated(t, tolerations)
    ]
    return {
        "ignored": ("NodesIgnored", f"it has the label {rollout.form.key('ignore')}"),
        "malformed": ("NodeStateMalformed", f"its annotation {rollout.keys.state} cannot be read"),
        "unmigrated": ("NodeStateNotMigrated", "its state is only under the Skyhook prefix"),
        "order": ("EarlierObject", "an object that comes earlier by priority and name must finish first"),
        "taint": ("TaintNotTolerable", f"its taint {', '.join(taints)} is not tolerated"),
        "dependency": ("DependencyUninstalled", "a package depends on one that is uninstalled"),
    }[standing.obstacle or ""]


def _state(plan: Plan) -> tuple[str, str]:
    rollout, conditions = plan.rollout, plan.rollout.status.get("conditions")
    if plan.problem:
        return "invalid", plan.problem.message
    # The stored status may be that of an earlier spec, and a config edit does not show on the nodes yet.
    if not rollout.is_observed:
        return "waiting", "The controller has not seen this generation yet. Is `rollout` running?"
    if plan.is_complete and rollout.status.get("status") == "complete":
        return "complete", ""
    if rollout.is_held:
        return (
            "paused",
            f"It has the annotation {rollout.form.key('pause' if rollout.paused else 'disable')}.",
        )
    if halt := _halt(plan):
        causes = (find_condition(conditions, name) for name in (soak.SOAK_FAILED, "OperationFailed"))
        return "halted", " ".join([halt, *(cause["message"] for cause in causes if cause)])
    if plan.gate:
        return _GATE_STATES.get(plan.gate.condition, "waiting"), plan.gate.message
    if (lack := plan.lack_of_room) and (lack.name == NODES_DOWN or not plan.admitted):
        return (
            "halted" if lack.name == NODES_DOWN else "waiting",
            f"The next batch waits for {lack.waits_for}.",
        )
    if plan.admitted or plan.is_complete:
        return "running", (find_condition(conditions, "ConfigUpdatePending") or {}).get("message", "")
    return "waiting", "No unfinished node is eligible."


def _halt(plan: Plan) -> str:
    failed = {name for name in plan.admitted if plan.nodes[name].candidate.status == "erroring"}
    is_anything_left = plan.gate or plan.admitted.keys() - failed
    for compartment, batch in plan.batches:
        if batch.state.should_stop and not all(plan.nodes[n].candidate.finished for n in compartment.nodes):
            return f"Too many batches failed in compartment {compartment.name}."
        moves_on = compartment.strategy and compartment.strategy.failure_threshold and is_anything_left
        if not moves_on and failed.intersection(batch.admitted):
            return f"{min(failed)} has failed." if len(failed) == 1 else f"{len(failed)} nodes have failed."
    return ""


def _node(plan: Plan, name: str, pods: list[Json]) -> NodeProgress:
    rollout, standing = plan.rollout, plan.nodes[name]
    if standing.candidate.finished:
        return NodeProgress(name, "complete")
    if standing.obstacle:
        return NodeProgress(name, plan.node_status(name), waiting_for=why_not_eligible(rollout, standing)[1])
    if name not in rollout.members:
        return NodeProgress(name, "waiting")
    found = NodeProgress(name, plan.node_status(name), since=rollout.members[name])
    if record := standing.is_done and soak.record_of(rollout, standing.node):
        waiting_for = record.waiting_for(rollout.options)
        return replace(found, stage="soak", since=timestamp(record.since), waiting_for=waiting_for)
    if standing.is_done:
        return replace(found, stage="uncordon")
    return _at_work(found, rollout, standing, pods)


def _at_work(found: NodeProgress, rollout: Rollout, standing: Standing, pods: list[Json]) -> NodeProgress:
    annotations, state = annotations_of(standing.node), standing.state or {}
    stages = package_state.runnable(rollout, standing.stages)
    current = [
        run
        for pod in pods
        if (run := runs.identify(rollout.form, pod)) and stages.get(run.package) == run.stage
        if run.key == rollout.packages[run.package].key
    ]
    held = holdups.read_holdups(annotations, rollout.keys)
    waiting_for = "; ".join(holdups.causes(held)).removeprefix("waiting for ")
    found = replace(found, waiting_for=waiting_for, log=holdups.output(held))
    began = drain.drain_start(annotations, rollout.keys)
    if began or holdups.PROTECTED in held:
        since = timestamp(began) if began else found.since
        return replace(
            found, stage="drain", since=since, waiting_for=found.waiting_for or "its pods to be gone"
        )
    drains = any(package_state.needs_drain(rollout, rollout.packages[n], s, state) for n, s in stages.items())
    if drains and not current and not is_cordoned(standing.node):
        return replace(found, stage="cordon")
    if drains and not any(rollout.packages[name].key in state for name in stages):
        return replace(found, stage="drain")
    if not found.waiting_for and (reboot := Reboot.read(annotations, rollout.keys.reboot)):
        found = replace(found, waiting_for=reboot.describe(standing.node))
    if not found.waiting_for and not is_condition_true(standing.node, "Ready"):
        found = replace(found, waiting_for="the node to be Ready")
    since = current[0].obj["metadata"]["creationTimestamp"] if current else found.since
    failing = [run.obj for run in reversed(current) if state.get(run.key, {}).get("state") == "erroring"]
    failed = next(filter(None, map(_failed_container, failing)), None)
    stage = ", ".join(f"{stage} of {package}" for package, stage in stages.items())
    return replace(found, stage=stage, since=since, failed=failed)


def _failed_container(pod: Json) -> FailedContainer | None:
    metadata = pod["metadata"]
    for container in (pod.get("status") or {}).get("initContainerStatuses") or ():
        now, last = container.get("state") or {}, container.get("lastState") or {}
        if (now.get("terminated") or last.get("terminated") or {}).get("exitCode"):
            return FailedContainer(
                metadata["namespace"], metadata["name"], container["name"], "running" in now
            )
    return None
