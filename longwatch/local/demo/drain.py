"""A drain that a budget blocks, first without Longwatch and then with it."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from longwatch.kube import (
    DEPLOYMENT,
    POD,
    POD_DISRUPTION_BUDGET,
    Json,
    Kind,
    informer,
    is_condition_true,
)
from longwatch.local.demo.stage import COOLDOWN, Stage, exit_code
from longwatch.rules.eviction import EVICTION_AUTOSCALER, is_live

_NAMESPACE = "shop"
_REFUSAL = "Cannot evict pod as it would violate the pod's disruption budget."


class _Witness:
    """Follows every change to the Deployment and its pods, so that no dip escapes between two looks."""

    def __init__(self) -> None:
        self.replicas: list[int] = []
        self.ready_counts: list[int] = []
        self._ready: set[str] = set()

    @asynccontextmanager
    async def watching(self, stage: Stage) -> AsyncIterator[None]:
        async def follow(kind: Kind, see: Callable[[Json, bool], None]) -> None:
            async for event in informer.follow(stage.kube, kind, namespace=_NAMESPACE):
                if isinstance(event, informer.Listed):
                    for obj in event.objects:
                        see(obj, True)
                elif isinstance(event, informer.Changed | informer.Deleted):
                    see(event.object, isinstance(event, informer.Changed))

        watches = asyncio.gather(follow(DEPLOYMENT, self._see_deployment), follow(POD, self._see_pod))
        try:
            yield
        finally:
            watches.cancel()
            await asyncio.gather(watches, return_exceptions=True)

    async def history(self) -> list[int]:
        return self.replicas

    async def ready(self) -> int:
        return len(self._ready)

    def _see_deployment(self, deployment: Json, _: bool) -> None:
        if self.replicas[-1:] != [deployment["spec"]["replicas"]]:
            self.replicas.append(deployment["spec"]["replicas"])

    def _see_pod(self, pod: Json, present: bool) -> None:
        serves = present and is_live(pod) and is_condition_true(pod, "Ready")
        (self._ready.add if serves else self._ready.discard)(pod["metadata"]["uid"])
        self.ready_counts.append(len(self._ready))


async def blocked(stage: Stage) -> None:
    stage.heading("1. Without Longwatch, one replica under minAvailable: 1 blocks a drain")
    await stage.apply("shop")

    async def healthy() -> object:
        budget = await stage.kube.get(POD_DISRUPTION_BUDGET, "web", _NAMESPACE)
        return budget and budget["status"]["currentHealthy"]

    await stage.claim_soon("the Deployment shop/web has one ready pod", healthy, 1)
    [node] = await _nodes(stage)
    drain, log = stage.start_kubectl("first-drain", "drain", node, "--timeout=4s")
    code = await exit_code(drain)
    stage.claim(f'the drain gave up: "{_REFUSAL}"', (code, _REFUSAL in log.read_text()), (1, True))
    stage.claim(f"the pod is still on {node}", await _nodes(stage), [node])
    await stage.kubectl("uncordon", node)


async def finished(stage: Stage) -> None:
    stage.heading("2. With Longwatch it finishes, though the worker is killed half-way")
    witness, [node] = _Witness(), await _nodes(stage)

    async def adopted() -> bool:
        return bool(await stage.kube.get(EVICTION_AUTOSCALER, "web", _NAMESPACE))

    async with witness.watching(stage):
        _, worker = await asyncio.gather(stage.start("watcher", "watcher"), stage.start("worker", "worker-1"))
        await stage.claim_soon("the namespace opts in, so the budget got an EvictionAutoScaler", adopted)
        drain, _ = stage.start_kubectl("second-drain", "drain", node)
        await stage.claim_soon("the budget blocks, so the replicas went from 1 to 2", witness.history, [1, 2])
        stage.say(f"$ kill -9 {worker.pid}  # the only worker", "cyan")
        stage.claim(
            "the worker died with the surge still up",
            (worker.stop(0), witness.replicas),
            (-signal.SIGKILL, [1, 2]),
        )
        code = await exit_code(drain)
        stage.claim(
            f"the drain finished, and {node} is empty", (code, node in await _nodes(stage)), (0, False)
        )
        stage.say(
            f"The workflow waits in Temporal. A new worker takes it up, and sits out a {COOLDOWN} cooldown."
        )
        await stage.start("worker", "worker-2")
        await stage.claim_soon("the replicas went 1, 2, 1", witness.history, [1, 2, 1])
        await stage.claim_soon("the extra pod is gone", witness.ready, 1)
    lowest = min(witness.ready_counts)
    stage.claim(f"the lowest number of ready pods at any moment was {lowest}", lowest, 1)
    await stage.explain("cordon", node, last=2)
    await stage.explain("surge", f"{_NAMESPACE}/web", last=4)
    stage.say("A step that the kill cut short leaves no record. It runs again, and finds its writes made.")
    await stage.kubectl("uncordon", node, shown=False)


async def _nodes(stage: Stage) -> list[str]:
    return [pod["spec"].get("nodeName") for pod in await stage.kube.list(POD, _NAMESPACE)]
