"""What the simulated kubelet writes to a node, as pure functions.

A reboot moves the annotation `REBOOT` from any request, through "down since <time>" and "back", to absent.
"""

import math
import uuid
from dataclasses import dataclass
from datetime import datetime

from longwatch.kube import Json, annotations_of, set_condition
from longwatch.local.kubelet.rules import PodRule, read_rules
from longwatch.local.ports import HOST

LABEL, SIMULATED = "local.longwatch/kubelet", "simulated"
RULES, RULES_READ = "local.longwatch/pods", "local.longwatch/pods-read"
REBOOT, REBOOT_SECONDS = "local.longwatch/reboot", "local.longwatch/reboot-seconds"
REBOOTS = "local.longwatch/reboots"

CAPACITY = {"cpu": "256", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": "1000"}
NOT_READY = "node.kubernetes.io/not-ready"
_DOWN, _BACK = "down since ", "back"


@dataclass(frozen=True)
class Machine:
    """All that a node's pods depend on."""

    rules: tuple[PodRule, ...]
    boot_id: str
    down: bool


@dataclass(frozen=True)
class NodeStep:
    """The next write to a node, if one is due, or else the seconds until one will be."""

    patch: Json | None = None
    subresource: str | None = None
    again_in: float = math.inf


def machine_of(node: Json) -> Machine:
    annotations = annotations_of(node)
    boot_id = node.get("status", {}).get("nodeInfo", {}).get("bootID") or _boot_id(node, 0)
    return Machine(
        read_rules(annotations.get(RULES, ""))[0], boot_id, annotations.get(REBOOT, _BACK) != _BACK
    )


def reboots_of(node: Json) -> int:
    count = annotations_of(node).get(REBOOTS, "")
    return int(count) if count.isdecimal() else 0


def next_step(node: Json, port: int, now: datetime) -> NodeStep:
    annotations, machine = annotations_of(node), machine_of(node)
    wanted = {RULES_READ: read_rules(annotations[RULES])[1] if RULES in annotations else None}
    ready, boot_id, left = not machine.down, machine.boot_id, math.inf
    if machine.down:
        since = _number(annotations[REBOOT].removeprefix(_DOWN)) if _DOWN in annotations[REBOOT] else None
        seconds = _number(annotations.get(REBOOT_SECONDS, ""))
        if since is None:
            wanted[REBOOT] = f"{_DOWN}{now.timestamp():.3f}"
        elif (left := since + (1 if seconds is None else seconds) - now.timestamp()) <= 0:
            count = reboots_of(node) + 1
            wanted |= {REBOOT: _BACK, REBOOTS: str(count)}
            ready, boot_id = True, _boot_id(node, count)

    status = _status(node, ready, boot_id, port, now)
    if any(annotations.get(key) != value for key, value in wanted.items()) or any(
        node.get("status", {}).get(field) != value for field, value in status.items()
    ):
        return NodeStep({"metadata": {"annotations": wanted}, "status": status}, "status")

    # In a real cluster the node lifecycle controller sets these taints. It would also mark every simulated
    # node unreachable, because they send no heartbeats.
    taints = node["spec"].get("taints", [])
    others = [taint for taint in taints if taint["key"] != NOT_READY]
    if annotations.get(REBOOT) == _BACK:
        return NodeStep({"metadata": {"annotations": {REBOOT: None}}, "spec": {"taints": others}})
    if machine.down and taints == others:
        added = [{"key": NOT_READY, "effect": effect} for effect in ("NoSchedule", "NoExecute")]
        return NodeStep({"spec": {"taints": others + added}})
    return NodeStep(again_in=left)


def _status(node: Json, ready: bool, boot_id: str, port: int, now: datetime) -> Json:
    """A capacity or an address that the node's manifest gives is kept."""
    status = node.get("status", {})
    capacity = CAPACITY | status.get("capacity", {})
    reason = "KubeletReady" if ready else "KubeletNotReady"
    return {
        "capacity": capacity,
        "allocatable": capacity | status.get("allocatable", {}),
        "conditions": set_condition(status.get("conditions"), "Ready", ready, reason, now=now),
        "nodeInfo": status.get("nodeInfo", {}) | {"bootID": boot_id},
        # The API server fetches logs from here.
        "addresses": status.get("addresses") or [{"type": "InternalIP", "address": HOST}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }


def _boot_id(node: Json, reboots: int) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{node['metadata']['uid']}/{reboots}"))


def _number(text: str) -> float | None:
    try:
        return None if math.isnan(number := float(text)) else number
    except ValueError:
        return None
