"""A driver update that breaks its first node, and goes no further."""

from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT
from longwatch.kube import NODE, POD, Json
from longwatch.local.demo.stage import Stage
from longwatch.local.kubelet import Nodes, PodRule
from longwatch.local.playground import NODES

_NAME = "driver-update"
_FAILURE = "modprobe: FATAL: Module gpu not found"


async def stops(stage: Stage) -> None:
    stage.heading("5. A bad update, with no budget and no option. It stops at its first node")
    nodes, kube = Nodes(stage.kube), stage.kube
    broken = PodRule(container="driver-post-interrupt", exit_codes=[1], log=_FAILURE, job_backoff=False)
    for name in NODES:
        await nodes.direct(name, PodRule(container="interrupt", reboot=True), broken)
        spec = {"nodeName": name, "containers": [{"name": "main", "image": "registry.example.com/training"}]}
        await kube.create(
            POD, {"metadata": {"name": f"training-{name}", "namespace": "default"}, "spec": spec}
        )
    await stage.apply(_NAME)

    async def statuses() -> object:
        rollout: Json = await kube.get(NODEWRIGHT.kind, _NAME) or {}
        return list((rollout.get("status") or {}).get("nodeStatus", {}).values())

    await stage.claim_soon(
        "node-1 has failed, and the others wait", statuses, ["erroring", "waiting", "waiting"]
    )
    stage.claim("the status shows why", _FAILURE in await stage.longwatch("rollout", "status", _NAME))
    kept = [pod["spec"]["nodeName"] for pod in await kube.list(POD, "default")]
    stage.claim("the other nodes kept their pods", kept, list(NODES[1:]))

    async def cordoned() -> object:
        return [node for node in await kube.list(NODE) if node["spec"].get("unschedulable")]

    await stage.kubectl("delete", "nodewright", _NAME)
    await stage.kubectl("delete", "pods", "--all", "--namespace=default", shown=False)
    await stage.claim_soon("deleting the update uncordons the node", cordoned, [])
