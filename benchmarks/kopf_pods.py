"""The cloudmap controller's watcher in kopf: remember what matters of each pod, and map changes to keys."""

import json
import os
from typing import Any

import kopf

from benchmarks import kopf_setup  # noqa: F401

# kopf does not tell when a first list is done, so it is told how many pods to expect.
_EXPECTED = int(os.environ["BENCHMARK_PODS"])

_pods: dict[str, tuple[dict[str, str], str | None, bool]] = {}
_woken: set[str] = set()


@kopf.on.startup()
async def start(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.watching.field_selectors["v1", "pods"] = "status.phase!=Succeeded,status.phase!=Failed"


@kopf.index("appmesh.k8s.aws", "v1beta2", "virtualnodes")
async def selectors(namespace: str | None, name: str | None, spec: kopf.Spec, **_: Any) -> Any:
    labels = dict(spec["podSelector"]["matchLabels"])
    return {(namespace, min(labels.items())): (f"{namespace}/{name}", labels)}


@kopf.on.event("v1", "pods")
async def pod_changed(event: Any, **indexes: Any) -> None:
    metadata, status = event["object"]["metadata"], event["object"]["status"]
    ready = any(c["type"] == "ContainersReady" and c["status"] == "True" for c in status["conditions"])
    old = _pods.pop(metadata["uid"], None)
    new = None if event["type"] == "DELETED" else (metadata["labels"], status.get("podIP"), ready)
    if new:
        _pods[metadata["uid"]] = new
    if old == new:
        return
    keys = {
        key
        for labels, _, _ in filter(None, (old, new))
        for label in labels.items()
        for key, selector in indexes["selectors"].get((metadata["namespace"], label), ())
        if selector.items() <= labels.items()
    }
    _woken.update(keys)
    if event["type"]:
        print(json.dumps({"event": "woke", "keys": sorted(keys)}), flush=True)
    elif len(_pods) == _EXPECTED:
        print(json.dumps({"event": "ready", "keys": len(_woken)}), flush=True)
