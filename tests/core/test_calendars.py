from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from longwatch import Again
from longwatch.core.pass_summary import verdict_of
from longwatch.core.wire.keys import Verdict

NOON = datetime(2030, 1, 2, 12, tzinfo=UTC)
MARGIN = 0.5
BERLIN = "Europe/Berlin"


def seconds(count):
    return timedelta(seconds=count)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def next_tick(outcome, now):
    return now.astimezone(UTC) + seconds(verdict_of(outcome, now).after - MARGIN)


def test_a_delay_does_not_depend_on_the_time():
    assert verdict_of(Again(seconds(30), "soon"), NOON, NOON - seconds(99)) == Verdict("again", "soon", 30)
    with pytest.raises(TypeError, match="takes a timedelta"):
        Again("@daily")


def test_a_calendar_becomes_a_delay():
    assert verdict_of(Again.at("5 12 * * *", message="hi"), NOON) == Verdict("again", "hi", 300 + MARGIN)
    assert Again.at("@daily") == Again.at("@daily", "UTC") != Again.at("@daily", BERLIN)


@pytest.mark.parametrize(
    ("cron", "tick"),
    [
        ("@hourly", "2030-01-02 13:00"),
        (" @daily\n", "2030-01-03"),
        ("@midnight", "2030-01-03"),
        ("@weekly", "2030-01-06"),
        ("@monthly", "2030-02-01"),
        ("@yearly", "2031-01-01"),
        ("@annually", "2031-01-01"),
        ("0 3 ? * Sat-Sat", "2030-01-05 03:00"),
        ("0 0 20 * Fri", "2030-01-04"),
        ("0 0 */2 * Fri", "2030-01-11"),
        ("0 0 29 2 *", "2032-02-29"),
        ("*/10 * * * * *", "2030-01-02 12:00:10"),
    ],
)
def test_the_next_tick(cron, tick):
    assert next_tick(Again.at(cron), NOON) == utc(tick)


# Berlin skips 02:00-03:00 on 31 March 2030 and repeats it on 27 October, both at 01:00 UTC.
@pytest.mark.parametrize(
    ("cron", "now", "tick"),
    [
        ("0 12 * * *", "2030-03-30 11:00", "2030-03-31 10:00"),
        ("0 12 * * *", "2030-10-26 10:00", "2030-10-27 11:00"),
        ("30 2 * * *", "2030-03-30 12:00", "2030-03-31 01:00"),
        ("30 2 * * *", "2030-03-31 01:00", "2030-04-01 00:30"),
        ("30 2 * * *", "2030-10-26 12:00", "2030-10-27 00:30"),
        ("30 2 * * *", "2030-10-27 00:30", "2030-10-28 01:30"),
        ("30 2 * * *", "2030-10-27 01:15", "2030-10-28 01:30"),
        ("@hourly", "2030-03-31 00:00", "2030-03-31 01:00"),
        ("@hourly", "2030-10-27 00:00", "2030-10-27 01:00"),
        ("@hourly", "2030-10-27 01:00", "2030-10-27 02:00"),
    ],
)
@pytest.mark.parametrize("clock", [UTC, ZoneInfo(BERLIN)], ids=str)
def test_a_change_of_the_clocks_neither_loses_nor_doubles_a_tick(cron, now, tick, clock):
    assert next_tick(Again.at(cron, BERLIN), utc(now).astimezone(clock)) == utc(tick)


@pytest.mark.parametrize("error", [-MARGIN, -0.1, -0.001, 0, 0.001, 3])
def test_a_timer_that_is_a_little_off_gives_one_pass_after_each_tick(error):
    now = NOON + seconds(20)
    for minute in range(1, 4):
        now += seconds(verdict_of(Again.at("* * * * *"), now).after + error)
        assert 0 <= (now - NOON).total_seconds() - 60 * minute < 4


def test_a_pass_just_before_a_tick_does_not_lose_it():
    assert next_tick(Again.at("@hourly"), NOON - seconds(0.001)) == NOON


def test_a_tick_in_the_middle_of_a_pass_causes_another_at_once():
    assert verdict_of(Again.at("@hourly"), NOON + seconds(5), NOON - seconds(1)).after == 0
    assert verdict_of(Again.at("@hourly"), NOON + seconds(5), NOON).after == 3595 + MARGIN


@pytest.mark.parametrize(
    ("cron", "says"),
    [
        ("", "needs five fields"),
        ("0 3 * *", "needs five fields"),
        ("60 * * * *", "bad minute field"),
        ("*/0 * * * *", "bad minute field"),
        ("0 0 32 * *", "bad day-of-month field"),
        ("0 0 * * Funday", "bad day-of-week field"),
        ("@reboot", "none of @yearly"),
        ("@every 1h", "for an interval"),
        ("CRON_TZ=UTC 0 3 * * *", "pass that as `zone`"),
        ("0 0 30 2 *", "never comes"),
        ("0 0 */31 * Mon#2", "never comes"),
    ],
)
def test_a_bad_expression_is_refused_with_the_cause(cron, says):
    with pytest.raises(ValueError, match=says) as raised:
        Again.at(cron)
    assert repr(cron) in str(raised.value)


@pytest.mark.parametrize("zone", ["Mars/Olympus", "", "Europe", "../UTC", "zone.tab", "localtime", "x" * 999])
def test_an_unknown_zone_is_refused(zone):
    with pytest.raises(ValueError, match="unknown time zone"):
        Again.at("@daily", zone)


def test_a_zone_must_be_a_name():
    with pytest.raises(TypeError, match="takes strings"):
        Again.at("@daily", UTC)
