"""Kubernetes Events. A repeat finds the first Event by its name, so any process can add to its series."""

import hashlib
import re
import socket
from contextlib import suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import orjson

from longwatch.kube.conditions import cut
from longwatch.kube.errors import AlreadyExists, Conflict, KubeError, NotFound
from longwatch.kube.kinds import EVENT, Json

if TYPE_CHECKING:
    from longwatch.kube.client import Kube


async def post(kube: "Kube", regarding: Json, reason: str, note: str, *, warning: bool) -> None:
    event = _event(
        regarding, reason, note, warning, home=kube.namespaces[0] if kube.namespaces else "default"
    )
    try:
        try:
            await kube.create(EVENT, event)
        except AlreadyExists:
            await _repeat(kube, event)
    except KubeError as error:
        import structlog  # Brings in rich, which `import longwatch.kube` should not pay for.

        structlog.get_logger("longwatch.kube").warning(
            "could not post an Event", reason=reason, error=str(error)
        )


async def _repeat(kube: "Kube", event: Json) -> None:
    name, namespace = event["metadata"]["name"], event["metadata"]["namespace"]
    try:
        # An empty patch changes nothing and returns the count, without the right to get Events.
        current = await kube._unreported().patch(EVENT, name, namespace, {})
        series = {
            "count": (current.get("series") or {}).get("count", 1) + 1,
            "lastObservedTime": event["eventTime"],
        }
        # A conflict means that someone else has just recorded the same thing.
        with suppress(Conflict):
            version = current["metadata"]["resourceVersion"]
            await kube.patch(EVENT, name, namespace, {"series": series}, resource_version=version)
    except NotFound:
        await kube.create(EVENT, event)


def _event(regarding: Json, reason: str, note: str, warning: bool, home: str) -> Json:
    metadata = regarding.get("metadata") or {}
    namespace = metadata.get("namespace") or home
    reference = {key: regarding.get(key) for key in ("apiVersion", "kind")}
    reference |= {key: metadata.get(key) for key in ("name", "uid")}
    # Outside `default`, the server takes no Event about an object without a namespace.
    if metadata.get("namespace") or home != "default":
        reference["namespace"] = namespace
    reason = cut(reason, 128)
    content = {
        "regarding": reference,
        "reason": reason,
        "note": cut(note, 1024),
        "type": "Warning" if warning else "Normal",
    }
    digest = hashlib.sha256(orjson.dumps(content)).hexdigest()[:16]
    stem = re.sub(r"[^a-z0-9]+", "-", str(metadata.get("name")).lower())[:200].strip("-") or "event"
    return {
        **content,
        "metadata": {"name": f"{stem}.{digest}", "namespace": namespace},
        "action": "Reconcile",
        "eventTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "reportingController": "longwatch",
        "reportingInstance": cut(socket.gethostname(), 128) or "longwatch",
    }
