"""What applying a manifest would lead to: its batches, each node's disruption, and what will block."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from longwatch.controllers.eviction import is_live
from longwatch.controllers.rollout.rules.fleet import config
from longwatch.controllers.rollout.rules.fleet.forecast import Forecast, forecast
from longwatch.controllers.rollout.rules.fleet.plan import Cluster, Plan, Standing, plan_fleet
from longwatch.controllers.rollout.rules.node import drain, gates, holdups, package_state, soak
from longwatch.controllers.rollout.rules.node.gates import Reason
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, Form, name_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout, read_rollout
from longwatch.controllers.rollout.rules.status.progress import why_not_eligible
from longwatch.kube import Json, Model, annotations_of, is_condition_true, key_of

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True)
class Workloads:
    """All PodDisruptionBudgets, and the `namespace/name` of each EvictionAutoScaler."""

    budgets: Sequence[Json] = ()
    autoscalers: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Disruption:
    """`stages` has the first stage that each package will run."""

    stages: dict[str, str]
    drains: bool
    interrupt: str | None


@dataclass(frozen=True)
class Blocker:
    node: str
    reason: str
    message: str


@dataclass(frozen=True)
class ClosedGate:
    reason: str
    message: str


@dataclass(frozen=True)
class Outage:
    workload: str
    compartment: str
    batch: int
    pods: int


@dataclass(frozen=True)
class Preview:
    """`change` is new, edited or unchanged. With a `problem` the object would start nothing.

    Attributes:
        gates: The gates that are closed now.
        outages: The workloads that would lose every ready pod in one batch.
        unknown_fields: The paths in the spec that Longwatch does not know.
    """

    kind: str
    name: str
    change: str
    problem: str
    selected: int
    up_to_date: int
    batches: list[Forecast]
    nodes: dict[str, Disruption]
    blockers: list[Blocker]
    notes: list[str]
    gates: list[ClosedGate] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    unknown_fields: list[str] = field(default_factory=list)

    @property
    def is_blocked(self) -> bool:
        return bool(self.blockers or self.gates)


def as_applied(cluster: Cluster, manifests: Sequence[Json]) -> dict[tuple[Form, str], Rollout]:
    """The Skyhooks and NodeWrights among `manifests`, as `kubectl apply` would store them."""
    live = {(each.form, each.name): each for each in cluster.rollouts}
    return {
        (key := (form, name_of(each))): read_rollout(form, _as_applied(_without_nulls(each), live.get(key)))
        for each in manifests
        if (form := FORMS.get(each["kind"]))
    }


def preview(
    cluster: Cluster,
    manifests: Sequence[Json],
    workloads: Workloads,
    closed: Mapping[str, Sequence[Reason]] | None = None,
) -> list[Preview]:
    """One preview for each Skyhook and NodeWright among `manifests`. The others must be policies.

    `cluster` must have all pods. `closed` has, by object, the gates that had to be read and were closed.
    """
    live, applied = (
        {(each.form, each.name): each for each in cluster.rollouts},
        as_applied(cluster, manifests),
    )
    policies = {form: dict(found) for form, found in cluster.policies.items()}
    for manifest in (each for each in manifests if each["kind"] not in FORMS):
        form = next(each for each in FORMS.values() if each.kind.api_version == manifest["apiVersion"])
        policies[form][name_of(manifest)] = _without_nulls(manifest)
    cluster = replace(cluster, rollouts=list((live | applied).values()), policies=policies)
    notes = {key: list(_notes(cluster, rollout)) for key, rollout in applied.items()}
    packages = (
        each for rollout in (*live.values(), *applied.values()) for each in rollout.spec.packages.values()
    )
    for plan in plan_fleet(cluster) if any(each.config_map for each in packages) else ():
        if (key := (plan.rollout.form, plan.rollout.name)) in applied and key in live:
            cluster = _with_config_changes(cluster, plan, live[key], notes[key])
    plans = {(plan.rollout.form, plan.rollout.name): plan for plan in plan_fleet(cluster)}
    return [
        _preview(
            cluster,
            plans.get(key) or Plan(rollout, None),
            live.get(key),
            workloads,
            notes[key],
            (closed or {}).get(rollout.name, ()),
        )
        for key, rollout in applied.items()
    ]


def _without_nulls(value: Any) -> Any:
    """The API server drops a key that has no value, also in a map."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_applied(manifest: Json, live: Rollout | None) -> Json:
    """The manifest's spec replaces the live one. Annotations are merged as `kubectl apply` merges them."""
    spec, metadata = manifest.get("spec") or {}, manifest["metadata"]
    if live is None:
        given = {field: metadata.get(field) for field in ("name", "labels", "annotations")}
        return manifest | {"metadata": given, "status": {}}
    kept = dict(annotations_of(live.obj))
    with suppress(ValueError, KeyError, TypeError):
        for key in json.loads(kept[_LAST_APPLIED])["metadata"]["annotations"]:
            kept.pop(key, None)
    changes = {
        "annotations": kept | dict(annotations_of(manifest)),
        "labels": metadata.get("labels"),
        "generation": live.generation + (read_rollout(live.form, manifest).spec != live.spec),
    }
    return live.obj | {"metadata": live.obj["metadata"] | changes, "spec": spec}


