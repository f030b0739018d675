"""Operations: how soon a wait ends, what its length costs, and what many waits cost everything else."""

import asyncio
import time
from statistics import median

from benchmarks import machine
from benchmarks.bench import Bench
from benchmarks.commands import timed, timed_in_turn
from benchmarks.cordon import add_teams, cordoning
from benchmarks.histories import all_events, cost_of
from benchmarks.observing import watching
from benchmarks.processes import Process
from benchmarks.results import Figure
from benchmarks.seeding import create, create_namespaces, path
from benchmarks.waiter import WANTS
from longwatch.kube import CONFIG_MAP

_CONTROLLER = "benchmarks.waiter:controller"


async def reaction(bench: Bench) -> list[Figure]:
    count, instance = bench.scaled(20, at_least=3), bench.unique("wait")
    await _want(bench, await _start(bench, instance), instance, count, count)
    await asyncio.sleep(2)  # Each wait has looked again, now that its watch is open.
    seconds = []
    async with bench.turn():
        for number in range(count):
            seconds.append(await _open_gate(bench, instance, number))
    return [Figure(f"An awaited change, until the next step has written, of {count}", "s", seconds, 1)]


async def long_wait(bench: Bench) -> list[Figure]:
    instance, lengths = bench.unique("wait"), (10, bench.scaled(600, at_least=10))
    await _want(bench, await _start(bench, instance), instance, 2, 2)
    events, waited = [], 0
    for number, length in enumerate(lengths):
        await asyncio.sleep(length - waited)
        waited = length
        await _open_gate(bench, instance, number)
        workflow_id = f"{instance}~Wait/all-{number}"
        await bench.temporal.get_workflow_handle(workflow_id).result()
        events.append(await all_events(bench.temporal, workflow_id))
    bench.result.costs["An operation of one wait and one step"] = cost_of(events[1])
    key_events = await all_events(bench.temporal, f"{instance}/waiter/{instance}/all")
    bench.result.costs[f"Its key, over {lengths[1]} s"] = cost_of(key_events)
    work = f"History events of an operation that waits {lengths[1]} s"
    return [Figure(work, "", [len(events[1])], 1, "one that waits 10 s", [len(events[0])])]


async def many_waits(bench: Bench) -> list[Figure]:
    items, limit = bench.scaled(5000, at_least=10), bench.scaled(500, at_least=5)
    instance = bench.unique("wait")
    cordons = bench.scaled(20, at_least=3)
    await bench.once(add_teams)
    process = await _start(bench, instance, f"cordon,{_CONTROLLER}")
    async with cordoning(bench, 2 * cordons + 1) as cordon:

        async def median_of(nodes: range) -> float:
            seconds = []
            for node in nodes:
                seconds.append(await cordon([node]))
                await asyncio.sleep(0.3)
            return 1000 * median(seconds)

        await cordon([2 * cordons])
        usual = await median_of(range(cordons))
        await _want(bench, process, instance, items, limit)
        await asyncio.sleep(30)  # By now the waits send their heartbeats at the lasting rate.
        loaded = await median_of(range(cordons, 2 * cordons))
    for number in range(bench.scaled(20, at_least=3)):
        await _open_gate(bench, instance, number)
    query = f"WorkflowId = '{instance}/waiter/{instance}/all'"
    runs = [run async for run in bench.temporal.list_workflows(query) if run.close_time]
    what = f"{items:,} items with {limit} waiting"
    env, one = bench.stack.env() | {"LONGWATCH_INSTANCE": instance}, f"Wait all-{limit - 1}"
    steering = {f"{verb} {one}": 3.0 for verb in ("operations", "suspend", "resume", "abort", "retry")}
    return [
        Figure(f"A cordon beside {what}, median of {cordons}", "ms", [loaded], 2, "alone", [usual]),
        await timed("operations", f"with {what}", env),
        *await timed_in_turn({**steering, "suspend --all": None, "resume --all": 3}, f"with {what}", env),
        Figure(f"Peak memory with {what}", "MiB", [machine.mebibytes(process.pid, peak=True)], 500),
        Figure(
            "The longest run of their key", "events", [max((r.history_length for r in runs), default=0)], 2000
        ),
    ]


async def _start(bench: Bench, instance: str, controllers: str = _CONTROLLER) -> Process:
    await create_namespaces(bench, instance)
    process = await bench.longwatch("run", controllers, instance)
    await process.ready()
    return process


async def _want(bench: Bench, process: Process, namespace: str, items: int, limit: int) -> None:
    metadata = {"name": "all", "namespace": namespace, "labels": {WANTS: ""}}
    await create(
        bench, CONFIG_MAP, {"metadata": metadata, "data": {"items": str(items), "limit": str(limit)}}
    )
    await process.until(f"{limit} starts", lambda: len(process.logged("operation started")) >= limit)


async def _open_gate(bench: Bench, namespace: str, number: int) -> float:
    """The seconds from the change that an operation waits for until its next step has written."""
    async with watching(bench.api, path(CONFIG_MAP, namespace)) as seen:
        started = time.perf_counter()
        await create(bench, CONFIG_MAP, {"metadata": {"name": f"gate-all-{number}", "namespace": namespace}})
        return await seen.last_of([f"{namespace}/passed-all-{number}"]) - started
