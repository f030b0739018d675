"""The soak: a finished node must stay healthy for a set time before its place in the batch is freed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime, Field

from longwatch.controllers.rollout.rules.node.records import NodeRecord
from longwatch.controllers.rollout.rules.spec.kinds import NodeKeys
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.spec.options import Options
from longwatch.kube import Json, annotations_of, find_condition, is_terminating, timestamp

SOAK_FAILED = "SoakFailed"
# After a reboot, a DaemonSet's pods need some time before they are ready.
TIME_TO_GET_HEALTHY = timedelta(minutes=10)

Phase = Literal["starting", "soaking", "failed", "over"]


class SoakRecord(NodeRecord):
    """A node's soak, as stored in its annotation.

    Attributes:
        since: When the node entered this phase.
        transitions: When each check last changed. They reveal a failure that passed while no worker ran.
    """

    generation: int
    phase: Literal["starting", "soaking", "failed"]
    since: AwareDatetime
    transitions: dict[str, str] = Field(default_factory=dict)
    problem: str = ""

    def time_left(self, options: Options, now: datetime) -> timedelta:
        return self.since + (options.soak or timedelta()) - now

    def has_passed(self, options: Options, now: datetime) -> bool:
        return self.phase == "soaking" and self.time_left(options, now) <= timedelta()

    def waiting_for(self, options: Options) -> str:
        if self.phase == "soaking":
            return f"the soak to end at {timestamp(self.since + (options.soak or timedelta()))}"
        if self.phase == "starting":
            return f"the node to be healthy: {self.problem}"
        return f"a person, because the soak failed: {self.problem}"


@dataclass(frozen=True)
class Health:
    problems: list[str]
    transitions: dict[str, str]


def read_record(annotations: Mapping[str, str], keys: NodeKeys, generation: int) -> SoakRecord | None:
    """None unless there is a readable record of this generation. The soak then starts from the beginning."""
    record = SoakRecord.read(annotations, keys.soak)
    return record if record and record.generation == generation else None


def record_of(rollout: Rollout, node: Json) -> SoakRecord | None:
    if rollout.options.soak is None:
        return None
    return read_record(annotations_of(node), rollout.keys, rollout.generation)


def failure(rollout: Rollout, node: Json) -> str:
    record = record_of(rollout, node)
    return record.problem if record and record.phase == "failed" else ""


def is_over(rollout: Rollout, node: Json, now: datetime) -> bool:
    record = record_of(rollout, node)
    return rollout.options.soak is None or bool(record and record.has_passed(rollout.options, now))


def health(options: Options, node: Json, pods: Iterable[Json]) -> Health:
    """What is wrong with a node, given its pods. A condition or a pod that is missing is not healthy."""
    problems, transitions = [], {}
    serving = {_daemon_set_of(pod): pod for pod in pods if not is_terminating(pod)}
    for name, wanted in (("Ready", "True"), *options.soak_conditions):
        condition = _condition(node, name)
        transitions[f"condition {name}"] = condition.get("lastTransitionTime", "")
        if condition.get("status") != wanted:
            problems.append(f"condition {name} is {condition.get('status', 'missing')}")
    for namespace, name in options.soak_daemonsets:
        pod, what = serving.get((namespace, name)), f"the pod of DaemonSet {namespace}/{name}"
        ready = _condition(pod or {}, "Ready")
        transitions[what] = ready.get("lastTransitionTime", "")
        if ready.get("status") != "True":
            problems.append(f"{what} is {'not ready' if pod else 'missing'}")
    return Health(problems, transitions)


def advance(record: SoakRecord | None, found: Health, generation: int, now: datetime) -> SoakRecord:
    """The record after a look at the node. A failure stays, even if the node recovers."""

    def entering(phase: Literal["starting", "soaking", "failed"], problem: str = "") -> SoakRecord:
        transitions = found.transitions if phase == "soaking" else {}
        return SoakRecord(
            generation=generation, phase=phase, since=now, transitions=transitions, problem=problem
        )

    problem = ", ".join(found.problems)
    if record is None or (record.phase == "starting" and not problem):
        return entering("starting", problem) if problem else entering("soaking")
    if record.phase == "starting":
        if now - record.since < TIME_TO_GET_HEALTHY:
            return record.model_copy(update={"problem": problem})
        return entering("failed", f"{problem} after {TIME_TO_GET_HEALTHY.seconds // 60} minutes")
    if record.phase == "soaking":
        changed = [name for name, at in found.transitions.items() if record.transitions.get(name, at) != at]
        if problem or changed:
            return entering("failed", problem or f"{changed[0]} was unhealthy for a time")
    return record


def _condition(obj: Json, name: str) -> Json:
    return find_condition((obj.get("status") or {}).get("conditions"), name) or {}


def _daemon_set_of(pod: Json) -> tuple[str, str]:
    owners = pod["metadata"].get("ownerReferences") or ()
    return pod["metadata"]["namespace"], next((o["name"] for o in owners if o["kind"] == "DaemonSet"), "")
