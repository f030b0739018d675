"""The cordon controller in kopf: the same watches and API calls, with no state stored anywhere."""

import asyncio
import os
from typing import Any

import kopf

from benchmarks import kopf_setup  # noqa: F401
from benchmarks.bare import Api
from benchmarks.bare_cordon import ENABLE, read, write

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
    uid, relevant = body["metadata"]["uid"], (body.spec.get("selector"), body.meta.annotations.get(ENABLE))
    before, _known[uid] = _known.get(uid), relevant
    if type and before != relevant:  # An object of the first list has no type.
        await asyncio.gather(*(_reconcile(memo.api, name) for name in _cordoned))


async def _reconcile(api: Api, node: str) -> None:
    await write(api, await read(api, node))