def _with_config_changes(cluster: Cluster, plan: Plan, before: Rollout, notes: list[str]) -> Cluster:
    """The cluster once the controller has sent the nodes back to `config` for each edited configMap."""
    rollout, updates = plan.rollout, {}
    states = {name: each.state for name, each in plan.nodes.items() if each.state}
    for name, package in rollout.packages.items():
        old = before.spec.packages.get(name)
        if not old or old.version != package.version:
            continue
        change = config.config_change(plan, package, {"metadata": {}, "data": old.config_map})
        if change and change.action == "wait":
            notes.append(f"The configMap of {name} takes batches of its own later: {change.waiting_for}.")
        elif change and change.action == "reconfigure":
            updates[name] = change.keys
            for node, state in states.items():
                states[node] = config.back_at_config(
                    package, config.keeping_own_interrupt(rollout, package, state)
                )
    if not updates:
        return cluster

    def edited(node: Json) -> Json:
        if name_of(node) not in states:
            return node
        state = {rollout.keys.state: package_state.write_state(states[name_of(node)])}
        return node | {"metadata": node["metadata"] | {"annotations": {**annotations_of(node), **state}}}

    status = rollout.status | {"configUpdates": rollout.config_updates | updates}
    after = replace(rollout, obj=rollout.obj | {"status": status})
    rollouts = [after if each is rollout else each for each in cluster.rollouts]
    return replace(cluster, rollouts=rollouts, nodes=list(map(edited, cluster.nodes)))


def _notes(cluster: Cluster, rollout: Rollout) -> Iterator[str]:
    if cluster.is_superseded(rollout):
        yield "It will be left alone, because a NodeWright has the same name."
    if rollout.is_held:
        yield f"It is {'paused' if rollout.paused else 'disabled'}, so nothing starts until that is undone."
    if window := rollout.options.window:
        state = "is open" if window.is_open(cluster.now) else f"opens {window.describe_opening(cluster.now)}"
        yield f"Batches start only in the maintenance window, which {state}."
    if rollout.options.pace == "rolling":
        yield "Its pace is rolling: the nodes go in this order, each as soon as a place is free."


def _preview(
    cluster: Cluster,
    plan: Plan,
    live: Rollout | None,
    workloads: Workloads,
    notes: list[str],
    closed: Sequence[Reason],
) -> Preview:
    rollout, batches = plan.rollout, forecast(plan)
    nodes = {name: _disruption(rollout, plan.nodes[name]) for batch in batches for name in batch.nodes}
    change = "new" if not live else "unchanged" if _settings_of(live) == _settings_of(rollout) else "edited"
    problem = plan.problem.message if plan.problem else ""
    # An invalid spec is only partly parsed, so its other fields would all seem unknown.
    unknown = [] if problem else sorted(_unknown_fields(rollout.obj.get("spec"), rollout.spec, "spec"))
    if stopped := [compartment.name for compartment, batch in plan.batches if batch.state.should_stop]:
        notes = [*notes, f"Too many batches failed in {', '.join(stopped)}, so no further one starts there."]
    at_once = [name for batch in batches[:1] for name in batch.nodes if nodes[name].drains]
    if not rollout.spec.has_budget and len(at_once) > 1:
        notes = [*notes, f"It has no budget, so {len(at_once)} nodes go out of service at once."]
    finished = sum(each.candidate.finished for each in plan.nodes.values())
    return Preview(
        *(rollout.form.name, rollout.name, change, problem, len(plan.nodes), finished),
        batches=batches,
        nodes=nodes,
        blockers=list(_blockers(plan, nodes, workloads, cluster.now)),
        notes=notes,
        gates=list(_closed_gates(cluster, plan, closed, nodes)),
        outages=list(_outages(cluster.pods, rollout, batches, nodes)),
        unknown_fields=unknown,
    )


def _closed_gates(
    cluster: Cluster, plan: Plan, closed: Sequence[Reason], forecast: Mapping[str, Disruption]
) -> Iterator[ClosedGate]:
    rollout = plan.rollout
    reasons = [plan.gate.reason if plan.gate else None, plan.lack_of_room]
    if not plan.is_complete:
        reasons += [gates.window(rollout.options, cluster.now), *closed]
    # The forecast leaves out the nodes that can never go as things are.
    for name, standing in plan.nodes.items():
        is_due = not standing.candidate.finished and not standing.obstacle
        if is_due and name not in forecast and gates.is_control_plane(standing.node):
            reasons.append(gates.control_plane_is_up(rollout.form, name, cluster.nodes))
    for reason in dict.fromkeys(filter(None, reasons)):
        yield ClosedGate(reason.name, f"waits for {reason.waits_for}")


