"""A controller whose operations return results, roll back and hold objects, and whose key cancels them.

It is directed as the one in `tests.support.procedures` is. The key's ConfigMap may also name cancellations.
"""

import json
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import workflow

from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Operation, Right, Watch
from longwatch.core.wire.operations import operation_id
from longwatch.kube import CONFIG_MAP
from tests.support.procedures import (
    WAIT,
    WANTS,
    Job,
    Procedures,
    gate_is_open,
    read_wants,
    run_step,
)

PATH = "tests.workflows.operations.composing:controller"
OFTEN = timedelta(seconds=0.5)


@dataclass(frozen=True)
class Receipt:
    item: str
    text: str


async def do(ctx: Context, item: str, step: str) -> None:
    await run_step(ctx, Job(item), step)


async def undo(ctx: Context, item: str, step: str) -> None:
    await run_step(ctx, Job(item, (ctx.cancel_reason or "").replace(" ", "-")), f"undo-{step}")


async def note_nothing(ctx: Context) -> None:
    await run_step(ctx, Job("key"), "nothing")


async def note_two(ctx: Context, first: str, second: int) -> None:
    await run_step(ctx, Job("key"), f"{first}-{second}")


async def roll(operation, job):
    for step in ("one", "two"):
        operation.on_failure(undo, job.item, step)
        await operation.write(do, job.item, step)
    await operation.until(gate_is_open, job, timeout=None, every=OFTEN, summary=WAIT)
    await operation.write(do, job.item, "switch", once=True)
    return Receipt(job.item, "x" * int(job.sleep))


async def hold(operation, job):
    name = job.value.split()[1]
    async with operation.holding(CONFIG_MAP, name, operation.key.partition("/")[0]):
        operation.on_failure(undo, job.item, name)
        await operation.write(do, job.item, name)
        await operation.until(gate_is_open, job, timeout=None, every=OFTEN, summary=WAIT)
        await operation.write(do, job.item, "after")


# Other bodies for `perform`, by the first word of the job's value. Tests add their own.
BODIES = {"hold": hold}


@workflow.defn(sandboxed=False)
class Change(Operation[Job]):
    is_unpatched = False

    async def perform(self, job: Job) -> Receipt | None:
        if self.is_unpatched:
            await self.sleep(timedelta(milliseconds=10))
        return await BODIES.get(job.value.partition(" ")[0], roll)(self, job)


@workflow.defn(sandboxed=False)
class Changes(KeyWorkflow):
    async def reconcile(self):
        wants = await self.read(read_wants)
        if not wants:
            return Gone()
        options = dict(wants["options"])
        if options.pop("write", False):
            await self.write(note_nothing)
            await self.write(note_two, "two", 2)
        for item, seconds in options.pop("cancel", {}).items():
            await self.cancel(Change, item, reason="failover", grace=timedelta(seconds=seconds))
        jobs = {item: Job(item, **wants["job"]) for item in wants["items"]}
        states = await self.operate(Change, jobs, **options)
        self.remember(states)
        return Done(json.dumps({item: type(one).__name__ for item, one in states.results.items()}))


controller = Controller(
    "fleet",
    watches=[Watch(CONFIG_MAP, label_selector=WANTS)],
    workflow=Changes,
    operations=[Change],
    steps=[read_wants, gate_is_open, do, undo, note_nothing, note_two],
    rights=[Right(CONFIG_MAP, "get create patch")],
    window=timedelta(),
)


class Driver(Procedures):
    async def start(self, **options):
        await self.harness.start(controller, namespaces=[self.namespace], **options)

    async def state(self, item, state="done", **options):
        return await self.harness.operation(Change, item, state, **options)

    async def reconcile(self, key="a"):
        return await self.harness.reconcile(controller, self.key(key))

    def handle(self, item):
        return self.harness.client.get_workflow_handle(operation_id(self.harness.instance, "Change", item))

    async def reasons(self, item):
        records = await self.records()
        return {one["value"] for one in records if one["item"] == item and one["step"].startswith("undo")}


@pytest.fixture
def changes(kube, namespace, harness):
    return Driver(kube, namespace, harness)
