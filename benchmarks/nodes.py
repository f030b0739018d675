"""Thousands of nodes under the skyhook controller, whose one key takes every wake-up."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from temporalio.api.enums.v1 import EventType

from benchmarks.bare import STRATEGIC, each
from benchmarks.bench import Bench
from benchmarks.histories import all_events, most_in_a_second, times_of
from benchmarks.objects import GROUP, add_nodes
from benchmarks.observing import watching
from benchmarks.processes import Process
from benchmarks.results import Figure, require
from benchmarks.seeding import create, path
from longwatch.controllers.skyhook import skyhook
from longwatch.controllers.skyhook.rules import SELECTED, SKYHOOK, label_for
from longwatch.kube import NODE, timestamp

_SKYHOOKS = 50
_IDLE_SECONDS = 10
# These come at a fixed rate, whatever happens in the cluster. Temporal Cloud bills none of them.
_WAITING_FOR_WORK = ("Poll", "RecordWorkerHeartbeat", "DescribeWorkflow", "ListWorkflow", "CountWorkflow")


@dataclass(frozen=True)
class Running:
    process: Process
    workflow_id: str
    nodes: list[str]


async def settled_pass(bench: Bench) -> list[Figure]:
    """From the debounce timer's firing until Temporal has recorded the pass's end."""
    running = await _start(bench)
    process, count = running.process, len(running.nodes)
    ours, bare = [], []
    for _ in range(2 * len(bench.rounds) + 1):
        async with bench.turn():
            passes = len(process.passes)
            await bench.temporal.get_workflow_handle(running.workflow_id).signal("reconcile")
            (last,) = await process.passes_after(passes)
        said = last.get("message"), last["writes"]
        require(said == (f"nodes: {count}, Skyhooks: {_SKYHOOKS}", 0), f"the pass was not settled: {last}")
        async with bench.turn("bare list") as started:
            listed = await bench.api.list_metadata(path(NODE))
            bare.append(1000 * (time.perf_counter() - started))
        require(len(listed["items"]) == count, "the bare list is short")
        del listed
        events = await all_events(bench.temporal, running.workflow_id)
        began = times_of(events, EventType.EVENT_TYPE_TIMER_FIRED)[-1]
        ours.append(1000 * (times_of(events, EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED)[-1] - began))
    await _stop(bench, running)
    work = f"A skyhook pass over {count:,} nodes and {_SKYHOOKS} Skyhooks, settled"
    return [Figure(work, "ms", ours, 2, "the bare metadata list", bare)]


async def heartbeats(bench: Bench) -> list[Figure]:
    running, count, now = await _start(bench, "skyhook,cordon"), bench.scaled(10_000), datetime.now(UTC)

    async def beat(number: int) -> None:
        ready = {"type": "Ready", "lastHeartbeatTime": timestamp(now + timedelta(seconds=number))}
        node = path(NODE, None, running.nodes[number % len(running.nodes)], "status")
        await bench.api.patch(node, {"status": {"conditions": [ready]}}, STRATEGIC)

    at_first = await bench.temporal_calls()
    async with bench.turn("idle"):
        await asyncio.sleep(_IDLE_SECONDS)
    after_idling = await bench.temporal_calls()
    async with bench.turn("heartbeats"):
        await each(range(count), beat)
        await bench.quiet()
    after_beats = await bench.temporal_calls()
    await _move_to_next_pool(bench, running.nodes[0])
    require(_work(await bench.temporal_calls() - after_beats), "Temporal's metrics missed a real change")
    await _stop(bench, running)
    calls = ", ".join(f"{times} {name}" for name, times in sorted((after_beats - at_first).items()))
    bench.result.notes.append(
        f"Polls and periodic checks do not count. All calls to the namespace: {calls or 'none'}."
    )
    return [
        Figure(f"{count:,} heartbeats: Temporal calls", "", [_work(after_beats - after_idling)], 0),
        Figure(
            f"{_IDLE_SECONDS} s of an idle cluster: Temporal calls", "", [_work(after_idling - at_first)], 0
        ),
    ]


async def update_storm(bench: Bench) -> list[Figure]:
    """Each update relabels a selected node. The last also changes what selects it, which must be acted on."""
    running, count = await _start(bench), bench.scaled(10_000, at_least=2)

    async def relabel(number: int) -> None:
        node = path(NODE, None, running.nodes[number % len(running.nodes)])
        await bench.api.patch(node, {"metadata": {"labels": {"revision": str(number)}}})

    passes, events = len(running.process.passes), len(await all_events(bench.temporal, running.workflow_id))
    async with bench.turn() as started:
        await each(range(count - 1), relabel)
        seconds = time.perf_counter() - started
        await _move_to_next_pool(bench, running.nodes[0])
    await bench.settled(running.process)
    history = (await all_events(bench.temporal, running.workflow_id))[events:]
    signals = times_of(history, EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED)
    require(len(signals) > 1, "the updates woke nothing")
    await _stop(bench, running)
    work = f"{count:,} relevant node updates in {seconds:.1f} s"
    allowed = int(seconds / skyhook.window.total_seconds()) + 2
    return [
        Figure(f"{work}: passes", "", [len(running.process.passes) - passes], allowed),
        Figure(f"{work}: signals in the busiest second", "", [most_in_a_second(signals)], 2),
    ]


def _work(calls: Counter[str]) -> int:
    return sum(times for name, times in calls.items() if not name.startswith(_WAITING_FOR_WORK))


async def _move_to_next_pool(bench: Bench, node: str) -> None:
    present = int((await bench.api.get(path(NODE, None, node)))["metadata"]["labels"]["pool"])
    pool = f"{(present + 1) % _SKYHOOKS:04}"
    async with watching(bench.api, path(NODE), labelSelector=label_for(f"pool-{pool}")) as labelled:
        await bench.api.patch(path(NODE, None, node), {"metadata": {"labels": {"pool": pool}}})
        await labelled.last_of([node])


async def _start(bench: Bench, controllers: str = "skyhook") -> Running:
    nodes, instance = await bench.once(_add_settled_nodes), bench.unique("nodes")
    process = await bench.longwatch("run", controllers, instance)
    await process.passes_after(0)
    await bench.settled(process)
    return Running(process, f"{instance}/skyhook/all", nodes)


async def _stop(bench: Bench, running: Running) -> None:
    bench.stop_processes()
    await bench.terminate([running.workflow_id])


async def _add_settled_nodes(bench: Bench) -> list[str]:
    for pool in (f"{number:04}" for number in range(_SKYHOOKS)):
        spec = {"nodeSelectors": {"matchLabels": {"pool": pool, "kubernetes.io/os": "linux"}}}
        await create(bench, SKYHOOK, {"metadata": {"name": f"pool-{pool}"}, "spec": spec})
    labels = {"pool": GROUP, label_for(f"pool-{GROUP}"): SELECTED}
    return await add_nodes(bench, range(bench.scaled(5000)), _SKYHOOKS, **labels)