def _outages(
    pods: Sequence[Json], rollout: Rollout, batches: Sequence[Forecast], nodes: Mapping[str, Disruption]
) -> Iterator[Outage]:
    """A drain may still keep such a workload up, if a disruption budget covers it."""
    batch_of = {name: batch for batch in batches for name in batch.nodes if nodes[name].drains}
    ready = [pod for pod in pods if is_live(pod) and is_condition_true(pod, "Ready")]
    homes: dict[str, Counter[tuple[str, int] | None]] = defaultdict(Counter)
    for pod in drain.evictable_pods(ready, rollout.spec.drain_config, None):
        batch = batch_of.get(pod["spec"].get("nodeName"))
        homes[_workload_of(pod)][(batch.compartment, batch.number) if batch else None] += 1
    for workload, counts in sorted(homes.items()):
        if len(counts) == 1 and (home := next(iter(counts))):
            yield Outage(workload, *home, counts[home])


def _workload_of(pod: Json) -> str:
    metadata = pod["metadata"]
    owner = next((each for each in metadata.get("ownerReferences") or () if each.get("controller")), None)
    kind, name = (owner["kind"], owner["name"]) if owner else ("Pod", metadata["name"])
    if kind == "ReplicaSet" and (suffix := (metadata.get("labels") or {}).get("pod-template-hash")):
        kind, name = "Deployment", name.removesuffix(f"-{suffix}")
    return f"{kind} {metadata['namespace']}/{name}"


def _settings_of(rollout: Rollout) -> object:
    return rollout.spec, rollout.options, rollout.problem, rollout.is_held


def _unknown_fields(given: object, parsed: object, path: str) -> Iterator[str]:
    """The paths in `given` that parsing ignored. A misspelt `count` would put every node in one batch."""
    if isinstance(parsed, Model):
        parsed = {field.alias: getattr(parsed, name) for name, field in type(parsed).model_fields.items()}
    if isinstance(given, dict) and isinstance(parsed, dict):
        for key, value in given.items():
            if key in parsed:
                yield from _unknown_fields(value, parsed[key], f"{path}.{key}")
            else:
                yield f"{path}.{key}"


def _disruption(rollout: Rollout, standing: Standing) -> Disruption:
    state, interrupts, drains = standing.state or {}, [], False
    for name, stage in standing.stages.items():
        package = rollout.packages[name]
        drains |= package_state.needs_drain(rollout, package, stage, state)
        if stage in package_state.UNINSTALLS:
            interrupts += [package.interrupt] if package.interrupt else []
        elif stage != "post-interrupt":
            interrupts += package_state.due_interrupts(rollout, package, state.get(package.key))
    return Disruption(standing.stages, drains, package_state.merged(interrupts).type if interrupts else None)


def _blockers(
    plan: Plan, nodes: Mapping[str, Disruption], workloads: Workloads, now: datetime
) -> Iterator[Blocker]:
    rollout, budgets = plan.rollout, defaultdict(list)
    pods = defaultdict(list, plan.room.pods if plan.room else {})
    for budget in workloads.budgets:
        budgets[budget["metadata"]["namespace"]].append(budget)
    for name, standing in plan.nodes.items():
        if standing.obstacle:
            yield Blocker(name, *why_not_eligible(rollout, standing))
        if name not in nodes:
            continue
        if standing.candidate.status == "erroring":
            yield Blocker(
                name, "Erroring", "it has failed, and halts the rollout unless this edit repairs it"
            )
        if nodes[name].drains:
            if held := gates.hold(standing.node):
                yield Blocker(name, held.name, f"waits for {held.waits_for}")
            yield from _drain_blockers(rollout, name, pods[name], budgets, workloads.autoscalers, now)
        if rollout.options.soak is not None:
            for problem in soak.health(rollout.options, standing.node, pods[name]).problems:
                yield Blocker(name, "Unhealthy", f"{problem}; the soak fails unless that changes")


def _drain_blockers(
    rollout: Rollout,
    node: str,
    pods: list[Json],
    budgets: Mapping[str, list[Json]],
    surged: frozenset[str],
    now: datetime,
) -> Iterator[Blocker]:
    spec = rollout.spec
    protected = drain.protected_pods(pods, spec.pod_non_interrupt_labels)
    for pod in protected:
        yield Blocker(node, holdups.PROTECTED, f"pod {key_of(pod)} is protected, and must end by itself")
    for pod in drain.evictable_pods([pod for pod in pods if pod not in protected], spec.drain_config, None):
        if overdue := drain.why_not_ended(pod, now):
            yield Blocker(node, holdups.NOT_ENDING, overdue)
            continue
        near = budgets[pod["metadata"]["namespace"]]
        if found := drain.obstacle(pod, spec.drain_config, near):
            others = [budget for budget in near if key_of(budget) not in surged]
            can_surge = not drain.obstacle(pod, spec.drain_config, others)
            yield Blocker(node, found[0], found[1] + (", unless surge adds a replica" if can_surge else ""))
