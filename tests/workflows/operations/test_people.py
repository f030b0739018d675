"""Suspending, aborting, retrying and terminating operations, and changing their code."""

import asyncio
import json
import time
from datetime import timedelta

import pytest
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import WorkflowExecutionStatus

from longwatch.kube import EVENT
from longwatch.testing import eventually
from tests.support import procedures
from tests.support.procedures import CUT_SHORT, WAIT, WHOLE, Procedure


@pytest.mark.slow
@pytest.mark.promise(name="suspension")
async def test_a_suspended_key_starts_nothing_and_its_operations_and_their_timeouts_stand_still(fleet):
    await fleet.start()
    await fleet.trouble("b", "begin", "hang")
    began = time.time()
    await fleet.want("abc", {"wait": 3600}, limit=2)
    await fleet.waits("a")
    await fleet.ran("b", ["begin"])
    await fleet.key_handle().signal("suspend")
    await fleet.state("a", "suspended")
    await fleet.state("b", "suspended")
    await fleet.trouble("b", "begin", "")

    async def has_stopped_waiting():
        described = (await fleet.handle("a").describe()).raw_description
        return not described.pending_activities and not described.HasField("pending_workflow_task")

    await eventually(has_stopped_waiting)
    most_time_used = time.time() - began
    await asyncio.sleep(4.5)
    await fleet.open("bc")
    assert [await fleet.steps(item) for item in "abc"] == [["begin"], ["begin"], []]

    await fleet.key_handle().signal("resume")
    await fleet.ran("b", WHOLE)

    async def timeouts_of_the_wait():
        events = (await fleet.handle("a").fetch_history()).events
        scheduled = [event.activity_task_scheduled_event_attributes for event in events]
        waits = [one for one in scheduled if one.activity_type.name.endswith(".gate_is_open")]
        return len(waits) == 2 and [json.loads(one.input.payloads[0].data)["timeout"] for one in waits]

    whole, left = await eventually(timeouts_of_the_wait)
    assert 0 < whole - left <= most_time_used
    await fleet.open("a")
    await fleet.key_sees(done="abc")
    assert await fleet.steps("a") == WHOLE


@pytest.mark.promise(name="suspension")
async def test_a_wait_that_is_suspended_in_its_last_look_does_not_time_out(fleet, monkeypatch):
    async def wait_briefly(operation, job):
        await operation.until(procedures.gate_is_open, job, timeout=timedelta(milliseconds=1))

    async def activities_are(*states):
        pending = (await fleet.handle("a").describe()).raw_description.pending_activities
        return tuple(each.state for each in pending) == states

    async def suspend_meanwhile(_):
        await fleet.handle("a").signal("suspend")
        await eventually(lambda: activities_are(PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED))
        return {}

    monkeypatch.setitem(procedures.BODIES, "brief", wait_briefly)
    with monkeypatch.context() as patch:
        patch.setattr(procedures, "gates_of", suspend_meanwhile)
        await fleet.start()
        await fleet.want("a", {"value": "brief"})
        await fleet.state("a", "suspended")
        await eventually(activities_are)
    await fleet.open("a")
    await fleet.handle("a").signal("resume")
    await fleet.state("a", "done")


@pytest.mark.promise(name="suspension")
async def test_resuming_a_key_leaves_suspended_an_operation_that_a_person_suspended(fleet):
    await fleet.start()
    await fleet.want("ab")
    await fleet.waits("ab")
    await fleet.handle("a").signal("suspend")
    await fleet.key_handle().signal("suspend")
    await fleet.state("b", "suspended")
    await fleet.key_handle().signal("resume")
    await fleet.waits("b")
    await fleet.state("a", "suspended")
    await fleet.handle("a").signal("resume")
    await fleet.open("a")
    await fleet.ran("a", WHOLE)


@pytest.mark.promise(name="bad-input")
async def test_the_temporal_cli_aborts_retries_and_queries_and_no_signal_wedges_an_operation(stack, fleet):
    async def temporal(*arguments):
        return await asyncio.to_thread(stack.temporal, "workflow", *arguments, "-w", fleet.handle("a").id)

    await fleet.start()
    await fleet.want("a")
    await fleet.waits("a")
    for name in ("retry", "resume", "longwatch.dismiss", "longwatch.restart", "longwatch.hold", "unknown"):
        for arguments in ([], [None], ["text", {"a": 1}, 3]):
            await fleet.handle("a").signal(name, args=arguments)
    for arguments in ([], [None], [{"news": "done"}]):
        await fleet.key_handle().signal("longwatch.report", args=arguments)
    status = json.loads((await temporal("query", "--name", "status", "-o", "json")).stdout)["queryResult"][0]
    assert (status["state"], status["step"], status["key"]) == ("running", WAIT, fleet.key())

    await temporal("signal", "--name", "abort", "--input", '"wrong kernel"')
    assert (await fleet.state("a", "failed"))["error"] == "aborted: wrong kernel"
    await fleet.open("a")
    await temporal("signal", "--name", "retry")
    await fleet.key_sees(done="a")
    assert await fleet.steps("a") == CUT_SHORT + WHOLE


@pytest.mark.promise(name="limits-and-holds")
async def test_a_retry_waits_for_a_place_and_finishes_an_item_that_looks_unwanted(fleet):
    await fleet.start()
    await fleet.trouble("a", "begin", "fatal")
    await fleet.want("ab", {"value": "1"}, limit=1, count_failed=False)
    await fleet.key_sees(failed="a", running="b")
    await fleet.trouble("a", "begin", "")
    await fleet.handle("a").signal("retry")
    await fleet.state("a", "retrying")
    await fleet.want("b", {"value": "1"}, limit=1)
    await fleet.reconcile()
    assert await fleet.steps("a") == ["begin"]
    await fleet.open("ab")
    await fleet.ran("a", ["begin", *WHOLE])
    assert {record["value"] for record in await fleet.records()} == {"1"}


