"""Watches the nodes and the shop, because polling could miss a short outage or two cordons at once."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from longwatch.controllers.eviction import is_live
from longwatch.kube import (
    DEPLOYMENT,
    NODE,
    POD,
    Json,
    Kind,
    Kube,
    annotations_of,
    informer,
    is_condition_true,
)
from longwatch.local.kubelet.nodes import REBOOT

NAMESPACE = "shop"


class Witness:
    """Records every change.

    Attributes:
        replicas: Each count that the Deployment has had.
        ready_counts: The number of pods that could serve, after each change to a pod or a node.
        cordons: Each set of nodes that were cordoned at the same moment.
    """

    def __init__(self) -> None:
        self.replicas: list[int] = []
        self.ready_counts: list[int] = []
        self.cordons: list[list[str]] = []
        self._serving: dict[str, str] = {}
        self._cordoned: set[str] = set()
        self._down: set[str] = set()

    @asynccontextmanager
    async def watching(self, kube: Kube) -> AsyncIterator[None]:
        async def follow(kind: Kind, see: Callable[[Json, bool], None]) -> None:
            async for event in informer.follow(kube, kind, namespace=NAMESPACE if kind.namespaced else None):
                if isinstance(event, informer.Listed):
                    for obj in event.objects:
                        see(obj, True)
                elif isinstance(event, informer.Changed | informer.Deleted):
                    see(event.object, isinstance(event, informer.Changed))

        watches = asyncio.gather(
            follow(DEPLOYMENT, self._see_deployment), follow(POD, self._see_pod), follow(NODE, self._see_node)
        )
        try:
            yield
            if watches.done():
                # A watch that has failed has left a gap, so nothing may be claimed from it.
                watches.result()
        finally:
            watches.cancel()
            await asyncio.gather(watches, return_exceptions=True)

    def _see_deployment(self, deployment: Json, _: bool) -> None:
        if self.replicas[-1:] != [deployment["spec"]["replicas"]]:
            self.replicas.append(deployment["spec"]["replicas"])

    def _see_pod(self, pod: Json, present: bool) -> None:
        self._serving.pop(pod["metadata"]["uid"], None)
        if present and is_live(pod) and is_condition_true(pod, "Ready"):
            self._serving[pod["metadata"]["uid"]] = pod["spec"]["nodeName"]
        self._count_ready()

    def _see_node(self, node: Json, _: bool) -> None:
        name = node["metadata"]["name"]
        (self._cordoned.add if node["spec"].get("unschedulable") else self._cordoned.discard)(name)
        (self._down.add if REBOOT in annotations_of(node) else self._down.discard)(name)
        if self._cordoned and self.cordons[-1:] != [sorted(self._cordoned)]:
            self.cordons.append(sorted(self._cordoned))
        if self.ready_counts:
            self._count_ready()

    def _count_ready(self) -> None:
        self.ready_counts.append(sum(node not in self._down for node in self._serving.values()))
