"""What each kind of pass adds to a history, and so to a Temporal Cloud bill."""

import asyncio
from collections.abc import Awaitable

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent

from benchmarks.bench import Bench
from benchmarks.histories import all_events, cost_of
from benchmarks.keys import MIRROR, add_key, edit
from benchmarks.mirror import SLOW
from benchmarks.observing import PATIENCE
from benchmarks.results import Figure, require

_KEY, _IDLE_SECONDS = "default/priced", 5
_UNDER_WAY = (
    EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED,
    EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED,
    # The run ended while it was being read, so the next one is still to come.
    EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW,
)


async def per_pass(bench: Bench) -> list[Figure]:
    instance, costs = bench.unique("costs"), bench.result.costs
    workflow_id, priced = f"{instance}/mirror/{_KEY}", list[HistoryEvent]()
    process = await bench.longwatch("run", MIRROR, instance)
    await process.ready()

    async def new_events() -> list[HistoryEvent]:
        async with asyncio.timeout(PATIENCE):
            while True:
                events = await all_events(bench.temporal, workflow_id)
                if events[-1].event_type not in _UNDER_WAY:
                    known, priced[:] = len(priced), events
                    return events[known:]
                await asyncio.sleep(0.02)

    async def price(name: str, change: Awaitable[object], writes: int, *, rest: float = 1.2) -> None:
        """The rest afterwards lets the debounce window run out."""
        passes = len(process.passes)
        await change
        (entry,) = await process.passes_after(passes)
        require((entry["outcome"], entry["writes"]) == ("done", writes), f"{name} went otherwise: {entry}")
        costs[name] = cost_of(await new_events())
        require(costs[name]["local activities"], f"the history shows no step of {name}")
        await asyncio.sleep(rest)

    calls = await bench.temporal_calls()
    async with bench.turn():
        await price("A first pass, which writes", add_key(bench, "priced"), 1)
        await price("A later pass that writes", edit(bench, _KEY, wanted="second"), 1)
        await price("A later pass with a slow write step", edit(bench, _KEY, wanted=SLOW), 1)
        await price("A settled pass", edit(bench, _KEY, note="nothing to do"), 0, rest=0)
        await price(debounced := "A debounced pass that writes", edit(bench, _KEY, wanted="third"), 1)
        require(costs[debounced]["timers"], "the machine was too slow to make an edit within the window")
        await asyncio.sleep(_IDLE_SECONDS)
        costs[f"An idle key, for {_IDLE_SECONDS} s"] = cost_of(await new_events())
    queries = (await bench.temporal_calls() - calls)["QueryWorkflow"]

    # A signal that changes nothing grows the history far sooner than passes would.
    ending = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_CONTINUED_AS_NEW
    while ending not in (kinds := [event.event_type for event in priced]):
        require(len(priced) < 10_000, "the workflow never continued as new")
        for _ in range(5):
            await bench.temporal.get_workflow_handle(workflow_id).signal("resume")
        await new_events()
    rollover = priced[kinds.index(ending) :]
    signalled = EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED
    costs["Continuing as new"] = cost_of([event for event in rollover[:5] if event.event_type != signalled])
    return [
        Figure("Queries during all the passes that were priced", "", [queries]),
        Figure("Events in a run when it continues as new", "", [kinds.index(ending) + 1]),
    ]
