"""Parses a workflow's input and signals. Anyone can send those, so a malformed signal never raises."""

from collections.abc import Sequence
from typing import Any, get_args

from pydantic import ValidationError

from longwatch.core.keys import InvalidKey, check_key, split_id, workflow_id
from longwatch.core.pass_summary import CAUSES_NAMED
from longwatch.core.text import explain, one_line
from longwatch.core.wire import decode
from longwatch.core.wire.keys import Cause, CauseKind, Start, Wake
from longwatch.core.wire.operations import OnceChoice

_LONGEST_REASON = 200
_LARGEST_COUNT = 10**9


def read_wake(arguments: Sequence[Any]) -> tuple[list[Cause], float | None]:
    """The causes in a `reconcile` signal, and when the watcher saw the first. Anything else is manual."""
    first = arguments[0] if arguments else None
    if isinstance(first, dict) and "causes" in first:
        try:
            wake = decode(Wake, first)
        except (ValueError, OverflowError):
            pass
        else:
            kinds = get_args(CauseKind)
            causes = [
                tidy(cause) for cause in wake.causes[: CAUSES_NAMED + 2 * len(kinds)] if cause.kind in kinds
            ]
            if causes:
                return causes, wake.seen_at if 0 < (wake.seen_at or 0) < 1e11 else None
    return [Cause("manual", read_reason(arguments))], None


def read_reason(arguments: Sequence[Any]) -> str:
    first = arguments[0] if arguments else None
    reason = first.get("reason") if isinstance(first, dict) else first
    return one_line(reason, _LONGEST_REASON) if isinstance(reason, str) else ""


def is_flagged(arguments: Sequence[Any], flag: str) -> bool:
    """Whether the argument is an object such as `{"reason": "...", "force": true}`."""
    return bool(arguments) and isinstance(arguments[0], dict) and arguments[0].get(flag) is True


def read_once_choice(arguments: Sequence[Any]) -> OnceChoice:
    first = arguments[0] if arguments else None
    return "repeat" if first == "repeat" else "skip" if first == "skip" else ""


def read_start(arguments: Sequence[Any], own_id: str) -> Start:
    """Parse the workflow's argument: nothing, a key, or a `Start`. Raises ValueError if it is invalid."""
    first = arguments[0] if arguments else None
    try:
        start = Start(key=first or "") if first is None or isinstance(first, str) else decode(Start, first)
    except ValidationError as error:
        raise ValueError(f"the input must be absent or the key as a string ({explain(error)})") from None
    instance, controller, key_in_id = split_id(own_id)
    if not key_in_id:
        raise ValueError("the workflow id must be <instance>/<controller>/<key>")
    if not 0 <= start.window < 1e8:
        raise ValueError("the input's window must be a number of seconds")
    start.key = start.key or key_in_id
    check_key(start.key)
    expected = workflow_id(instance, controller, start.key)
    if own_id != expected:
        # A second workflow for one key would run passes beside the first.
        raise InvalidKey(start.key, f"its workflow id must be {expected}")
    return start


def tidy(cause: Cause) -> Cause:
    return Cause(
        cause.kind, one_line(cause.reason, _LONGEST_REASON), min(max(cause.count, 1), _LARGEST_COUNT)
    )
