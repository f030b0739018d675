"""Durations as Go and kubectl write them: 500ms, 30s, 1m, 1h30m."""

import re
from datetime import timedelta

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_TERM = r"([0-9]{1,7}(?:\.[0-9]+)?)(ms|s|m|h)"


def parse_duration(text: str) -> timedelta:
    text = text.strip()
    if text != "0" and not re.fullmatch(f"(?:{_TERM}){{1,4}}", text):
        raise ValueError(f"{text!r} is not a duration; write it like 500ms, 30s, 1m or 1h30m")
    return timedelta(seconds=sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TERM, text)))


def format_duration(duration: timedelta) -> str:
    rest = round(duration.total_seconds() * 1000)
    terms = []
    for unit, size in (("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)):
        count, rest = divmod(rest, size)
        if count:
            terms.append(f"{count}{unit}")
    return "".join(terms) or "0s"
