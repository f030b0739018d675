"""The simulated kubelet's loop: it watches nodes and pods, and writes what `nodes` and `pods` say is next."""

import asyncio
import ipaddress
import math
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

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
    set_condition,
)
from longwatch.kube.backoff import Backoff
from longwatch.local.kubelet import nodes, pods
from longwatch.local.kubelet.host import HostFiles
from longwatch.local.kubelet.nodes import LABEL, SIMULATED, Machine
from longwatch.local.servers import KUBELET_READY

_POD_NETWORK = ipaddress.ip_network("10.128.0.0/9")
_WRITERS = 16
_GONE = Machine(rules=(), boot_id="", down=True, files=HostFiles(Path()))

_Key = tuple[Kind, str | None, str]


def _key(kind: Kind, obj: Json) -> _Key:
    return kind, obj["metadata"].get("namespace"), obj["metadata"]["name"]


class Kubelet:
    def __init__(self, kube: Kube, port: int, hosts: Path) -> None:
        self.kube, self.port, self.hosts = kube, port, hosts
        self.machines: dict[str, Machine] = {}
        self.deleted_nodes: set[str] = set()
        self.failed_pods: dict[str | None, set[str]] = {}  # Their UIDs, by the UID of their Job.
        self.timers: dict[_Key, asyncio.TimerHandle] = {}
        self.pods_on: defaultdict[str, set[_Key]] = defaultdict(set)
        self.taken: set[str | None] = set()
        self.addresses = (address for address in map(str, _POD_NETWORK.hosts()) if address not in self.taken)
        # The latest state of each queued object. None means that it has to be read.
        self.pending: dict[_Key, Json | None] = {}
        self.queue: asyncio.Queue[_Key] = asyncio.Queue()
        self.has_nodes, self.knows_addresses = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        await asyncio.gather(self.follow_nodes(), self.follow_pods(), *(self.work() for _ in range(_WRITERS)))

    def wake(self, key: _Key, obj: Json | None = None) -> None:
        if key not in self.pending:
            self.queue.put_nowait(key)
        self.pending[key] = obj

    def wake_in(self, seconds: float, key: _Key) -> None:
        if timer := self.timers.pop(key, None):
            timer.cancel()
        if seconds < math.inf:
            self.timers[key] = asyncio.get_running_loop().call_later(seconds, self.wake, key)

    async def follow_nodes(self) -> None:
        listed: list[Json] = []
        async for event in informer.follow(self.kube, NODE, labels=f"{LABEL}={SIMULATED}"):
            match event:
                case informer.ListStarted():
                    listed = []
                case informer.Listed(objects):
                    listed += objects
                case informer.ListDone():
                    for name in self.machines.keys() - {obj["metadata"]["name"] for obj in listed}:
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
        name, machine = obj["metadata"]["name"], nodes.machine_of(obj, self.hosts)
        self.deleted_nodes.discard(name)
        if self.machines.get(name) != machine:
            self.machines[name] = machine
            for key in self.pods_on[name]:
                self.wake(key)

    def lose_node(self, name: str) -> None:
        self.machines.pop(name, None)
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
        if obj["status"].get("phase") == "Failed" and "startTime" in obj["status"] and pods.job_of(obj):
            self.failed_pods.setdefault(pods.job_of(obj), set()).add(obj["metadata"]["uid"])
        if obj["spec"]["nodeName"] in self.machines or obj["spec"]["nodeName"] in self.deleted_nodes:
            self.wake(_key(POD, obj), obj)

    async def work(self) -> None:
        await self.knows_addresses.wait()
        backoff = Backoff(0.5, 5)
        while True:
            kind, namespace, name = key = await self.queue.get()
            self.wake_in(math.inf, key)
            try:
                obj = self.pending.pop(key) or await self.kube.get(kind, name, namespace)
                if kind == NODE:
                    await self.sync_node(name, obj)
                elif obj:
                    await self.sync_pod(obj)
                backoff.reset()
            except (Conflict, NotFound):
                pass  # The change that got there first is on its way through the watch.
            except KubeError as error:
                print(error, flush=True)
                self.wake_in(backoff.next(), key)

    async def sync_node(self, name: str, obj: Json | None) -> None:
        if obj is None and name not in self.machines:
            # A real cluster's pod garbage collector does this. Here it would also remove other nodes' pods.
            self.deleted_nodes.add(name)
            for pod in await self.kube.list(POD, fields=f"spec.nodeName={name}"):
                try:
                    await self.remove(pod, _GONE)
                except NotFound:
                    continue
        elif obj and name in self.machines:
            step = nodes.next_step(obj, self.port, datetime.now(UTC))
            if step.patch:
                await self.patch(NODE, obj, step.patch, step.subresource)
            elif step.again_in < math.inf:
                self.wake_in(step.again_in, _key(NODE, obj))

    async def sync_pod(self, pod: Json) -> None:
        node, now = pod["spec"].get("nodeName"), datetime.now(UTC)
        if not (machine := self.machines.get(node)):
            if node in self.deleted_nodes and is_terminating(pod):
                await self.remove(pod, _GONE)
        elif is_terminating(pod):
            if (left := pods.seconds_to_stop(pod, machine, now)) > 0:
                self.wake_in(left, _key(POD, pod))
            else:
                await self.remove(pod, machine)
        elif not pods.has_ended(pod):
            address = pod["status"].get("podIP") or next(self.addresses)
            failures = len(self.failed_pods.get(pods.job_of(pod), ()))
            step = pods.next_step(pod, machine, address, failures, now)
            if any(pod["status"].get(field) != value for field, value in step.status.items()):
                await self.patch(POD, pod, {"status": step.status}, "status")
            elif step.wants_reboot:
                await self.request_reboot(node, machine, pod, step.reboot_marker)
            elif step.again_in < math.inf:
                self.wake_in(step.again_in, _key(POD, pod))

    async def request_reboot(self, name: str, machine: Machine, pod: Json, marker: str) -> None:
        # The watch may lag, and a second request after the node is back would reboot it again.
        node = await self.kube.get(NODE, name)
        if not node or nodes.machine_of(node, self.hosts) != machine or machine.stopping:
            return
        try:
            await self.patch(NODE, node, {"metadata": {"annotations": {nodes.REBOOT: "now"}}}, None)
        except Conflict:
            self.wake(_key(POD, pod))
            return
        if marker:
            machine.files.write(marker, pod["metadata"]["uid"])

    async def remove(self, pod: Json, machine: Machine) -> None:
        (_, namespace, name), metadata = _key(POD, pod), pod["metadata"]
        if metadata.get("finalizers") and not pods.has_ended(pod):
            # A Job keeps its finalizer on a pod until it has seen how the pod ended.
            now = datetime.now(UTC)
            status = pods.killed(pod, machine, now)
            if machine is _GONE:
                status["conditions"] = set_condition(
                    status["conditions"], "DisruptionTarget", True, "DeletionByPodGC", now=now
                )
            await self.kube.patch(
                POD, name, namespace, {"status": status}, subresource="status", uid=metadata["uid"]
            )
        if metadata.get("deletionGracePeriodSeconds") != 0:  # At 0, only finalizers hold it.
            await self.kube.delete(POD, name, namespace, uid=metadata["uid"], grace_period=0)

    async def patch(self, kind: Kind, obj: Json, patch: Json, subresource: str | None) -> None:
        _, namespace, name = _key(kind, obj)
        # The version keeps this from dropping a condition or a taint that someone has just added.
        version = obj["metadata"]["resourceVersion"]
        await self.kube.patch(kind, name, namespace, patch, subresource=subresource, resource_version=version)
