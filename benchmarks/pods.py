"""What it costs to watch every pod of a cluster."""

import asyncio
from dataclasses import dataclass, field

import orjson
from temporalio.service import RPCError, RPCStatusCode

from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.histories import all_events
from benchmarks.objects import GROUP, HOST, TEAM, add_nodes, add_pods, team
from benchmarks.processes import Process
from benchmarks.results import Figure, NotDone, require
from benchmarks.seeding import create, create_namespaces, path, remove_all
from longwatch.controllers.cloudmap.rules.objects import VIRTUAL_NODE
from longwatch.kube import POD

# Every namespace runs the same apps, and a VirtualNode selects the first of them.
_TEAMS, _APPS, _PODS_PER_NODE = 20, 10, 30


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    memory: list[float] = field(default_factory=list)


async def beside_kopf(bench: Bench) -> list[Figure]:
    count = bench.scaled(20_000, at_least=_TEAMS)
    await _add_virtual_nodes(bench)
    our_idle, their_idle = await _idle_memory(bench)
    await _grow(bench, range(count))
    ours, theirs, untuned = Samples(), Samples(), Samples()
    for _ in bench.rounds:
        await _sync_longwatch(bench, "Longwatch", "cloudmap", count, ours)
        await _sync_kopf(bench, "kopf", count, theirs)
    await _sync_kopf(bench, "untuned kopf", count, untuned, BENCHMARK_UNTUNED="1")
    size = len(orjson.dumps(await bench.api.get(path(POD, team(0), "pod-000000"))))
    bench.result.notes.append(f"A pod is {size / 1000:.1f} kB of JSON. Times run from the process's launch.")
    bench.result.notes.append(
        "kopf lists in pages of 500 and ends idle tasks early. Untuned, it does neither."
    )
    return [
        Figure(f"Watching {count:,} pods: until synced", "s", ours.seconds, 0.3, "kopf", theirs.seconds),
        Figure(f"Watching {count:,} pods: peak memory", "MiB", ours.memory, None, "kopf", theirs.memory),
        Figure(
            "The same: memory above the idle process",
            "MiB",
            [peak - our_idle for peak in ours.memory],
            0.5,
            "kopf",
            [peak - their_idle for peak in theirs.memory],
        ),
        Figure("The same: until synced", "s", ours.seconds, None, "untuned kopf", untuned.seconds),
        Figure("The same: peak memory", "MiB", ours.memory, None, "untuned kopf", untuned.memory),
    ]


async def at_the_limit(bench: Bench) -> list[Figure]:
    """With skyhook beside cloudmap, so that the nodes are watched too."""
    fifth = bench.scaled(1000) * _PODS_PER_NODE
    await _add_virtual_nodes(bench)
    small, large = Samples(), Samples()
    for pods, samples in ((range(fifth), small), (range(fifth, 5 * fifth), large)):
        await add_nodes(bench, range(pods.start // _PODS_PER_NODE, pods.stop // _PODS_PER_NODE))
        await _grow(bench, pods)
        for _ in bench.rounds:
            await _sync_longwatch(bench, f"{pods.stop:,} pods", "cloudmap,skyhook", pods.stop, samples)
    work = f"Watching {5 * fifth // _PODS_PER_NODE:,} nodes and {5 * fifth:,} pods"
    linear = [5 * seconds for seconds in small.seconds]
    return [
        Figure(f"{work}: until synced", "s", large.seconds, 1.25, "5 x the time for a fifth,", linear),
        Figure(f"{work}: peak memory", "MiB", large.memory),
        Figure("A fifth of that: peak memory", "MiB", small.memory),
    ]


async def _idle_memory(bench: Bench) -> list[float]:
    """The peak of Longwatch's watcher and of kopf, once each has seen a cluster with a single pod."""
    await _grow(bench, range(1))
    idle = [await bench.longwatch("watcher", "cloudmap", "idle"), bench.kopf("kopf_pods", BENCHMARK_PODS="1")]
    for process in idle:
        await process.ready()
    await bench.quiet()
    peaks = [machine.mebibytes(process.pid, peak=True) for process in idle]
    bench.stop_processes()
    await remove_all(bench, POD)
    return peaks


async def _sync_longwatch(bench: Bench, side: str, controllers: str, count: int, samples: Samples) -> None:
    instance = bench.unique("pods")
    async with bench.turn(side):
        watcher = await bench.longwatch("watcher", controllers, instance)
        samples.seconds.append(await watcher.ready())
    pod = await _deselect_last_pod(bench, count)
    await _signalled_about(bench, f"{instance}/cloudmap/{team(_TEAMS - 1)}/app", pod)
    await _finish(bench, watcher, pod, samples)


async def _sync_kopf(bench: Bench, side: str, count: int, samples: Samples, **env: str) -> None:
    async with bench.turn(side):
        kopf = bench.kopf("kopf_pods", BENCHMARK_PODS=str(count), **env)
        samples.seconds.append(await kopf.ready())
    require(kopf.logged("ready")[0]["keys"] == _TEAMS, "kopf did not map the pods to every VirtualNode")
    pod = await _deselect_last_pod(bench, count)
    woke = await kopf.until("the change to a pod", lambda: kopf.logged("woke"))
    require(woke[0]["keys"] == [f"{team(_TEAMS - 1)}/app"], f"kopf woke {woke[0]['keys']}")
    await _finish(bench, kopf, pod, samples)


async def _deselect_last_pod(bench: Bench, count: int) -> str:
    """Only a watcher that remembers the end of its list can tell which key this concerns."""
    pod = f"pod-{range(_TEAMS - 1, count, _TEAMS * _APPS)[-1]:06}"
    await _set_app(bench, pod, "none")
    return pod


async def _set_app(bench: Bench, pod: str, app: str) -> None:
    await bench.api.patch(path(POD, team(_TEAMS - 1), pod), {"metadata": {"labels": {"app": app}}})


async def _finish(bench: Bench, process: Process, pod: str, samples: Samples) -> None:
    samples.memory.append(machine.mebibytes(process.pid, peak=True))
    bench.stop_processes()
    await _set_app(bench, pod, "app-0000")


async def _signalled_about(bench: Bench, workflow_id: str, pod: str) -> None:
    for _ in range(300):
        try:
            if any(
                pod.encode() in e.SerializeToString() for e in await all_events(bench.temporal, workflow_id)
            ):
                return
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        await asyncio.sleep(0.2)
    raise NotDone(f"the watcher sent no signal about {pod}")


async def _grow(bench: Bench, pods: range) -> None:
    await add_pods(
        bench, pods, lambda n: {HOST: n // _PODS_PER_NODE, TEAM: n % _TEAMS, GROUP: n // _TEAMS % _APPS}
    )
    first = await bench.api.list_metadata(path(POD), limit="1")
    held = 1 + first["metadata"].get("remainingItemCount", 0)
    require(held == pods.stop, f"the cluster holds {held} pods, not {pods.stop}")


async def _add_virtual_nodes(bench: Bench) -> None:
    for namespace in map(team, range(_TEAMS)):
        spec = {
            "podSelector": {"matchLabels": {"app": "app-0000"}},
            "serviceDiscovery": {"awsCloudMap": {"namespaceName": "bench.local", "serviceName": namespace}},
        }
        await create_namespaces(bench, namespace)
        await create(bench, VIRTUAL_NODE, {"metadata": {"name": "app", "namespace": namespace}, "spec": spec})
