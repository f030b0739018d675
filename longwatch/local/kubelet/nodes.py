"""What the simulated kubelet writes to a node, as pure functions.

A reboot moves the annotation `REBOOT` from any request, through "stopping since <time>" if the kubelet
outlives the request, "down since <time>", "starting" and "back", to absent.
"""

import math
import uuid
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, get_args

from longwatch.kube import Json, annotations_of, find_condition, timestamp
from longwatch.local.kubelet.host import HostFiles
from longwatch.local.kubelet.rules import PodRule, read_rules
from longwatch.local.ports import HOST

LABEL, SIMULATED = "local.longwatch/kubelet", "simulated"
RULES, RULES_READ = "local.longwatch/pods", "local.longwatch/pods-read"
REBOOT, REBOOT_SECONDS = "local.longwatch/reboot", "local.longwatch/reboot-seconds"
REBOOTS, REBOOT_KIND = "local.longwatch/reboots", "local.longwatch/reboot-kind"
SHUTDOWN_SECONDS, NOTICE_SECONDS = "local.longwatch/shutdown-seconds", "local.longwatch/notice-seconds"
RebootKind = Literal["plain", "graceful", "graceful-unreported", "slow-shutdown", "delayed"]
REBOOT_KINDS: tuple[RebootKind, ...] = get_args(RebootKind)
# How long Kubernetes takes to notice that a kubelet has gone silent.
NOTICE = 50.0

CAPACITY = {"cpu": "256", "memory": "1Ti", "ephemeral-storage": "1Ti", "pods": "1000"}
_TAINTS = {"False": "node.kubernetes.io/not-ready", "Unknown": "node.kubernetes.io/unreachable"}
_READY_REASONS = {"True": "KubeletReady", "False": "KubeletNotReady", "Unknown": "NodeStatusUnknown"}
_STOPPING, _DOWN, _STARTING, _BACK = "stopping", "down", "starting", "back"


@dataclass(frozen=True)
class Machine:
    """All that a node's pods depend on. While it is `stopping`, its kubelet still reports."""

    rules: tuple[PodRule, ...]
    boot_id: str
    down: bool
    files: HostFiles
    stopping: bool = False
    kind: RebootKind = "plain"


@dataclass(frozen=True)
class NodeStep:
    """The next write to a node, if one is due, or else the seconds until one will be."""

    patch: Json | None = None
    subresource: str | None = None
    again_in: float = math.inf


def machine_of(node: Json, hosts: Path) -> Machine:
    annotations, phase = annotations_of(node), _phase(node)[0]
    rules, files = read_rules(annotations.get(RULES, ""))[0], HostFiles(hosts / node["metadata"]["uid"])
    return Machine(rules, _boot_of(node), phase == _DOWN, files, phase == _STOPPING, _kind(node))


def reboots_of(node: Json) -> int:
    count = annotations_of(node).get(REBOOTS, "")
    return int(count) if count.isdecimal() else 0


def next_step(node: Json, port: int, now: datetime) -> NodeStep:
    annotations, (phase, since), boot_id = annotations_of(node), _phase(node), _boot_of(node)
    wanted = {RULES_READ: read_rules(annotations[RULES])[1] if RULES in annotations else None}
    ready, left = "True", math.inf
    if phase in (_STOPPING, _DOWN):
        lasted = 0 if since is None else now.timestamp() - since
        left = _seconds(node, SHUTDOWN_SECONDS if phase == _STOPPING else REBOOT_SECONDS, 1) - lasted
        unnoticed = _seconds(node, NOTICE_SECONDS, NOTICE) - lasted if phase == _DOWN else math.inf
        ready = "Unknown" if unnoticed <= 0 else "False" if _kind(node).startswith("graceful") else "True"
        if since is None or (left <= 0 and phase == _STOPPING):
            wanted[REBOOT] = f"{phase if since is None else _DOWN} since {now.timestamp():.3f}"
        elif left <= 0:
            count = reboots_of(node) + 1
            wanted |= {REBOOT: _STARTING, REBOOTS: str(count)}
            ready, boot_id = "False", _boot_id(node, count)
        left = min(left, unnoticed if unnoticed > 0 else math.inf)
    elif phase == _STARTING:
        wanted[REBOOT] = _BACK

    status = _status(node, ready, boot_id, port, now)
    if any(annotations.get(key) != value for key, value in wanted.items()) or any(
        node.get("status", {}).get(field) != value for field, value in status.items()
    ):
        return NodeStep({"metadata": {"annotations": wanted}, "status": status}, "status")

    # In a real cluster the node lifecycle controller sets these taints. It would also mark every simulated
    # node unreachable, because they send no heartbeats.
    taints = node["spec"].get("taints", [])
    others = [taint for taint in taints if taint["key"] not in _TAINTS.values()]
    if phase == _BACK:
        return NodeStep({"metadata": {"annotations": {REBOOT: None}}, "spec": {"taints": others}})
    if ready in _TAINTS and not any(taint["key"] == _TAINTS[ready] for taint in taints):
        added = [{"key": _TAINTS[ready], "effect": effect} for effect in ("NoSchedule", "NoExecute")]
        return NodeStep({"spec": {"taints": others + added}})
    return NodeStep(again_in=left)


def _phase(node: Json) -> tuple[str, float | None]:
    """Where the node is in a reboot, and since when. A new request has no time yet."""
    if (text := annotations_of(node).get(REBOOT)) is None or text in (_STARTING, _BACK):
        return text or "", None
    phase, _, since = text.partition(" since ")
    if phase in (_STOPPING, _DOWN):
        return phase, _number(since)
    return _DOWN if _kind(node) in ("plain", "graceful-unreported") else _STOPPING, None


def _kind(node: Json) -> RebootKind:
    return next((kind for kind in REBOOT_KINDS if kind == annotations_of(node).get(REBOOT_KIND)), "plain")


def _seconds(node: Json, key: str, default: float) -> float:
    return default if (seconds := _number(annotations_of(node).get(key, ""))) is None else seconds


def _status(node: Json, ready: str, boot_id: str, port: int, now: datetime) -> Json:
    """A capacity or an address that the node's manifest gives is kept."""
    status = node.get("status", {})
    capacity, conditions = CAPACITY | status.get("capacity", {}), status.get("conditions") or []
    if (find_condition(conditions, "Ready") or {}).get("status") != ready:
        condition = {"type": "Ready", "status": ready, "reason": _READY_REASONS[ready]}
        others = (each for each in conditions if each["type"] != "Ready")
        conditions = [*others, condition | {"lastTransitionTime": timestamp(now)}]
    return {
        "capacity": capacity,
        "allocatable": capacity | status.get("allocatable", {}),
        "conditions": conditions,
        "nodeInfo": status.get("nodeInfo", {}) | {"bootID": boot_id},
        # The API server fetches logs from here.
        "addresses": status.get("addresses") or [{"type": "InternalIP", "address": HOST}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }


def _boot_of(node: Json) -> str:
    return node.get("status", {}).get("nodeInfo", {}).get("bootID") or _boot_id(node, 0)


def _boot_id(node: Json, reboots: int) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{node['metadata']['uid']}/{reboots}"))


def _number(text: str) -> float | None:
    try:
        return None if math.isnan(number := float(text)) else number
    except ValueError:
        return None
