"""A simulated kubelet for the nodes that carry its label: `python -m longwatch.local.kubelet KUBECONFIG`.

It runs no containers and keeps no state of its own. Other nodes and their pods are left to whoever made them.
"""

import asyncio
import ipaddress
import sys
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime

from longwatch.kube import (
    NODE,
    POD,
    Conflict,
    Json,
    Kind,
    Kube,
    KubeError,
    NotFound,
    informer,
    is_terminating,
)
from longwatch.local.servers import KUBELET_READY
from longwatch.local.statuses import node_status, pod_status

LABEL, SIMULATED = "local.longwatch/kubelet", "simulated"
_POD_NETWORK = ipaddress.ip_network("10.128.0.0/9")
_WRITERS = 16

_Key = tuple[Kind, str | None, str]


def node(name: str, labels: Mapping[str, str] | None = None) -> Json:
    """The manifest of a node that the simulated kubelet looks after."""
    labels = {"kubernetes.io/hostname": name, **(labels or {}), LABEL: SIMULATED}
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}}


def _key(kind: Kind, obj: Json) -> _Key:
    return kind, obj["metadata"].get("namespace"), obj["metadata"]["name"]


class _Kubelet:
    def __init__(self, kube: Kube) -> None:
        self.kube = kube
        self.nodes: set[str] = set()
        self.pods_on: defaultdict[str, set[_Key]] = defaultdict(set)
        self.taken: set[str | None] = set()
        self.addresses = (address for address in map(str, _POD_NETWORK.hosts()) if address not in self.taken)
        # The latest state of what needs a look. None means that it has to be read.
        self.pending: dict[_Key, Json | None] = {}
        self.queue: asyncio.Queue[_Key] = asyncio.Queue()
        self.has_nodes, self.knows_addresses = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(self.follow_nodes(), self.follow_pods(), *(self.work() for _ in range(_WRITERS)))

    def wake(self, key: _Key, obj: Json | None = None) -> None:
        if key not in self.pending:
            self.queue.put_nowait(key)
        self.pending[key] = obj

    async def follow_nodes(self) -> None:
        listed: list[Json] = []
        async for event in informer.follow(self.kube, NODE, labels=f"{LABEL}={SIMULATED}"):
            match event:
                case informer.ListStarted():
                    listed = []
                case informer.Listed(objects):
                    listed += objects
                case informer.ListDone():
                    for name in self.nodes - {obj["metadata"]["name"] for obj in listed}:
                        self.lose_node(name)
                    for obj in listed:
                        self.see_node(obj)
                    print(KUBELET_READY, flush=True)
                case informer.Changed(obj):
                    self.see_node(obj)
                case informer.Deleted(obj):
                    self.lose_node(obj["metadata"]["name"])
                case informer.Interrupted(error):
                    print(error, flush=True)

    def see_node(self, obj: Json) -> None:
        self.wake(_key(NODE, obj), obj)
        self.has_nodes.set()
        if (name := obj["metadata"]["name"]) not in self.nodes:
            self.nodes.add(name)
            for key in self.pods_on[name]:
                self.wake(key)

    def lose_node(self, name: str) -> None:
        self.nodes.discard(name)
        self.wake((NODE, None, name))

    async def follow_pods(self) -> None:
        await self.has_nodes.wait()  # Until then, a benchmark's pods cost this process nothing.
        async for event in informer.follow(self.kube, POD, fields="spec.nodeName!="):
            match event:
                case informer.ListStarted():
                    self.pods_on.clear()
                case informer.Listed(objects):
                    for obj in objects:
                        self.see_pod(obj)
                case informer.ListDone():
                    self.knows_addresses.set()
                case informer.Changed(obj):
                    self.see_pod(obj)
                case informer.Deleted(obj):
                    self.pods_on[obj["spec"]["nodeName"]].discard(_key(POD, obj))
                case informer.Interrupted(error):
                    print(error, flush=True)

    def see_pod(self, obj: Json) -> None:
        self.taken.add(obj["status"].get("podIP"))
        self.pods_on[obj["spec"]["nodeName"]].add(_key(POD, obj))
        if obj["spec"]["nodeName"] in self.nodes:
            self.wake(_key(POD, obj), obj)

    async def work(self) -> None:
        await self.knows_addresses.wait()
        while True:
            kind, namespace, name = key = await self.queue.get()
            try:
                obj = self.pending.pop(key) or await self.kube.get(kind, name, namespace)
                if kind == NODE:
                    await self.settle_node(name, obj)
                elif obj and obj["spec"].get("nodeName") in self.nodes:
                    await self.settle_pod(obj)
            except (Conflict, NotFound):
                pass  # The change that got there first is on its way through the watch.
            except KubeError as error:
                print(error, flush=True)
                asyncio.get_running_loop().call_later(1, self.wake, key)

    async def settle_node(self, name: str, obj: Json | None) -> None:
        if obj is None:
            # A real cluster's pod garbage collector does this. Ours would also remove other nodes' pods.
            for pod in await self.kube.list(POD, fields=f"spec.nodeName={name}", metadata_only=True):
                await self.remove(pod)
        elif name in self.nodes:
            await self.report(NODE, obj, node_status(obj, datetime.now(UTC)))

    async def settle_pod(self, pod: Json) -> None:
        if is_terminating(pod):
            if pod["metadata"].get("deletionGracePeriodSeconds"):  # At 0, only finalizers hold it.
                await self.remove(pod)
        elif pod["status"].get("phase") not in ("Succeeded", "Failed"):
            address = pod["status"].get("podIP") or next(self.addresses)
            await self.report(POD, pod, pod_status(pod, address, datetime.now(UTC)))

    async def remove(self, pod: Json) -> None:
        _, namespace, name = _key(POD, pod)
        await self.kube.delete(POD, name, namespace, uid=pod["metadata"]["uid"], grace_period=0)

    async def report(self, kind: Kind, obj: Json, status: Json) -> None:
        if any(obj.get("status", {}).get(field) != value for field, value in status.items()):
            _, namespace, name = _key(kind, obj)
            # The version keeps this from dropping a condition that someone has just added.
            version = obj["metadata"]["resourceVersion"]
            await self.kube.patch(
                kind, name, namespace, {"status": status}, subresource="status", resource_version=version
            )


async def _main(kubeconfig: str) -> None:
    # It is started beside the API server, so at first there is neither a certificate nor an answer.
    while True:
        try:
            async with await Kube.connect(kubeconfig) as kube:
                await kube.cluster_uid()
                await _Kubelet(kube).run()
        except KubeError as error:
            print(error, flush=True)
            await asyncio.sleep(0.2)


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1]))
