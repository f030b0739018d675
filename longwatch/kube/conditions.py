"""Status conditions: their model, and pure functions on that or on plain JSON."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal, TypeVar

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from longwatch.kube.kinds import Json
from longwatch.kube.markers import LIST_KEYS
from longwatch.kube.resources import Model, as_json

_LONGEST_MESSAGE = 32768
# These are the patterns of metav1.Condition.
_TYPE = (
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?"
    r"(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])$"
)
_REASON = r"^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"


class Condition(Model):
    """One aspect of an object's state, in the form of Kubernetes' own metav1.Condition."""

    model_config = ConfigDict(json_schema_extra={LIST_KEYS: ["type"]})

    type: str = Field(max_length=316, pattern=_TYPE, description="The aspect, in CamelCase, such as Ready.")
    status: Literal["True", "False", "Unknown"] = Field(description="Whether the condition holds.")
    reason: str = Field(min_length=1, max_length=1024, pattern=_REASON, description="Why, in CamelCase.")
    message: str = Field(default="", max_length=_LONGEST_MESSAGE, description="The details, for a person.")
    last_transition_time: AwareDatetime = Field(description="When the status last changed.")
    observed_generation: int | None = Field(
        default=None, ge=0, description="The metadata.generation that the condition is based on."
    )

    def __eq__(self, other: object) -> bool:
        # `set_condition` returns JSON, and callers compare that with what they read to see whether to write.
        return as_json(self) == other if isinstance(other, dict) else super().__eq__(other)


AnyCondition = TypeVar("AnyCondition", bound=Json | Condition)


def _plain(condition: Json | Condition) -> Json:
    return as_json(condition) if isinstance(condition, Condition) else condition


def timestamp(now: datetime) -> str:
    """Write a time as Kubernetes does: RFC 3339 in UTC, in whole seconds."""
    if now.tzinfo is None:
        raise ValueError("the time has no zone: use datetime.now(UTC)")
    return now.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def find_condition(conditions: Sequence[AnyCondition] | None, type: str) -> AnyCondition | None:
    """The condition of that type, if there is one."""
    return next((condition for condition in conditions or () if _plain(condition).get("type") == type), None)


def is_condition_true(obj: Json | BaseModel, type: str) -> bool:
    """Whether the object's status has that condition as True. Absent and Unknown are not."""
    if isinstance(obj, BaseModel):
        obj = obj.model_dump(include={"status"})
    condition = find_condition((obj.get("status") or {}).get("conditions"), type)
    return bool(condition and condition.get("status") == "True")


def set_condition(
    conditions: Sequence[Json | Condition] | None,
    type: str,
    status: bool | str,
    reason: str,
    message: str = "",
    *,
    now: datetime,
    observed_generation: int | None = None,
) -> list[Json]:
    """A new list with the condition set, and the others as and where they were.

    `lastTransitionTime` moves only when the status changes. The result equals the input when nothing changed,
    so comparing the two tells whether a write is needed. The message is cut to the API's 32,768 bytes.

    The result is plain JSON, ready for a patch, even for a list of models. A `Condition` equals its JSON.
    """
    status = str(status)
    if status not in ("True", "False", "Unknown"):
        raise ValueError(f"a condition's status is True, False or 'Unknown', not {status!r}")
    known = [_plain(condition) for condition in conditions or ()]
    old = find_condition(known, type)
    new = {**(old or {}), "type": type, "status": status}
    for field, value in (("reason", reason), ("message", cut(message, _LONGEST_MESSAGE))):
        # Built-in kinds drop an empty string, and adding it back would look like a change for ever.
        if value or old is None or old.get(field):
            new[field] = value
    if old is None or old.get("status") != status or not old.get("lastTransitionTime"):
        new["lastTransitionTime"] = timestamp(now)
    if observed_generation is not None:
        new["observedGeneration"] = observed_generation
    if old is None:
        return [*known, new]
    return [new if condition is old else condition for condition in known]


def cut(text: str, limit: int) -> str:
    """Shorten text to `limit` bytes of UTF-8, as the server counts it, without splitting a character."""
    return text.encode(errors="replace")[:limit].decode(errors="ignore")
