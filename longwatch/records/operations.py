"""An operation's record, and the pure rules by which it changes.

The fields are a stored format: add fields with defaults, and never rename or remove one.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

from longwatch.core.wire.operations import ABORT, Attempt, Hold, Milestones, OnceChoice, StartRequest

End = Literal["failed", "done", "cancelled"]

# A Lease's annotations may take 256 KiB in all.
_LARGEST_RESULTS = 128 * 1024
_RESTORED = "its history is behind its record, as after a restore of Temporal, so it took no further step"


@dataclass(frozen=True)
class Once:
    """A `once` step that has begun."""

    summary: str
    # Tells the activity that began it from one that a restored history schedules again.
    begun_by: str = ""
    # The result as a Temporal payload in base64, so that a codec applies. Empty if it was None or is lost.
    result: str = ""
    # An earlier attempt began it, and a person asked this one to skip it.
    skip: bool = False


@dataclass(frozen=True)
class Record:
    """A `cancelled` record holds no place. It stops the item if that is wanted again."""

    attempt: Attempt
    # When the attempt began, by Temporal's clock.
    since: float = 0.0
    state: Literal["running", "failed", "done", "cancelled"] = "running"
    error: str = ""
    milestones: list[str] = field(default_factory=list)
    suspended: bool = False
    once: dict[str, Once] = field(default_factory=dict)
    # What `perform` returned, packed like the result of a `once` step.
    result: str = ""
    # The objects that may name this attempt as their holder or as a waiter, while it is running.
    holds: list[Hold] = field(default_factory=list)

    @property
    def needs_retry(self) -> bool:
        """Whether only a person may run the item again."""
        return ABORT in self.milestones or bool(self.once)

    @property
    def is_open(self) -> bool:
        return self.state in ("running", "failed")

    @property
    def once_steps(self) -> list[str]:
        return list(dict.fromkeys(once.summary for once in self.once.values()))


class Behind(Exception):
    """The run does not know all that its record says, so it must take no step.

    `milestones` are the record's, if the run may have reached them since it scheduled this step.
    """

    def __init__(self, why: str, milestones: list[str] | None = None) -> None:
        super().__init__(why)
        self.milestones = milestones


def claimed(record: Record | None, start: StartRequest, now: float) -> Record:
    """The record once the key has asked to start an attempt. It has that attempt only if it may start."""
    attempt = start.attempt
    if record is None:
        return Record(attempt, now)
    # An item that is not wanted has no digest, and is retried with the input that it failed with.
    attempt = replace(attempt, digest=attempt.digest or record.attempt.digest)
    fresh, is_same_input = Record(attempt, now), record.attempt.digest == attempt.digest
    if record.state == "done":
        return record if is_same_input else fresh
    # The request may come from a worker that was frozen, after a later attempt has begun.
    if record.attempt == attempt or (record.state == "running" and record.since > now):
        return record
    if record.state == "cancelled" and record.attempt.digest and not is_same_input:
        return fresh
    if record.state == "cancelled" and not (record.needs_retry or start.retry):
        return replace(record, state="failed")
    if record.needs_retry and (not start.retry or (record.once and not start.once)):
        return replace(record, state="failed", error=record.error or "its workflow ended with no clean-up")
    return replace(fresh, once=_for_retry(record, start.once))


def advanced(record: Record | None, attempt: Attempt, reached: Milestones) -> Record:
    """The record of a run that is about to take a step. Raises Behind."""
    if record is None:
        raise Behind("its record is gone: Temporal was restored after it ended, or someone deleted the Lease")
    if record.attempt.token != attempt.token or record.state != "running":
        raise Behind(_RESTORED)
    if not set(record.milestones) <= set(reached.names):
        raise Behind(_RESTORED, record.milestones)
    return replace(
        record, milestones=reached.names, suspended=reached.suspended, once=_all_once(record, reached)
    )


def with_once(record: Record, name: str, once: Once) -> Record:
    """The record once a `once` step may begin, or is to be skipped. Raises Behind."""
    known = record.once.get(name)
    if known and not known.skip and known.begun_by != once.begun_by:
        raise Behind(_RESTORED)
    return record if known else replace(record, once=record.once | {name: once})


def with_result(record: Record | None, name: str, begun_by: str, result: str) -> Record | None:
    if not record or name not in record.once or record.once[name].begun_by != begun_by:
        return record
    if len(result) + sum(len(once.result) for once in record.once.values()) > _LARGEST_RESULTS:
        return record
    return replace(record, once=record.once | {name: replace(record.once[name], result=result)})


def with_hold(record: Record, hold: Hold) -> Record:
    return record if hold in record.holds else replace(record, holds=[*record.holds, hold])


def without_hold(record: Record | None, attempt: Attempt, hold: Hold) -> Record | None:
    if not record or record.attempt.token != attempt.token:
        return record
    return replace(record, holds=[each for each in record.holds if each != hold])


def held(record: Record | None) -> set[tuple[str, Hold]]:
    """Each hold with its attempt's token. A hold lasts only as long as its run."""
    is_running = record and record.state == "running"
    return {(record.attempt.token, hold) for hold in record.holds} if record and is_running else set()


