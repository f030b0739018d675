"""The built-ins that have a key for each workload, among 10 keys and among 5,000."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.bare import Json
from benchmarks.bench import Bench
from benchmarks.commands import timed
from benchmarks.objects import GROUP, HOST, TEAM, add_nodes, add_pods, condition, node_name, team
from benchmarks.observing import watching
from benchmarks.processes import Process
from benchmarks.results import Figure, require
from benchmarks.seeding import copy, create, path
from longwatch.controllers.cloudmap.rules.objects import SERVICE_ARN, VIRTUAL_NODE
from longwatch.controllers.eviction import ENABLE, EVICTION_AUTOSCALER
from longwatch.controllers.intent.rules.observations import KPI_PROFILE
from longwatch.controllers.intent.rules.records import INTENT
from longwatch.kube import DEPLOYMENT, NAMESPACE, NODE, POD_DISRUPTION_BUDGET, Kind, annotations_of
from longwatch.local.playground import CLOUD_MAP_NAMESPACE, call_cloud_map

_FEW, _APPS_PER_TEAM, _CHANGES = 10, 100, 5
_APP = f"app-{GROUP}"
_SELECTOR = {"matchLabels": {"app": _APP}}


@dataclass(frozen=True)
class _BuiltIn:
    """`objects` are the templates of a workload. `change` returns once the controller has acted on it."""

    name: str
    objects: dict[Kind, Json]
    what: str
    change: Callable[[Bench, Process, int], Awaitable[None]]
    env: dict[str, str]


async def _compare(built_in: _BuiltIn, bench: Bench) -> list[Figure]:
    many = bench.scaled(5000, at_least=2 * _FEW)
    for number in range(_place(many)[0] + 1):
        await create(bench, NAMESPACE, {"metadata": {"name": team(number), "annotations": {ENABLE: "true"}}})
    few = await _measure(built_in, bench, range(_FEW))
    return [
        Figure(large.work, large.unit, large.samples, large.at_most, f"{_FEW} keys", small.samples)
        for small, large in zip(few, await _measure(built_in, bench, range(_FEW, many)), strict=True)
    ]


async def _measure(built_in: _BuiltIn, bench: Bench, added: range) -> list[Figure]:
    """The changes come while the keys have their first passes."""
    await add_nodes(bench, added)
    await add_pods(bench, added, lambda n: {HOST: n, **_blanks(n)})
    for kind, template in built_in.objects.items():
        metadata = {"name": _APP, "namespace": f"team-{TEAM}"}
        await copy(bench, kind, {"metadata": metadata, **template}, added, _blanks)
    instance, seconds = bench.unique(built_in.name), []
    process = await bench.longwatch("run", built_in.name, instance, **built_in.env)
    ready = await process.ready()
    await process.passes_after(min(added.stop, 100) - 1)
    for number in added[-_CHANGES:]:
        began = time.perf_counter()
        await built_in.change(bench, process, number)
        seconds.append(time.perf_counter() - began)
    failed = [entry for entry in process.passes if entry["outcome"] == "failed"]
    # Cloud Map's rate limits are below the pace of first passes, so some are retried later.
    errors = [entry["message"] for entry in failed if "too many calls waiting" not in entry["message"]]
    require(not errors, f"{len(errors)} passes failed, such as {errors[:1]}")
    if failed:
        bench.result.notes.append(f"{len(failed)} of {len(process.passes)} passes met a rate limit.")
    bench.stop_processes()
    among, env = f"among {added.stop:,} keys", bench.stack.env() | built_in.env
    return [
        Figure(f"`{built_in.name}` {among}: from launch until ready", "s", [ready]),
        Figure(f"The same: {built_in.what}", "s", seconds),
        await timed(f"plan {built_in.name} {'/'.join(_key(0))}", among, env, None, turns=3),
    ]


def _place(number: int) -> tuple[int, int]:
    return divmod(number, _APPS_PER_TEAM)


def _blanks(number: int) -> dict[str, int]:
    return dict(zip((TEAM, GROUP), _place(number), strict=True))


def _key(number: int) -> tuple[str, str]:
    namespace, app = _place(number)
    return team(namespace), f"app-{app:04}"


async def _cordon(bench: Bench, _: Process, number: int) -> None:
    namespace, name = _key(number)
    async with watching(
        bench.api, path(DEPLOYMENT, namespace), lambda d: d["spec"]["replicas"] > 1
    ) as raised:
        await bench.api.patch(path(NODE, None, node_name(number)), {"spec": {"unschedulable": True}})
        await raised.last_of([f"{namespace}/{name}"])


async def _edit_intent(bench: Bench, process: Process, number: int) -> None:
    await bench.api.patch(path(INTENT, *_key(number)), {"spec": {"priority": 0.9}})
    await process.until(
        "a pass for the edit",
        lambda: any(
            entry["key"] == "/".join(_key(number)) and any(c.startswith("event") for c in entry["causes"])
            for entry in process.passes
        ),
    )


async def _ask_for_a_service(bench: Bench, _: Process, number: int) -> None:
    namespace, name = _key(number)
    spec = _virtual_node(f"new-{number}") | {"podSelector": {"matchLabels": {"app": f"new-{name}"}}}
    async with watching(
        bench.api, path(VIRTUAL_NODE), lambda node: SERVICE_ARN in annotations_of(node)
    ) as served:
        metadata = {"name": f"new-{number}", "namespace": namespace}
        await create(bench, VIRTUAL_NODE, {"metadata": metadata, "spec": spec})
        await served.last_of([f"{namespace}/new-{number}"])


def _virtual_node(service: str) -> Json:
    discovery = {"awsCloudMap": {"namespaceName": CLOUD_MAP_NAMESPACE, "serviceName": service}}
    listeners = [{"portMapping": {"port": 8080, "protocol": "http"}}]
    return {"podSelector": _SELECTOR, "listeners": listeners, "serviceDiscovery": discovery}


_DEPLOYMENT = {
    "spec": {
        "replicas": 1,
        "selector": _SELECTOR,
        "template": {
            "metadata": {"labels": {"app": _APP}},
            "spec": {"containers": [{"name": "server", "image": "example.com/shop/server:1.42.0"}]},
        },
    },
    "status": {"observedGeneration": 1}
    | dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), 1),
}
_BUDGET = {
    "spec": {"minAvailable": 1, "selector": _SELECTOR},
    "status": {
        **dict.fromkeys(("observedGeneration", "currentHealthy", "desiredHealthy", "expectedPods"), 1),
        "disruptionsAllowed": 0,
        "conditions": [condition("DisruptionAllowed", "False", "InsufficientPods")],
    },
}
_AUTOSCALER = {"spec": {"targetKind": "deployment", "targetName": _APP}}
_OBJECTIVE = {"name": "fast", "measuredBy": _APP, "value": 40}
_PROFILE = {"spec": {"type": "latency", "query": "up"}}
_INTENT = {"spec": {"targetRef": {"kind": "Deployment", "name": _APP}, "objectives": [_OBJECTIVE]}}

surge = partial(
    _compare,
    _BuiltIn(
        "surge",
        {DEPLOYMENT: _DEPLOYMENT, POD_DISRUPTION_BUDGET: _BUDGET, EVICTION_AUTOSCALER: _AUTOSCALER},
        "a cordon, until a replica is added",
        _cordon,
        {},
    ),
)
intent = partial(
    _compare,
    _BuiltIn(
        "intent",
        {DEPLOYMENT: _DEPLOYMENT, KPI_PROFILE: _PROFILE, INTENT: _INTENT},
        "an edit, until its pass has ended",
        _edit_intent,
        {"LONGWATCH_INTENT_OBSERVE": "true"},
    ),
)


async def cloudmap(bench: Bench) -> list[Figure]:
    call_cloud_map(bench.stack, "CreateHttpNamespace", {"Name": CLOUD_MAP_NAMESPACE})
    objects = {VIRTUAL_NODE: {"spec": _virtual_node(f"team-{TEAM}-{_APP}")}}
    what = "a new VirtualNode, until it has its service"
    return await _compare(_BuiltIn("cloudmap", objects, what, _ask_for_a_service, {}), bench)
