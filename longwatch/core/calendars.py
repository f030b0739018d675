"""Cron expressions in a time zone, for `Again.at`."""

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

# Imported inside a function, this would be loaded again in each workflow's sandbox.
from cronsim import CronSim, CronSimError

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
# Workflow code may not read the clock. Any date will do: cronsim tries 50 years, and dates repeat in 28.
_ANY_TIME = datetime(2001, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Calendar:
    """The ticks of a cron expression in a time zone. Raises ValueError if either is wrong."""

    cron: str
    zone: str

    def __post_init__(self) -> None:
        if not isinstance(self.cron, str) or not isinstance(self.zone, str):
            raise TypeError('Again.at takes strings, such as Again.at("0 3 * * *", "Europe/Berlin")')
        _expression(self.cron)
        _zone(self.zone)

    def tick_after(self, moment: datetime) -> datetime:
        """The first tick later than `moment`, in UTC, because arithmetic within a zone ignores its offset."""
        ticks = CronSim(_expression(self.cron), moment.astimezone(_zone(self.zone)))
        # In an hour that the clocks repeat, cronsim can offer a tick of the first time round.
        for tick in ticks:
            if (in_utc := tick.astimezone(UTC)) > moment:
                return in_utc
        raise ValueError(f"the cron expression {self.cron!r:.80} never comes in {self.zone}")


@lru_cache(maxsize=1024)
def _expression(cron: str) -> str:
    """The expression as cronsim reads it, which has neither macros nor a CronJob's `?`."""
    named, text = f"the cron expression {cron!r:.80}", cron.strip()
    if text.startswith("@") and text not in _MACROS:
        raise ValueError(f"{named} is none of {', '.join(_MACROS)}; for an interval, use Again(timedelta)")
    if text.startswith(("TZ=", "CRON_TZ=")):
        raise ValueError(f"{named} names a time zone; pass that as `zone`")
    fields = ["*" if field == "?" else field for field in _MACROS.get(text, text).split()]
    if len(fields) not in (5, 6):
        raise ValueError(f"{named} needs five fields: minute, hour, day of month, month and day of week")
    expression = " ".join(fields)
    try:
        comes = next(CronSim(expression, _ANY_TIME), None) is not None
    except CronSimError as error:
        # cronsim reports 30 February in the same words as a day 32.
        if str(error) != "Bad day-of-month" or not _is_valid(f"0 0 {fields[-3]} * *"):
            raise ValueError(f"{named} has a {str(error).lower()} field") from None
        comes = False
    if not comes:
        raise ValueError(f"{named} never comes: no date matches its day and month fields")
    return expression


def _is_valid(expression: str) -> bool:
    try:
        CronSim(expression, _ANY_TIME)
    except CronSimError:
        return False
    return True


@lru_cache(maxsize=1024)
def _zone(name: str) -> ZoneInfo:
    unknown = ValueError(f"unknown time zone {name!r:.60}: use UTC or a name such as America/New_York")
    # Some systems have this one, and it could differ from worker to worker.
    if name == "localtime":
        raise unknown
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise unknown from None
