"""Decides which of a cordoned node's pods to mark, and which EvictionAutoScalers to update."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime

from longwatch.kube import Json, Selector, is_condition_true, labels_of, timestamp

DISRUPTION_TARGET = "DisruptionTarget"


@dataclass(frozen=True)
class PodToMark:
    namespace: str
    name: str
    uid: str
    resource_version: str


@dataclass(frozen=True)
class Eviction:
    """An EvictionAutoScaler to update, and the pod to name in its `spec.lastEviction`."""

    namespace: str
    name: str
    uid: str
    pod: str


@dataclass(frozen=True)
class CordonPlan:
    cordoned: bool = False
    cooldown: float = 0
    matched: int = 0
    pods: list[PodToMark] = field(default_factory=list)
    evictions: list[Eviction] = field(default_factory=list)


def match_pods(pods: Iterable[Json], selectors: Mapping[str, Selector]) -> dict[str, list[Json]]:
    """Group pods under the first autoscaler, by name, whose budget selects them."""
    matches: dict[str, list[Json]] = {}
    names = sorted(selectors)
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["name"]):
        labels = labels_of(pod)
        if name := next((name for name in names if selectors[name].matches(labels)), None):
            matches.setdefault(name, []).append(pod)
    return matches


def needs_condition(pod: Json) -> bool:
    """Whether to set DisruptionTarget. A condition that is true already stays, whoever set it.

    A Job's pod gets none, because the Job's `podFailurePolicy` would take it for a real disruption.
    """
    owners = pod["metadata"].get("ownerReferences", ())
    if any(owner["kind"] == "Job" and owner["apiVersion"].startswith("batch/") for owner in owners):
        return False
    return not is_condition_true(pod, DISRUPTION_TARGET)


def disruption_condition(now: datetime) -> Json:
    return {
        "type": DISRUPTION_TARGET,
        "status": "True",
        "reason": "EvictionAttempt",
        "message": "eviction attempt anticipated by node cordon",
        "lastTransitionTime": timestamp(now),
        # In a strategic merge, null removes what an earlier condition of this type left.
        "lastProbeTime": None,
    }
