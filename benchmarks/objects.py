"""Nodes and pods of the size that a real cluster has."""

from collections.abc import Callable, Sequence

from benchmarks.bare import Json
from benchmarks.bench import Bench
from benchmarks.seeding import Blanks, copy, create_namespaces
from longwatch.kube import NODE, POD

# The blanks in the templates.
SERIAL, HOST, TEAM, GROUP, _ADDRESS = "zzzzzz", "yyyyyy", "xxxx", "wwww", "10.199.199.199"

_THEN = "2026-01-01T00:00:00Z"
_DIGEST = "sha256:" + "0123456789abcdef" * 4


def condition(type: str, status: str = "True", reason: str = "AsExpected", **more: str) -> Json:
    return {
        "type": type,
        "status": status,
        "reason": reason,
        "message": "",
        "lastTransitionTime": _THEN,
    } | more


def node_name(number: int) -> str:
    return f"node-{number:06}"


def team(number: int) -> str:
    return f"team-{number:04}"


async def add_nodes(bench: Bench, numbers: Sequence[int], groups: int = 1, **labels: str) -> list[str]:
    """GROUP, in a label, becomes the node's number modulo `groups`."""
    resources = {"cpu": "16", "memory": "64Gi", "ephemeral-storage": "100Gi", "pods": "110"}
    states = {"MemoryPressure": "False", "DiskPressure": "False", "PIDPressure": "False", "Ready": "True"}
    labels |= {
        "kubernetes.io/hostname": f"node-{HOST}",
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
        "node.kubernetes.io/instance-type": "general-16",
        "topology.kubernetes.io/region": "east",
        "topology.kubernetes.io/zone": "east-a",
    }
    node = {
        "metadata": {"name": f"node-{HOST}", "labels": labels},
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "addresses": [{"type": "Hostname", "address": f"node-{HOST}"}],
            "conditions": [condition(*state, lastHeartbeatTime=_THEN) for state in states.items()],
            "images": [{"names": [f"example.com/app-{n}@{_DIGEST}"], "sizeBytes": 10**8} for n in range(10)],
        },
    }
    return await copy(bench, NODE, node, numbers, lambda n: {HOST: n, GROUP: n % groups})


async def add_pods(bench: Bench, numbers: Sequence[int], place: Callable[[int], Blanks]) -> list[str]:
    """`place` gives a pod's HOST, its TEAM, which is its namespace, and the GROUP in its `app` label."""

    def blanks(n: int) -> Blanks:
        address = f"10.{100 + n // 150**2}.{100 + n // 150 % 150}.{100 + n % 150}"
        return {SERIAL: n, _ADDRESS: address, **place(n)}

    await bench.once(_add_template_namespace)
    return await copy(bench, POD, _pod(), numbers, blanks)


async def _add_template_namespace(bench: Bench) -> None:
    await create_namespaces(bench, f"team-{TEAM}")


def _pod() -> Json:
    app, image = f"app-{GROUP}", "example.com/shop/server:1.42.0"
    owner: Json = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-5d8f7c{GROUP}", "uid": app}
    owner |= {"controller": True}
    container = {
        "name": "server",
        "image": image,
        "ports": [{"name": "http", "containerPort": 8080}],
        "env": [{"name": f"SETTING_{n}", "value": f"the value of setting {n}"} for n in range(6)],
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "readinessProbe": {"httpGet": {"path": "/ready", "port": "http"}},
        "volumeMounts": [{"name": "config", "mountPath": "/etc/server"}],
    }
    running = {"name": "server", "image": image, "imageID": _DIGEST, "ready": True, "restartCount": 0}
    return {
        "metadata": {
            "name": f"pod-{SERIAL}",
            "namespace": f"team-{TEAM}",
            "labels": {"app": app, "pod-template-hash": f"5d8f7c{GROUP}", "tier": "backend"},
            "annotations": {"prometheus.io/scrape": "true", "prometheus.io/port": "8080"},
            "ownerReferences": [owner],
        },
        "spec": {
            "nodeName": f"node-{HOST}",
            "containers": [container],
            "volumes": [{"name": "config", "configMap": {"name": app}}],
        },
        "status": {
            "phase": "Running",
            "podIP": _ADDRESS,
            "startTime": _THEN,
            "conditions": list(map(condition, ("Initialized", "Ready", "ContainersReady", "PodScheduled"))),
            "containerStatuses": [running | {"state": {"running": {"startedAt": _THEN}}}],
        },
    }
