"""Open Cluster Management's objects, and a hub that makes and removes them."""

import asyncio

from longwatch.controllers.clusterprofile.rules import (
    BINDING,
    CLUSTER,
    CLUSTER_SET,
    MANAGER,
    MEMBER_LABEL,
    PROFILE,
)

THEN = "2020-01-01T00:00:00Z"
MISTYPED = {"matchExpressions": [{"key": "env", "operator": "in", "values": ["prod"]}]}
PROD = {MEMBER_LABEL: "prod"}


def condition(type, status="True", reason="Because", message=""):
    return {"type": type, "status": status, "reason": reason, "message": message, "lastTransitionTime": THEN}


HEALTHY = {
    "version": {"kubernetes": "v1.30.0"},
    "clusterClaims": [{"name": "region", "value": "east"}, {"name": "platform", "value": "AWS"}],
    "conditions": [
        condition("ManagedClusterConditionAvailable", reason="Available", message="lease is fresh"),
        condition("ManagedClusterJoined", reason="Joined"),
    ],
}


def cluster(name, labels=None, status=None, **metadata):
    return {
        "metadata": {"name": name, "labels": labels or {}, **metadata},
        "spec": {"hubAcceptsClient": True},
        "status": status or {},
    }


def exclusive_set(name):
    return {
        "metadata": {"name": name},
        "spec": {"clusterSelector": {"selectorType": "ExclusiveClusterSetLabel"}},
    }


def label_set(name, selector):
    choice = {"selectorType": "LabelSelector", "labelSelector": selector}
    return {"metadata": {"name": name}, "spec": {"clusterSelector": choice}}


def binding(set_name, bound="True", **metadata):
    return {
        "metadata": {"name": set_name, **metadata},
        "spec": {"clusterSet": set_name},
        "status": {"conditions": [condition("Bound", bound)]} if bound else {},
    }


def profile(name, manager=MANAGER, **metadata):
    return {"metadata": {"name": name, **metadata}, "spec": {"clusterManager": {"name": manager}}}


class Hub:
    """Bindings and profiles go to `namespace` unless they name another."""

    def __init__(self, kube, namespace):
        self.kube, self.namespace = kube, namespace

    async def add(self, kind, *objects):
        async def add_one(obj):
            home = {"namespace": self.namespace} if kind.namespaced else {}
            metadata = home | obj["metadata"]
            await self.kube.create(kind, obj | {"metadata": metadata})
            if obj.get("status"):
                await self.set_status(kind, metadata["name"], obj["status"], metadata.get("namespace"))

        await asyncio.gather(*map(add_one, objects))

    async def bind_prod(self, *names, status=None):
        """An exclusive set of these clusters, bound in the namespace."""
        await self.add(CLUSTER, *(cluster(name, PROD, status) for name in names))
        await self.add(CLUSTER_SET, exclusive_set("prod"))
        await self.add(BINDING, binding("prod"))

    async def patch(self, kind, name, patch):
        await self.kube.patch(kind, name, self.namespace, patch)

    async def relabel(self, kind, name, labels):
        await self.patch(kind, name, {"metadata": {"labels": labels}})

    async def set_status(self, kind, name, status, namespace=None):
        await self.kube.patch(
            kind, name, namespace or self.namespace, {"status": status}, subresource="status"
        )

    async def profile(self, name, namespace=None):
        return await self.kube.get(PROFILE, name, namespace or self.namespace)

    async def names(self, namespace=None):
        profiles = await self.kube.list(PROFILE, namespace or self.namespace, metadata_only=True)
        return [found["metadata"]["name"] for found in profiles]

    async def clear(self):
        async def remove(kind, metadata):
            name, namespace = metadata["name"], metadata.get("namespace")
            if metadata.get("finalizers"):
                await self.kube.patch(kind, name, namespace, {"metadata": {"finalizers": None}})
            await self.kube.delete(kind, name, namespace)

        for kind in (BINDING, PROFILE, CLUSTER_SET, CLUSTER):
            objects = await self.kube.list(kind, metadata_only=True)
            await asyncio.gather(*(remove(kind, obj["metadata"]) for obj in objects))
