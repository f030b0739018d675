"""`Again.at` on real servers, from a function and from a sandboxed workflow."""

import time
import zoneinfo
from datetime import UTC, datetime, timedelta

import pytest

from longwatch.core import calendars
from longwatch.dry_run.engine import dry_run
from longwatch.testing import eventually
from tests.support.replaying import replay_errors
from tests.support.scripted import kinds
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


@pytest.mark.parametrize("form", FORMS)
async def test_passes_follow_the_calendar_and_replay(script, form):
    script.declare(**FORMS[form])
    await script.start()
    await script.put(cron="* * * * * *", zone="Europe/Berlin")

    async def three_timed_passes():
        timed = [one for one in (await script.status())["recent"] if kinds(one) == ["timer"]]
        return timed if len(timed) >= 3 else None

    timed = await eventually(three_timed_passes)
    assert {(one["outcome"], one["message"]) for one in timed} == {("again", "waiting")}
    ticks = [datetime.fromisoformat(one["started_at"]).replace(microsecond=0) for one in timed]
    assert len(set(ticks)) == len(ticks)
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
