"""Semantic versions."""

import re
from typing import Any

_NUMBER = "(0|[1-9][0-9]{0,18})"
_VERSION = re.compile(
    rf"v?{_NUMBER}(?:\.{_NUMBER}(?:\.{_NUMBER}(?:-([-\w]+(?:\.[-\w]+)*))?(?:\+[-\w.]+)?)?)?", re.ASCII
)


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
