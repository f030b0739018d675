"""How an operation describes itself: its memo, the `status` query and the Web UI's details."""

from datetime import timedelta
from typing import Any

from pydantic_core import to_json

from longwatch.core.text import code_span, format_duration, iso_time, one_line
from longwatch.core.wire.operations import FinishedStep, OperationListing, OperationStart

# The Web UI sends the details to its own server in a URL, which proxies limit to a few KiB.
_STEPS_SHOWN = 10


def listing_of(start: OperationStart) -> OperationListing:
    """The memo with which a run begins."""
    identity = (start.controller, start.key, start.operation, start.item, start.digest, start.token)
    state = "running" if start.error is None else "failed"
    return OperationListing(
        *identity, state, error=start.error or "", recorded=start.recorded, once=start.once
    )


def status_of(listing: OperationListing, finished: list[FinishedStep]) -> dict[str, Any]:
    return {
        "controller": listing.controller,
        "key": listing.key,
        "operation": listing.operation,
        "item": listing.item,
        "state": listing.state,
        "step": listing.step,
        "since": None if listing.since is None else iso_time(listing.since),
        "error": listing.error,
        "once": listing.once,
        "result": listing.result,
        "holds": listing.holds,
        "steps": [
            {
                "step": step.summary,
                "started_at": iso_time(step.started_at),
                "seconds": round(step.seconds, 3),
                "outcome": step.outcome,
            }
            for step in finished
        ],
    }


def details_of(listing: OperationListing, finished: list[FinishedStep]) -> str:
    """Markdown for the Web UI. Whatever came from outside stands in a code span."""
    lines = [f"**State:** {listing.state}", f"**Key:** {listing.controller} {code_span(listing.key)}"]
    if listing.error:
        lines.append(f"**Error:** {code_span(listing.error)}")
    if listing.state == "failed":
        choice = (
            f', with `"repeat"` or `"skip"` for {code_span(", ".join(listing.once))}' if listing.once else ""
        )
        lines.append(f"**Next:** send `retry` to run it again{choice}.")
    if listing.result is not None:
        lines.append(f"**Result:** {code_span(one_line(to_json(listing.result).decode(), 200))}")
    if listing.step:
        lines.append(f"**Step:** {code_span(listing.step)}")
    if listing.holds:
        lines.append(f"**Holds:** {code_span(one_line(', '.join(listing.holds), 200))}")
    if finished:
        lines += ["", "**Finished steps:**", *map(_step_line, finished[-_STEPS_SHOWN:])]
    return "\n".join(lines)


def _step_line(step: FinishedStep) -> str:
    outcome = "" if step.outcome == "done" else f", {step.outcome}"
    return f"• {code_span(step.summary[:80])} {format_duration(timedelta(seconds=step.seconds))}{outcome}"
