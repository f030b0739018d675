"""The promises of a key's workflow: one pass at a time, debouncing, backoff and continue-as-new."""

import asyncio
import time
from datetime import datetime, timedelta

import pytest
from temporalio.client import WorkflowExecutionStatus
from temporalio.worker import Replayer

from longwatch import Again, Failed, Gone, LongwatchPlugin, Stalled
from longwatch.testing import eventually
from longwatch.workflows.key import dispatch
from tests.support.scripted import kinds, seconds

HOUR = timedelta(hours=1)


def returning(outcome):
    async def action(_):
        return outcome

    return action


async def raising(_):
    raise TimeoutError("no answer")


async def roll_over(script):
    """Send unknown signals, which only lengthen the history, until a new run has begun."""
    first = (await script.handle().describe()).run_id

    async def rolled():
        await asyncio.gather(*(script.handle().signal("filler") for _ in range(25)))
        return (await script.handle().describe()).run_id != first

    await eventually(rolled)


@pytest.mark.promise(name="one-pass-at-a-time")
async def test_wake_ups_during_a_pass_cause_exactly_one_more_and_never_a_second_at_once(script):
    gate = asyncio.Event()

    async def blocked(_):
        await gate.wait()

    script.action = blocked
    await script.start()
    await script.put()
    await eventually(lambda: script.passes)
    for _ in range(5):
        await script.handle().signal("reconcile")
    await asyncio.sleep(0.5)
    assert len(script.passes) == 1
    gate.set()

    status = await script.status(passes=2, state="idle")
    assert status["passes"] == len(script.passes) == 2
    assert status["recent"][0]["causes"] == [{"kind": "manual", "reason": "", "count": 5}]


@pytest.mark.promise(name="no-needless-work")
async def test_a_quiet_key_runs_with_no_timer_and_later_wake_ups_share_one_fixed_deadline(script):
    script.declare(window=HOUR)
    await script.start()
    await script.put()
    first = (await script.status(state="idle", next_deadline=None))["recent"][0]
    assert not await script.timers()

    for _ in range(3):
        await script.handle().signal("reconcile")
        status = await script.status(state="pending")
        deadline = datetime.fromisoformat(status["next_deadline"])
        assert deadline - datetime.fromisoformat(first["started_at"]) == HOUR
    assert len(await script.timers()) == 1
    assert len(script.passes) == 1


@pytest.mark.promise(name="no-needless-work")
async def test_a_controller_that_waits_first_gathers_a_burst_into_one_pass(script):
    script.declare(window=timedelta(seconds=2), wait_first=True)
    await script.start()
    for number in range(3):
        await script.put(n=number)
    await script.status()
    assert script.seen()[0] == {"n": "2"}
    assert script.passes[0].at - seconds((await script.signals())[0]) >= 2


async def test_an_open_workflow_follows_a_changed_window(harness, script):
    await script.start()
    await script.put()
    await script.status()
    await harness.stop()
    script.declare(window=HOUR)
    await script.start()
    await script.status(passes=2)
    await script.put(n=1)
    assert (await script.status(state="pending"))["next_deadline"]


@pytest.mark.promise(name="every-change")
async def test_failures_back_off_and_a_wake_up_cuts_the_wait_short(script):
    script.action = raising
    await script.start()
    await script.put()
    status = await script.status(passes=2, state="failing", error="TimeoutError: no answer")
    assert kinds(status["recent"][0]) == ["event", "retry"]
    while status["failures"] < 12:
        await script.handle().signal("reconcile")
        status = await script.status(passes=status["passes"] + 1, state="failing")
    wait = datetime.fromisoformat(status["next_deadline"]).timestamp() - time.time()
    assert 200 < wait <= 300

    script.action = None
    await script.put(n=1)
    await script.status(state="idle", failures=0, error="", next_deadline=None)


@pytest.mark.parametrize(
    ("outcome", "state", "error", "has_deadline"),
    [
        (Again(HOUR), "idle", "", True),
        (Again(timedelta.max), "idle", "", True),
        (Stalled("spec is wrong"), "stalled", "spec is wrong", False),
        (Failed("try later", HOUR), "failing", "try later", True),
    ],
)
async def test_an_outcome_sets_the_state_and_the_deadline(script, outcome, state, error, has_deadline):
    script.action = returning(outcome)
    await script.start()
    await script.put()
    assert bool((await script.status(state=state, error=error))["next_deadline"]) is has_deadline


async def test_a_pass_that_asks_for_another_at_once_still_waits_on_a_timer(script):
    script.action = returning(Again(timedelta()))
    await script.start()
    await script.put()
    passes = (await script.status(passes=2))["passes"]
    assert len(await script.timers()) >= passes


async def test_a_pass_that_returns_something_else_is_told_what_it_may_return(script):
    script.action = returning(Gone)
    await script.start()
    await script.put()
    assert "must return None, Done()" in (await script.status(state="failing"))["error"]


@pytest.mark.promise(name="crash-safety")
async def test_the_workflow_stays_open_until_its_key_is_gone_and_the_next_event_starts_another(script):
    await script.start()
    await script.put()
    await script.status(state="idle")
    assert (await script.handle().describe()).status == WorkflowExecutionStatus.RUNNING
    script.action = returning(Gone())
    await script.remove()
    await script.handle().result()

    script.action = None
    await script.put()
    assert (await script.status(state="idle"))["passes"] == 1


@pytest.mark.promise(name="steps-keep-their-place")
async def test_continue_as_new_carries_counters_the_pending_wake_up_its_deadline_and_suspension(script):
    script.declare(window=HOUR)
    await script.start()
    await script.put()
    await script.status()
    await script.handle().signal("reconcile", "later")
    pending = await script.status(state="pending")
    await roll_over(script)
    assert await script.status() == pending

    await script.handle().signal("suspend")
    suspended = await script.status(state="suspended", suspension_recorded=True)
    await roll_over(script)
    assert await script.status() == suspended
    assert (await (await script.handle().describe()).memo_value("longwatch"))["state"] == "suspended"
    await script.handle().signal("resume")
    await script.status(state="pending", next_deadline=pending["next_deadline"])


@pytest.mark.promise(name="steps-keep-their-place")
async def test_continue_as_new_carries_a_backoff(script):
    script.action = raising
    await script.start()
    await script.put()
    status = await script.status(state="failing")
    while status["failures"] < 8:
        await script.handle().signal("reconcile")
        status = await script.status(passes=status["passes"] + 1, state="failing")
    await roll_over(script)
    assert await script.status() == status


@pytest.mark.slow
async def test_a_local_step_that_outlasts_a_workflow_task_replays(script, monkeypatch):
    """The SDK then renews the task, and on replay can present the chain as one task with the last time."""

    async def slow_once(_):
        script.action = None
        await asyncio.sleep(9)

    # Otherwise only a step that blocks the event loop would stay local for this long.
    monkeypatch.setattr(dispatch, "SLOT_SECONDS", 20)
    script.action = slow_once
    script.declare(window=timedelta(seconds=5))
    await script.start()
    await script.put()
    await eventually(lambda: script.events("marker_recorded"))
    await script.handle().signal("reconcile")
    live = await script.status(passes=2)

    replayer = Replayer(workflows=[], plugins=[LongwatchPlugin([script.controller])])
    await replayer.replay_workflow(await script.handle().fetch_history())
    await script.harness.stop()
    await script.start(watcher=False)
    assert await script.status() == live
