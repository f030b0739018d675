"""Waking every key: when it happens, and at what pace."""

import asyncio
import time
from datetime import timedelta

import pytest
from temporalio.client import WorkflowFailureError

from longwatch import Gone
from longwatch.client import visibility
from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually
from tests.support.scripted import kinds


@pytest.mark.promise(name="every-change")
async def test_a_start_wakes_every_key_and_the_workflow_of_an_object_deleted_meanwhile(harness, script):
    async def gone_if_absent(ctx):
        return None if await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace) else Gone()

    # Long enough that the id is shortened, so the key must come from the memo.
    doomed = "d" * 253
    script.action = gone_if_absent
    await script.start()
    await script.put(doomed)
    await script.status(doomed)

    async def visible():
        return (await harness.client.count_workflows(f"TaskQueue = '{harness.instance}'")).count

    await eventually(visible)
    await harness.stop()
    await script.remove(doomed)
    await script.put("new")
    await script.start()

    assert kinds((await script.status("new"))["recent"][0]) == ["start"]
    await script.handle(doomed).result()


@pytest.mark.promise(name="every-change")
async def test_a_fresh_event_does_not_queue_behind_a_sweep(script):
    await asyncio.gather(*(script.put(f"old-{number:03}") for number in range(300)))
    await script.start()
    await eventually(lambda: script.passes)
    await script.put("old-000", n=1)
    await script.saw({"n": "1"}, "old-000")
    assert len(script.passes) < 150


@pytest.mark.promise(name="every-change")
async def test_a_start_wakes_the_most_recently_changed_keys_first(script):
    await asyncio.gather(*(script.put(f"key-{number:02}") for number in range(60)))
    await script.put("key-30", n=1)
    await script.start()
    await script.saw({"n": "1"}, "key-30")
    assert [seen.key for seen in script.passes].index(script.key("key-30")) < 10


async def test_a_start_ends_the_checkpoints_of_0_2_0(harness, script):
    queue = f"{harness.instance}~checkpoints"
    old = await harness.client.start_workflow("longwatch-checkpoint", id=f"{queue}/script", task_queue=queue)

    async def is_listed():
        return (await harness.client.count_workflows(f"TaskQueue = '{queue}'")).count

    await eventually(is_listed)
    await script.start()
    with pytest.raises(WorkflowFailureError):
        await asyncio.wait_for(old.result(), 30)


@pytest.mark.slow
@pytest.mark.promise(name="every-change")
async def test_a_sweep_slows_down_while_its_passes_wait_inside_a_worker(script):
    free = asyncio.Event()

    async def hang(ctx):
        await free.wait()

    script.action = hang
    await asyncio.gather(*(script.put(f"old-{number:02}") for number in range(60)))
    await script.start()
    await eventually(lambda: script.passes)
    since = script.passes[0].at
    await asyncio.sleep(2.5)
    # Two batches of five are under way at a time, and each hung step holds its task for a second.
    assert len(script.passes) <= 15 + 8 * (time.time() - since)
    free.set()
    await eventually(lambda: len({seen.key for seen in script.passes}) == 60)


@pytest.mark.promise(name="every-change")
async def test_controllers_take_turns_in_a_sweep(harness, script):
    await asyncio.gather(*(script.put(f"key-{number}") for number in range(40)))
    large, small = (
        script.declare("large"),
        script.declare("small", watches=[script.watch(keys=lambda *_: [script.key("only")])]),
    )
    await harness.start(large, small)
    await eventually(lambda: script.seen("only"))
    assert [seen.key for seen in script.passes].index(script.key("only")) < 20


@pytest.mark.promise(name="every-change")
async def test_a_resync_wakes_keys_with_no_event(script):
    await script.put()
    await script.start(resync=timedelta(seconds=1))
    assert kinds((await script.status(passes=2))["recent"][0]) == ["resync"]


async def test_resyncs_go_on_while_workflows_cannot_be_listed(script, monkeypatch):
    # A query that the real server refuses.
    monkeypatch.setattr(visibility, "quoted", lambda text: "'")
    await script.put()
    await script.start(resync=timedelta(seconds=1))
    assert kinds((await script.status(passes=2))["recent"][0]) == ["resync"]
