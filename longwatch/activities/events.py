"""Makes the start and the end of an operation known: in the log, the metrics and a Kubernetes Event."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import structlog
from temporalio import activity

from longwatch.core.declaration import Controller, primary_kind
from longwatch.core.wire import decode
from longwatch.core.wire.operations import ANNOUNCE, Announcement, OperationListing
from longwatch.kube import Json, Kube, KubeError
from longwatch.process import metrics

log = structlog.get_logger()


class Announcer:
    def __init__(self, controllers: Sequence[Controller], kube: Kube) -> None:
        self._controllers, self._kube = {controller.name: controller for controller in controllers}, kube

    @activity.defn(name=ANNOUNCE)
    async def run(self, argument: dict[str, Any]) -> None:
        announcement = decode(Announcement, argument)
        if announcement.cluster in ("", await self._kube.cluster_uid()):
            await self.announce(announcement.listing)

    async def announce(self, listing: OperationListing) -> None:
        news = listing.state if listing.state in ("done", "failed", "cancelled") else "started"
        _record(listing, news)
        await _post(self._kube, self._controllers[listing.controller], listing, news)


def _record(listing: OperationListing, news: str) -> None:
    metrics.OPERATIONS.labels(listing.controller, listing.operation, news).inc()
    (log.error if news == "failed" else log.info)(
        f"operation {news}",
        controller=listing.controller,
        key=listing.key,
        operation=listing.operation,
        item=listing.item,
        **({"error": listing.error} if listing.error else {}),
    )


async def _post(kube: Kube, controller: Controller, listing: OperationListing, news: str) -> None:
    what = "succeeded" if news == "done" else news
    note = ": ".join(filter(None, (f"{listing.operation} {listing.item} {what}", listing.error)))
    regarding = await _subject(kube, controller, listing)
    await kube.post_event(regarding, f"Operation{what.capitalize()}", note, warning=news == "failed")


async def _subject(kube: Kube, controller: Controller, listing: OperationListing) -> Json:
    """The key's object. A sentinel key names none, so there the item is taken for one."""
    kind = primary_kind(controller)
    namespace, _, name = (listing.item if controller.sentinel else listing.key).rpartition("/")
    metadata = {"name": name, "namespace": namespace}
    # `kubectl describe` finds an object's Events by its uid. Without that, the Event is still worth posting.
    with suppress(KubeError):
        if found := await kube.get(kind, name, namespace or None, metadata_only=True):
            metadata = found["metadata"]
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}
