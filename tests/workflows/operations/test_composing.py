"""Rollback, pre-emption and results."""

import asyncio
from datetime import timedelta

import pytest
from structlog.testing import CapturingLogger

from longwatch.client import gate
from longwatch.testing import eventually
from tests.support import temporal_data
from tests.support.procedures import WAIT, gate_is_open
from tests.workflows.operations.composing import BODIES, PATH, Change, changes, do, roll, undo  # noqa: F401

# ruff: noqa: F811
BEGUN = ["one", "two"]
UNDONE = [*BEGUN, "undo-two", "undo-one"]


@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_pass_gets_what_perform_returned_for_as_long_as_the_item_is_done(changes):
    await changes.start()
    await changes.open("a")
    await changes.want("ab", {"sleep": 2})
    status = await changes.key_sees(done="a", running="b")
    assert status["details"]["results"] == {"a": {"item": "a", "text": "xx"}}
    assert (await changes.reconcile())["recent"][0]["message"] == '{"a": "Receipt"}'
    assert (await changes.handle("a").query("status"))["result"] == {"item": "a", "text": "xx"}
    assert await changes.steps("a") == [*BEGUN, "switch"]

    await changes.key_handle().terminate()
    assert (await changes.reconcile())["details"]["results"] == {"a": {"item": "a", "text": "xx"}}

    await changes.trouble("a", "one", "hang")
    await changes.want("ab", {"sleep": 3})
    assert (await changes.key_sees(running="ab"))["details"]["results"] == {}


async def test_a_result_that_a_deploy_made_unreadable_is_left_out_and_passes_go_on(changes, monkeypatch):
    async def count(operation, job):
        return 7

    await changes.start()
    await changes.open("a")
    await changes.want("a")
    await changes.key_sees(done="a")
    await changes.harness.stop()
    monkeypatch.setitem(Change.perform.__annotations__, "return", int)
    monkeypatch.setitem(BODIES, "", count)
    monkeypatch.setattr("longwatch.workflows.key.workflow.log", log := CapturingLogger())
    await changes.start()
    await changes.want("ab")
    status = await changes.key_sees(done="ab")
    assert status["details"]["results"] == {"b": 7}
    assert "failed" not in {one["outcome"] for one in status["recent"]}
    assert await changes.steps("a") == [*BEGUN, "switch"]
    warnings = [call.kwargs for call in log.calls]
    assert {(line["operation"], line["items"]) for line in warnings} == {("Change", "a")}
    assert "valid integer" in warnings[0]["error"]


async def test_a_result_over_the_limit_fails_the_operation_and_says_so(changes):
    await changes.start()
    await changes.open("a")
    await changes.want("a", {"sleep": 1024})
    assert "over the limit of 1 KiB" in (await changes.state("a", "failed"))["error"]


async def test_a_write_of_a_pass_takes_any_number_of_arguments(changes):
    await changes.start()
    await changes.want("", write=True)

    async def has_written():
        return (await changes.steps("key"))[:2] == ["nothing", "two-2"]

    await eventually(has_written)


@pytest.mark.promise(name="clean-up")
async def test_undo_steps_run_last_first_and_one_that_fails_stops_no_other(changes):
    await changes.start()
    await changes.trouble("a", "two", "fatal")
    await changes.trouble("a", "undo-two", "fatal")
    await changes.want("a")
    failed = await changes.state("a", "failed")
    assert failed["error"] == "Do failed: two is broken; then Undo failed: undo-two is broken"
    assert await changes.steps("a") == UNDONE


async def swallow(operation, job):
    try:
        await roll(operation, job)
    except asyncio.CancelledError:
        await operation.write(do, job.item, f"heard-{operation.cancel_reason}")


async def test_undo_steps_run_after_an_abort_even_if_perform_swallows_it(changes, monkeypatch):
    monkeypatch.setitem(BODIES, "swallow", swallow)
    await changes.start()
    await changes.want("a", {"value": "swallow"})
    await changes.waits("a")
    await changes.handle("a").signal("abort", "oops")
    assert (await changes.state("a", "failed"))["error"] == "aborted: oops"
    assert await changes.steps("a") == [*BEGUN, "heard-oops", "undo-two", "undo-one"]


async def register_badly(operation, job):
    operation.on_failure(undo, job.item, "one", "too many")
    await operation.write(do, job.item, "one")