def ended(
    record: Record | None,
    attempt: Attempt,
    reached: Milestones,
    state: End,
    error: str,
    result: str = "",
) -> Record | None:
    """The record once a run has ended, or its key has let go of a failed one. None if none is needed."""
    if record is None and state != "failed":
        return None
    record = record or Record(attempt)
    is_aborted_late = record.state == "cancelled" and ABORT in reached.names
    if record.attempt.token != attempt.token or not (record.is_open or is_aborted_late):
        return record
    # A cancellation must not undo a person's suspension.
    stops = [ABORT] if state == "cancelled" and (reached.suspended or record.suspended) else []
    had_failed = record.state == "failed"
    record = replace(
        record,
        state="failed" if had_failed else state,
        error=record.error if had_failed else error,
        milestones=list(dict.fromkeys(record.milestones + reached.names + stops)),
        once=_all_once(record, reached),
        result=result,
    )
    if state == "cancelled" and had_failed and not record.needs_retry:
        # It gives up its place, and still stops the input with which it failed.
        return replace(record, state="cancelled")
    if state == "cancelled":
        return _let_go(record, stops_any_input=had_failed or ABORT in record.milestones)
    return None if record.state == "done" and not record.once else record


def lost(record: Record) -> Record:
    """The record of an operation whose workflow Temporal no longer has. A running one may start again."""
    if record.state != "running":
        return record
    if ABORT in record.milestones:
        return replace(record, state="failed", error="aborted, and Temporal lost it before it had cleaned up")
    if record.suspended:
        stopped = [*record.milestones, ABORT]
        return replace(record, state="failed", error="Temporal lost it while suspended", milestones=stopped)
    if record.once:
        error = f"Temporal lost it after its once step {record.once_steps[-1]} began, and it ran no clean-up"
        return replace(record, state="failed", error=error)
    return replace(record, holds=[])


def _all_once(record: Record, reached: Milestones) -> dict[str, Once]:
    """A step is missing from the record if a worker of 0.2.0 ran it, or if it was lost before it began."""
    return record.once | {
        name: Once(summary) for name, summary in reached.once.items() if name not in record.once
    }


def _let_go(record: Record, *, stops_any_input: bool) -> Record | None:
    if not record.needs_retry:
        return None
    attempt = replace(record.attempt, digest="") if stops_any_input else record.attempt
    error = (
        record.error if stops_any_input else f"cancelled after its once step {record.once_steps[-1]} began"
    )
    return replace(record, attempt=attempt, state="cancelled", error=error)


def _for_retry(record: Record, choice: OnceChoice) -> dict[str, Once]:
    return {name: replace(once, skip=True) for name, once in record.once.items() if choice == "skip"}
