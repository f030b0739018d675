"""Bounded records of why a pass ran, what it did and how it ended."""

from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from longwatch.core.calendars import Calendar
from longwatch.core.outcomes import Again, Done, Failed, Gone, Outcome, Stalled
from longwatch.core.text import one_line
from longwatch.core.wire.keys import Cause, Effects, OutcomeName, Verdict

CAUSES_NAMED = 5
WRITES_NAMED = 10
ERRORS_NAMED = 3
FAULTS_NAMED = 20
FAULTS_TRACKED = 500
_LONGEST_DELAY = timedelta(days=3650)
# A timer aims this far past a tick. If it fires a little early, or the worker's clock is a little behind
# Temporal's, its pass still begins after the tick, and so neither finds nothing due nor asks for it again.
_PAST_THE_TICK = timedelta(seconds=0.5)
_NAMES: dict[type, OutcomeName] = {
    Done: "done",
    Again: "again",
    Failed: "failed",
    Stalled: "stalled",
    Gone: "gone",
}


def merge_causes(known: list[Cause], new: Iterable[Cause]) -> list[Cause]:
    """Keep the reasons of the first few causes and only count the rest. Every kind of cause is kept."""
    merged = list(known)
    for cause in new:
        alike = [i for i, other in enumerate(merged) if other.kind == cause.kind]
        same = [i for i in alike if merged[i].reason == cause.reason]
        if not same and alike and len(merged) >= CAUSES_NAMED:
            cause = replace(cause, reason="others")
            same = [i for i in alike if merged[i].reason == cause.reason]
        if same:
            merged[same[0]] = replace(cause, count=merged[same[0]].count + cause.count)
        else:
            merged.append(cause)
    return merged


def add_effects(total: Effects, more: Effects) -> None:
    total.writes += more.writes[: WRITES_NAMED - len(total.writes)]
    total.write_count += more.write_count
    total.errors += more.errors[: ERRORS_NAMED - len(total.errors)]
    total.error_count += more.error_count
    total.faults = list(dict.fromkeys(total.faults + more.faults))[:FAULTS_NAMED]
    total.fault_ids = list(dict.fromkeys(total.fault_ids + more.fault_ids))[:FAULTS_TRACKED]


def verdict_of(outcome: Outcome | None, now: datetime, began: datetime | None = None) -> Verdict:
    """A calendar counts from when the pass `began`, so that a tick in the middle of the pass is not lost."""
    outcome = Done() if outcome is None else outcome
    if type(outcome) not in _NAMES:
        raise TypeError(
            f"a pass must return None, Done(), Again(), Failed(), Stalled() or Gone(), "
            f"not a {type(outcome).__name__}"
        )
    delay = outcome.after if isinstance(outcome, Again) else getattr(outcome, "retry_within", None)
    if isinstance(delay, Calendar):
        delay = delay.tick_after(began or now) + _PAST_THE_TICK - now
    seconds = None if delay is None else min(max(delay, timedelta()), _LONGEST_DELAY).total_seconds()
    return Verdict(_NAMES[type(outcome)], one_line(str(outcome.message)), seconds)


def combine_verdicts(earlier: Verdict, later: Verdict) -> Verdict:
    """Combine the verdicts of two rounds of one pass, keeping the worse outcome and the earlier timer."""
    gravity = ["done", "again", "stalled", "gone", "failed"]
    # `gone` counts only in the last round, since a later one may still find work.
    graver = (
        max(later, earlier, key=lambda one: gravity.index(one.outcome))
        if earlier.outcome != "gone"
        else later
    )
    delays = [one.after for one in (earlier, later) if one.after is not None and graver.outcome != "gone"]
    return replace(graver, after=min(delays, default=None))
