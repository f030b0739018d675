"""What a controller keeps from pass to pass, as the JSON that `status` shows under `details`."""

import json
from copy import deepcopy
from typing import Any, TypeVar

from pydantic_core import to_jsonable_python

from longwatch.wire import KeyState, decode, encode

T = TypeVar("T")

_LARGEST = 64 * 1024


def to_details(value: object) -> dict[str, Any]:
    """Raises ValueError for what continue-as-new could not carry, since that would wedge the workflow."""
    try:
        encoded = json.dumps(to_jsonable_python(value), allow_nan=False, ensure_ascii=False).encode()
        details = json.loads(encoded)
        if isinstance(details, dict):
            encode(KeyState(details=details))
    except (TypeError, ValueError, RecursionError):
        details = None
    if not isinstance(details, dict):
        raise ValueError("remember() takes a dataclass, a model or a dict, holding only what JSON can")
    if len(encoded) > _LARGEST:
        raise ValueError(f"remember() was given {len(encoded)} bytes, over the limit of 64 KiB")
    return details


def from_details(model: type[T], details: dict[str, Any]) -> T | None:
    # A copy, so that nothing reaches the state without passing `to_details`.
    return decode(model, deepcopy(details)) if details else None
