"""Durations as Go writes them, and quantities as Kubernetes does."""

import re
from datetime import timedelta
from decimal import Decimal

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]{{1,9}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
_MULTIPLIERS = {"": Decimal(1), "n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3")}
_MULTIPLIERS |= {unit: Decimal(1000**power) for power, unit in enumerate("kMGTPE", 1)}
_MULTIPLIERS |= {f"{unit}i": Decimal(1024**power) for power, unit in enumerate("KMGTPE", 1)}
_QUANTITY = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)([A-Za-z]*)")


def parse_duration(text: str) -> timedelta:
    """Read a duration such as `500ms`, `30s` or `1h30m`. Raises ValueError, also if it is negative."""
    if not isinstance(text, str) or not re.fullmatch(rf"0|\+?(?:{_TERM}){{1,6}}", text.strip()):
        raise ValueError(
            f"{text!r:.40} is not a duration of zero or more; write it like 500ms, 30s, 1m or 1h30m"
        )
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TERM, text))
    if seconds >= 2**31:
        raise ValueError(f"{text!r:.40} is over 68 years")
    return timedelta(seconds=seconds)


def parse_quantity(value: int | str) -> Decimal:
    """Read a quantity such as `500m` or `256Mi`. Raises ValueError."""
    match = _QUANTITY.fullmatch(str(value))
    if not match or match[2] not in _MULTIPLIERS:
        raise ValueError(f"{value!r:.40} is not a quantity such as 500m or 256Mi")
    return Decimal(match[1]) * _MULTIPLIERS[match[2]]
