"""A new key's first read runs beside the start of its workflow, and is used only while that is safe."""

import asyncio
from dataclasses import replace

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.plugin import SimplePlugin
from temporalio.worker import Worker

from longwatch import Context, KeyWorkflow, LongwatchPlugin
from longwatch.activities import head_starts
from longwatch.client.signals import start_eagerly
from longwatch.core.wire.keys import Cause, Wake
from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually

READS = []


async def look(ctx: Context) -> dict:
    found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
    READS.append(seen := {"n": found["data"]["n"], "ahead": not activity.in_activity()})
    return seen


async def other(ctx: Context, argument: int) -> None:
    pass


@workflow.defn(sandboxed=False)
class Looking(KeyWorkflow):
    async def reconcile(self):
        self.remember({"reads": [await self.read(look), await self.read(look)]})


@pytest.fixture
def declared(script, monkeypatch):
    READS.clear()
    # On a busy machine a head start would rightly be given up.
    monkeypatch.setattr(head_starts, "_SLOWEST_START", 60)
    monkeypatch.setattr(head_starts, "_KEPT_FOR", 60)
    return script.declare(workflow=Looking, steps=[look], first_read=look)


async def test_only_the_first_read_of_a_new_key_has_a_head_start(stack, harness, script, declared):
    plugin = LongwatchPlugin([declared], kubeconfig=stack.kubeconfig)
    # Once the start has woken this key, only its own event wakes the next.
    await script.put("first", n=0)
    async with Worker(harness.client, task_queue=harness.instance, plugins=[plugin]):
        await script.status("first")
        READS.clear()
        await script.put(n=1)
        first = [{"n": "1", "ahead": True}, {"n": "1", "ahead": False}]
        assert (await script.status(passes=1))["details"] == {"reads": first}
        assert first == READS
        await script.put(n=2)
        assert (await script.status(passes=2))["details"] == {"reads": [{"n": "2", "ahead": False}] * 2}


@pytest.mark.parametrize("case", ["a second wake-up", "a slow start", "an open workflow", "none of these"])
async def test_a_head_start_that_may_have_missed_a_change_is_not_used(
    stack, kube, harness, script, declared, monkeypatch, case
):
    """The object changes after the read, and before the worker gets the workflow's first task."""
    plugin = LongwatchPlugin([declared], kubeconfig=stack.kubeconfig, watcher=False)
    has_started, wake = asyncio.Event(), Wake([Cause("event")])

    class NotYetPolling(SimplePlugin):
        async def run_worker(self, worker, next):
            await has_started.wait()
            await next(worker)

    async def start():
        await eventually(lambda: READS)
        await script.put(n=2)
        return await start_eagerly(client, harness.instance, kube, declared, script.key(), wake)

    # Another client, so that Temporal does not hand the task to the worker at once.
    client = await Client.connect(stack.temporal_address)
    await script.put(n=1)
    async with Worker(harness.client, task_queue=harness.instance, plugins=[plugin, NotYetPolling("late")]):
        host = await eventually(lambda: plugin._hosts.get(harness.instance))
        if case == "an open workflow":
            await start_eagerly(client, harness.instance, kube, declared, script.key(), wake)
        if case == "a slow start":
            monkeypatch.setattr(head_starts, "_SLOWEST_START", 0)
        await host.head_starts.beside(start(), declared, script.key())
        if case == "a second wake-up":
            await script.handle().signal("reconcile")
        has_started.set()
        first, _ = (await script.status(passes=1))["details"]["reads"]
    assert first == ({"n": "1", "ahead": True} if case == "none of these" else {"n": "2", "ahead": False})


def test_a_first_read_takes_no_argument(declared):
    with pytest.raises(ValueError, match="`first_read` must be a step that takes only a Context"):
        replace(declared, steps=[look, other], first_read=other)
