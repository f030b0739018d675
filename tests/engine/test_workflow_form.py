"""Workflows that users write, with the mistakes and the sizes that they come in."""

import asyncio
from datetime import timedelta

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
                self.details["rounds"] = self.details.get("rounds", "") + number
                return Failed("the first round failed") if number == "1" else None
            case "sneaky":
                await self.read(sneaky)
            case "buggy":
                raise TimeoutError
            case "hoarding":
                self.details["all"] = object()
            case "unheard":
                await self.call("absent", {}, task_queue="nobody", timeout=timedelta(seconds=1))
            case "patient":
                self.details["waits"] = self.details.get("waits", 0) + 1
                await self.sleep(timedelta(hours=1))
        return None


async def test_mistakes_in_a_workflow_fail_the_pass_and_name_the_cause(script):
    says = {
        "oversized": "over the limit of 1 MiB; cap its plan with ctx.batch()",
        "sneaky": "a read step tried to delete ConfigMap",
        "overweight": "the argument of take is 3000004 bytes",
        "endless": "outgrow a workflow run",
        "swallowing": "has been modified",
        "grouping": "has been modified",
        "buggy": "TimeoutError",
        "hoarding": "`details` must be plain JSON",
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


async def test_large_plans_stop_running_locally_before_they_overfill_one_workflow_task(script):
    script.declare(workflow=Misbehaving, steps=[large])
    await script.start()
    await script.put("bulky")
    await script.status("bulky", state="idle")
    (run, *_) = await eventually(script.runs)
    assert sum(event.HasField("marker_recorded_event_attributes") for event in run.events) == 2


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


async def test_a_flood_of_signals_during_a_long_wait_rolls_the_run_over_in_mid_pass(script):
    script.declare(workflow=Misbehaving, steps=[])
    await script.start()
    await script.put("patient")
    await script.status("patient", passes=0, state="running")

    async def began_again():
        await script.handle("patient").signal("filler", "x" * 500_000)
        return (await script.status("patient", passes=0))["details"] == {"waits": 2}

    await eventually(began_again, 120)
    assert [cause["kind"] for cause in (await script.status("patient", passes=0))["running"]] == ["event"]
