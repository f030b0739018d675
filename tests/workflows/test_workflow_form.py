"""Workflows that users write, with the mistakes and the sizes that they come in."""

import asyncio
from datetime import timedelta
from typing import Generic, TypeVar

import pytest
from temporalio import workflow

from longwatch import Context, Failed, KeyWorkflow
from longwatch.kube import CONFIG_MAP
from longwatch.testing import eventually


async def oversized(ctx: Context) -> list[str]:
    return ["x" * 1000] * 1100


async def large(ctx: Context) -> str:
    return "x" * 900_000


async def take(ctx: Context, text: str) -> None:
    pass


async def large_batch(ctx: Context) -> str:
    (number,) = ctx.batch("numbers", "1234567", key=str, limit=1)
    return number * 900_000


async def take_all(ctx: Context, items: list[int]) -> None:
    pass


async def complain(ctx: Context) -> None:
    ctx.report_error("the first\nsite is down")
    ctx.report_error("so is the second")


async def conflicting(ctx: Context, _: None) -> None:
    await ctx.kube.patch(CONFIG_MAP, ctx.name, ctx.namespace, {}, resource_version="1")


async def sneaky(ctx: Context) -> None:
    await ctx.kube.delete(CONFIG_MAP, ctx.name, ctx.namespace)


@workflow.defn(sandboxed=False)
class Misbehaving(KeyWorkflow):
    async def reconcile(self):
        match self.key.rpartition("/")[2]:
            case "oversized":
                await self.read(oversized)
            case "bulky":
                for _ in range(3):
                    await self.read(large)
            case "overweight":
                await self.write(take, "x" * 3_000_000)
            case "endless":
                for _ in range(10):
                    await self.read(large, slow=True)
            case "swallowing":
                await asyncio.gather(self.write(conflicting, None), return_exceptions=True)
            case "grouping":
                async with asyncio.TaskGroup() as group:
                    group.create_task(self.write(conflicting, None))
                    group.create_task(self.sleep(timedelta(hours=1)))
            case "batching":
                number = (await self.read(large_batch))[0]
                self.remember({"rounds": (self.recall(dict) or {}).get("rounds", "") + number})
                return Failed("the first round failed") if number == "1" else None
            case "listing":
                await self.write(take_all, [0] * 2)
                await self.write(take_all, [0] * 3, slow=True, summary="Take more")
            case "complaining":
                await self.read(complain)
                self.remember({"carried_on": True})
            case "sneaky":
                await self.read(sneaky)
            case "buggy":
                raise TimeoutError
            case "hoarding":
                self.remember({"all": object()})
            case "unheard":
                await self.call("absent", {}, task_queue="nobody", timeout=timedelta(seconds=1))
            case "hasty":
                await self.call("absent", {}, task_queue="nobody", timeout=timedelta(seconds=-1))
            case "patient":
                self.remember({"waits": (self.recall(dict) or {}).get("waits", 0) + 1})
                await self.sleep(timedelta(hours=1))
        return None


@pytest.mark.promise(name="credentials")
@pytest.mark.promise(name="every-change")
async def test_mistakes_in_a_workflow_fail_the_pass_and_name_the_cause(script):
    says = {
        "oversized": "over the limit of 1 MiB; cap its plan with ctx.batch()",
        "sneaky": "a read step tried to delete ConfigMap",
        "overweight": "the argument of take is 3000004 bytes",
        "endless": "outgrow a workflow run",
        "swallowing": "has been modified",
        "grouping": "has been modified",
        "buggy": "TimeoutError",
        "hoarding": "holding only what JSON can",
        "hasty": "a timeout above zero",
        "unheard": "absent on task queue nobody timed out",
    }
    script.declare(workflow=Misbehaving, steps=[oversized, sneaky, take, large, conflicting])
    await script.start()
    for name in says:
        await script.put(name)
    for name, text in says.items():
        assert text in (await script.status(name))["error"]
        await script.handle(name).terminate()
    assert await script.names() == set(says)


@workflow.defn(sandboxed=False)
class Mended(KeyWorkflow):
    broken = True

    async def reconcile(self):
        await self.write(take, "first")
        self.remember({"tries": (self.recall(dict) or {}).get("tries", 0) + 1})
        if self.broken:
            raise KeyError("typo")
        await self.write(take, "second")


