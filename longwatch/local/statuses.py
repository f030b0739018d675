"""What the simulated kubelet reports, as pure functions. Each result is the status to merge in."""

from datetime import datetime

from longwatch.kube.conditions import find_condition, set_condition, timestamp
from longwatch.kube.kinds import Json

CAPACITY = {"cpu": "256", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": "1000"}


def node_status(node: Json, now: datetime) -> Json:
    """Ready, with room for pods. A capacity given in the node's manifest stands."""
    status = node.get("status", {})
    capacity = CAPACITY | status.get("capacity", {})
    return {
        "capacity": capacity,
        "allocatable": capacity | status.get("allocatable", {}),
        "conditions": set_condition(status.get("conditions"), "Ready", True, "KubeletReady", now=now),
    }


def pod_status(pod: Json, address: str, now: datetime) -> Json:
    """Running with ready containers, and Ready once its readiness gates are true."""
    spec, status = pod["spec"], pod.get("status", {})
    conditions = status.get("conditions")
    for passed in ("PodScheduled", "PodReadyToStartContainers", "Initialized", "ContainersReady"):
        conditions = set_condition(conditions, passed, True, "", now=now)
    gates_open = all(
        (find_condition(conditions, gate["conditionType"]) or {}).get("status") == "True"
        for gate in spec.get("readinessGates", ())
    )
    reason = "" if gates_open else "ReadinessGatesNotReady"
    started = status.get("startTime") or timestamp(now)
    return {
        "phase": "Running",
        "startTime": started,
        "podIP": address,
        "podIPs": status.get("podIPs") or [{"ip": address}],
        "conditions": set_condition(conditions, "Ready", gates_open, reason, now=now),
        "containerStatuses": [
            {
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": True,
                "started": True,
                "restartCount": 0,
                "state": {"running": {"startedAt": started}},
                "lastState": {},
            }
            for container in spec["containers"]
        ],
    }
