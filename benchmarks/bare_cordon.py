"""The API calls of the cordon controller, for the programs that Longwatch is compared with."""

import asyncio
from datetime import UTC, datetime
from typing import NamedTuple

from benchmarks.bare import STRATEGIC, Api, Json

ENABLE = "eviction-autoscaler.azure.com/enable"
_AUTOSCALERS = "/apis/eviction-autoscaler.azure.com/v1/namespaces/{}/evictionautoscalers"


class Match(NamedTuple):
    """An EvictionAutoScaler's metadata, and the pods that it covers."""

    autoscaler: Json
    pods: list[Json]


async def read(api: Api, name: str) -> list[Match]:
    """Two rounds of concurrent reads, as in Longwatch."""
    node, listed = await asyncio.gather(
        api.get(f"/api/v1/nodes/{name}"),
        api.get("/api/v1/pods", fieldSelector=f"spec.nodeName={name}", resourceVersion="0"),
    )
    pods = listed["items"] if node["spec"].get("unschedulable") else []
    namespaces = {pod["metadata"]["namespace"] for pod in pods}
    found = await asyncio.gather(*(_read_in(api, namespace, pods) for namespace in namespaces))
    return [match for matches in found for match in matches]


async def write(api: Api, matches: list[Match]) -> None:
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    for autoscaler, pods in matches:
        await asyncio.gather(*(_mark(api, pod, now) for pod in pods))
        last = {"podName": pods[-1]["metadata"]["name"], "evictionTime": now}
        patch = {"metadata": {"uid": autoscaler["uid"]}, "spec": {"lastEviction": last}}
        await api.patch(f"{_AUTOSCALERS.format(autoscaler['namespace'])}/{autoscaler['name']}", patch)


async def _read_in(api: Api, namespace: str, pods: list[Json]) -> list[Match]:
    listed, home, budgets = await asyncio.gather(
        api.list_metadata(_AUTOSCALERS.format(namespace)),
        api.get(f"/api/v1/namespaces/{namespace}", "PartialObjectMetadata"),
        api.get(f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"),
    )
    if home["metadata"].get("annotations", {}).get(ENABLE) == "false":
        return []
    autoscalers, matches = {item["metadata"]["name"]: item["metadata"] for item in listed["items"]}, []
    for budget in budgets["items"]:
        name, selector = budget["metadata"]["name"], budget["spec"]["selector"]["matchLabels"].items()
        local = (pod for pod in pods if pod["metadata"]["namespace"] == namespace)
        matched = [pod for pod in local if selector <= pod["metadata"]["labels"].items()]
        if name in autoscalers and matched:
            matches.append(Match(autoscalers[name], matched))
    return matches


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
