"""Status conditions, as pure functions."""

from datetime import UTC, datetime

from longwatch.kube.kinds import Json

_LONGEST_MESSAGE = 32768


def timestamp(now: datetime) -> str:
    """Write a time as Kubernetes does: RFC 3339 in UTC, in whole seconds."""
    if now.tzinfo is None:
        raise ValueError("the time has no zone: use datetime.now(UTC)")
    return now.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="seconds") + "Z"


def find_condition(conditions: list[Json] | None, type: str) -> Json | None:
    """The condition of that type, if there is one."""
    return next((condition for condition in conditions or () if condition.get("type") == type), None)


def is_condition_true(obj: Json, type: str) -> bool:
    """Whether the object's status has that condition as True. Absent and Unknown are not."""
    condition = find_condition((obj.get("status") or {}).get("conditions"), type)
    return bool(condition and condition.get("status") == "True")


def set_condition(
    conditions: list[Json] | None,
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
    """
    status = str(status)
    if status not in ("True", "False", "Unknown"):
        raise ValueError(f"a condition's status is True, False or 'Unknown', not {status!r}")
    old = find_condition(conditions, type)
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
        return [*(conditions or ()), new]
    return [new if condition is old else condition for condition in conditions or ()]


def cut(text: str, limit: int) -> str:
    """Shorten text to `limit` bytes of UTF-8, as the server counts it, without splitting a character."""
    return text.encode(errors="replace")[:limit].decode(errors="ignore")