@pytest.mark.promise(name="stopped-stays-stopped")
async def test_a_terminated_operation_counts_as_failed_until_it_is_retried(fleet, processes):
    await fleet.start()
    await fleet.want("ab", limit=1)
    await fleet.waits("a")
    await fleet.handle("a").terminate()
    status = await fleet.key_sees(failed="a", waiting="b")
    assert status["error"] == "Procedure a: its workflow was terminated, with no clean-up"
    events = await fleet.kube.list(EVENT, fleet.namespace)
    assert ["terminated" in event["note"] for event in events if event["type"] == "Warning"] == [True]
    await fleet.open("ab")
    await fleet.reconcile()
    assert (await fleet.handle("a").describe()).status == WorkflowExecutionStatus.TERMINATED

    assert (await processes.run("retry", "Procedure", "a")).stdout == "Procedure a is running again\n"
    await fleet.key_sees(done="ab")
    assert await fleet.steps("a") == ["begin", *WHOLE]


async def deploy(fleet, monkeypatch, change):
    await fleet.harness.stop()
    monkeypatch.setattr(Procedure, "change", change)
    await fleet.start()


@pytest.mark.slow
@pytest.mark.promise(name="upgrades")
async def test_patched_code_carries_open_operations_on_and_failed_ones_need_no_patch(fleet, monkeypatch):
    await fleet.start()
    await fleet.trouble("b", "begin", "fatal")
    await fleet.want("ab")
    await fleet.key_sees(running="a", failed="b")
    await fleet.waits("a")
    await deploy(fleet, monkeypatch, "patched")
    await fleet.open("ab")
    await fleet.key_sees(done="a")
    assert await fleet.steps("a") == WHOLE

    await deploy(fleet, monkeypatch, "unpatched")
    await fleet.trouble("b", "begin", "")
    await fleet.handle("b").signal("retry")
    await fleet.key_sees(done="ab")


@pytest.mark.parametrize("how", ["command", "signal"])
@pytest.mark.slow
@pytest.mark.promise(name="upgrades")
async def test_unpatched_code_shows_as_stuck_and_an_abort_frees_the_place(fleet, processes, monkeypatch, how):
    await fleet.start()
    await fleet.want("ab", limit=1)
    await fleet.waits("a")
    await deploy(fleet, monkeypatch, "unpatched")
    await fleet.open("ab")
    assert "ondeterminis" in (await fleet.state("a", "stuck"))["error"]
    status = await fleet.reconcile()
    assert (status["state"], status["faults"][0]["reason"]) == ("stalled", "OperationStuck")

    if how == "command":
        assert "Its clean-up did not run" in (await processes.run("abort", "Procedure", "a")).stdout
    else:
        await fleet.handle("a").signal("abort")

        async def is_noticed():
            # The key looks once a minute, and when a person asks for a pass.
            return (await fleet.reconcile())["details"]["failed"]

        await eventually(is_noticed)
    await fleet.key_sees(failed="a", done="b")
    assert await fleet.steps("a") == ["begin"]


@pytest.mark.promise(name="clean-up")
async def test_gone_does_not_wait_for_an_operation_that_is_terminated_during_its_clean_up(fleet):
    await fleet.start()
    await fleet.trouble("a", "tidy", "hang")
    await fleet.trouble("b", "tidy", "fatal")
    await fleet.want("ab")
    await fleet.waits("ab")
    await fleet.remove()
    await fleet.state("a", "aborting", step="Tidy")
    await fleet.state("b", "cancelled")
    await fleet.handle("a").terminate()
    await fleet.trouble("a", "tidy", "")
    await fleet.key_handle().signal("reconcile")
    await asyncio.wait_for(fleet.key_handle().result(), 15)
    warnings = [e["note"] for e in await fleet.kube.list(EVENT, fleet.namespace) if e["type"] == "Warning"]
    assert (
        "Procedure b failed: aborted: its key no longer wants it; then Tidy failed: tidy is broken"
        in warnings
    )


@pytest.mark.parametrize("how", ["cancel", "abort a retry"])
@pytest.mark.slow
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_stopping_a_failed_operation_never_makes_it_run_again(fleet, processes, how):
    await fleet.start()
    await fleet.trouble("a", "begin", "fatal")
    await fleet.want("ab", limit=1, count_failed=False)
    await fleet.key_sees(failed="a", running="b")
    await fleet.trouble("a", "begin", "")
    if how == "cancel":
        await fleet.handle("a").cancel()
    else:
        await fleet.handle("a").signal("retry")
        await fleet.state("a", "retrying")
        assert "Procedure a is failed" in (await processes.run("abort", "Procedure", "a")).stdout
    await fleet.open("ab")
    await fleet.key_sees(done="b")
    await fleet.reconcile()
    assert await fleet.steps("a") == ["begin"]

    await fleet.handle("a").signal("retry")
    await fleet.key_sees(done="ab")


@pytest.mark.promise(name="limits-and-holds")
async def test_a_restarted_key_counts_operations_that_temporal_does_not_list_yet(
    fleet, processes, monkeypatch
):
    await fleet.start()
    await fleet.want("ab", limit=1)
    await fleet.waits("a")
    # A prefix that no id has stands for a listing that lags.
    monkeypatch.setattr("longwatch.client.operations.operation_prefix", lambda instance, _: f"{instance}~~")
    restarted = await processes.run("reconcile", "--restart", "fleet", fleet.key())
    assert restarted.returncode == 0, restarted.stderr
    details = (await fleet.reconcile())["details"]
    assert (details["running"], details["waiting"]) == (["a"], ["b"])