async def look_too_often(operation, job):
    await operation.until(gate_is_open, job, timeout=None, every=timedelta())


@pytest.mark.parametrize(
    ("body", "error"), [(register_badly, "takes 2 arguments"), (look_too_often, "at least 0.5 s")]
)
async def test_a_mistaken_call_fails_before_the_work(changes, monkeypatch, body, error):
    monkeypatch.setitem(BODIES, "mistake", body)
    await changes.start()
    await changes.want("a", {"value": "mistake"})
    assert error in (await changes.state("a", "failed"))["error"]
    assert await changes.steps("a") == []


async def test_a_wait_looks_as_often_as_it_is_told_at_what_cannot_be_watched(changes, monkeypatch):
    looks = []

    async def fifth_look(ctx):
        looks.append(ctx.key)
        return {"a": "open"} if len(looks) == 5 else {}

    async def wait(operation, job):
        await operation.until(gate_is_open, job, timeout=timedelta(seconds=29), every=timedelta(seconds=0.5))

    monkeypatch.setattr("tests.support.procedures.gates_of", fifth_look)
    monkeypatch.setitem(BODIES, "wait", wait)
    await changes.start()
    await changes.want("a", {"value": "wait"})
    await changes.state("a", timeout=40)
    assert len(looks) == 5


@pytest.mark.promise(name="clean-up")
async def test_cancel_rolls_one_item_back_and_keeps_it_from_starting_while_it_is_called(changes):
    await changes.start()
    await changes.want("ab")
    await changes.waits("ab")
    await changes.want("ab", cancel={"a": 600, "unknown": 0})
    assert (await changes.state("a", "cancelled"))["error"] == "aborted: failover"
    await changes.key_sees(running="b", waiting="a")
    await changes.stays_quiet()
    assert (await changes.steps("a"), await changes.reasons("a")) == (UNDONE, {"failover"})

    await changes.want("ab")
    await changes.ran("a", UNDONE + BEGUN)


@pytest.mark.promise(name="clean-up")
async def test_a_clean_up_is_cut_off_after_its_grace_and_the_item_stays_failed(changes):
    await changes.start()
    await changes.trouble("a", "undo-two", "hang")
    await changes.want("a")
    await changes.waits("a")
    await changes.want("a", cancel={"a": 600})
    await changes.ran("a", [*BEGUN, "undo-two"])
    await changes.want("a", cancel={"a": 1})
    failed = await changes.state("a", "failed")
    assert failed["error"] == "aborted: failover; then its clean-up was cut off when its grace period ended"

    await changes.trouble("a", "undo-two", "")
    await changes.want("a")
    await changes.key_sees(failed="a")
    await changes.stays_quiet()
    assert await changes.steps("a") == [*BEGUN, "undo-two"]


@pytest.mark.parametrize("stop", ["failure", "abort"])
@pytest.mark.promise(name="clean-up")
async def test_cancel_leaves_a_failure_standing_that_is_still_rolling_back(changes, stop):
    await changes.start()
    await changes.trouble("a", "undo-two", "hang")
    await changes.trouble("a", "two", "fatal" if stop == "failure" else "")
    await changes.want("a")
    if stop == "abort":
        await changes.waits("a")
        await changes.handle("a").signal("abort")
    await changes.ran("a", [*BEGUN, "undo-two"])
    await changes.want("a", cancel={"a": 600})
    await changes.reconcile()
    await changes.trouble("a", "undo-two", "")
    await changes.key_sees(failed="a")

    await changes.want("a")
    await changes.stays_quiet()
    assert await changes.steps("a") == UNDONE


