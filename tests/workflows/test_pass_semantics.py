"""A pass means what its code says, through failures, conflicts, cancellations, suspensions and long waits."""

import asyncio

import pytest
from temporalio.client import WorkflowFailureError

from longwatch.activities import guard
from longwatch.activities.long_steps import LongSteps
from longwatch.core.text import iso_time
from longwatch.testing import eventually
from longwatch.workflows.key import dispatch
from tests.support.replaying import replay_errors
from tests.workflows.pass_cases import HOUR, Cases, act, annotate, done, faults, look


@pytest.fixture
async def case(script, monkeypatch):
    """Start one case. Afterwards, while `monkeypatch` still holds, check that every run replays."""
    done.clear()
    faults.clear()
    script.declare(workflow=Cases, steps=[act, look, annotate], window=HOUR)
    names = []

    async def start(name, **injected):
        faults.update({what.replace("_", " "): fault for what, fault in injected.items()})
        names.append(name)
        await script.start()
        await script.put(name)

    yield start
    histories = [await script.handle(names[0]).fetch_history(), *await script.runs()]
    assert await replay_errors(histories, [script.controller]) == []


async def memo(script, name, **wanted):
    async def reached():
        listing = await (await script.handle(name).describe()).memo_value("longwatch")
        assert {field: listing.get(field) for field in wanted} == wanted
        return listing

    return await eventually(reached, 15)


@pytest.mark.promise(name="one-pass-at-a-time")
async def test_no_branch_of_a_failed_gather_runs_beside_the_retry(case, script):
    await case("hosts", stop_a="error")
    status = await script.status("hosts", passes=2, state="idle")
    assert [one["outcome"] for one in status["recent"]] == ["done", "failed"]
    assert done == [f"{verb} {host}" for host in "abc" for verb in ("stop", "start")]


@pytest.mark.parametrize("name", ["group", pytest.param("slowgroup", marks=pytest.mark.slow)])
@pytest.mark.promise(name="one-pass-at-a-time")
async def test_a_step_that_a_task_group_cancels_has_stopped_before_the_retry(case, script, name):
    await case(name, hang=asyncio.Event(), fail="error")
    await script.status(name, passes=2, state="idle")
    assert (done[0], sorted(done[1:])) == ("cancelled hang", ["fail", "hang"])


@pytest.mark.slow
async def test_a_long_step_is_stopped_even_if_the_wait_for_it_had_not_begun(case, script, monkeypatch):
    serve = LongSteps.serve

    async def serve_after_the_cancellation(self):
        await eventually(lambda: "fail" not in faults)
        await eventually(lambda: script.events("activity_task_canceled", "slowgroup"))
        await serve(self)

    monkeypatch.setattr(LongSteps, "serve", serve_after_the_cancellation)
    monkeypatch.setattr(dispatch, "SLOT_SECONDS", 0)
    await case("slowgroup", hang=asyncio.Event(), fail="error")
    await script.status("slowgroup", passes=2, state="idle")
    assert (done[0], sorted(done[1:])) == ("cancelled hang", ["fail", "hang"])


@pytest.mark.promise(name="one-pass-at-a-time")
async def test_a_conflict_runs_finally_blocks_and_its_restart_is_on_the_record(case, script):
    await case("alerts", resize="conflict")
    (record,) = (await script.status("alerts", state="idle"))["recent"]
    assert done == ["silence", "restore", "silence", "resize", "restore"]
    assert (record["outcome"], record["restarts"]) == ("done", 1)
    assert "has been modified" in record["restart_reason"]


@pytest.mark.promise(name="one-pass-at-a-time")
async def test_a_conflict_after_a_sleep_fails_the_pass_instead_of_repeating_the_sleep(case, script):
    await case("ticket", resize="conflict")
    first = (await script.status("ticket", state="idle"))["recent"][-1]
    assert (first["outcome"], first["restarts"]) == ("failed", 0)
    assert "has been modified" in first["message"]
    assert "docs/write/operations.md" in first["message"]
    assert done == ["open", "open", "resize"]


@pytest.mark.promise(name="clean-up")
async def test_every_clean_up_step_runs_after_a_cancellation(case, script):
    await case("taint")
    await script.status("taint", passes=0, state="running")
    await script.handle("taint").cancel()
    with pytest.raises(WorkflowFailureError):
        await script.handle("taint").result()
    assert done == ["remove taint", "release lease"]
    assert (await script.handle("taint").describe()).status.name == "CANCELED"


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_busy_keys_sleep_ends_on_time_and_repeats_nothing(case, script, monkeypatch):
    monkeypatch.setattr(dispatch, "_RUN_EVENTS_IN_MID_PASS", 40)
    await case("soak")
    await eventually(lambda: done)

    async def ended():
        await asyncio.gather(*(script.handle("soak").signal("reconcile") for _ in range(10)))
        return "end" in done

    await eventually(ended, 20)
    status = await script.status("soak")
    assert done == ["begin", "end"]
    assert status["details"] == {"soaks": 1}
    assert status["recent"][0]["seconds"] >= 4
    assert await eventually(script.runs)


@pytest.mark.slow
@pytest.mark.promise(name="steps-keep-their-place")
async def test_a_pass_longer_than_a_run_finishes_and_repeats_nothing(case, script, monkeypatch):
    monkeypatch.setattr(dispatch, "_RUN_EVENTS_IN_MID_PASS", 40)
    await case("shards")
    assert (await script.status("shards", state="idle", timeout=20))["passes"] == 1
    assert done == ["rotate", *(f"shard {number}" for number in range(30))]
    assert await eventually(script.runs)


@pytest.mark.promise(name="suspension")
async def test_a_suspended_pass_stops_before_its_next_write_and_goes_on_after_resume(case, script):
    gate = asyncio.Event()
    await case("zones", shift_0=gate)
    await eventually(lambda: not faults)
    await script.handle("zones").signal("suspend")
    await script.status("zones", passes=0, state="suspended", timeout=10)
    gate.set()
    await eventually(lambda: done)
    assert (await memo(script, "zones", state="suspended"))["running_since"]
    await asyncio.sleep(0.5)
    assert done == ["shift 0"]

    await script.handle("zones").signal("resume")
    await script.status("zones")
    assert done == ["shift 0", "shift 1", "shift 2"]


@pytest.mark.promise(name="honest-status")
async def test_a_long_pass_shows_in_the_memo_as_running_and_since_when(case, script):
    await case("patient")
    status = await script.status("patient", passes=0, state="running")
    listing = await memo(script, "patient", state="running", passes=0)
    assert status["running_since"] == iso_time(listing["running_since"])
    await script.handle("patient").signal("suspend")
    await memo(script, "patient", state="suspended", running_since=listing["running_since"])


@pytest.mark.promise(name="honest-status")
async def test_a_short_pass_writes_the_memo_once_and_needs_no_patch_marker(case, script, monkeypatch):
    monkeypatch.setattr(dispatch, "SLOT_SECONDS", 5)
    await case("zones")
    await script.status("zones", state="idle")
    assert len(await script.events("workflow_properties_modified", "zones")) == 1
    assert len(await script.events("marker_recorded", "zones")) == 3


@pytest.mark.promise(name="fresh-writes")
async def test_a_plans_age_counts_from_the_read_that_made_it(case, script, monkeypatch):
    monkeypatch.setattr(guard, "PLAN_LIFETIME", 1.4)
    await case("aged")
    assert "the plan went stale" in (await script.status("aged"))["recent"][-1]["message"]
    assert "wrote plan" not in done
    assert done[:3] == ["plan", "other", "wrote other"]
