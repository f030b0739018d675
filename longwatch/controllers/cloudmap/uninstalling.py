"""What the cloudmap controller leaves behind. Instances stay in Cloud Map, since they get traffic."""

from collections.abc import AsyncIterator
from functools import partial

from longwatch import Leftover, Settings
from longwatch.controllers.cloudmap.rules.objects import (
    GATE,
    RECORD,
    VIRTUAL_NODE,
    VirtualNode,
    claim,
    read_record,
)
from longwatch.kube import KindMissing, Kube


async def leftovers(kube: Kube, _: Settings) -> AsyncIterator[Leftover]:
    try:
        nodes = await kube.list(VIRTUAL_NODE, model=VirtualNode, metadata_only=True)
    except KindMissing:
        return
    # The App Mesh controller has the same finalizer, but writes no record.
    ours = [node for node in nodes if RECORD in node.metadata.annotations]
    for node in ours:
        name, namespace, released = node.metadata.name, node.metadata.namespace, claim(node, [])
        assert released
        patch = {"metadata": {"annotations": {RECORD: None}, "finalizers": released.finalizers}}
        version = released.resource_version
        undo = partial(kube.patch, VIRTUAL_NODE, name, namespace, patch, resource_version=version)
        yield Leftover(f"VirtualNode {namespace}/{name}: remove the finalizer and {RECORD}", undo)
        if places := _places(node):
            yield Leftover(f"VirtualNode {namespace}/{name}: its instances stay registered in {places}")
    if ours:
        yield Leftover(f"Pod templates: take out the readiness gate {GATE}, or new pods will never be ready")


def _places(node: VirtualNode) -> str:
    try:
        return ", ".join(f"the service {registration.place}" for registration in read_record(node))
    except ValueError:
        return "services that its damaged record no longer names"
