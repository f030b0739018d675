"""A `once` step runs once, and an abort stands, until a person says otherwise."""

import asyncio
import json
from datetime import timedelta

import pytest
from temporalio import workflow

from longwatch import StepFailed
from longwatch.testing import eventually
from tests.support.procedures import BACK, BODIES, REBOOTED, REBOOTS, Job, note, reboot


async def boots_noted(fleet, item):
    return [one["value"] for one in await fleet.records() if (one["item"], one["step"]) == (item, "note")]


async def notes_its_result(operation, job):
    boot = "none"
    try:
        async with asyncio.timeout(None) as limit:
            # The test starts the clock, so that the time cannot run out before the step has begun.
            workflow.set_signal_handler(
                "run-out", lambda: limit.reschedule(asyncio.get_running_loop().time() + 0.01)
            )
            boot = await operation.write(reboot, job, once=True)
            await operation.sleep(timedelta(days=1))
    except StepFailed as error:
        boot = f"timed_out-{error.timed_out}"
        raise
    finally:
        await operation.write(note, Job(job.item, boot))


BODIES["result"] = notes_its_result


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_cancellation_waits_for_a_once_step_and_the_item_does_not_run_again_unasked(
    fleet, monkeypatch
):
    monkeypatch.setattr("longwatch.activities.operation_step._GRACE", 0.1)
    items, job = ["aborted", "unwanted", "timeout"], {"value": "result"}
    await fleet.start()
    for item in items:
        await fleet.trouble(item, "reboot", "hang")
    await fleet.want(items, job, cancel_unwanted=True)
    for item in items:
        await fleet.ran(item, ["reboot"])
    await fleet.handle("timeout").signal("run-out")
    await fleet.handle("aborted").signal("abort")
    await fleet.want(["aborted", "timeout"], job, cancel_unwanted=True)
    await fleet.state("unwanted", "aborting")
    # This is longer than a step takes to hear of its cancellation.
    await asyncio.sleep(3.5)
    for item in items:
        assert await fleet.steps(item) == ["reboot"]
        await fleet.trouble(item, "reboot", "")
    await fleet.state("unwanted", "cancelled")
    await fleet.key_sees(running="")
    for item in items:
        assert [boot[:5] for boot in await boots_noted(fleet, item)] == ["boot-"]
    assert (await fleet.state("timeout", "failed"))["error"] == "TimeoutError"

    await fleet.want(items, job, cancel_unwanted=True)
    assert (await fleet.state("unwanted", "failed"))["error"] == "cancelled after its once step Reboot began"
    await fleet.stays_quiet()


@pytest.mark.parametrize(("status", "in_doubt"), [(None, True), (504, True), (403, False)])
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_write_that_gets_no_clear_answer_may_have_run(api, stack, fleet, status, in_doubt):
    await fleet.start(kubeconfig=api.kubeconfig_for(stack.kubeconfig))
    which = {"verb": "create", "resource": "configmaps", "after": in_doubt}
    api.fail(status, **which) if status else api.cut(**which)
    await fleet.want("a", {"value": "result"})
    assert ("may or may not have run" in (await fleet.state("a", "failed"))["error"]) == in_doubt
    assert await boots_noted(fleet, "a") == [f"timed_out-{in_doubt}"]


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_retry_must_say_whether_to_repeat_or_to_skip_a_once_step(fleet, processes):
    await fleet.start()
    await fleet.open(["r", "s", "r-back", "s-back"])
    for item in "rs":
        await fleet.trouble(item, "note", "fatal")
    await fleet.want("rs", REBOOTS)
    await fleet.key_sees(failed="rs")
    for item in "rs":
        await fleet.trouble(item, "note", "")

    refused = await processes.run("retry", "Procedure", "r")
    assert (refused.returncode, refused.stderr) == (
        1,
        "longwatch: Procedure r was not retried: its once step Reboot has begun, so say whether to repeat "
        "or to skip it, with --once repeat or --once skip\n",
    )
    await fleet.handle("s").signal("retry")

    async def says_why():
        return "not retried: its once step Reboot" in (await fleet.state("s", "failed"))["error"]

    await eventually(says_why)
    await fleet.want("rs", {"value": "reboot-2"})
    await fleet.stays_quiet()
    listed = json.loads((await processes.run("operations", "-o", "json")).stdout)
    assert [one["once"] for one in listed] == [["Reboot"]] * 2

    assert (await processes.run("retry", "Procedure", "r", "--once", "repeat")).returncode == 0
    await fleet.handle("s").signal("retry", "skip")
    await fleet.key_sees(done="rs")
    assert await fleet.steps("r") == REBOOTED * 2
    assert await fleet.steps("s") == [*REBOOTED, "begin", "note", "finish"]
    assert [len(set(await boots_noted(fleet, item))) for item in "rs"] == [2, 1]


