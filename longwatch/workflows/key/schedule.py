"""When a key's next pass is due. Pure rules over the key's state."""

from dataclasses import dataclass, replace

from longwatch.core.pass_summary import merge_causes
from longwatch.core.wire.keys import Cause, KeyState, PassProgress, PassRecord, Verdict

LONGEST_BACKOFF = 300.0
PASSES_REMEMBERED = 10
# Any delay must be a real timer, or Again(0) would spin inside one workflow task.
_SHORTEST_DELAY = 0.1
# Kubernetes deletes an Event after an hour, so that of a lasting fault is posted again in half that time.
FAULT_RENEWAL = 1800.0


@dataclass(frozen=True)
class Deadline:
    at: float
    reason: str  # "window", "timer" or "retry"


def wake(state: KeyState, causes: list[Cause], now: float, seen_at: float | None = None) -> None:
    """Note a wake-up. Only the first since the last pass sets a time, so later ones cannot delay the next."""
    state.pending = merge_causes(state.pending, causes)
    # In mid-pass the clock may read differently on replay, so the end of the pass sets the time instead.
    if state.pending_since is None and not state.running:
        state.pending_since = now
    if state.seen_at is None:
        state.seen_at = seen_at


def next_deadline(state: KeyState, window: float, wait_first: bool) -> Deadline | None:
    if state.suspended or state.running:
        return None
    deadlines = []
    if state.pending_since is not None:
        at = state.pending_since + (window if wait_first else 0)
        if state.last_start is not None:
            at = max(at, state.last_start + window)
        deadlines.append(Deadline(at, "window"))
    if state.timer_at is not None:
        deadlines.append(Deadline(state.timer_at, _timer_kind(state)))
    return min(deadlines, key=lambda deadline: deadline.at, default=None)


def begin_pass(state: KeyState, deadline: Deadline, now: float) -> PassProgress:
    """Take every pending wake-up as a cause of the pass."""
    causes = state.pending
    if deadline.reason != "window":
        causes = merge_causes(causes, [Cause(deadline.reason)])
    if state.failures and state.recent:
        # What woke a failed pass has not been served yet.
        causes = merge_causes([c for c in state.recent[-1].causes if c.kind != "retry"], causes)
    state.running = PassProgress(causes, now, state.seen_at)
    state.pending, state.pending_since, state.seen_at, state.timer_at = [], None, None, None
    state.last_start = now
    return state.running


def end_pass(state: KeyState, record: PassRecord, verdict: Verdict, now: float, jitter: float) -> None:
    state.passes, state.running = record.number, None
    state.pending_since = now if state.pending else None
    state.recent = [*state.recent, record][-PASSES_REMEMBERED:]
    state.failures = state.failures + 1 if verdict.outcome == "failed" else 0
    delays = [] if verdict.after is None else [verdict.after]
    if state.failures:
        delays.append(backoff(state.failures, jitter))
    state.timer_at = now + max(min(delays), _SHORTEST_DELAY) if delays else None


def renews_faults(state: KeyState, progress: PassProgress) -> bool:
    """Whether this pass posts an Event for each fault that it finds, including those already known."""
    return not state.faults or progress.started_at >= state.faults_posted_at + FAULT_RENEWAL


def with_fault_renewal(state: KeyState, verdict: Verdict, now: float) -> Verdict:
    """The verdict, with a timer no later than the time to renew the faults' Events."""
    due_in = state.faults_posted_at + FAULT_RENEWAL - now
    return replace(verdict, after=due_in if verdict.after is None else min(verdict.after, due_in))


def backoff(failures: int, jitter: float) -> float:
    """1 s, doubling up to 5 min. `jitter`, from 0 to 1, takes off up to a quarter."""
    return min(2.0 ** min(failures - 1, 20), LONGEST_BACKOFF) * (1 - jitter / 4)


def _timer_kind(state: KeyState) -> str:
    return "retry" if state.failures else "timer"
