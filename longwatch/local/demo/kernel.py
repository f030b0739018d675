"""A kernel update: previewed, approved after its first node, and finished although its worker is killed."""

import asyncio
import json
import math
import signal

from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT
from longwatch.kube import NODE, POD, POD_DISRUPTION_BUDGET, Json, annotations_of, is_condition_true
from longwatch.local.demo.stage import MANIFESTS, Stage, exit_code
from longwatch.local.demo.witness import NAMESPACE, Witness
from longwatch.local.kubelet import Nodes, PodRule
from longwatch.local.kubelet.nodes import REBOOT
from longwatch.local.playground import LONGWATCH, NODES
from longwatch.process.children import Child

_NAME = "kernel-update"
_REFUSAL = "Cannot evict pod as it would violate the pod's disruption budget."


async def update(stage: Stage) -> None:
    nodes, witness = Nodes(stage.kube), Witness()
    for name in NODES:
        await nodes.direct(name, PodRule(container="interrupt", reboot=True))
    batches, home = await _preview(stage)
    async with witness.watching(stage.kube):
        worker = await _first_node(stage, nodes)
        await _killed_in_a_reboot(stage, nodes, worker)
        await _finish(stage)

        async def replicas() -> tuple[int, int, int]:
            return max(witness.replicas), witness.replicas[-1], witness.ready_counts[-1]

        await stage.claim_soon("surge lent shop/web a second replica, and took it back", replicas, (2, 1, 1))
    stage.claim("the nodes went in the batches of the preview", witness.cordons, batches)
    stage.claim("each node rebooted exactly once", [await nodes.reboots(name) for name in NODES], [1, 1, 1])
    lowest = min(witness.ready_counts)
    stage.claim(f"the lowest number of ready pods at any moment was {lowest}", lowest, 1)
    await stage.explain("cordon", home)
    await stage.explain("surge", f"{NAMESPACE}/web", last=2)


async def _preview(stage: Stage) -> tuple[list[list[str]], str]:
    """Returns the previewed batches, and the node of the shop's pod."""
    stage.heading("1. Preview a kernel update. The service shop/web has one replica and minAvailable: 1")
    await stage.apply("shop")

    async def healthy() -> object:
        budget = await stage.kube.get(POD_DISRUPTION_BUDGET, "web", NAMESPACE)
        return budget and budget["status"]["currentHealthy"]

    await stage.claim_soon("shop/web has one ready pod", healthy, 1)
    [home] = [pod["spec"]["nodeName"] for pod in await stage.kube.list(POD, NAMESPACE)]
    command = ("rollout", "preview", "-f", f"{_NAME}.yaml")
    _, printed = await asyncio.gather(
        stage.longwatch(*command), stage.longwatch(*command, "-o", "json", shown=False)
    )
    [preview] = json.loads(printed)
    stage.claim("the preview created nothing", await stage.kube.list(NODEWRIGHT.kind), [])
    drain, log = stage.start_kubectl("drain", "drain", home, "--timeout=3s")
    seen = [each["node"] for each in preview["blockers"]], await exit_code(drain), _REFUSAL in log.read_text()
    stage.claim("as the preview says, the budget blocks a plain drain", seen, ([home], 1, True))
    await stage.kubectl("uncordon", home, shown=False)
    return [batch["nodes"] for batch in preview["batches"]], home


async def _first_node(stage: Stage, nodes: Nodes) -> Child:
    stage.heading("2. Start it. It stops after the first node")
    _, worker = await asyncio.gather(stage.start("watcher", "watcher"), stage.start("worker", "worker-1"))
    stage.say(f"$ kubectl apply -f {_NAME}.yaml", "cyan")
    await stage.kubectl("apply", "-f", str(MANIFESTS / f"{_NAME}.yaml"), shown=False)

    async def waits() -> bool:
        return is_condition_true(await _rollout(stage), "AwaitingApproval")

    await stage.claim_soon("the rollout waits for approval", waits)
    await stage.longwatch("rollout", "status", _NAME)
    stage.claim("only node-1 has rebooted", [await nodes.reboots(name) for name in NODES], [1, 0, 0])
    return worker


async def _killed_in_a_reboot(stage: Stage, nodes: Nodes, worker: Child) -> None:
    stage.heading("3. Approve it, and kill the worker while the second node reboots")

    async def is_up() -> bool:
        # A node that is down reads Ready for most of a minute.
        return REBOOT not in annotations_of(await stage.kube.get(NODE, "node-2") or {})

    # The reboot lasts until the worker is dead, however slow this machine is.
    await nodes.set_reboot_seconds("node-2", math.inf)
    await stage.longwatch("rollout", "approve", _NAME)
    await stage.claim_soon("node-2 is down", is_up, False)
    stage.say(f"$ kill -9 {worker.pid}  # the only worker", "cyan")
    stage.claim(
        "the worker died during the reboot", (worker.stop(0), await is_up()), (-signal.SIGKILL, False)
    )
    await nodes.set_reboot_seconds("node-2", 1)
    await stage.claim_soon("node-2 came back with no worker running", is_up)


async def _finish(stage: Stage) -> None:
    stage.heading("4. A new worker goes on from the same step, once Temporal has missed the old one (20 s)")
    await stage.start("worker", "worker-2")
    command = ("rollout", "status", _NAME, "--watch")
    stage.say(f"$ longwatch {' '.join(command)}", "cyan")
    watch, log = stage.spawn("status", *LONGWATCH, *command)
    shown = 0

    async def relay() -> int | None:
        nonlocal shown
        code, lines = watch.poll(), log.read_text().split("\n")[:-1]
        for line in filter(None, lines[shown:]):
            stage.say(f"  {line}")
        shown = len(lines)
        return code

    await stage.claim_soon("it exited with 0", relay, 0)
    cordoned = [node for node in await stage.kube.list(NODE) if node["spec"].get("unschedulable")]
    seen = (await _rollout(stage))["status"]["completeNodes"], cordoned
    stage.claim("all three nodes are complete and uncordoned", seen, ("3/3", []))


async def _rollout(stage: Stage) -> Json:
    return await stage.kube.get(NODEWRIGHT.kind, _NAME) or {}
