"""What applying a manifest would lead to: its batches, each node's disruption, and what will block."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from longwatch.controllers.rollout.rules import config, drain, entries, soak
from longwatch.controllers.rollout.rules.fleet import Cluster, Plan, Standing, plan_fleet
from longwatch.controllers.rollout.rules.forecast import Forecast, forecast
from longwatch.controllers.rollout.rules.forms import FORMS, name_of
from longwatch.controllers.rollout.rules.objects import Rollout, read_rollout
from longwatch.controllers.rollout.rules.progress import why_not_eligible
from longwatch.kube import Json, Model, annotations_of, key_of

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True)
class Workloads:
    """All pods and PodDisruptionBudgets, and the `namespace/name` of each EvictionAutoScaler."""

    pods: Sequence[Json] = ()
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
class Preview:
    """`change` is new, edited or unchanged. With a `problem` the object would start nothing."""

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


def preview(cluster: Cluster, manifests: Sequence[Json], workloads: Workloads) -> list[Preview]:
    """One preview for each Skyhook and NodeWright among `manifests`. The others must be policies."""
    live = {(each.form, each.name): each for each in cluster.rollouts}
    policies = {form: dict(found) for form, found in cluster.policies.items()}
    applied = {}
    for manifest in manifests:
        form = next(each for each in FORMS.values() if each.kind.api_version == manifest["apiVersion"])
        key = form, name_of(manifest)
        if manifest["kind"] == form.name:
            applied[key] = read_rollout(form, _as_applied(manifest, live.get(key)))
        else:
            policies[form][name_of(manifest)] = manifest
    cluster = replace(cluster, rollouts=list((live | applied).values()), policies=policies)
    notes = {key: list(_notes(cluster, rollout)) for key, rollout in applied.items()}
    for plan in plan_fleet(cluster):
        if (key := (plan.rollout.form, plan.rollout.name)) in applied and key in live:
            cluster = _with_config_changes(cluster, plan, live[key], notes[key])
    plans = {(plan.rollout.form, plan.rollout.name): plan for plan in plan_fleet(cluster)}
    return [
        _preview(plans.get(key) or Plan(rollout, None), live.get(key), workloads, notes[key])
        for key, rollout in applied.items()
    ]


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
        state = {rollout.keys.state: entries.write_state(states[name_of(node)])}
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


def _preview(plan: Plan, live: Rollout | None, workloads: Workloads, notes: list[str]) -> Preview:
    rollout, batches = plan.rollout, forecast(plan)
    nodes = {name: _disruption(rollout, plan.nodes[name]) for batch in batches for name in batch.nodes}
    change = "new" if not live else "unchanged" if _settings_of(live) == _settings_of(rollout) else "edited"
    problem = plan.problem.message if plan.problem else ""
    # An invalid spec is only partly parsed, so its other fields would all seem unknown.
    if not problem and (unknown := sorted(_unknown_fields(rollout.obj.get("spec"), rollout.spec, "spec"))):
        notes = [f"Longwatch does not know {', '.join(unknown)}. Check the spelling.", *notes]
    if stopped := [compartment.name for compartment, batch in plan.batches if batch.state.should_stop]:
        notes = [*notes, f"Too many batches failed in {', '.join(stopped)}, so no further one starts there."]
    blockers = list(_blockers(plan, nodes, workloads))
    finished = sum(each.candidate.finished for each in plan.nodes.values())
    kind, name, selected = rollout.form.name, rollout.name, len(plan.nodes)
    return Preview(kind, name, change, problem, selected, finished, batches, nodes, blockers, notes)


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
        drains |= entries.needs_drain(rollout, package, stage, state)
        if stage in entries.UNINSTALLS:
            interrupts += [package.interrupt] if package.interrupt else []
        elif stage != "post-interrupt":
            interrupts += entries.due_interrupts(rollout, package, state.get(package.key))
    return Disruption(standing.stages, drains, entries.merged(interrupts).type if interrupts else None)


def _blockers(plan: Plan, nodes: Mapping[str, Disruption], workloads: Workloads) -> Iterator[Blocker]:
    rollout, pods, budgets = plan.rollout, defaultdict(list), defaultdict(list)
    for pod in workloads.pods:
        pods[pod["spec"].get("nodeName")].append(pod)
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
            yield from _drain_blockers(rollout, name, pods[name], budgets, workloads.autoscalers)
        if rollout.options.soak is not None:
            for problem in soak.health(rollout.options, standing.node, pods[name]).problems:
                yield Blocker(name, "Unhealthy", f"{problem}; the soak fails unless that changes")


def _drain_blockers(
    rollout: Rollout, node: str, pods: list[Json], budgets: Mapping[str, list[Json]], surged: frozenset[str]
) -> Iterator[Blocker]:
    spec = rollout.spec
    protected = drain.protected_pods(pods, spec.pod_non_interrupt_labels)
    for pod in protected:
        yield Blocker(node, drain.PROTECTED, f"pod {key_of(pod)} is protected, and must end by itself")
    # A stage's pod tolerates the cordon, so it is spared whatever its namespace.
    for pod in drain.leaving_pods([pod for pod in pods if pod not in protected], spec.drain_config, ""):
        near = budgets[pod["metadata"]["namespace"]]
        if found := drain.obstacle(pod, spec.drain_config, near):
            others = [budget for budget in near if key_of(budget) not in surged]
            can_surge = not drain.obstacle(pod, spec.drain_config, others)
            yield Blocker(node, found[0], found[1] + (", unless surge adds a replica" if can_surge else ""))
