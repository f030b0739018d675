"""Builds Kubernetes Events. Each is named by a hash of its content, so any process can count a repeat."""

import hashlib
import re
import socket
from datetime import UTC, datetime

import orjson

from longwatch.kube.conditions import cut
from longwatch.kube.kinds import Json


def new_event(regarding: Json, reason: str, note: str, warning: bool, home: str) -> Json:
    metadata = regarding.get("metadata") or {}
    namespace = metadata.get("namespace") or home
    reference = {key: regarding.get(key) for key in ("apiVersion", "kind")}
    reference |= {key: metadata.get(key) for key in ("name", "uid")}
    # The server accepts an Event about a cluster-scoped object only in `default`.
    # In any other namespace, the reference must name that namespace.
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
