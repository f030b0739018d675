"""What the surge controller leaves behind. It is undone as when a namespace opts out."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial

from longwatch import Leftover
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge.activities import write
from longwatch.controllers.surge.reading import list_if_served
from longwatch.controllers.surge.rules import budgets, objects
from longwatch.controllers.surge.rules.marks import has_our_traces, release
from longwatch.controllers.surge.rules.pins import PIN_FINALIZER
from longwatch.controllers.surge.rules.plan import Change, SurgePlan, change_to
from longwatch.controllers.surge.rules.scalers import SCALED_OBJECT
from longwatch.controllers.surge.rules.settings import SurgeSettings
from longwatch.controllers.surge.rules.world import World
from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    POD_DISRUPTION_BUDGET,
    Json,
    Kube,
    by_name,
    is_terminating,
    key_of,
)

# An object, what happens to it, and the writes. With no writes, the text says why it stays.
_Undoing = tuple[Json, str, list[Change]]


async def leftovers(kube: Kube, settings: SurgeSettings) -> AsyncIterator[Leftover]:
    listed = await asyncio.gather(
        kube.list(DEPLOYMENT),
        list_if_served(kube, SCALED_OBJECT),
        kube.list(HORIZONTAL_POD_AUTOSCALER),
        list_if_served(kube, EVICTION_AUTOSCALER),
        kube.list(POD_DISRUPTION_BUDGET),
    )
    by_namespace: dict[str, list[list[Json]]] = defaultdict(lambda: [[] for _ in listed])
    for position, found in enumerate(listed):
        for obj in found:
            by_namespace[obj["metadata"]["namespace"]][position].append(obj)
    for namespace, (deployments, scaled, hpas, autoscalers, its_budgets) in sorted(by_namespace.items()):
        world = World("", settings, None, None, None, by_name(deployments), [*scaled, *hpas])
        undoings = (*_surges(world), *_autoscalers(world, autoscalers), *_budgets(world, its_budgets))
        for obj, what, changes in undoings:
            undo = partial(_write_all, kube, namespace, changes) if changes else None
            yield Leftover(f"{obj['kind']} {key_of(obj)}: {what}", undo)


def _surges(world: World) -> Iterator[_Undoing]:
    for workload in filter(has_our_traces, world.workloads.values()):
        if changes := release(workload, None):
            surge = workload.surge
            what = f"scale back from {surge.count} to {surge.original}" if surge else "keep its count"
            yield workload.primary, f"{what}, and remove the surge's labels and annotations", changes


def _autoscalers(world: World, autoscalers: list[Json]) -> Iterator[_Undoing]:
    for autoscaler in autoscalers:
        workload = world.workloads.get(objects.target_of(autoscaler) or "")
        is_azures = workload and workload.marked and not has_our_traces(workload)
        if is_azures or PIN_FINALIZER in autoscaler["metadata"].get("finalizers", ()):
            yield autoscaler, "it is in a surge of Azure's controller, which has to end that", []
            continue
        changes = objects.set_finalizer(autoscaler, present=False)
        if objects.is_generated(autoscaler) and not is_terminating(autoscaler):
            deletion = replace(change_to(autoscaler, {}), verb="delete")
            yield autoscaler, "delete it, since it was generated", [*changes, deletion]
        elif changes:
            yield autoscaler, f"remove the finalizer {objects.FINALIZER}", changes


def _budgets(world: World, found: list[Json]) -> Iterator[_Undoing]:
    for budget in found:
        if budgets.is_ours(budget) and budgets.was_generated(budget) and not is_terminating(budget):
            plan = budgets.with_upkeep(SurgePlan(), replace(world, budget=budget), opted_out=True)
            if plan.changes:
                yield budget, "delete it, since it was generated and would block drains", plan.changes
            else:
                hint = "" if world.settings.surge_create_budgets else "; --surge-create-budgets deletes it"
                yield budget, f"it was generated, and with no surge it blocks drains{hint}", []


async def _write_all(kube: Kube, namespace: str, changes: list[Change]) -> None:
    written: dict[str | None, Json] = {}
    for change in changes:
        written[change.uid] = await write(kube, namespace, change, written.get(change.uid))
