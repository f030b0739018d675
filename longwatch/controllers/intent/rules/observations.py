"""What the planner is told about an Intent's KPIProfiles and its target's pods."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass, field

from longwatch.kube import DEPLOYMENT, REPLICA_SET, Json, Kind, by_name, is_condition_true, is_terminating

KPI_PROFILE = Kind("ido.intel.com/v1alpha1", "KPIProfile", "kpiprofiles")
TARGET_KINDS = {kind.name: kind for kind in (DEPLOYMENT, REPLICA_SET)}

# These keep a record well within the 1 MiB that a step may return.
MOST_PODS, LONGEST_QUERY = 500, 16_000

_USER_AND_PASSWORD = re.compile(r"^([a-zA-Z][a-zA-Z0-9+.-]*://)?[^/]*@")


@dataclass(frozen=True)
class Profile:
    type: str
    minimize: bool
    query: str
    endpoint: str


@dataclass(frozen=True)
class Outage:
    """From a container's last termination to its next start. `end` is None while it is still down."""

    start: str
    end: str | None


@dataclass(frozen=True)
class PodState:
    node: str
    phase: str
    qos_class: str
    ready: bool
    created: str
    restarts: int
    last_outage: Outage | None


@dataclass(frozen=True)
class Observed:
    """The fields that --intent-observe adds to a record."""

    profiles: dict[str, Profile] = field(default_factory=dict)
    pods: dict[str, PodState] = field(default_factory=dict)
    pod_count: int = 0
    # By container name: the requests and limits of the newest pod.
    resources: dict[str, Json] = field(default_factory=dict)


def profile_from(obj: Json) -> Profile:
    """A record stays in the workflow's history, so the endpoint loses any user name and password."""
    spec = obj["spec"]
    endpoint = _USER_AND_PASSWORD.sub(r"\1", str((spec.get("props") or {}).get("endpoint", "")))
    return Profile(spec["type"], spec.get("minimize", True), spec.get("query", ""), endpoint)


def observed_from(profiles: dict[str, Profile], pods: list[Json]) -> Observed:
    named = sorted(by_name(pods).items())
    newest = max(
        (pod for _, pod in named), key=lambda pod: pod["metadata"]["creationTimestamp"], default=None
    )
    resources = {
        container["name"]: {
            part: container.get("resources", {}).get(part, {}) for part in ("requests", "limits")
        }
        for container in (newest["spec"]["containers"] if newest else ())
    }
    return Observed(profiles, {name: _state(pod) for name, pod in named[:MOST_PODS]}, len(pods), resources)


def fingerprint(observed: Observed | None) -> str:
    """What the workflow remembers of an observation, which could be too large to keep whole."""
    if not observed:
        return ""
    return hashlib.sha256(json.dumps(asdict(observed), sort_keys=True).encode()).hexdigest()[:16]


def _state(pod: Json) -> PodState:
    status = pod.get("status", {})
    containers = status.get("containerStatuses", [])
    return PodState(
        node=pod["spec"].get("nodeName", ""),
        phase=status.get("phase", ""),
        qos_class=status.get("qosClass", ""),
        ready=is_condition_true(pod, "Ready") and not is_terminating(pod),
        created=pod["metadata"]["creationTimestamp"],
        restarts=sum(container.get("restartCount", 0) for container in containers),
        last_outage=max(filter(None, map(_outage, containers)), key=lambda each: each.start, default=None),
    )


def _outage(container: Json) -> Outage | None:
    state = container.get("state", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated") or {}
    start = ended.get("finishedAt")
    return Outage(start, state.get("running", {}).get("startedAt")) if start else None