@pytest.mark.promise(name="upgrades")
async def test_a_fix_for_an_exception_in_reconcile_needs_no_patch(script, harness, monkeypatch):
    script.declare(workflow=Mended, steps=[take])
    await script.start()
    await script.put()
    await script.status(error="KeyError: 'typo'")
    await harness.stop()

    monkeypatch.setattr(Mended, "broken", False)
    await script.start()
    status = await script.status(state="idle")
    assert status["recent"][-1]["outcome"] == "failed"
    # A retry that the shutdown cut short counts as a pass, and did not get as far as `remember`.
    cut_short = sum(one["message"] not in ("", "KeyError: 'typo'") for one in status["recent"])
    assert status["passes"] - cut_short <= status["details"]["tries"] <= status["passes"]


@pytest.mark.parametrize(
    ("name", "decorate"), [("approve", workflow.signal), ("approve", workflow.update), ("run", lambda f: f)]
)
def test_a_workflow_class_cannot_add_a_handler_or_its_own_run(name, decorate):
    async def method(self) -> None: ...

    with pytest.raises(TypeError, match=f"Eager.*{name}"):
        type("Eager", (KeyWorkflow,), {name: decorate(method)})


def test_a_workflow_class_can_be_generic_and_add_a_query():
    class Base(KeyWorkflow, Generic[TypeVar("T")]):
        @workflow.query
        def version(self) -> int:
            return 1

    assert Base[int]().version() == 1


async def test_large_plans_stop_running_locally_before_they_overfill_one_workflow_task(script):
    script.declare(workflow=Misbehaving, steps=[large])
    await script.start()
    await script.put("bulky")
    await script.status("bulky", state="idle")
    (run, *_) = await eventually(script.runs)
    markers = [event.marker_recorded_event_attributes.marker_name for event in run.events]
    assert markers.count("core_local_activity") == 2


async def test_a_write_of_a_list_shows_its_length(script):
    script.declare(workflow=Misbehaving, steps=[take_all])
    await script.start()
    await script.put("listing")
    await script.status("listing", state="idle")
    (local, _patch) = await script.events("marker_recorded", "listing")
    (ordinary,) = await script.events("activity_task_scheduled", "listing")
    assert local.user_metadata.summary.data == b'"Take all (2)"'
    assert ordinary.user_metadata.summary.data == b'"Take more (3)"'


async def test_a_reported_error_fails_the_pass_without_stopping_it_or_losing_what_it_remembered(script):
    script.declare(workflow=Misbehaving, steps=[complain])
    await script.start()
    await script.put("complaining")
    status = await script.status("complaining", state="failing")
    assert status["error"] == "the first site is down (and 1 more)"
    assert status["details"] == {"carried_on": True}


@pytest.mark.promise(name="credentials")
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_pass_that_spans_runs_keeps_its_place_its_failure_and_a_wake_up_that_came_meanwhile(script):
    script.declare(workflow=Misbehaving, steps=[large_batch], window=timedelta(hours=1))
    await script.start()
    await script.put("batching")
    await script.status("batching", passes=0, state="running")
    await script.handle("batching").signal("suspend")
    await script.handle("batching").signal("reconcile")
    status = await script.status("batching", error="the first round failed")
    (started,) = await script.events("workflow_execution_started", "batching")
    assert started.workflow_execution_started_event_attributes.continued_execution_run_id
    assert (status["details"], status["passes"]) == ({"rounds": "1234567"}, 1)
    assert [cause["kind"] for cause in status["pending"]] == ["manual"]


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_flood_of_signals_during_a_long_wait_rolls_the_run_over_and_the_wait_goes_on(script):
    script.declare(workflow=Misbehaving, steps=[])
    await script.start()
    await script.put("patient")
    await script.status("patient", passes=0, state="running")

    first_run = (await script.handle("patient").describe()).run_id

    async def rolled_over():
        await script.handle("patient").signal("filler", "x" * 500_000)
        return (await script.handle("patient").describe()).run_id != first_run

    await eventually(rolled_over, 120)
    (timer,) = await eventually(lambda: script.timers("patient"))
    assert timer.timer_started_event_attributes.start_to_fire_timeout.ToTimedelta() < timedelta(hours=1)
    status = await script.status("patient", passes=0, details={"waits": 1})
    assert [cause["kind"] for cause in status["running"]] == ["event"]
