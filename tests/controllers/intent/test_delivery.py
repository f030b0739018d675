"""In order and at least once, whatever happens to the planner, the watch or the workflow."""

import asyncio
from contextlib import suppress

import pytest
from temporalio.client import WorkflowExecutionStatus

from examples.planner import Planner as ExamplePlanner
from longwatch.controllers.intent.rules import INTENT
from longwatch.testing import eventually
from tests.controllers.intent.objects import scene  # noqa: F401
from tests.support.proxy import Proxy

# ruff: noqa: F811


async def refuse(record):
    raise RuntimeError("the database is down")


def story(scene):
    return [("deleted" if r["deleted"] else r["priority"], r["uid"]) for r in scene.planner.records]


async def test_an_intent_deleted_while_everything_was_down_is_sent_as_a_deletion(scene):
    await scene.start()
    uid = await scene.create()
    await scene.rested(1)
    await scene.harness.stop()
    await scene.delete()
    await scene.start()
    await scene.handle.result()
    assert story(scene) == [(0.01, uid), ("deleted", uid)]


async def test_a_deletion_that_only_a_relist_reveals_is_sent(stack, scene):
    async with Proxy(stack.kubeconfig) as proxy:
        uid = await scene.create()
        await scene.start({"kubeconfig": proxy.kubeconfig_for(stack.kubeconfig)})
        await scene.rested(1)
        await eventually(lambda: proxy.seen(verb="watch", resource="intents"))
        expired = proxy.fail(410, verb="watch", resource="intents")
        relist = proxy.hold(verb="list", resource="intents")
        proxy.cut_watches(resource="intents")
        await relist.reached()
        await scene.delete()
        relist.release()
        await expired.reached()
        await scene.handle.result()
        await scene.harness.stop()
    assert story(scene) == [(0.01, uid), ("deleted", uid)]


async def test_an_intent_that_cannot_be_read_is_not_taken_for_deleted(stack, scene):
    async with Proxy(stack.kubeconfig) as proxy:
        uid = await scene.create()
        proxy.fail(403, verb="get", resource="intents")
        await scene.start({"kubeconfig": proxy.kubeconfig_for(stack.kubeconfig)})
        status = await scene.rested(2)
        await scene.harness.stop()
    assert status["recent"][-1]["outcome"] == "failed"
    assert story(scene) == [(0.01, uid)]


async def test_a_busy_planner_holds_up_one_key_and_its_deletion_never_overtakes_its_record(scene):
    release = asyncio.Event()

    async def hold_web(record):
        if record["key"] == scene.key:
            await release.wait()

    scene.planner.answer = hold_web
    await scene.start()
    uid = await scene.create()
    await scene.planner.received(1)
    await scene.delete()
    await scene.status(lambda status: status["pending"])
    other = await scene.create("other")
    await scene.planner.received(2)
    await scene.kube.delete(INTENT, "other", scene.namespace)
    await scene.planner.received(3)
    release.set()
    await scene.handle.result()
    assert story(scene) == [(0.01, uid), (0.01, other), ("deleted", other), ("deleted", uid)]


async def test_the_workflow_stays_open_until_the_planner_acknowledges_the_deletion(scene):
    await scene.start()
    uid = await scene.create()
    await scene.rested(1)
    scene.planner.answer = refuse
    await scene.delete()
    await scene.status(lambda status: "the database is down" in status["error"])
    assert (await scene.handle.describe()).status == WorkflowExecutionStatus.RUNNING
    scene.planner.answer = None
    await scene.handle.result()
    assert story(scene)[-2:] == [("deleted", uid)] * 2


@pytest.mark.parametrize("retired", [False, True])
async def test_a_worker_with_no_planner_offers_a_deletion_to_the_last_one_and_completes(scene, retired):
    await scene.start()
    uid = await scene.create()
    await scene.rested(1)
    if retired:
        await scene.planner.stop()
    await scene.start(planner_task_queue="", planner_timeout="1s" if retired else "30s")
    await scene.status(lambda status: not status["details"]["planner"])
    await scene.delete()
    await scene.handle.result()
    assert story(scene)[1:] == ([] if retired else [("deleted", uid)])


async def test_a_change_that_failed_and_was_undone_is_undone_at_the_planner_too(scene):
    await scene.start()
    uid = await scene.create(priority=0.1)
    await scene.rested(1)
    scene.planner.answer = lambda record: refuse(record) if record["priority"] == 0.9 else asyncio.sleep(0)
    await scene.edit(priority=0.9)
    await scene.planner.received(2)
    await scene.edit(priority=0.1)
    await eventually(lambda: story(scene)[-2:] == [(0.9, uid), (0.1, uid)])


async def test_an_intent_replaced_between_two_passes_is_a_deletion_and_a_creation(scene):
    await scene.start()
    old = await scene.create()
    await scene.rested(1)
    await scene.handle.signal("suspend")
    await scene.delete()
    new = await scene.create()
    await scene.handle.signal("resume")
    await scene.planner.received(3)
    assert story(scene) == [(0.01, old), ("deleted", old), (0.01, new)]


async def test_the_sequence_rises_across_a_completed_and_a_terminated_workflow(scene):
    await scene.start()
    await scene.create()
    await scene.rested(1)
    await scene.delete()
    await scene.handle.result()
    await scene.create()
    await scene.planner.received(3)
    await scene.handle.terminate()
    await scene.delete()
    records = await scene.planner.received(4)
    assert [record["deleted"] for record in records] == [False, True, False, True]
    sequences = [record["sequence"] for record in records]
    assert sequences == sorted(set(sequences))
    assert sequences[-1] < 2**53, "JavaScript could not tell it from the next"


@pytest.mark.slow
async def test_a_planner_that_was_away_finds_the_newest_state_waiting_with_no_backoff(scene):
    await scene.planner.stop()
    await scene.start(planner_timeout="1s")
    uid = await scene.create(priority=0.1)
    await scene.edit(priority=0.9)
    status = await scene.status(lambda status: status["passes"] >= 3)
    assert "answered in time" in status["error"]
    events = (await scene.handle.fetch_history()).events
    timers = [e.timer_started_event_attributes.start_to_fire_timeout.ToMilliseconds() for e in events]
    assert not any(500 < timer <= 300_000 for timer in timers), "a backoff timer was started"
    await scene.planner.start()
    await scene.status(lambda status: status["details"]["acknowledged"])
    assert set(story(scene)) == {(0.9, uid)}


async def test_an_attempt_that_timed_out_and_lands_late_cannot_revive_a_deleted_intent(scene):
    table, release, landed = ExamplePlanner(), asyncio.Event(), asyncio.Event()

    async def plan_late(record):
        if not record["deleted"]:
            with suppress(asyncio.CancelledError):
                await release.wait()
        await table.plan_intent(record)
        if not record["deleted"]:
            landed.set()

    scene.planner.answer = plan_late
    await scene.start(planner_timeout="1s")
    await scene.create()
    await scene.planner.received(1)
    await scene.delete()
    await scene.handle.result()
    release.set()
    await landed.wait()
    assert table.latest[scene.key]["deleted"]
