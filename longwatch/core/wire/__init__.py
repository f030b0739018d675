"""Everything that crosses Temporal and so ends up in users' histories.

These names and fields are a stored format: add fields with defaults, and never rename or remove one.
Times are seconds since the epoch.
"""

from functools import lru_cache
from typing import Any, TypeVar

import orjson
from pydantic import TypeAdapter

T = TypeVar("T")
RECONCILE, SUSPEND, RESUME = "reconcile", "suspend", "resume"
STATUS = "status"
MEMO = "longwatch"
STEP_STOPPED = "StepStopped"
LARGEST_PAYLOAD = 1024 * 1024


def activity_name(controller: str, step: str) -> str:
    return f"longwatch.{controller}.{step}"


@lru_cache(maxsize=256)
def adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint)


def decode(cls: type[T], value: Any) -> T:
    """Rebuild a dataclass from plain JSON, ignoring fields that a later release added."""
    decoded: T = adapter(cls).validate_python(value)  # type: ignore[arg-type]
    return decoded


def encode(value: Any) -> Any:
    """Plain JSON, which every data converter carries alike. Defaults are written out, so they may change."""
    return adapter(type(value)).dump_python(value, mode="json")  # type: ignore[arg-type]


def checked_size(value: Any, what: str) -> int:
    """The size as JSON. Raises ValueError over 1 MiB, since an oversized payload blocks its workflow."""
    size = len(orjson.dumps(value, default=repr, option=orjson.OPT_NON_STR_KEYS))
    if size > LARGEST_PAYLOAD:
        raise ValueError(f"{what} is {size} bytes, over the limit of 1 MiB; cap its plan with ctx.batch()")
    return size
