"""What the skyhook controller leaves behind: its labels on nodes."""

from collections.abc import AsyncIterator
from functools import partial

from longwatch import Leftover, Settings
from longwatch.controllers.skyhook.rules import published
from longwatch.kube import NODE, Kube, by_name, labels_of


async def leftovers(kube: Kube, _: Settings) -> AsyncIterator[Leftover]:
    for name, node in by_name(await kube.list(NODE, metadata_only=True)).items():
        if labels := sorted(published(labels_of(node))):
            patch = {"metadata": {"labels": dict.fromkeys(labels)}}
            undo = partial(kube.patch, NODE, name, None, patch, uid=node["metadata"]["uid"])
            yield Leftover(f"Node {name}: remove {', '.join(labels)}", undo)
