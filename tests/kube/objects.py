"""Objects, kubeconfigs and a follower for the client's tests."""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager, suppress

from longwatch.kube import CONFIG_MAP, Kind, KindMissing, find_condition
from longwatch.kube.informer import Alive, Changed, Deleted, ListDone, Listed, ListStarted, follow
from longwatch.testing import eventually

CRD = Kind(
    "apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions", namespaced=False
)
POD_SPEC = {"schedulerName": "none", "containers": [{"name": "a", "image": "a"}]}


def observed(kube, *, send=True):
    """A view of the client as a step gets it, with the lists of the writes and the reads that it reports."""
    writes, reads = [], []
    return kube._intercepted(lambda _: None, writes.append, send=send, on_read=reads.append), writes, reads


def named(name, namespace, labels=None, **fields):
    return {"metadata": {"name": name, "namespace": namespace, "labels": labels}, **fields}


def names(objects):
    return [obj["metadata"]["name"] for obj in objects]


async def config_maps(kube, namespace, *wanted):
    return await asyncio.gather(*(kube.create(CONFIG_MAP, named(name, namespace)) for name in wanted))


def new_kind():
    return Kind(f"g{uuid.uuid4().hex[:8]}.longwatch.test/v1", "Widget", "widgets")


async def install(kube, kind, *, subresources=True):
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    if subresources:
        scale = {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}
        version["subresources"] = {"status": {}, "scale": scale}
    spec = {"group": kind.group, "scope": "Namespaced", "names": {"kind": kind.name, "plural": kind.plural}}
    name = f"{kind.plural}.{kind.group}"
    await kube.create(CRD, {"metadata": {"name": name}, "spec": {**spec, "versions": [version]}})

    async def served():
        established = find_condition((await kube.get(CRD, name))["status"]["conditions"], "Established")
        with suppress(KindMissing):
            return established and established["status"] == "True" and await kube.list(kind) == []

    await eventually(served)
    return kind


def config(cluster, user=None, name="test"):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user or {}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }


def kubeconfig(folder, stack, user=None, **cluster):
    """Write a kubeconfig for the stack, with another user or with cluster fields (`_` for `-`) changed."""
    cluster = {"server": stack.server, "certificate_authority": str(stack.ca_file), **cluster}
    cluster = {key.replace("_", "-"): value for key, value in cluster.items()}
    path = folder / "kubeconfig"
    path.write_text(json.dumps(config(cluster, user or {"token": stack.token})))
    return path


class Follower:
    """Collects an informer's events, and keeps the store that they describe."""

    def __init__(self):
        self.events, self.store = [], {}

    def of(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    async def holds(self, *wanted):
        await eventually(lambda: self.of(ListDone) and sorted(self.store) == sorted(wanted))

    async def watching(self):
        await eventually(lambda: self.events and isinstance(self.events[-1], Alive))

    async def consume(self, events):
        async for event in events:
            self.events.append(event)
            match event:
                case ListStarted():
                    listed = {}
                case Listed(objects):
                    listed |= zip(names(objects), objects, strict=True)
                case ListDone():
                    self.store = listed
                case Changed(obj):
                    self.store[obj["metadata"]["name"]] = obj
                case Deleted(obj):
                    del self.store[obj["metadata"]["name"]]


@asynccontextmanager
async def following(kube, namespace, kind=CONFIG_MAP, **options):
    follower = Follower()
    task = asyncio.create_task(follower.consume(follow(kube, kind, namespace=namespace, **options)))
    try:
        yield follower
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
