"""`Again.at` on real servers, from a function and from a sandboxed workflow."""

import time
import zoneinfo
from datetime import UTC, datetime, timedelta

import pytest

from longwatch.client import gate
from longwatch.core import calendars
from longwatch.dry_run.engine import dry_run
from longwatch.testing import eventually
from tests.support import temporal_data
from tests.support.replaying import replay_errors
from tests.support.scripted import kinds
from tests.workflows import on_a_calendar
from tests.workflows.on_a_calendar import OnACalendar, calendar_of, outcome_for


async def reconcile(ctx):
    return outcome_for(await calendar_of(ctx))


FORMS = {"function": {"reconcile": reconcile}, "workflow": {"workflow": OnACalendar, "steps": [calendar_of]}}


@pytest.fixture(params=["system", "package"])
def zone_data(request):
    """Makes the test load its zones afresh, from the system or, as on a machine with none, from tzdata."""
    zoneinfo.reset_tzpath([] if request.param == "package" else None)
    zoneinfo.ZoneInfo.clear_cache()
    calendars._zone.cache_clear()
    yield
    zoneinfo.reset_tzpath()


async def follows_each_second(script, timeout=30):
    """Wait for three more passes by the timer. No tick may have two, as if missed ones were made up for."""
    since = datetime.now(UTC)

    def since_then(passes):
        return [one for one in passes if datetime.fromisoformat(one["started_at"]) > since]

    async def three_timed_passes():
        timed = [one for one in (await script.status(timeout=timeout))["recent"] if kinds(one) == ["timer"]]
        return len(since_then(timed)) >= 3 and timed

    timed = await eventually(three_timed_passes, timeout)
    assert {(one["outcome"], one["message"]) for one in since_then(timed)} == {("again", "waiting")}
    ticks = [datetime.fromisoformat(one["started_at"]).replace(microsecond=0) for one in timed]
    assert len(set(ticks)) == len(ticks)


@pytest.mark.parametrize("form", FORMS)
async def test_passes_follow_the_calendar_and_replay(script, form):
    script.declare(**FORMS[form])
    await script.start()
    await script.put(cron="* * * * * *", zone="Europe/Berlin")
    await follows_each_second(script)
    assert await replay_errors([await script.handle().fetch_history()], [script.controller]) == []


@pytest.mark.parametrize("form", FORMS)
async def test_the_timer_and_the_plan_aim_at_the_tick_in_its_zone(script, kube, form, zone_data):
    tick = datetime.now(UTC).replace(hour=6, minute=15, second=0, microsecond=0) + timedelta(days=10)
    script.declare(**FORMS[form])
    await script.start()
    await script.put(cron=f"0 12 {tick.day} {tick.month} *", zone="Asia/Kathmandu")
    await script.put("lost", cron="@daily", zone="Mars/Olympus")

    status = await script.status(state="idle")
    assert abs(datetime.fromisoformat(status["next_deadline"]) - tick) < timedelta(seconds=30)
    assert form == "function" or status["details"] == {"sandboxed": True}
    lost = await script.status("lost", state="stalled")
    assert "unknown time zone 'Mars/Olympus'" in lost["recent"][0]["message"]

    before = time.time()
    planned = await dry_run(script.controller, script.key(), kube)
    assert planned.outcome == "again"
    assert before <= tick.timestamp() + 0.5 - planned.after <= time.time()


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_the_calendar_goes_on_with_the_worker_killed_after_its_step(api, script, processes):
    script.controller, script.label = on_a_calendar.controller, on_a_calendar.LABEL
    command = [
        "worker",
        "--controllers",
        f"{on_a_calendar.__name__}:controller",
        "--kubeconfig",
        api.kubeconfig,
    ]
    await script.start(worker=False, namespaces=[script.namespace])
    await script.put(cron="* * * * * *")
    # The first pass has set the timer by then. No event follows, so only that timer can cause more.
    read = api.hold(after=True, verb="get", resource="configmaps", name="a", skip=2)
    worker = processes.spawn(*command)
    await read.reached(timeout=120)
    await worker.kill()
    read.release()
    await processes.start(*command)
    await follows_each_second(script, 120)


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_the_timer_is_set_again_after_the_loss_of_temporal(stack, script, monkeypatch):
    monkeypatch.setattr(gate, "TAKEOVER_AFTER", 1)
    tick = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0) + timedelta(days=10)
    script.declare(**FORMS["workflow"])
    await script.put(cron="* * * * * *")
    await script.put("rare", cron=f"0 12 {tick.day} {tick.month} *")
    await script.start()
    await script.status("rare", state="idle")
    await script.harness.stop()

    await temporal_data.wipe(stack)
    await script.start()
    await follows_each_second(script, 90)
    status = await script.status("rare", timeout=90, state="idle")
    assert abs(datetime.fromisoformat(status["next_deadline"]) - tick) < timedelta(seconds=30)
