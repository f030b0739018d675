"""The cordon controller beside the same controller in kopf."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from statistics import median

from benchmarks.bare import Json, each
from benchmarks.bench import Bench
from benchmarks.objects import GROUP, HOST, TEAM, add_nodes, add_pods, node_name, team
from benchmarks.observing import watching
from benchmarks.results import Figure, require
from benchmarks.seeding import create, create_namespaces, path, remove_all
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.kube import NODE, POD, POD_DISRUPTION_BUDGET, find_condition

_PODS_PER_NODE, _TEAMS, _WARM_UP = 5, 10, 3

# Cordons these nodes, and returns the seconds until all their pods are marked.
Cordon = Callable[[Sequence[int]], Awaitable[float]]


async def one_node(bench: Bench) -> list[Figure]:
    count = bench.scaled(20, at_least=3)

    async def one_by_one(cordon: Cordon) -> float:
        seconds = []
        for node in range(count):
            seconds.append(await cordon([node]))
            await asyncio.sleep(0.1)  # The pass goes on after its pods are marked.
        return 1000 * median(seconds)

    return await _in_turns(
        bench,
        count,
        one_by_one,
        f"Cordon until its 5 pods are marked, median of {count}",
        "ms",
        {"kopf": 1.4},
    )


async def many_nodes(bench: Bench) -> list[Figure]:
    count = bench.scaled(200)
    work = f"{count} nodes cordoned at once, {count * _PODS_PER_NODE:,} pods"
    return await _in_turns(bench, count, lambda cordon: cordon(range(count)), work, "s", {"bare": 1.1})


async def _in_turns(
    bench: Bench,
    count: int,
    measure: Callable[[Cordon], Awaitable[float]],
    work: str,
    unit: str,
    targets: dict[str, float],
) -> list[Figure]:
    await bench.once(add_teams)
    samples: dict[str, list[float]] = {"Longwatch": [], "kopf": [], "bare": []}
    for _ in bench.rounds:
        for side in samples:
            samples[side].append(await _turn(bench, side, count, measure))
    return [
        Figure(work, unit, samples["Longwatch"], targets.get("kopf"), "kopf", samples["kopf"]),
        Figure(
            "The same",
            unit,
            samples["Longwatch"],
            targets.get("bare"),
            "a bare Temporal program",
            samples["bare"],
        ),
    ]


async def _turn(bench: Bench, side: str, count: int, measure: Callable[[Cordon], Awaitable[float]]) -> float:
    nodes, instance = range(count + _WARM_UP), bench.unique("cordon")
    async with cordoning(bench, len(nodes)) as cordon:
        if side == "kopf":
            bench.kopf("kopf_cordon")
        elif side == "bare":
            await bench.bare("cordon", instance).ready()
        else:
            await (await bench.longwatch("run", "cordon", instance)).ready()
        before = await bench.writes_to(EVICTION_AUTOSCALER)
        for node in nodes[count:]:
            await cordon([node])
        async with bench.turn(side):
            figure = await measure(cordon)
    await bench.quiet()
    told = await bench.writes_to(EVICTION_AUTOSCALER) - before
    require(told >= len(nodes), f"{side} wrote lastEviction {told} times for {len(nodes)} nodes")
    bench.stop_processes()
    if side == "Longwatch":
        await bench.terminate(f"{instance}/cordon/{node_name(node)}" for node in nodes)
    return figure


@asynccontextmanager
async def cordoning(bench: Bench, count: int) -> AsyncIterator[Cordon]:
    """Replace all nodes with `count` new ones, each with its pods."""
    await remove_all(bench, NODE, POD)
    await add_nodes(bench, range(count))
    pods = await add_pods(
        bench, range(count * _PODS_PER_NODE), lambda n: {HOST: n % count, TEAM: n % count % _TEAMS, GROUP: 0}
    )
    async with watching(bench.api, path(POD), _is_marked) as marked:

        async def cordon(numbers: Sequence[int]) -> float:
            started, patch = time.perf_counter(), {"spec": {"unschedulable": True}}
            await each(numbers, lambda n: bench.api.patch(path(NODE, None, node_name(n)), patch))
            return await marked.last_of([pod for n in numbers for pod in pods[n::count]]) - started

        yield cordon


def _is_marked(pod: Json) -> bool:
    found = find_condition(pod["status"].get("conditions"), "DisruptionTarget")
    return bool(found and found["status"] == "True")


async def add_teams(bench: Bench) -> None:
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "app-0000"}}}
    autoscaler = {"targetKind": "deployment", "targetName": "app"}
    for namespace in map(team, range(_TEAMS)):
        await create_namespaces(bench, namespace)
        for kind, spec in ((POD_DISRUPTION_BUDGET, budget), (EVICTION_AUTOSCALER, autoscaler)):
            await create(bench, kind, {"metadata": {"name": "app", "namespace": namespace}, "spec": spec})
