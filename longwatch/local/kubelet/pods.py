"""What the simulated kubelet reports about a pod, as pure functions."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from longwatch.kube import Json, find_condition, is_terminating, set_condition, timestamp
from longwatch.local.kubelet.containers import KILLED, Container, not_started
from longwatch.local.kubelet.nodes import Machine
from longwatch.local.kubelet.rules import PodRule, rule_for


@dataclass(frozen=True)
class PodStep:
    """What to merge into a pod's status, the seconds until that changes, and whether to reboot its node."""

    status: Json
    again_in: float = math.inf
    wants_reboot: bool = False
    reboot_marker: str = ""


def has_ended(pod: Json) -> bool:
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def job_of(pod: Json) -> str | None:
    """The UID of the Job that owns the pod."""
    owners = pod["metadata"].get("ownerReferences", ())
    return next((owner["uid"] for owner in owners if owner["kind"] == "Job"), None)


def rules_of(pod: Json, machine: Machine) -> dict[str, PodRule]:
    """The rule for each of a pod's containers, by name."""
    containers = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
    return {container["name"]: rule_for(machine.rules, pod, container) for container in containers}


def next_step(pod: Json, machine: Machine, address: str, failed_pods: int, now: datetime) -> PodStep:
    """Run the pod as far as it gets without waiting. `failed_pods` counts its Job's earlier attempts."""
    rules, status = rules_of(pod, machine), pod["status"]
    is_new, is_shutting_down = "startTime" not in status, machine.stopping and machine.kind != "delayed"
    if machine.down or (is_new and is_shutting_down):
        return PodStep({})
    if is_new and (reason := next((rule.refuse for rule in rules.values() if rule.refuse), None)):
        refusal = {"phase": "Failed", "reason": reason, "message": "Pod was rejected: a rule says so"}
        return PodStep(_without_job_backoff(refusal, pod, rules, now))
    if machine.stopping and machine.kind == "graceful":
        ended: Json = killed(pod, machine, now) | {
            "reason": "Terminated",
            "message": "The node is shutting down",
        }
        conditions = set_condition(
            ended["conditions"], "DisruptionTarget", True, "TerminationByKubelet", now=now
        )
        return PodStep(_without_job_backoff(ended | {"conditions": conditions}, pod, rules, now))
    started = status.get("startTime") or timestamp(now)
    limit = pod["spec"].get("activeDeadlineSeconds", math.inf)
    if (left := datetime.fromisoformat(started).timestamp() + limit - now.timestamp()) <= 0:
        message = "Pod was active on the node longer than the specified deadline"
        overdue = killed(pod, machine, now) | {"reason": "DeadlineExceeded", "message": message}
        return PodStep(_without_job_backoff(overdue, pod, rules, now))

    first, main = _containers(pod, machine, rules, failed_pods, now)
    initialized = _advance_in_order(first)
    for container in main if initialized else ():
        container.advance()
    codes = [container.exit_code for container in main]
    if any(container.exit_code for container in first):
        phase = "Failed"
    elif None not in codes:
        phase = "Failed" if any(codes) else "Succeeded"
    else:
        phase = "Running" if all("containerID" in container.status for container in main) else "Pending"
    report = _report(pod, phase, first, main, now)
    report |= {"startTime": started, "podIP": address, "podIPs": status.get("podIPs") or [{"ip": address}]}
    markers = [container.rule.reboot_marker for container in first + main if container.wants_reboot]
    return PodStep(
        _without_job_backoff(report, pod, rules, now),
        min(left, *(container.again_in for container in first + main)),
        bool(markers),
        max(markers, default=""),
    )


def killed(pod: Json, machine: Machine, now: datetime) -> Json:
    """The status of a pod whose containers were stopped before they finished."""
    return _report(pod, "Failed", *_containers(pod, machine, rules_of(pod, machine), 0, now), now)


