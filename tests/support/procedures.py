"""A controller with one operation, which tests direct through ConfigMaps.

A labelled ConfigMap is a key, and lists the wanted items. The ConfigMap `gates` says which items may pass
their wait, and which of their steps fail. Each run of a step leaves a ConfigMap behind as its record.
"""

import asyncio
import json
import uuid
from dataclasses import dataclass
from datetime import timedelta

import pytest
from temporalio import workflow

from longwatch import Context, Controller, Done, Gone, KeyWorkflow, Operation, Right, StepFailed, Watch
from longwatch.client.keys import Stuck
from longwatch.core.keys import workflow_id
from longwatch.core.wire.operations import operation_id
from longwatch.kube import CONFIG_MAP, labels_of
from longwatch.records.store import Store
from longwatch.testing import eventually

WANTS, RECORD = "procedures.test/wants", "procedures.test/record"
WAIT, BACK = "Wait for the gate", "Wait until it is back"
GIVES_WAY, GIVE_WAY = "gives-way", "Give way"
WHOLE = ["begin", "act", "tidy", "finish"]
REBOOTS = {"value": "reboot"}
REBOOTED = ["begin", "reboot", "note", "finish"]
CUT_SHORT = ["begin", "tidy", "finish"]


@dataclass(frozen=True)
class Job:
    item: str
    value: str = ""
    wait: float | None = None
    sleep: float = 0
    step_timeout: float = 600


async def read_wants(ctx: Context) -> dict | None:
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    wants = found and json.loads(found["data"]["wants"])
    # As a dictionary, whose order must survive the way through Temporal.
    return wants and wants | {"items": dict.fromkeys(wants["items"])}


async def gates_of(ctx):
    return ((await ctx.kube.get(CONFIG_MAP, "gates", ctx.namespace)) or {}).get("data", {})


async def run_step(ctx, job, step):
    labels = {RECORD: "", "item": job.item, "step": step, "value": job.value}
    await ctx.kube.create(
        CONFIG_MAP, {"metadata": {"generateName": "record-", "namespace": ctx.namespace, "labels": labels}}
    )
    while (trouble := (await gates_of(ctx)).get(f"{job.item}.{step}")) == "hang":  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    if trouble:
        raise (StepFailed if trouble == "fatal" else RuntimeError)(f"{step} is broken")


async def begin(ctx: Context, job: Job) -> None:
    await run_step(ctx, job, "begin")


async def gate_is_open(ctx: Context, job: Job) -> str | None:
    ctx.waiting_for(f"the gate of {job.item}")
    return (await gates_of(ctx)).get(job.item)


async def act(ctx: Context, job: Job) -> None:
    await run_step(ctx, job, "act")


async def tidy(ctx: Context, job: Job) -> None:
    await run_step(ctx, job, "tidy")


async def finish(ctx: Context, job: Job) -> None:
    await run_step(ctx, job, "finish")


async def reboot(ctx: Context, job: Job) -> str:
    await run_step(ctx, job, "reboot")
    return f"boot-{uuid.uuid4().hex[:8]}"


async def note(ctx: Context, job: Job) -> None:
    await run_step(ctx, job, "note")


async def reboot_a_host(operation, job):
    """It takes the host out with `begin`, and puts it back with `finish`. `note` records the boot."""
    await operation.write(begin, job)
    try:
        await operation.until(gate_is_open, job, timeout=None, summary=WAIT)
        boot = await operation.write(reboot, job, once=True)
        await operation.until(gate_is_open, Job(f"{job.item}-back"), timeout=None, summary=BACK)
        await operation.write(note, Job(job.item, boot))
    finally:
        await operation.write(finish, job)


# Other bodies for `perform`, by the job's value. Tests add their own.
BODIES = {"reboot": reboot_a_host, "reboot-2": reboot_a_host}


@workflow.defn(sandboxed=False)
class Procedure(Operation[Job]):
    # How a new release has changed the code: None, "patched" or "unpatched".
    change = None

    async def perform(self, job: Job) -> None:
        if job.value in BODIES:
            await BODIES[job.value](self, job)
            return
        if self.change == "unpatched" or (self.change == "patched" and workflow.patched("pause-first")):
            await self.sleep(timedelta(milliseconds=10))
        if job.value == "fail with no message":
            raise StepFailed("")
        if job.value == GIVES_WAY:
            await self.give_way(summary=GIVE_WAY)
        await self.write(begin, job, timeout=timedelta(seconds=job.step_timeout))
        try:
            timeout = None if job.wait is None else timedelta(seconds=job.wait)
            await self.until(gate_is_open, job, timeout=timeout, summary=WAIT)
            if job.sleep:
                await self.sleep(timedelta(seconds=job.sleep), summary="Soak")
            await self.write(act, job, once=True)
        finally:
            await self.write(tidy, job)
            await self.write(finish, job)