@pytest.mark.promise(name="clean-up")
async def test_a_pass_sees_a_stuck_operation_and_can_cancel_it(changes, monkeypatch):
    await changes.start()
    await changes.want("a")
    await changes.waits("a")
    await changes.harness.stop()
    monkeypatch.setattr(Change, "is_unpatched", True)
    await changes.start()
    await changes.open("a")
    await changes.state("a", "stuck")
    await changes.reconcile()
    assert "ondeterminis" in (await changes.reconcile())["details"]["stuck"]["a"]

    await changes.want("a", cancel={"a": 1})
    status = await changes.key_sees(failed="a", stuck="")
    assert status["details"]["failed"]["a"] == "cancelled while stuck, so its clean-up did not run"
    assert await changes.steps("a") == BEGUN


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.promise(name="clean-up")
async def test_a_rollback_runs_whole_with_the_worker_killed_after_each_step(changes, harness):
    await changes.start(worker=False)
    kills = await harness.start_crashing_worker(PATH)
    await changes.want("a")
    await changes.state("a", "running", step=WAIT, timeout=120)
    await changes.want("a", cancel={"a": 600})
    await changes.state("a", "cancelled", timeout=120)
    assert kills == ["do", "do", "gate_is_open", "undo", "undo"]
    assert (await changes.steps("a"), await changes.reasons("a")) == (UNDONE, {"failover"})


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_result_and_a_cut_off_outlive_the_loss_of_temporal(stack, changes, harness, monkeypatch):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    await changes.start()
    await changes.open("a")
    await changes.trouble("b", "undo-two", "hang")
    await changes.want("ab")
    await changes.waits("b")
    await changes.want("ab", cancel={"b": 1})
    await changes.key_sees(done="a", failed="b")
    await changes.want("ab")
    await changes.reconcile()
    await harness.stop()
    before = await changes.records()

    await temporal_data.restore(stack, None)
    await changes.start()
    status = await changes.key_sees(done="a", failed="b", timeout=90)
    assert status["details"]["results"] == {"a": {"item": "a", "text": ""}}
    assert await changes.records() == before


@pytest.mark.parametrize("cancel_unwanted", [False, True])
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_a_failure_is_not_forgotten_while_its_item_is_left_out(changes, cancel_unwanted):
    await changes.start()
    await changes.trouble("a", "two", "fatal")
    await changes.want("a")
    await changes.key_sees(failed="a")
    await changes.trouble("a", "two", "")
    await changes.want("", cancel_unwanted=cancel_unwanted)
    await changes.reconcile()
    await changes.key_sees(failed="" if cancel_unwanted else "a")

    await changes.want("a")
    assert (await changes.state("a", "failed"))["error"] == "Do failed: two is broken"
    await changes.stays_quiet()
    assert await changes.steps("a") == UNDONE
    await changes.harness.retry(Change, "a")
    await changes.ran("a", UNDONE + BEGUN)


async def test_a_pass_sees_each_items_step_and_whether_its_input_has_changed(changes):
    await changes.start()
    await changes.want("a")
    await changes.waits("a")
    await changes.want("a", {"sleep": 1})

    async def is_seen():
        details = (await changes.reconcile())["details"]
        assert details["progress"] == {"a": "Wait for the gate, waiting for the gate of a"}
        return details["outdated"] == ["a"]

    await eventually(is_seen)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.promise(name="steps-keep-their-place")
async def test_progress_a_changed_input_and_a_result_reach_the_pass_through_kills(changes, harness):
    await changes.start(worker=False)
    kills = await harness.start_crashing_worker(PATH)
    await changes.want("a", {"sleep": 1})
    await changes.state("a", "running", step=WAIT, timeout=120)
    await changes.want("a", {"sleep": 2})

    async def is_seen():
        details = (await changes.reconcile())["details"]
        assert details["progress"] == {"a": "Wait for the gate, waiting for the gate of a"}
        return details["outdated"] == ["a"]

    await eventually(is_seen, 60)
    await changes.want("a", {"sleep": 1})
    await changes.open("a")
    status = await changes.key_sees(done="a", timeout=120)
    assert status["details"]["results"] == {"a": {"item": "a", "text": "x"}}
    assert kills == ["do", "do", "gate_is_open", "do"]


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.promise(name="honest-status")
async def test_a_stuck_operation_that_temporal_loses_is_stuck_no_longer(stack, changes, harness, monkeypatch):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    await changes.start()
    await changes.want("a")
    await changes.waits("a")
    await harness.stop()
    monkeypatch.setattr(Change, "is_unpatched", True)
    await changes.start()
    await changes.open("a")
    await changes.state("a", "stuck")
    await changes.reconcile()
    assert "a" in (await changes.reconcile())["details"]["stuck"]
    await harness.stop()

    await temporal_data.wipe(stack)
    await changes.start()
    await changes.key_sees(done="a", stuck="", timeout=90)
    assert await changes.steps("a") == [*BEGUN, *BEGUN, "switch"]
