"""Go durations, Kubernetes quantities and semantic versions."""

import re
from datetime import timedelta
from decimal import Decimal
from typing import Any

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]{{1,9}}(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
_MULTIPLIERS = {"": Decimal(1), "n": Decimal("1e-9"), "u": Decimal("1e-6"), "m": Decimal("1e-3")}
_MULTIPLIERS |= {unit: Decimal(1000**power) for power, unit in enumerate("kMGTPE", 1)}
_MULTIPLIERS |= {f"{unit}i": Decimal(1024**power) for power, unit in enumerate("KMGTPE", 1)}
_QUANTITY = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)([A-Za-z]*)")
_NUMBER = "(0|[1-9][0-9]{0,18})"
_VERSION = re.compile(
    rf"v?{_NUMBER}(?:\.{_NUMBER}(?:\.{_NUMBER}(?:-([-\w]+(?:\.[-\w]+)*))?(?:\+[-\w.]+)?)?)?", re.ASCII
)


def duration(text: object) -> timedelta:
    if isinstance(text, timedelta):
        return text
    if not isinstance(text, str) or not re.fullmatch(rf"0|\+?(?:{_TERM}){{1,6}}", text):
        raise ValueError(f"{text!r:.40} is not a duration of zero or more, such as 90s or 1h30m")
    seconds = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_TERM, text))
    if seconds >= 2**31:
        raise ValueError(f"{text!r:.40} is over 68 years")
    return timedelta(seconds=seconds)


def quantity(value: int | str) -> Decimal:
    match = _QUANTITY.fullmatch(str(value))
    if not match or match[2] not in _MULTIPLIERS:
        raise ValueError(f"{value!r:.40} is not a quantity such as 500m or 256Mi")
    return Decimal(match[1]) * _MULTIPLIERS[match[2]]


def version_order(version: str) -> tuple[Any, ...] | None:
    """A key that sorts versions by semantic versioning, or None if this is no such version."""
    if len(version) > 256 or not (match := _VERSION.fullmatch(version)):
        return None
    *numbers, prerelease = match.groups()
    parts = prerelease.split(".") if prerelease else []
    identifiers = [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in parts]
    return (*(int(number or 0) for number in numbers), not prerelease, identifiers)


def is_older(version: str, than: str) -> bool:
    left, right = version_order(version), version_order(than)
    return left is not None and right is not None and left < right
