"""The cordon controller in kopf: the same watches and API calls, with no state stored anywhere."""

import asyncio
import os
from datetime import UTC, datetime
from typing import Any

import kopf

from benchmarks import kopf_setup  # noqa: F401
from benchmarks.bare import STRATEGIC, Api, Json

_AUTOSCALERS = "/apis/eviction-autoscaler.azure.com/v1/namespaces/{}/evictionautoscalers"
_ENABLE = "eviction-autoscaler.azure.com/enable"

_cordoned: set[str] = set()
_known: dict[str, object] = {}


@kopf.on.startup()
async def start(settings: kopf.OperatorSettings, memo: Any, **_: Any) -> None:
    settings.watching.field_selectors["v1", "nodes"] = "spec.unschedulable=true"
    memo.api = Api(os.environ["KUBECONFIG"])


@kopf.on.event("v1", "nodes")
async def node_changed(type: str | None, body: kopf.Body, memo: Any, **_: Any) -> None:
    name = body["metadata"]["name"]
    if type == "DELETED":
        _cordoned.discard(name)
    elif name not in _cordoned:
        _cordoned.add(name)
        await _reconcile(memo.api, name)


@kopf.on.event("v1", "namespaces")
@kopf.on.event("policy", "v1", "poddisruptionbudgets")
@kopf.on.event("eviction-autoscaler.azure.com", "v1", "evictionautoscalers")
async def grounds_changed(type: str | None, body: kopf.Body, memo: Any, **_: Any) -> None:
    uid, relevant = body["metadata"]["uid"], (body.spec.get("selector"), body.meta.annotations.get(_ENABLE))
    before, _known[uid] = _known.get(uid), relevant
    if type and before != relevant:  # An object of the first list has no type.
        await asyncio.gather(*(_reconcile(memo.api, name) for name in _cordoned))


async def _reconcile(api: Api, node: str) -> None:
    if not (await api.get(f"/api/v1/nodes/{node}"))["spec"].get("unschedulable"):
        return
    listed = await api.get("/api/v1/pods", fieldSelector=f"spec.nodeName={node}", resourceVersion="0")
    namespaces = {pod["metadata"]["namespace"] for pod in listed["items"]}
    await asyncio.gather(*(_reconcile_in(api, namespace, listed["items"]) for namespace in namespaces))


async def _reconcile_in(api: Api, namespace: str, pods: list[Json]) -> None:
    autoscalers = await api.list_metadata(_AUTOSCALERS.format(namespace))
    uids = {item["metadata"]["name"]: item["metadata"]["uid"] for item in autoscalers["items"]}
    home = await api.get(f"/api/v1/namespaces/{namespace}", "PartialObjectMetadata")
    if home["metadata"].get("annotations", {}).get(_ENABLE) == "false":
        return
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    for budget in (await api.get(f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"))["items"]:
        name, selector = budget["metadata"]["name"], budget["spec"]["selector"]["matchLabels"].items()
        local = (pod for pod in pods if pod["metadata"]["namespace"] == namespace)
        matched = [pod for pod in local if selector <= pod["metadata"]["labels"].items()]
        if name in uids and matched:
            await asyncio.gather(*(_mark(api, pod, now) for pod in matched))
            last = {"podName": matched[-1]["metadata"]["name"], "evictionTime": now}
            patch = {"metadata": {"uid": uids[name]}, "spec": {"lastEviction": last}}
            await api.patch(f"{_AUTOSCALERS.format(namespace)}/{name}", patch)


async def _mark(api: Api, pod: Json, now: str) -> None:
    mark, metadata = {"type": "DisruptionTarget", "status": "True"}, pod["metadata"]
    if any(mark.items() <= condition.items() for condition in pod["status"]["conditions"]):
        return
    why = {"reason": "EvictionAttempt", "message": "eviction attempt anticipated by node cordon"}
    patch = {
        "metadata": {"uid": metadata["uid"], "resourceVersion": metadata["resourceVersion"]},
        "status": {"conditions": [{**mark, **why, "lastTransitionTime": now}]},
    }
    path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{metadata['name']}/status"
    await api.patch(path, patch, STRATEGIC)