@pytest.mark.slow
async def test_a_terminated_operation_needs_the_same_choice(fleet, processes):
    await fleet.start()
    await fleet.open("a")
    await fleet.want("a", REBOOTS)
    await fleet.state("a", "running", step=BACK)
    await fleet.handle("a").terminate()
    await fleet.open(["a-back"])
    assert "--once repeat or --once skip" in (await processes.run("retry", "Procedure", "a")).stderr
    assert (await processes.run("retry", "Procedure", "a", "--once", "skip")).returncode == 0
    await fleet.ran("a", ["begin", "reboot", "begin", "note", "finish"])


@pytest.mark.slow
@pytest.mark.parametrize("count_failed", [True, False])
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_an_abort_stands_whatever_is_wanted_until_a_retry(fleet, count_failed):
    options = {"cancel_unwanted": True, "count_failed": count_failed}
    await fleet.start()
    await fleet.want("a", REBOOTS, **options)
    await fleet.waits("a")
    await fleet.handle("a").signal("abort", "wrong kernel")
    await fleet.key_sees(failed="a")
    await fleet.open(["a", "a-back"])
    for items, value in (("a", "reboot-2"), ("", "reboot"), ("a", "reboot")):
        await fleet.want(items, {"value": value}, **options)
        await fleet.stays_quiet()
    assert (await fleet.state("a", "failed"))["error"] == "aborted: wrong kernel"
    await fleet.handle("a").signal("retry")
    await fleet.ran("a", ["begin", "finish", *REBOOTED])


async def test_an_abort_of_a_failed_operation_keeps_a_new_input_from_running_it(fleet):
    await fleet.start()
    await fleet.trouble("a", "begin", "fatal")
    await fleet.want("a", REBOOTS)
    await fleet.key_sees(failed="a")
    await fleet.handle("a").signal("abort")
    await fleet.want("a", {"value": "reboot-2"})
    await fleet.stays_quiet()
    assert await fleet.steps("a") == ["begin"]


@pytest.mark.slow
async def test_an_item_that_is_retried_while_unwanted_is_done_with_its_input(fleet):
    await fleet.start()
    await fleet.open(["a", "a-back"])
    await fleet.trouble("a", "note", "fatal")
    await fleet.want("a", REBOOTS)
    await fleet.key_sees(failed="a")
    await fleet.want("", REBOOTS)
    await fleet.reconcile()
    await fleet.trouble("a", "note", "hang")
    await fleet.handle("a").signal("retry", "skip")
    await fleet.ran("a", [*REBOOTED, "begin", "note"])
    await fleet.want("a", REBOOTS)
    await fleet.reconcile()
    await fleet.trouble("a", "note", "")
    await fleet.key_sees(done="a")
    await fleet.stays_quiet()
    assert (await fleet.steps("a")).count("reboot") == 1


@pytest.mark.slow
async def test_a_cancellation_undoes_neither_a_suspension_nor_a_termination_that_the_key_missed(
    fleet, processes
):
    await fleet.start()
    await fleet.trouble("f", "begin", "fatal")
    await fleet.want("stf", REBOOTS)
    await fleet.waits("st")
    await fleet.key_sees(failed="f")
    # Only the run that started an operation hears of its termination.
    assert "is restarted" in (await processes.run("reconcile", "--restart", "fleet", fleet.key())).stdout
    await fleet.handle("s").signal("suspend")
    await fleet.state("s", "suspended")
    for item in "tf":
        await fleet.handle(item).terminate()
    await fleet.want("f", {"value": "reboot-2"}, cancel_unwanted=True)
    await fleet.state("s", "cancelled")
    await fleet.open("stf")
    await fleet.want("stf", {"value": "reboot-2"}, cancel_unwanted=True)
    await fleet.key_sees(failed="fst")
    assert [await fleet.steps(item) for item in "stf"] == [["begin", "finish"], ["begin"], ["begin"]]


async def gives_up_on_a_once_step_in_its_clean_up(operation, job):
    try:
        await operation.write(note, job)
    finally:
        step = asyncio.create_task(operation.write(reboot, job, once=True))
        # This lets the step be scheduled, within the same workflow task.
        for _ in range(3):
            await workflow.wait_condition(lambda: True)
        step.cancel()
        await asyncio.gather(step, return_exceptions=True)
        await operation.write(note, job)


async def test_a_once_step_that_is_cancelled_before_it_begins_holds_nothing_up(fleet, monkeypatch):
    monkeypatch.setitem(BODIES, "own", gives_up_on_a_once_step_in_its_clean_up)
    await fleet.start()
    await fleet.want("a", {"value": "own"})
    await fleet.state("a")
    assert await fleet.steps("a") == ["note", "note"]
