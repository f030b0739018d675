"""What a pass of the surge controller reads, and what it writes to the EvictionAutoScaler."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import filterfalse
from typing import Any

from pydantic import Field, field_validator

from longwatch.kube import (
    InvalidSelector,
    Json,
    Selector,
    annotations_of,
    is_condition_true,
    labels_of,
    owner_reference,
    set_condition,
)
from longwatch.rules.eviction import EVICTION_AUTOSCALER, CooldownSettings, is_drained, is_live
from longwatch.rules.surge_marks import Change, Workload, aimed_at, change_to, floor, made_by_keda
from longwatch.rules.surge_sizing import Obstacle, read_override, share

FINALIZER = "eviction-autoscaler.azure.com/surge-revert"


class SurgeSettings(CooldownSettings):
    surge_namespaces: tuple[str, ...] = Field(
        default=(), description="Namespaces that opt in without the annotation. Separate them with commas."
    )
    zero_surge_override: str = Field(
        default="", description="The maxSurge, such as 1 or 25%, for a Deployment that allows none."
    )

    @field_validator("surge_namespaces")
    @classmethod
    def _are_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
                raise ValueError(f"{name!r:.80} is not the name of a namespace")
        return names

    @field_validator("zero_surge_override")
    @classmethod
    def _is_amount(cls, text: str) -> str:
        share(read_override(text), 1)
        return text


@dataclass(frozen=True)
class World:
    """One key's objects. `deployments` has its target and those that it has raised or may come to target."""

    name: str
    namespace: Json | None
    budget: Json | None
    autoscaler: Json | None
    deployments: Mapping[str, Json] = field(default_factory=dict)
    scalers: Sequence[Json] = ()
    # The pods that the budget selects, if they could matter, and the Deployments that own some of them.
    pods: Sequence[Json] = ()
    owners: frozenset[str] = frozenset()
    cordoned: frozenset[str] = frozenset()

    def workloads(self) -> dict[str, Workload]:
        target = target_of(self.autoscaler)
        baseline = ((self.autoscaler or {}).get("status") or {}).get("minReplicas", 0)
        aimed: dict[str, list[Json]] = {name: [] for name in self.deployments}
        for scaler in filterfalse(made_by_keda, self.scalers):
            # One that was turned to another kind of workload in mid-surge still has a floor to lower.
            name = aimed_at(scaler) or f"{scaler['kind']}/{scaler['metadata']['name']}"
            aimed.setdefault(name, []).append(scaler)
        return {
            name: Workload(self.deployments.get(name), tuple(scalers), baseline if name == target else 0)
            for name, scalers in aimed.items()
        }

    def candidates(self) -> set[str]:
        """The Deployments that the budget covers."""
        return {name for name, obj in self.deployments.items() if covers(self.budget, obj)} | self.owners

    def covered(self) -> str | None:
        """The best candidate to surge. Among equals it is the present target, or else the first by name."""
        target = target_of(self.autoscaler)
        return min(
            self.candidates(), key=lambda name: (self._drawbacks(name), name != target, name), default=None
        )

    def knows_target(self) -> bool:
        """Whether reading the namespace's other Deployments and the pods' owners could change nothing."""
        target = target_of(self.autoscaler)
        if self.autoscaler and not is_generated(self.autoscaler):
            return target not in self.deployments or target in self.candidates()
        if target is None or target not in self.candidates():
            return False
        at_zero, not_surged, not_displaced = self._drawbacks(target)
        return not at_zero and not (not_surged and not_displaced and self.displaced())

    def _drawbacks(self, name: str) -> tuple[bool, bool, bool]:
        """Worst first. A surge in force keeps its target, since moving would undo it in mid-drain."""
        deployment = self.deployments[name]
        surged = Workload(deployment).held_by(self.name)
        return not floor(deployment), not surged, not _owned(deployment, self._displaced())

    def mid_drain(self) -> bool:
        announced = self.autoscaler and unfinished_eviction(self.autoscaler)
        return bool(announced) or any(workload.marked for workload in self.workloads().values())

    def displaced(self) -> int:
        return len(self._displaced())

    def _displaced(self) -> list[Json]:
        return [pod for pod in self.pods if pod["spec"].get("nodeName") in self.cordoned and is_drained(pod)]

    def ready(self) -> int:
        return sum(is_live(pod) and is_condition_true(pod, "Ready") for pod in self.pods)

    def other_pods(self, deployment: Json) -> int:
        """Pods that count towards the budget whatever the Deployment's replicas."""
        live = list(filter(is_live, self.pods))
        return len(live) - _owned(deployment, live)


