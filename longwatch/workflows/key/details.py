"""What a controller keeps from pass to pass, as the JSON that `status` shows under `details`."""

import json
from typing import Any, TypeVar

from pydantic_core import from_json, to_jsonable_python

from longwatch.core.step_types import from_plain
from longwatch.core.wire import adapter

T = TypeVar("T")

_LARGEST = 64 * 1024


def to_details(value: object) -> dict[str, Any]:
    """The value as JSON. Raises ValueError if continue-as-new could not carry it, which blocks a key."""
    try:
        plain = to_jsonable_python(value, by_alias=False)
        encoded = json.dumps(plain, allow_nan=False, ensure_ascii=False).encode()
        # `recall` uses this parser, which has the lowest limit on nesting.
        details = from_json(encoded)
    except (TypeError, ValueError, RecursionError):
        details = None
    if not isinstance(details, dict):
        raise ValueError("remember() takes a dataclass, a model or a dict, holding only what JSON can")
    if len(encoded) > _LARGEST:
        raise ValueError(f"remember() was given {len(encoded)} bytes, over the limit of 64 KiB")
    return details


def from_details(model: type[T], details: dict[str, Any]) -> T | None:
    return from_plain(adapter(model), details) if details else None  # type: ignore[arg-type]