def seconds_to_stop(pod: Json, machine: Machine, now: datetime) -> float:
    """How much longer a deleted pod takes to end."""
    assert is_terminating(pod)
    if machine.down:
        return math.inf
    if not (seconds := max(rule.stop_seconds for rule in rules_of(pod, machine).values())):
        return 0
    grace = pod["metadata"].get("deletionGracePeriodSeconds", 0)
    deadline = datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]).timestamp()
    # The timestamp is cut to whole seconds. The extra second keeps the pod from ending early.
    return float(min(deadline, deadline - grace + seconds + 1) - now.timestamp())


def _containers(
    pod: Json, machine: Machine, rules: dict[str, PodRule], failed_pods: int, now: datetime
) -> tuple[list[Container], list[Container]]:
    """The init containers and the main ones, each with a copy of its status."""
    spec, status = pod["spec"], pod["status"]
    known = {
        s["name"]: s for s in status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    }
    waiting = "PodInitializing" if spec.get("initContainers") else "ContainerCreating"

    def make(container: Json, policy: str, ends: bool) -> Container:
        current = not_started(container, waiting) | known.get(container["name"], {})
        current["image"] = container["image"]
        return Container(
            current, rules[container["name"]], policy, ends, failed_pods, machine, now, pod, container
        )

    retried = "Never" if spec["restartPolicy"] == "Never" else "OnFailure"
    first = [
        make(c, "Always", False) if c.get("restartPolicy") == "Always" else make(c, retried, True)
        for c in spec.get("initContainers", ())
    ]
    return first, [make(c, spec["restartPolicy"], bool(job_of(pod))) for c in spec["containers"]]


def _lets_the_next_start(container: Container) -> bool:
    is_sidecar = container.restart_policy == "Always"
    return "containerID" in container.status if is_sidecar else container.exit_code == 0


def _advance_in_order(first: list[Container]) -> bool:
    for container in first:
        container.advance()
        if container.restart_policy != "Always":
            container.status["ready"] = container.exit_code == 0
        if not _lets_the_next_start(container):
            return False
    return True


def _report(pod: Json, phase: str, first: list[Container], main: list[Container], now: datetime) -> Json:
    if phase in ("Succeeded", "Failed"):
        for container in first + main:
            if container.running:
                container.end(KILLED)
    conditions = pod["status"].get("conditions")
    running = all(container.running for container in main)
    gates_open = all(
        (find_condition(conditions, gate["conditionType"]) or {}).get("status") == "True"
        for gate in pod["spec"].get("readinessGates", ())
    )
    not_running = {"Succeeded": "PodCompleted", "Failed": "PodFailed"}.get(phase, "ContainersNotReady")
    for name, true, reason in (
        ("PodScheduled", True, ""),
        ("PodReadyToStartContainers", True, ""),
        ("Initialized", all(map(_lets_the_next_start, first)), "ContainersNotInitialized"),
        ("ContainersReady", running, not_running),
        ("Ready", running and gates_open, "ReadinessGatesNotReady" if running else not_running),
    ):
        conditions = set_condition(conditions, name, true, "" if true else reason, now=now)
    return {
        "phase": phase,
        "conditions": conditions,
        "containerStatuses": [container.status for container in main],
        **({"initContainerStatuses": [container.status for container in first]} if first else {}),
    }


def _without_job_backoff(status: Json, pod: Json, rules: dict[str, PodRule], now: datetime) -> Json:
    """Date a failure back if a rule asks for it. The Job controller's delay of 10 s and up has no setting."""
    if status["phase"] != "Failed" or all(rule.job_backoff for rule in rules.values()):
        return status
    # It counts from the containers' end, or else from when the pod stopped being ready.
    past = timestamp(now - timedelta(hours=1))
    conditions = status.get("conditions", pod["status"].get("conditions", []))
    unready = {"type": "Ready", "status": "False", "reason": "PodFailed", "lastTransitionTime": past}
    for container in status.get("containerStatuses", ()):
        if ended := container["state"].get("terminated"):
            container["state"] = {"terminated": ended | {"startedAt": past, "finishedAt": past}}
    return status | {"conditions": [*(c for c in conditions if c["type"] != "Ready"), unready]}
