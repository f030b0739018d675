"""The conditions in a rollout object's status. Upstream's users match on its reasons and messages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from longwatch.controllers.rollout.rules.fleet.plan import Plan
from longwatch.controllers.rollout.rules.node import gates, holdups, package_state, soak
from longwatch.controllers.rollout.rules.spec.kinds import SKYHOOK, some_of
from longwatch.controllers.rollout.rules.spec.objects import (
    APPLY_PACKAGE,
    GRAPH_INVALID,
    OPTION_INVALID,
    SPEC_INVALID,
)
from longwatch.controllers.rollout.rules.spec.policy import POLICY_NOT_FOUND
from longwatch.kube import Json, annotations_of, set_condition

CONFIG_PENDING, TRUNCATED, OPERATION_FAILED = "ConfigUpdatePending", "StatusTruncated", "OperationFailed"
NO_ROOM = "NoRoom"
_MOST_NAMED = 10
_READY_REASONS = {"complete": "NodesConverged", "in_progress": "Progressing"}
_AFTER_COMPLETE = ("in_progress", "blocked", "erroring", "waiting", "paused", "disabled", "unknown")
# These appear a second time under the API group's prefix.
_REPEATED = ("Ready", "TaintNotTolerable", "NodesIgnored", APPLY_PACKAGE, POLICY_NOT_FOUND)
# These need a person, so they also get a Warning Event and make the key stalled.
_FAULTS = (
    *(SPEC_INVALID, GRAPH_INVALID, OPTION_INVALID, POLICY_NOT_FOUND, soak.SOAK_FAILED),
    *("NodeStateMalformed", "NodeStateNotMigrated", "DeletionBlocked", "RolloutStopped"),
    *(gates.NODE_VANISHED, gates.STAGE_REFUSED),
)
# These hold a node or a batch up, and may pass by themselves. Each new message gets a Warning Event.
_HOLDUPS = (
    *("Blocked", "DrainBlocked", *holdups.OF_THE_STAGES, holdups.NOT_CREATED),
    *(NO_ROOM, gates.REQUIREMENT_NOT_MET, gates.BLOCKED_BY_QUERY),
)
_ONLY_WHILE_TRUE = (
    *_FAULTS,
    *_HOLDUPS,
    *gates.CONDITIONS,
    *("UninstallInProgress", "UninstallFailed", CONFIG_PENDING, TRUNCATED, OPERATION_FAILED),
)


class Condition(NamedTuple):
    type: str
    reason: str
    message: str
    status: bool = True

    @property
    def is_fault(self) -> bool:
        return self.type in _FAULTS

    @property
    def is_holdup(self) -> bool:
        return self.type in _HOLDUPS


def stored_conditions(plan: Plan, conditions: Sequence[Condition], now: datetime) -> list[Json]:
    """The new list for the status. Conditions that others have set stay."""
    rollout = plan.rollout
    repeats = [c._replace(type=rollout.form.key(c.type)) for c in conditions if c.type in _REPEATED]
    over = {*_ONLY_WHILE_TRUE, rollout.form.key(POLICY_NOT_FOUND)} - {c.type for c in (*conditions, *repeats)}
    stored = [each for each in rollout.status.get("conditions") or () if each["type"] not in over]
    for each in (*conditions, *repeats):
        stored = set_condition(
            stored,
            each.type,
            each.status,
            each.reason,
            each.message,
            now=now,
            observed_generation=rollout.generation,
        )
    return stored


def ready_conditions(plan: Plan, status: str, by_node: Mapping[str, str], is_ready: bool) -> list[Condition]:
    names: dict[str, list[str]] = defaultdict(list)
    for name in sorted(by_node):
        names[by_node[name]].append(name)

    def named(status: str) -> str:
        if len(names[status]) > _MOST_NAMED and plan.rollout.form is SKYHOOK:
            return " (list truncated; see controller logs)"
        return f" ({some_of(names[status], _MOST_NAMED)})" if names[status] else ""

    parts = [f"{len(names['complete'])}/{len(by_node)} nodes complete{named('complete')}"]
    parts += [f"{len(names[s])} {s.replace('_', ' ')}{named(s)}" for s in _AFTER_COMPLETE if names[s]]
    message = plan.problem.message if plan.problem and plan.is_invalid else ", ".join(parts)
    return [
        Condition("Ready", _READY_REASONS.get(status, status.capitalize()), message, is_ready),
        Condition(plan.rollout.form.key("Transition"), status, message, is_ready),
    ]


def plan_conditions(plan: Plan) -> Iterator[Condition]:
    if plan.problem:
        yield Condition(plan.problem.condition, plan.problem.condition, plan.problem.message)
    if plan.is_invalid:
        return
    yield from _eligibility(plan)
    yield from _unreadable_state(plan)
    yield from _holdups(plan)
    yield from _gates(plan)
    yield from _uninstalling(plan)
    if stopped := [compartment.name for compartment, batch in plan.batches if batch.state.should_stop]:
        message = f"Too many batches failed in {some_of(stopped)}. Reset the batch state to go on."
        yield Condition("RolloutStopped", "FailureThreshold", message)
    for name in plan.admitted:
        if stages := package_state.runnable(plan.rollout, plan.nodes[name].stages):
            package = plan.rollout.packages[next(iter(stages))]
            yield Condition(
                APPLY_PACKAGE, APPLY_PACKAGE, f"Applying package [{package.title}] to node [{name}]"
            )
            break


def _eligibility(plan: Plan) -> Iterator[Condition]:
    tainted = sorted(name for name, each in plan.nodes.items() if each.is_tainted)
    message = _skipping(tainted, "taints that are not tolerable") or "All nodes have tolerable taints."
    yield Condition("TaintNotTolerable", "TaintNotTolerable", message, bool(tainted))
    ignored = sorted(name for name, each in plan.nodes.items() if each.is_ignored)
    message = _skipping(ignored, "ignore label set") or "No nodes have ignore label set."
    yield Condition("NodesIgnored", "NodesIgnored", message, bool(ignored))


def _skipping(nodes: list[str], what: str) -> str:
    if len(nodes) > _MOST_NAMED:
        return f"{len(nodes)} nodes have {what}. Skipping."
    return f"Node [{', '.join(nodes)}] has {what}. Skipping." if nodes else ""


def _unreadable_state(plan: Plan) -> Iterator[Condition]:
    if malformed := sorted(name for name, each in plan.nodes.items() if each.state is None):
        message = f"nodeState annotation cannot be parsed on {len(malformed)} node(s): {some_of(malformed)}"
        yield Condition("NodeStateMalformed", "ParseError", message)
    if old := sorted(name for name, each in plan.nodes.items() if each.obstacle == "unmigrated"):
        message = (
            f"The state of {some_of(old)} is only under {SKYHOOK.group}, so every package would run again. "
            f"Copy it to the annotation {plan.rollout.keys.state}, or delete it."
        )
        yield Condition("NodeStateNotMigrated", "OldPrefixOnly", message)


def _holdups(plan: Plan) -> Iterator[Condition]:
    found: dict[str, list[str]] = defaultdict(list)
    for name in plan.admitted:
        for reason, text in holdups.read_holdups(
            annotations_of(plan.nodes[name].node), plan.rollout.keys
        ).items():
            found[reason].append(f"node {name}: {text}")
    if found[holdups.PROTECTED]:
        yield Condition("Blocked", holdups.PROTECTED, some_of(found[holdups.PROTECTED]))
    elif dependants := _blocked_dependants(plan):
        yield Condition("Blocked", "DependencyUninstalled", "; ".join(dependants))
    if reasons := [reason for reason in holdups.OF_THE_DRAIN if found[reason]]:
        message = some_of(text for reason in reasons for text in found[reason])
        yield Condition("DrainBlocked", reasons[0] if len(reasons) == 1 else "MultipleCauses", message)
    for reason in (*holdups.OF_THE_STAGES, holdups.NOT_CREATED):
        if texts := found[reason]:
            # Only the first node's output is shown, after the causes of all.
            causes, output = (text.partition("\n")[0] for text in texts), texts[0].splitlines()[1:]
            yield Condition(reason, reason, "\n".join([some_of(causes), *output]))


def _gates(plan: Plan) -> Iterator[Condition]:
    if plan.gate:
        yield Condition(plan.gate.condition, plan.gate.condition, plan.gate.message)
    elif (lack := plan.lack_of_room) and not plan.rollout.is_held:
        yield Condition(NO_ROOM, lack.name, f"The next batch waits for {lack.waits_for}.")
    failures = ((name, soak.failure(plan.rollout, plan.nodes[name].node)) for name in plan.admitted)
    if failed := [f"node {name}: {problem}" for name, problem in failures if problem]:
        advice = f"To soak a node again, remove its annotation {plan.rollout.keys.soak}."
        yield Condition(soak.SOAK_FAILED, "NodeUnhealthy", f"{some_of(failed)}. {advice}")


def _blocked_dependants(plan: Plan) -> list[str]:
    packages, nodes = plan.rollout.packages, plan.nodes.values()
    return [
        f"package {name} is blocked: dependency {needed} "
        + ("is being uninstalled" if any(needed in each.stages for each in nodes) else "has been uninstalled")
        for name, package in packages.items()
        for needed in sorted(package.depends_on)
        if packages[needed].uninstall.apply and not package.uninstall.apply
        if any(name in each.stages for each in nodes)
    ]


def _uninstalling(plan: Plan) -> Iterator[Condition]:
    rollout = plan.rollout
    keys = {package.key for package in rollout.packages.values()}
    states = {
        entry["state"]
        for each in plan.nodes.values()
        for key, entry in (each.state or {}).items()
        if entry["stage"] in package_state.UNINSTALLS and key in keys
    }
    if states:
        yield Condition(
            "UninstallInProgress", "UninstallInProgress", "One or more packages are being uninstalled"
        )
    if "erroring" in states:
        yield Condition("UninstallFailed", "UninstallPodFailing", "One or more uninstall pods are failing")
    if not rollout.deleting or plan.is_leaving:
        return
    if any(each.state is None for each in plan.nodes.values()):
        message = "A malformed nodeState annotation hides what must be uninstalled. Repair or delete it."
        yield Condition("DeletionBlocked", "MalformedNodeState", message)
    elif rollout.is_held:
        word, control = ("Paused", "pause") if rollout.paused else ("Disabled", "disable")
        message = (
            f"The {rollout.form.name} is {word.lower()}, and has packages to uninstall. "
            f"Remove the annotation {rollout.form.key(control)} to go on."
        )
        yield Condition("DeletionBlocked", f"{word}WithPendingUninstall", message)
