"""The promises about steps: plans, their writes, and what reaches the history."""

import asyncio
import base64

import pytest
from pydantic import BaseModel
from structlog.testing import capture_logs

from longwatch import Gone, Right
from longwatch.activities import guard
from longwatch.client.signals import signal_with_start
from longwatch.core.wire.keys import LONG_STEP
from longwatch.kube import CONFIG_MAP, EVENT, SECRET
from longwatch.testing import eventually
from tests.support.copier import copier
from tests.support.scripted import RIGHTS


@pytest.fixture
def start_copier(api, harness, namespace):
    async def start(**settings):
        await harness.start(copier.configured(**settings), kubeconfig=api.kubeconfig, namespaces=[namespace])

    return start


@pytest.mark.promise(name="no-needless-work")
async def test_a_settled_key_costs_one_activity_and_no_write(api, start_copier, script, copies):
    await start_copier()
    await copies.want(3, "x")
    assert (await script.status())["recent"][0]["write_count"] == 3
    markers, writes = len(await script.events("marker_recorded")), len(api.writes)

    await script.harness.reconcile(copier, script.key())
    assert len(await script.events("marker_recorded")) == markers + 1
    assert not await script.events("activity_task_scheduled")
    assert len(api.writes) == writes


@pytest.mark.promise(name="isolation")
async def test_writes_are_concurrent_up_to_a_bound(api, start_copier, copies):
    await start_copier(concurrency=4)
    held = api.hold(verb="write", times=None)
    await copies.want(10, "x")
    await held.reached(4)
    await asyncio.sleep(0.3)
    assert len(held.hits) == 4
    held.release()
    await copies.become(10, "x")


@pytest.mark.promise(name="isolation")
async def test_objects_that_always_fail_stop_neither_the_others_nor_later_batches(
    api, start_copier, script, copies
):
    await start_copier(batch=4)
    api.fail(403, verb="write", where=lambda request: request.name < "a-005", times=None)
    await copies.want(14, "x")
    status = await script.status(state="failing")
    assert status["recent"][-1]["write_count"] == len(await copies.texts()) == 9
    assert status["error"].endswith("(and 4 more)")
    api.heal()
    await copies.become(14, "x")


async def test_a_failed_precondition_begins_the_pass_again_without_failing_it(
    api, start_copier, script, copies
):
    await start_copier()
    api.fail(409, verb="write", name="a-001")
    await copies.want(3, "x")
    first = (await script.status())["recent"][-1]
    assert (first["outcome"], first["write_count"]) == ("done", 3)


@pytest.mark.promise(name="fresh-writes")
async def test_an_old_plan_starts_no_write_and_the_pass_begins_again_from_the_read(
    api, start_copier, script, copies, monkeypatch
):
    monkeypatch.setattr(guard, "PLAN_LIFETIME", 2)
    await start_copier(concurrency=1)
    held = api.hold(verb="write")
    await copies.want(3, "old")
    await held.reached()
    await copies.want(3, "new")
    await asyncio.sleep(guard.PLAN_LIFETIME)
    held.release()

    assert (await script.status())["recent"][-1]["outcome"] == "done"
    assert [write.json["data"]["text"] for write in api.writes] == ["old", "new", "new", "new"]
    scheduled = [
        e.activity_task_scheduled_event_attributes for e in await script.events("activity_task_scheduled")
    ]
    read, write = (one.priority.priority_key for one in scheduled if one.activity_type.name != LONG_STEP)
    assert write < read


async def test_a_function_may_write_for_as_long_as_it_keeps_reading(script, monkeypatch):
    async def slow(ctx):
        await asyncio.sleep(guard.PLAN_LIFETIME)
        await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
        await ctx.kube.apply(CONFIG_MAP, {"metadata": {"name": "early", "namespace": ctx.namespace}})
        script.action = None
        await asyncio.sleep(guard.PLAN_LIFETIME)
        await ctx.kube.apply(CONFIG_MAP, {"metadata": {"name": "late", "namespace": ctx.namespace}})

    monkeypatch.setattr(guard, "PLAN_LIFETIME", 1)
    script.action = slow
    await script.start()
    await script.put()
    await script.status(state="idle")
    assert await script.names() == {"a", "early"}


