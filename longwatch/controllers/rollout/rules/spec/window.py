"""Weekly maintenance windows, such as `Mon-Fri 22:00-04:00; Sat,Sun 00:00-24:00 Europe/Berlin`."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

_DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAY_GROUPS = {"daily": "mon-sun", "weekdays": "mon-fri", "weekends": "sat-sun"}
_DAY, _WEEK = 24 * 60, 7 * 24 * 60
_CLOCK = r"([0-9]{1,2})(?::([0-9]{2}))? ?([ap]m)?"
_PERIOD = re.compile(rf"([a-z, -]*?) ?{_CLOCK}-{_CLOCK}(?: ?[;,] ?|$| )")
_DASH = re.compile(r" ?[-\u2010-\u2015] ?| to ")


@dataclass(frozen=True)
class Window:
    """Open whenever the zone's clocks show a time in one of the periods, also on a day when they change.

    Attributes:
        periods: Each period's start, in minutes since Monday 00:00, and its length in minutes.
    """

    periods: frozenset[tuple[int, int]]
    zone: ZoneInfo

    def is_open(self, now: datetime) -> bool:
        local = now.astimezone(self.zone)
        minute = local.weekday() * _DAY + local.hour * 60 + local.minute
        return any((minute - start) % _WEEK < length for start, length in self.periods)

    def opens(self, now: datetime) -> datetime:
        """The first minute from `now` on in which the window is open, in the window's zone."""
        # Stepping in UTC visits a repeated hour twice and a skipped hour never.
        moment = now.astimezone(UTC).replace(second=0, microsecond=0)
        while not self.is_open(moment):
            moment += timedelta(minutes=1)
        return moment.astimezone(self.zone)

    def describe_opening(self, now: datetime) -> str:
        return f"{self.opens(now):%a %Y-%m-%d %H:%M} {self.zone.key}"


def read_window(text: str) -> Window:
    """Raises ValueError with the part that is wrong."""
    rest, _, last_word = " ".join(text.split()).rpartition(" ")
    zone = _zone(last_word.strip("()"))
    rest, periods = _DASH.sub("-", rest.lower()), set[tuple[int, int]]()
    while rest or not periods:
        if not (match := _PERIOD.match(rest)):
            raise ValueError(f"{rest!r:.60} is not days and a range of times")
        start, end = _minutes(*match.group(2, 3, 4)), _minutes(*match.group(5, 6, 7))
        if start in (end, _DAY):
            raise ValueError("a range must start before 24:00 and not be empty; a whole day is 00:00-24:00")
        if bool(match[4]) != bool(match[7]):
            raise ValueError("put am or pm on both times, or on neither")
        periods |= {(day * _DAY + start, (end - start) % _DAY or _DAY) for day in _days(match[1])}
        rest = rest[match.end() :]
    return Window(frozenset(periods), zone)


def _zone(name: str) -> ZoneInfo:
    if name.lower() not in _zone_names():
        raise ValueError(f"it must end with UTC or a time zone such as America/New_York, not {name!r:.60}")
    return ZoneInfo(_zone_names()[name.lower()])


@cache
def _zone_names() -> dict[str, str]:
    """Abbreviations are left out. `EST`, for one, is a fixed offset that New York leaves every summer."""
    return {name.lower(): name for name in available_timezones() if "/" in name or name == "UTC"}


def _minutes(hours: str, minutes: str | None, half: str | None) -> int:
    hour, minute, shown = int(hours), int(minutes or 0), f"{hours}:{minutes or '00'}{half or ''}"
    if minute > 59 or hour * 60 + minute > _DAY or (half and not 1 <= hour <= 12):
        raise ValueError(f"{shown} is not a time of day")
    if not half and minutes is None:
        raise ValueError(f"{hours} could be morning or evening; write it like 02:00 or 2am")
    return (hour % 12 + 12 * (half == "pm") if half else hour) * 60 + minute


def _days(text: str) -> set[int]:
    days = set()
    for word in text.replace(",", " ").split() or ["daily"]:
        first, dash, last = _DAY_GROUPS.get(word, word).partition("-")
        start, end = _day(first), _day(last if dash else first)
        days |= {(start + offset) % 7 for offset in range((end - start) % 7 + 1)}
    return days


def _day(word: str) -> int:
    for number, name in enumerate(_DAYS):
        if len(word) >= 2 and f"{name}s".startswith(word):
            return number
    raise ValueError(f"{word!r:.60} is not a day of the week")
