"""What a pass costs a worker, and how throughput grows with the number of workers."""

import asyncio

from benchmarks.bare import each
from benchmarks.bench import Bench
from benchmarks.keys import MIRROR, add_key, edit, mirrored
from benchmarks.mirror import SLOW_API
from benchmarks.results import Figure
from benchmarks.seeding import remove_all
from longwatch.kube import CONFIG_MAP


async def cpu_per_pass(bench: Bench) -> list[Figure]:
    count = bench.scaled(300)
    samples: dict[str, list[float]] = {"Longwatch": [], "bare": []}
    for side in samples:
        samples[side] = await _writing_passes(bench, side, count)
    work = f"Worker CPU for a writing pass, over {count}"
    return [Figure(work, "ms", samples["Longwatch"], None, "a bare Temporal program", samples["bare"])]


async def _writing_passes(bench: Bench, side: str, count: int) -> list[float]:
    await remove_all(bench, CONFIG_MAP)
    instance = bench.unique("cpu")
    watcher = await bench.longwatch("watcher", MIRROR, instance)
    worker = (
        bench.bare("mirror", instance)
        if side == "bare"
        else await bench.longwatch("worker", MIRROR, instance)
    )
    await asyncio.gather(watcher.ready(), worker.ready())
    async with mirrored(bench) as written:
        keys = [await add_key(bench, f"key-{number}") for number in range(count)]
        await written.last_of(keys)
    samples = []
    for number in bench.rounds:
        await asyncio.sleep(1)  # The debounce window.
        async with mirrored(bench) as written, bench.turn(side):
            before = worker.cpu_seconds()
            await each(keys, lambda key, number=number: edit(bench, key, wanted=f"round {number}"))
            await written.last_of(keys)
            await bench.quiet()
            samples.append(1000 * (worker.cpu_seconds() - before) / count)
    bench.stop_processes()
    return samples


async def scale_out(bench: Bench) -> list[Figure]:
    """Each worker may run two steps at once, so that its slots run out long before the two cores do."""
    count, rates = bench.scaled(25), dict[int, float]()
    for workers in (1, 2, 4):
        await remove_all(bench, CONFIG_MAP)
        instance = bench.unique("scale")
        limits = {"LONGWATCH_MAX_CONCURRENT_ACTIVITIES": "2", SLOW_API: "0.8"}
        processes = [await bench.longwatch("worker", MIRROR, instance, **limits) for _ in range(workers)]
        processes.append(await bench.longwatch("watcher", MIRROR, instance))
        await asyncio.gather(*(process.ready() for process in processes))
        async with mirrored(bench) as written, bench.turn(f"{workers} workers") as started:
            keys = [await add_key(bench, f"key-{number}") for number in range(2 * count * workers)]
            rates[workers] = len(keys) / (await written.last_of(keys) - started)
        bench.stop_processes()
    work = "Passes that wait 0.8 s for an API, with {} workers of two slots"
    return [Figure(work.format(n), "a second", [rates[n]], None, "one worker", [rates[1]]) for n in (2, 4)]
