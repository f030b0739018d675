"""How an operation describes itself: its memo, the `status` query and the Web UI's details."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from longwatch.core.durations import format_duration
from longwatch.core.operations import OperationListing, OperationStart
from longwatch.core.text import code_span
from longwatch.workflows.report import timestamp

# The Web UI sends the details to its own server in a URL, which proxies limit to a few KiB.
_STEPS_SHOWN = 10


@dataclass(frozen=True)
class FinishedStep:
    summary: str
    started_at: float
    seconds: float
    outcome: str


def listing_of(start: OperationStart) -> OperationListing:
    """The memo with which a run begins."""
    identity = (start.controller, start.key, start.operation, start.item, start.digest, start.token)
    return OperationListing(
        *identity, "running" if start.error is None else "failed", error=start.error or ""
    )


def status(listing: OperationListing, finished: list[FinishedStep]) -> dict[str, Any]:
    return {
        "controller": listing.controller,
        "key": listing.key,
        "operation": listing.operation,
        "item": listing.item,
        "state": listing.state,
        "step": listing.step,
        "since": None if listing.since is None else timestamp(listing.since),
        "error": listing.error,
        "steps": [
            {
                "step": step.summary,
                "started_at": timestamp(step.started_at),
                "seconds": round(step.seconds, 3),
                "outcome": step.outcome,
            }
            for step in finished
        ],
    }


def details(listing: OperationListing, finished: list[FinishedStep]) -> str:
    """Markdown for the Web UI. Whatever came from outside stands in a code span."""
    lines = [f"**State:** {listing.state}", f"**Key:** {listing.controller} {code_span(listing.key)}"]
    if listing.error:
        lines.append(f"**Error:** {code_span(listing.error)}")
    if listing.state == "failed":
        lines.append("**Next:** send `retry` to run it again. Its steps are in the previous run.")
    if listing.step:
        lines.append(f"**Step:** {code_span(listing.step)}")
    if finished:
        lines += ["", "**Finished steps:**", *map(_step_line, finished[-_STEPS_SHOWN:])]
    return "\n".join(lines)


def _step_line(step: FinishedStep) -> str:
    outcome = "" if step.outcome == "done" else f", {step.outcome}"
    return f"• {code_span(step.summary[:80])} {format_duration(timedelta(seconds=step.seconds))}{outcome}"
