"""What the cloudmap controller reads about the Kubernetes nodes that its pods run on."""

import asyncio
from collections.abc import Iterable

from pydantic import Field

from longwatch.controllers.cloudmap.rules.instances import Attributes, topology
from longwatch.controllers.cloudmap.rules.objects import Pod
from longwatch.kube import NODE, Json, Kube, Model, is_condition_true

_NODES_BY_NAME = 5
_CONCURRENT_READS = 16


class _Labelled(Model):
    name: str
    labels: dict[str, str] = Field(default_factory=dict)


class _LabelledNode(Model):
    metadata: _Labelled


class _Addresses(Model):
    addresses: tuple[Json, ...] = ()


class _NodeWithAddresses(Model):
    status: _Addresses = _Addresses()


async def locations(kube: Kube, pods: Iterable[Pod], *, cached: bool = False) -> dict[str, Attributes]:
    """The region and zone of these pods' nodes, by node name. A few are read singly, and more in one list."""
    names = sorted({pod.spec.node_name for pod in pods} - {""})
    queries = [{"metadata.name": name} for name in names] if len(names) <= _NODES_BY_NAME else [{}]
    return {
        node.metadata.name: topology(node.metadata.labels)
        for fields in queries
        for node in await kube.list(
            NODE, model=_LabelledNode, fields=fields or None, metadata_only=True, cached=cached
        )
    }


async def lost_nodes(kube: Kube, pods: Iterable[Pod]) -> set[str]:
    """The nodes that are not ready or are gone, among those of the pods whose health depends on that."""
    names = sorted({pod.spec.node_name for pod in pods if pod.depends_on_node} - {""})
    slots = asyncio.Semaphore(_CONCURRENT_READS)

    async def is_ready(name: str) -> bool:
        async with slots:
            found = await kube.list(NODE, fields={"metadata.name": name})
        return any(is_condition_true(node, "Ready") for node in found)

    ready = await asyncio.gather(*map(is_ready, names))
    return {name for name, node_is_ready in zip(names, ready, strict=True) if not node_is_ready}


async def some_node_address(kube: Kube) -> str:
    """The internal address of any one node, which tells the cluster's IP family. Empty if there is none."""
    nodes = await kube.list(NODE, model=_NodeWithAddresses)
    found = (entry for node in nodes for entry in node.status.addresses if entry["type"] == "InternalIP")
    return str(next(found, {}).get("address", ""))
