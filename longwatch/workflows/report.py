"""How a key's workflow describes itself: the `status` query, the memo and the Web UI's details."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from longwatch.text import code_span
from longwatch.wire import Cause, KeyState, Listing, PassRecord
from longwatch.workflows.schedule import Deadline

_WAITING_FOR = {
    "window": "the debounce window",
    "timer": "the last pass's timer",
    "retry": "the retry backoff",
}


def resting_state(state: KeyState) -> str:
    if state.suspended:
        return "suspended"
    if not state.recent:
        return "pending"
    outcome = state.recent[-1].outcome
    if outcome in ("failed", "gone"):
        return "failing" if outcome == "failed" else "gone"
    return "stalled" if outcome == "stalled" or state.faults else "idle"


def current_state(state: KeyState, running: bool) -> str:
    resting = resting_state(state)
    if running and not state.suspended:
        return "running"
    return "pending" if state.pending and resting in ("idle", "gone") else resting


def error_of(state: KeyState) -> str:
    if state.recent and state.recent[-1].outcome in ("failed", "stalled"):
        return state.recent[-1].message
    return f"{state.faults[0].object}: {state.faults[0].message}" if state.faults else ""


def listing(key: str, state: KeyState) -> Listing:
    last_pass = state.recent[-1].started_at if state.recent else None
    return Listing(key, resting_state(state), state.passes, last_pass, error_of(state))


def status(
    controller: str, key: str, state: KeyState, running: list[Cause] | None, deadline: Deadline | None
) -> dict[str, Any]:
    return {
        "controller": controller,
        "key": key,
        "state": current_state(state, running is not None),
        "passes": state.passes,
        "failures": state.failures,
        "error": error_of(state),
        "next_deadline": timestamp(deadline.at) if deadline else None,
        "running": [asdict(cause) for cause in running or ()],
        "pending": [asdict(cause) for cause in state.pending],
        "faults": [asdict(fault) for fault in state.faults],
        "details": state.details,
        "recent": [asdict(one) | {"started_at": timestamp(one.started_at)} for one in reversed(state.recent)],
    }


def details(state: KeyState, running: list[Cause] | None, deadline: Deadline | None) -> str:
    """Markdown for the Web UI. Whatever came from outside stands in a code span."""
    lines = [f"**State:** {current_state(state, running is not None)}, after {state.passes} passes"]
    if running is not None:
        lines.append(f"**This pass was woken by:** {_causes(running)}")
    if error := error_of(state):
        lines.append(f"**Error:** {code_span(error)}")
    if deadline:
        lines.append(
            f"**Next pass:** {timestamp(deadline.at)}, at the end of {_WAITING_FOR[deadline.reason]}"
        )
    elif running is None:
        lines.append(f"**Next pass:** {'after `resume`' if state.suspended else 'on the next change'}")
    if state.recent:
        lines += _last_pass(state.recent[-1])
    if state.faults:
        faults = (f"- {code_span(fault.object)}: {code_span(fault.message)}" for fault in state.faults)
        lines += ["**Faults:**", "\n".join(faults)]
    return "\n\n".join(lines)


def timer_summary(deadline: Deadline) -> str:
    return f"Wait out {_WAITING_FOR[deadline.reason]}"


def describe_cause(cause: Cause) -> str:
    text = f"{cause.kind}: {cause.reason}" if cause.reason else cause.kind
    return text if cause.count == 1 else f"{text} ({cause.count} times)"


def _last_pass(record: PassRecord) -> list[str]:
    says = f", {code_span(record.message)}" if record.message and record.outcome != "failed" else ""
    writes = [f"- {code_span(write)}" for write in record.writes]
    if record.write_count > len(writes):
        writes.append(f"- and {record.write_count - len(writes)} more")
    return [
        f"**Last pass:** {record.outcome} at {timestamp(record.started_at)}{says}",
        f"**Woken by:** {_causes(record.causes)}",
        "**Wrote:**\n\n" + "\n".join(writes) if writes else "**Wrote:** nothing",
    ]


def _causes(causes: list[Cause]) -> str:
    return ", ".join(code_span(describe_cause(cause)) for cause in causes)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
