"""Works out which read made the plan that a write step is given, so that the plan's age counts from it."""

from collections.abc import Iterable
from typing import Any

import orjson


class Reads:
    """The results of one round's read steps, as plain JSON, and when each was read."""

    def __init__(self) -> None:
        self._latest: float | None = None
        # Results are indexed only when a write follows several reads, which most passes never have.
        self._unindexed: list[tuple[Any, float]] = []
        self._read_at: dict[bytes, float] = {}

    def add(self, result: Any, at: float) -> None:
        self._latest = at
        self._unindexed.append((result, at))

    def time_of(self, plan: Any) -> float | None:
        """When the plan was read. None if the round has read nothing.

        A value counts from the latest read that returned it, alone or inside its result. A plan that is
        built from several values is as old as the oldest. Anything else counts from the latest read.
        """
        if len(self._unindexed) <= 1 and not self._read_at:
            return self._latest
        for result, at in self._unindexed:
            self._index(result, at)
            if type(result) in (int, float):
                self._read_at[_text(result)] = at
        self._unindexed.clear()
        return self._read_at.get(_text(plan)) or min(self._times(plan), default=self._latest)

    def _index(self, value: Any, at: float) -> None:
        if _is_distinctive(value):
            self._read_at[_text(value)] = at
            for part in (*_parts(value), *(value if isinstance(value, dict) else ())):
                self._index(part, at)

    def _times(self, value: Any) -> Iterable[float]:
        if _is_distinctive(value) and (at := self._read_at.get(_text(value))):
            yield at
        else:
            for part in _parts(value):
                yield from self._times(part)


def _is_distinctive(value: Any) -> bool:
    """Numbers, booleans and empty values would match an unrelated read by chance."""
    return isinstance(value, str | list | dict) and bool(value)


def _parts(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _text(value: Any) -> bytes:
    """Sorted, because a dictionary can reach the write step in another order than Temporal gave it."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)
