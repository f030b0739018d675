"""A step's argument and result as JSON, guided by its type annotations."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter
from pydantic_core import to_json

Step = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Signature:
    parameters: list[TypeAdapter[Any]]
    result: TypeAdapter[Any]

    def encode_arguments(self, values: Sequence[Any]) -> list[Any]:
        if len(values) > len(self.parameters):
            raise TypeError(
                f"the step takes {len(self.parameters)} arguments after its Context, not {len(values)}"
            )
        return [to_plain(adapter, value) for adapter, value in zip(self.parameters, values, strict=False)]

    def decode_arguments(self, values: Sequence[Any]) -> list[Any]:
        return [from_plain(adapter, value) for adapter, value in zip(self.parameters, values, strict=False)]

    def encode_result(self, value: Any) -> Any:
        return to_plain(self.result, value)

    def decode_result(self, value: Any) -> Any:
        return from_plain(self.result, value)


def to_plain(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Encode by field name, since an alias may work one way only. Warnings would print the value."""
    return adapter.dump_python(value, mode="json", by_alias=False, warnings=False)


def from_plain(adapter: TypeAdapter[Any], value: Any) -> Any:
    """Decode a copy. It is parsed as JSON, because only then does a strict model accept a time as text."""
    return adapter.validate_json(to_json(value), by_alias=False, by_name=True)


# Bounded, because Temporal's sandbox makes new functions for every workflow run.
@lru_cache(maxsize=256)
def signature_of(step: Step) -> Signature:
    hints = get_type_hints(step, include_extras=True)
    _context, *names = inspect.signature(step).parameters
    return Signature(
        [TypeAdapter(hints.get(name, Any)) for name in names], TypeAdapter(hints.get("return", Any))
    )
