"""How a key's workflow describes itself: the `status` query, the memo and the Web UI's details."""

import json
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from longwatch.core.text import code_span, iso_time, one_line
from longwatch.core.wire.keys import Cause, KeyState, Listing, PassRecord
from longwatch.workflows.key.schedule import Deadline

_WAITING_FOR = {
    "window": "the debounce window",
    "timer": "the requested delay",
    "retry": "the retry backoff",
}
_OUTCOMES = {"again": "run again later"}
# The Web UI sends the details to its own server in a URL, which proxies limit to a few KiB.
_FAULTS_SHOWN = 3
_LONGEST_ITEM = 200
_LARGEST_DETAILS_IN_MEMO = 4096


def is_only_held(state: KeyState) -> bool:
    """Whether the key is suspended through `suspend --all`, and has no suspension of its own."""
    return state.held and not state.suspended


def resting_state(state: KeyState) -> str:
    if state.suspended or state.held:
        return "suspended"
    if not state.recent:
        return "pending"
    outcome = state.recent[-1].outcome
    if outcome in ("failed", "gone"):
        return "failing" if outcome == "failed" else "gone"
    return "stalled" if outcome == "stalled" or state.faults else "idle"


def current_state(state: KeyState) -> str:
    resting = resting_state(state)
    if state.running and resting != "suspended":
        return "running"
    return "pending" if state.pending and resting in ("idle", "gone") else resting


def error_of(state: KeyState) -> str:
    if state.held and state.held_because:
        return state.held_because
    if state.recent and state.recent[-1].outcome in ("failed", "stalled"):
        return state.recent[-1].message
    return f"{state.faults[0].object}: {state.faults[0].message}" if state.faults else ""


def listing_of(key: str, state: KeyState) -> Listing:
    last = state.recent[-1] if state.recent else None
    resting = Listing(
        key,
        resting_state(state),
        state.passes,
        last_pass=last.started_at if last else None,
        error=error_of(state),
        details=state.details if len(json.dumps(state.details)) <= _LARGEST_DETAILS_IN_MEMO else None,
    )
    if not (state.running and state.running.is_shown):
        return resting
    # A key that is failing, stalled or suspended stays so, or a long retry would hide that from a listing.
    shown = "running" if resting.state in ("pending", "idle", "gone") else resting.state
    return replace(resting, state=shown, running_since=state.running.started_at, held=is_only_held(state))


def status_of(controller: str, key: str, state: KeyState, deadline: Deadline | None) -> dict[str, Any]:
    return {
        "controller": controller,
        "key": key,
        "state": current_state(state),
        "suspension_recorded": state.suspended and not state.unrecorded,
        "passes": state.passes,
        "failures": state.failures,
        "error": error_of(state),
        "next_deadline": iso_time(deadline.at) if deadline else None,
        "running": [asdict(cause) for cause in state.running.causes] if state.running else [],
        "running_since": iso_time(state.running.started_at) if state.running else None,
        "pending": [asdict(cause) for cause in state.pending],
        "faults": [asdict(fault) for fault in state.faults],
        "details": state.details,
        "recent": [asdict(one) | {"started_at": iso_time(one.started_at)} for one in reversed(state.recent)],
    }


def details_of(state: KeyState, deadline: Deadline | None) -> str:
    """Markdown for the Web UI, which keeps line breaks. Text from outside goes in a code span."""
    failures = f", {state.failures} failed passes in a row" if state.failures > 1 else ""
    lines = [f"**State:** {current_state(state)}{failures}"]
    if error := error_of(state):
        lines.append(f"**Error:** {code_span(error)}")
    if state.running:
        lines.append(f"**This pass was woken by:** {_causes(state.running.causes)}")
    elif deadline:
        lines.append(f"**Next pass:** {_moment(deadline.at)}, after {_WAITING_FOR[deadline.reason]}")
    else:
        lines.append(f"**Next pass:** {'after `resume`' if state.suspended else 'on the next change'}")
    blocks = ["\n".join(lines)]
    if state.recent:
        blocks.append(_last_pass(state.recent[-1]))
    if len(state.faults) > 1 or (state.faults and state.failures):
        faults = [f"{fault.object}: {fault.message}" for fault in state.faults[:_FAULTS_SHOWN]]
        blocks.append(_list("Faults", faults, max(len(state.fault_ids), len(state.faults))))
    return "\n\n".join(blocks)


def timer_summary(deadline: Deadline) -> str:
    return f"Wait out {_WAITING_FOR[deadline.reason]}"


def describe_cause(cause: Cause) -> str:
    text = f"{cause.kind}: {cause.reason}" if cause.reason else cause.kind
    return text if cause.count == 1 else f"{text} ({cause.count} times)"


def _last_pass(record: PassRecord) -> str:
    # The message of a failed or stalled pass is already shown as the error.
    has_message = record.message and record.outcome not in ("failed", "stalled")
    says = f", {code_span(record.message)}" if has_message else ""
    lines = [
        f"**Last pass:** number {record.number}, at {_moment(record.started_at)}",
        f"**Woken by:** {_causes(record.causes)}",
        f"**Outcome:** {_OUTCOMES.get(record.outcome, record.outcome)}{says}",
        *([f"**Began again after:** {code_span(record.restart_reason)}"] if record.restarts else []),
        _list("Wrote", record.writes, record.write_count) if record.writes else "**Wrote:** nothing",
    ]
    return "\n".join(lines)


def _list(title: str, items: list[str], total: int) -> str:
    """A list as plain lines, since the Web UI puts a large gap between a Markdown list and its title."""
    more = [f"• and {total - len(items)} more"] if total > len(items) else []
    shown = (f"• {code_span(one_line(item, _LONGEST_ITEM))}" for item in items)
    return "\n".join([f"**{title}:**", *shown, *more])


def _causes(causes: list[Cause]) -> str:
    return ", ".join(code_span(describe_cause(cause)) for cause in causes)


def _moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
