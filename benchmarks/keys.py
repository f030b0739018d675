"""Many keys of the mirror controller: a replica's death, a restart, and what a worker needs for them."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from benchmarks import machine
from benchmarks.bare import each
from benchmarks.bench import Bench
from benchmarks.commands import timed, timed_in_turn
from benchmarks.mirror import HANG, HANGS, SLOW
from benchmarks.objects import SERIAL
from benchmarks.observing import PATIENCE, Sightings, watching
from benchmarks.processes import Process
from benchmarks.results import Figure, require
from benchmarks.seeding import copy, create, path, remove_all
from longwatch.kube import CONFIG_MAP

MIRROR = "benchmarks.mirror:controller"

_INSTANCE = "keys"
# Following a whole sweep takes minutes.
_SWEPT_BY_DEFAULT = 750


@dataclass(frozen=True)
class Settled:
    keys: list[str]
    figures: list[Figure]


async def add_key(bench: Bench, name: str) -> str:
    metadata = {"name": name, "namespace": "default", "labels": {"mirror": ""}}
    await create(bench, CONFIG_MAP, {"metadata": metadata, "data": {"wanted": "first"}})
    return f"default/{name}"


async def edit(bench: Bench, key: str, **data: str) -> None:
    await bench.api.patch(path(CONFIG_MAP, *key.split("/")), {"data": data})


def mirrored(bench: Bench) -> AbstractAsyncContextManager[Sightings]:
    return watching(
        bench.api, path(CONFIG_MAP, "default"), lambda c: c["data"].get("seen") == c["data"]["wanted"]
    )


async def failover(bench: Bench) -> list[Figure]:
    cached, local, ordinary = zip(*[await _kill_one_of_two(bench) for _ in bench.rounds], strict=True)
    work = "One of two replicas killed"
    return [
        Figure(f"{work}: the next change of a key that it had cached", "s", cached, 3),
        Figure(f"{work}: a pass that it was running, in a local activity", "s", local, 15),
        Figure(f"{work}: a pass that it was running, in an ordinary activity", "s", ordinary, 15),
    ]


async def sizing(bench: Bench) -> list[Figure]:
    return (await bench.once(_settle_keys)).figures


async def commands(bench: Bench) -> list[Figure]:
    keys, env = (await bench.once(_settle_keys)).keys, bench.stack.env()
    await (await bench.longwatch("worker", MIRROR, _INSTANCE)).ready()
    beside, env = f"among {len(keys):,} keys", env | {"LONGWATCH_INSTANCE": _INSTANCE}
    key = f"mirror {keys[0]}"
    reading = "get", f"describe {key}", f"reconcile {key}", f"plan {MIRROR} {keys[0]}"
    # `suspend --all` waits 5 s, until every worker knows.
    steering = {f"suspend {key}": 3, f"resume {key}": 3, "suspend --all": None, "resume --all": 3}
    return [
        await timed("--help", "", env, 0.3),
        await timed("rbac --controllers=all,rollout", "", env),
        await timed("crd longwatch.controllers.intent.rules.records:Intent", "", env),
        *[await timed(each, beside, env) for each in reading],
        *await timed_in_turn(steering, beside, env),
        await timed(f"replay --controllers={MIRROR}", beside, env, None, turns=1),
    ]


async def restart(bench: Bench) -> list[Figure]:
    """Each turn edits another key while nothing runs."""
    keys, seconds = (await bench.once(_settle_keys)).keys, []
    for number in bench.rounds:
        key = sorted(keys)[-1 - number]
        async with mirrored(bench) as written, bench.turn():
            await edit(bench, key, wanted=f"while it was away {number}")
            process = await bench.longwatch("run", MIRROR, _INSTANCE)
            seconds.append(await written.last_of([key]) - process.started)
        _require_no_failure(process)
        process.stop(kill=False)
    return [Figure(f"Among {len(keys):,} settled keys: a change made while no watcher ran", "s", seconds, 5)]


async def sweep(bench: Bench) -> list[Figure]:
    keys = (await bench.once(_settle_keys)).keys
    followed = len(keys) if bench.options.whole_sweep else min(len(keys), _SWEPT_BY_DEFAULT)
    # Many, since the wait comes and goes with the queue.
    edits = max(followed // 50, len(bench.rounds))
    before, seconds, edited = await bench.writes_to(CONFIG_MAP), [], set[str]()
    async with mirrored(bench) as written, bench.turn():
        process = await bench.longwatch("run", MIRROR, _INSTANCE)
        for number in range(edits):
            await process.passes_after(number * followed // (2 * edits))
            waiting = set(keys) - _visited(process) - edited
            require(waiting, "the sweep ended before the edit; raise --scale")
            key, started = max(waiting), time.perf_counter()
            edited.add(key)
            await edit(bench, key, wanted="during the sweep")
            seconds.append(await written.last_of([key]) - started)
        await process.passes_after(followed - 1, PATIENCE + followed)
        await process.until("the whole sweep", lambda: len(_visited(process)) >= followed)
    _require_no_failure(process)
    # Each edit is two writes: ours and the controller's.
    extra = await bench.writes_to(CONFIG_MAP) - before - 2 * len(edited)
    require(extra >= 0, "the API server's metrics missed a write")
    work = f"A sweep of {len(keys):,} settled keys"
    return [
        Figure(f"{work}: each of {edits} edits meanwhile", "s", seconds, 2),
        Figure(f"{work}: other writes while {followed:,} keys are swept", "", [extra], 0),
    ]


async def _kill_one_of_two(bench: Bench) -> list[float]:
    await remove_all(bench, CONFIG_MAP)
    instance = bench.unique("failover")
    victim = await bench.longwatch("run", MIRROR, instance, **{HANGS: "1"})
    await victim.ready()
    async with mirrored(bench) as written:
        keys = cached, local, ordinary = [await add_key(bench, f"key-{number}") for number in range(3)]
        await written.last_of(keys)
    # Before there is a second replica, which might get the activity.
    await edit(bench, ordinary, wanted=SLOW + HANG)
    await victim.until("a step that hangs", lambda: victim.logged("hanging"))
    survivor = await bench.longwatch("run", MIRROR, instance)
    await survivor.ready()
    await bench.settled(victim)
    async with mirrored(bench) as written, bench.turn():
        require(not survivor.passes, "a key moved to the other replica too early")
        await edit(bench, local, wanted=HANG)
        await victim.until("a second step that hangs", lambda: len(victim.logged("hanging")) > 1)
        killed = time.perf_counter()
        victim.stop()
        await edit(bench, cached, wanted="after the kill")
        seconds = [await written.last_of([key]) - killed for key in keys]
    require(min(seconds) > 0, "a write came before the kill")
    bench.stop_processes()
    return seconds


async def _settle_keys(bench: Bench) -> Settled:
    """Give every key its workflow, which shows on the way what a worker needs and can do."""
    count = bench.scaled(5000, at_least=50)
    first, edits = count // 10, count // 5
    watcher, worker = [await bench.longwatch(verb, MIRROR, _INSTANCE) for verb in ("watcher", "worker")]
    await asyncio.gather(watcher.ready(), worker.ready())
    at_rest = machine.mebibytes(worker.pid)
    keys = await _add_settled(bench, worker, range(first))
    warm = machine.mebibytes(worker.pid)
    async with bench.turn("first passes") as started:
        keys += await _add_settled(bench, worker, range(first, count))
        starting = (count - first) / (time.perf_counter() - started)
    per_key = 1024 * (machine.mebibytes(worker.pid) - warm) / (count - first)
    await bench.settled(worker)
    async with mirrored(bench) as written, bench.turn("writing passes") as started:
        await each(keys[:edits], lambda key: edit(bench, key, wanted="second"))
        writing = edits / (await written.last_of(keys[:edits]) - started)
    await bench.settled(worker)
    _require_no_failure(worker)
    for process in (watcher, worker):
        process.stop(kill=False)
    bench.stop_processes()
    return Settled(
        keys,
        [
            Figure("A worker with no key: memory", "MiB", [at_rest]),
            Figure(f"A worker's memory per cached key, from {first:,} keys to {count:,}", "KiB", [per_key]),
            Figure(f"First passes that only read, over {count - first:,} new keys", "a second", [starting]),
            Figure(f"Later passes that write once, over {edits:,} cached keys", "a second", [writing]),
        ],
    )


async def _add_settled(bench: Bench, worker: Process, numbers: range) -> list[str]:
    # The label is a blank too, so that the template itself is no key.
    metadata = {"name": f"key-{SERIAL}", "namespace": "default", "labels": {"qqqqqq": ""}}
    template = {"metadata": metadata, "data": {"wanted": "same", "seen": "same"}}
    keys = await copy(
        bench, CONFIG_MAP, template, numbers, lambda n: {SERIAL: n, "qqqqqq": "mirror"}, watched=True
    )
    await worker.passes_after(numbers.stop - 1, PATIENCE + len(keys) / 10)
    await worker.until("a pass for every key", lambda: _visited(worker) >= set(keys))
    return keys


def _visited(process: Process) -> set[str]:
    return {entry["key"] for entry in process.passes}


def _require_no_failure(process: Process) -> None:
    failed = [entry for entry in process.passes if entry["outcome"] != "done"]
    require(not failed, f"{len(failed)} passes did not end as done, such as {failed[:1]}")
