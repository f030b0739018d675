"""Works out which read made the plan that a write step is given, so that the plan's age counts from it."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import BaseModel


class Reads:
    """The objects that one round's read steps returned. An equal value from a later read renews none."""

    def __init__(self) -> None:
        self.latest: float | None = None
        # By id: the object, kept alive so that no other gets its id, with its time and its parts as read.
        self._returned: dict[int, tuple[Any, float, list[Any]]] = {}

    def add(self, result: Any, at: float) -> None:
        self.latest, unseen = at, [result]
        while unseen:
            value = unseen.pop()
            parts = list(_parts(value))
            self._returned[id(value)] = (value, at, parts)
            unseen += filter(_is_distinctive, [*parts, *(value if isinstance(value, Mapping) else ())])

    def time_of(self, *plans: Any) -> float | None:
        """When the plan was read. None if the round has read nothing.

        A plan built from several results is as old as the oldest. Any other counts from the latest read.
        """
        traceable = (plan for plan in plans if type(plan) in (int, float) or _is_distinctive(plan))
        return self._oldest(traceable) or self.latest

    def _oldest(self, values: Iterable[Any]) -> float | None:
        return min(filter(None, map(self._time_of, values)), default=None)

    def _time_of(self, value: Any) -> float | None:
        parts = list(_parts(value))
        times = [self._oldest(filter(_is_distinctive, parts))]
        if id(value) in self._returned:
            _, at, as_read = self._returned[id(value)]
            # A list that has been emptied and filled again is as new as what is in it.
            if not parts or not set(map(id, as_read)).isdisjoint(map(id, parts)):
                times.append(at)
        if not any(times) and isinstance(value, Mapping):
            # Keys come last, because those of a TypedDict are the very strings that the code spells out.
            return self._oldest(filter(_is_distinctive, value))
        return min(filter(None, times), default=None)


def _is_distinctive(value: Any) -> bool:
    """Python shares one object among all uses of None, a boolean, a small number or an empty string."""
    return not (value is None or isinstance(value, int | float) or value in ("", ()))


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, str):
        return ()
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, BaseModel):
        return (part for _, part in value)
    if is_dataclass(value):
        return (getattr(value, field.name, None) for field in fields(value))
    return value if isinstance(value, list | tuple | set | frozenset) else ()