@pytest.mark.promise(name="fresh-writes")
async def test_a_read_that_fails_deletes_nothing(api, start_copier, script, copies):
    await start_copier()
    await copies.want(3, "x")
    await script.status()
    api.fail(404, body=b"404 page not found", verb="get", name="a", times=None)
    assert (await script.harness.reconcile(copier, script.key()))["recent"][0]["outcome"] == "failed"
    assert not api.seen(verb="delete")


async def test_a_missing_right_is_named_by_verb_and_resource(script):
    script.declare(rights=[])
    await script.start()
    await script.put()
    error = (await script.status(state="failing"))["error"]
    assert "get" in error
    assert "configmaps" in error


async def test_another_clusters_work_is_refused_with_the_flag_to_set(harness, script):
    await script.start(watcher=False)
    await signal_with_start(
        harness.client, harness.instance, script.controller, script.key(), "reconcile", None, "other-uid"
    )
    assert "--instance" in (await script.status(state="failing"))["error"]
    assert not script.passes


async def test_a_lasting_fault_is_one_warning_event_and_shows_until_it_is_mended(kube, harness, script):
    async def check(ctx):
        found = await ctx.kube.get(CONFIG_MAP, ctx.name, ctx.namespace)
        if found["data"]["n"] == "bad":
            await ctx.fault(found, "BadNumber", "n is not a number")

    script.action = check
    await script.start()
    await script.put(n="bad")
    await script.status(state="stalled", error=f"ConfigMap {script.key()}: n is not a number")
    assert (await harness.reconcile(script.controller, script.key()))["recent"][0]["write_count"] == 0
    (event,) = await kube.list(EVENT, script.namespace)
    assert (event["type"], event["reason"], event.get("series")) == ("Warning", "BadNumber", None)
    await script.put(n=1)
    await script.status(state="idle", faults=[])


@pytest.mark.promise(name="credentials")
async def test_a_secret_that_does_not_fit_a_model_reaches_neither_the_history_nor_the_log(kube, script):
    class Numbers(BaseModel):
        data: dict[str, int]

    async def misread(ctx):
        Numbers.model_validate(await ctx.kube.get(SECRET, "s", ctx.namespace))

    secret = base64.b64encode(b"hunter2-hunter2").decode()
    await kube.create(
        SECRET, {"metadata": {"name": "s", "namespace": script.namespace}, "data": {"k": secret}}
    )
    script.action = misread
    script.declare(rights=[*RIGHTS, Right(SECRET, "get")])
    await script.start()
    with capture_logs() as logs:
        await script.put()
        assert "Numbers.data.k" in (await script.status(state="failing"))["error"]
    history = b"".join(event.SerializeToString() for event in (await script.handle().fetch_history()).events)
    assert any(line["event"] == "step raised" for line in logs)
    assert secret not in str(logs)
    assert secret.encode() not in history


async def test_each_controller_writes_as_a_field_manager_of_its_own(kube, script, copies):
    await script.start(namespaces=[script.namespace])
    await copies.want(1, "x")
    await copies.become(1, "x")
    (entry,) = (await kube.get(CONFIG_MAP, "a-000", script.namespace))["metadata"]["managedFields"]
    assert entry["manager"] == "longwatch-copier"


async def test_a_last_pass_keeps_its_record_though_its_own_write_wakes_the_key(script):
    async def remove(ctx):
        if await ctx.kube.delete(CONFIG_MAP, ctx.name, ctx.namespace):
            # Long enough for the deletion's signal to arrive in mid-pass.
            await asyncio.sleep(1)
        return Gone()

    script.action = remove
    await script.start()
    await script.put()
    assert (await script.status(state="gone"))["recent"][-1]["writes"] == [f"delete ConfigMap {script.key()}"]


@pytest.mark.slow
@pytest.mark.promise(name="isolation")
async def test_a_step_that_hangs_does_not_hold_up_a_shutdown_and_the_next_worker_retries(harness, script):
    async def hang(ctx):
        await asyncio.sleep(60)

    script.action = hang
    await script.start()
    await script.put()
    await eventually(lambda: script.passes)
    await harness.stop()

    script.action = None
    await script.start(watcher=False)
    cut_short, retry = (await script.status(passes=2))["recent"][::-1]
    assert (cut_short["outcome"], retry["outcome"]) == ("failed", "done")
    assert "was cancelled: its worker shut down" in cut_short["message"]