@workflow.defn(sandboxed=False)
class Fleet(KeyWorkflow):
    async def reconcile(self):
        wants = await self.read(read_wants)
        if not wants:
            return Gone()
        jobs = {item: Job(item, **wants["job"]) for item in wants["items"]}
        states = await self.operate(Procedure, jobs, **wants["options"])
        self.remember(states)
        return Done()


controller = Controller(
    "fleet",
    watches=[Watch(CONFIG_MAP, label_selector=WANTS)],
    workflow=Fleet,
    operations=[Procedure],
    steps=[read_wants, begin, gate_is_open, act, tidy, finish, reboot, note],
    rights=[Right(CONFIG_MAP, "get create")],
    window=timedelta(),
)


class Procedures:
    """A test's side of the controller, in one namespace."""

    def __init__(self, kube, namespace, harness):
        self.kube, self.namespace, self.harness = kube, namespace, harness
        self.flags = ("--controllers", "tests.support.procedures:controller", "--namespaces", namespace)
        self._gates = {}

    async def start(self, **options):
        await self.harness.start(controller, namespaces=[self.namespace], **options)

    async def want(self, items, job=None, key="a", **options):
        wants = {"items": list(items), "job": job or {}, "options": {"limit": 10} | options}
        metadata = {"name": key, "namespace": self.namespace, "labels": {WANTS: ""}}
        await self.kube.apply(CONFIG_MAP, {"metadata": metadata, "data": {"wants": json.dumps(wants)}})

    async def remove(self, key="a"):
        await self.kube.delete(CONFIG_MAP, key, self.namespace)

    async def open(self, items):
        await self._set_gates(dict.fromkeys(items, "open"))

    def is_open(self, item):
        return item in self._gates

    async def trouble(self, item, step, how):
        """`how` is "error", "fatal", "hang", or "" for none."""
        await self._set_gates({f"{item}.{step}": how})

    async def records(self):
        found = await self.kube.list(CONFIG_MAP, self.namespace, labels=RECORD)
        return [labels_of(one) for one in sorted(found, key=lambda o: int(o["metadata"]["resourceVersion"]))]

    async def steps(self, item):
        return [record["step"] for record in await self.records() if record["item"] == item]

    async def ran(self, item, steps, timeout=30):
        async def reached():
            assert await self.steps(item) == steps
            return True

        await eventually(reached, timeout)

    async def most_at_once(self):
        most, under_way = 0, set()
        for record in await self.records():
            (under_way.discard if record["step"] == "finish" else under_way.add)(record["item"])
            most = max(most, len(under_way))
        return most

    async def state(self, item, state="done", **options):
        return await self.harness.operation(Procedure, item, state, **options)

    async def waits(self, items):
        for item in items:
            await self.state(item, "running", step=WAIT)

    async def status(self, key="a"):
        """For use in `eventually`. A run that a restore has set back is stuck until it is replaced."""
        try:
            return await self.harness.status(controller, self.key(key))
        except Stuck as error:
            raise AssertionError(error) from error

    async def key_sees(self, key="a", timeout=30, **wanted):
        """The key's status, once `operate` has returned these items, given as strings of letters."""

        async def reached():
            status = await self.status(key)
            assert status
            assert {state: "".join(status["details"].get(state, "?")) for state in wanted} == wanted, status
            return status

        return await eventually(reached, timeout)

    async def stays_quiet(self, *keys):
        """Show that passes over these keys start nothing."""
        before = await self.records()
        for _ in range(2):
            await asyncio.gather(*map(self.reconcile, keys or "a"))
            await asyncio.sleep(0.3)
        assert await self.records() == before

    async def leases(self):
        """The state in each operation's record, by item."""
        found = await Store(self.kube, "default", self.harness.instance).of_instance(
            "running", "failed", "done", "cancelled"
        )
        return {record.attempt.item: record.state for record in found}

    async def reconcile(self, key="a"):
        return await self.harness.reconcile(controller, self.key(key))

    def key(self, key="a"):
        return f"{self.namespace}/{key}"

    def key_handle(self, key="a"):
        return self.harness.client.get_workflow_handle(
            workflow_id(self.harness.instance, "fleet", self.key(key))
        )

    def handle(self, item):
        return self.harness.client.get_workflow_handle(operation_id(self.harness.instance, "Procedure", item))

    async def _set_gates(self, more):
        self._gates |= more
        metadata = {"name": "gates", "namespace": self.namespace}
        await self.kube.apply(CONFIG_MAP, {"metadata": metadata, "data": self._gates})


@pytest.fixture
def fleet(kube, namespace, harness):
    return Procedures(kube, namespace, harness)