def _owned(deployment: Json, pods: list[Json]) -> int:
    own = Selector.parse(deployment["spec"]["selector"])
    return sum(bool(replica_set_of(pod)) and own.matches(labels_of(pod)) for pod in pods)


def selector_of(budget: Json | None) -> Selector:
    """An invalid selector selects nothing, as it does for evictions."""
    try:
        return Selector.parse((budget or {}).get("spec", {}).get("selector"))
    except InvalidSelector:
        return Selector.parse(None)


def template_labels(deployment: Json) -> Json:
    return deployment.get("spec", {}).get("template", {}).get("metadata", {}).get("labels") or {}


def covers(budget: Json | None, deployment: Json) -> bool:
    return selector_of(budget).matches(template_labels(deployment))


def is_blocked(budget: Json) -> bool:
    """A status that has not caught up with the spec says nothing yet."""
    status = budget.get("status") or {}
    current = status.get("observedGeneration", 0) >= budget["metadata"].get("generation", 0)
    return current and not status.get("disruptionsAllowed")


def owner_of(obj: Json, kind: str) -> str | None:
    owners = obj["metadata"].get("ownerReferences", ())
    return next((owner["name"] for owner in owners if owner["kind"] == kind), None)


def replica_set_of(pod: Json) -> str | None:
    return owner_of(pod, "ReplicaSet")


def target_of(autoscaler: Json | None) -> str | None:
    spec = (autoscaler or {}).get("spec") or {}
    return (spec.get("targetName") or None) if spec.get("targetKind") == "deployment" else None


def is_generated(autoscaler: Json) -> bool:
    """Made for its budget by us or by Azure's controller, and not by a user."""
    return annotations_of(autoscaler).get("ownedBy") == EVICTION_AUTOSCALER.name and (
        owner_of(autoscaler, "PodDisruptionBudget") == autoscaler["metadata"]["name"]
    )


def unfinished_eviction(autoscaler: Json) -> Json | None:
    last: Json | None = (autoscaler.get("spec") or {}).get("lastEviction")
    return last if last and last != (autoscaler.get("status") or {}).get("lastEviction") else None


def eviction_time(autoscaler: Json) -> float:
    try:
        return datetime.fromisoformat(autoscaler["spec"]["lastEviction"]["evictionTime"].upper()).timestamp()
    except (KeyError, ValueError):
        return 0


def create(budget: Json, target: str) -> Change:
    name, body = budget["metadata"]["name"], _aim(target)
    body["metadata"]["annotations"]["ownedBy"] = EVICTION_AUTOSCALER.name
    body["metadata"] |= {
        "name": name,
        "namespace": budget["metadata"]["namespace"],
        "ownerReferences": [owner_reference(budget)],
    }
    return Change(EVICTION_AUTOSCALER.name, name, body, verb="create")


def retarget(autoscaler: Json, target: str) -> Change:
    return change_to(autoscaler, _aim(target))


def set_finalizer(autoscaler: Json, *, present: bool) -> list[Change]:
    finalizers = autoscaler["metadata"].get("finalizers", [])
    if (FINALIZER in finalizers) == present:
        return []
    wanted = [*finalizers, FINALIZER] if present else [name for name in finalizers if name != FINALIZER]
    change = change_to(autoscaler, {"metadata": {"finalizers": wanted}})
    return [replace(change, part="begin" if present else "end")]


def set_status(autoscaler: Json, now: float, state: Obstacle | str, **fields: Any) -> list[Change]:
    """The write, if one is needed, that sets these fields and exactly one of Ready and Degraded."""
    old = autoscaler.get("status") or {}
    type, reason = ("Degraded", state.reason) if isinstance(state, Obstacle) else ("Ready", "Reconciled")
    kept = [c for c in old.get("conditions", ()) if c["type"] not in {"Ready", "Degraded"} - {type}]
    conditions = set_condition(kept, type, True, reason, str(state), now=datetime.fromtimestamp(now, UTC))
    new: Json = {"minReplicas": 0, "deploymentGeneration": 0} | old | fields | {"conditions": conditions}
    if new == old:
        return []
    # A merge would keep the parts of an earlier eviction that this one lacks.
    if "lastEviction" in fields:
        new["lastEviction"] = dict.fromkeys(old.get("lastEviction") or ()) | new["lastEviction"]
    return [replace(change_to(autoscaler, {"status": new}), subresource="status")]


def _aim(target: str) -> Json:
    return {
        "metadata": {"annotations": {"target": target}},
        "spec": {"targetKind": "deployment", "targetName": target},
    }
