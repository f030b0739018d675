"""The names and shapes that keys store in Temporal."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal

from longwatch.core.wire.operations import Ledgers

# The query for the whole of a key's state, which `longwatch reconcile --restart` uses.
CARRIED = "longwatch.carried"
# The activity that waits for a step which has given its slot back.
LONG_STEP = "longwatch.long-step"
# The step name of a pass that is one function. It is fixed, so that the function can be renamed.
FUNCTION_STEP = "reconcile"
# A step that does nothing, but is held by `suspend --all` like any other. No function can have this name.
SUSPENSION_CHECK = "check-suspension"
# The steps behind `Gone(finalizer=)` and `operate(condition=)`.
REMOVE_FINALIZER, WRITE_CONDITION = "remove-finalizer", "write-condition"
# The activity that copies a key's suspension, or its end, to the cluster.
RECORD_SUSPENSION = "record-suspension"

STEP_TIME_LIMIT = timedelta(minutes=10)
# How long a workflow has to claim the result of a long step, and the step's worker to take that claim.
LONG_STEP_TIMEOUT = timedelta(seconds=12)

CauseKind = Literal["event", "start", "relist", "resync", "manual", "resume", "timer", "retry", "operation"]
# What a listing can show for a key.
KEY_STATES = ("pending", "idle", "running", "failing", "stalled", "stuck", "suspended", "unknown")
OutcomeName = Literal["done", "again", "failed", "stalled", "gone"]


@dataclass(frozen=True)
class Cause:
    kind: str
    reason: str = ""
    count: int = 1


@dataclass(frozen=True)
class Wake:
    """The watcher's argument to the `reconcile` signal."""

    causes: list[Cause]
    # When the first event was seen. None for a sweep.
    seen_at: float | None = None


@dataclass(frozen=True)
class Fault:
    object: str
    reason: str
    message: str


@dataclass(frozen=True)
class Verdict:
    """An `Outcome` in the form in which it is stored."""

    outcome: OutcomeName
    message: str = ""
    after: float | None = None


@dataclass
class Effects:
    """What a step or a whole pass did. The lists hold the first few entries and the counts are exact."""

    writes: list[str] = field(default_factory=list)
    write_count: int = 0
    errors: list[str] = field(default_factory=list)
    error_count: int = 0
    faults: list[Fault] = field(default_factory=list)
    fault_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PassRecord:
    number: int
    started_at: float
    seconds: float
    causes: list[Cause]
    outcome: str
    message: str = ""
    writes: list[str] = field(default_factory=list)
    write_count: int = 0
    # How often `reconcile` began again after a conflict or an expired plan, and the last such error.
    restarts: int = 0
    restart_reason: str = ""


@dataclass(frozen=True)
class JournalEntry:
    """A step, call or sleep that has finished. `key` is a hash of its name and arguments."""

    key: str
    at: float
    value: Any = None


@dataclass
class SavedRound:
    """A call of `reconcile` that the next workflow run goes on with."""

    began_at: float
    # What the controller had remembered when the round began.
    details: dict[str, Any] = field(default_factory=dict)
    entries: list[JournalEntry] = field(default_factory=list)


@dataclass
class PassProgress:
    """A pass under way. It carries on from here if its run has to continue as new."""

    causes: list[Cause]
    started_at: float = 0.0
    seen_at: float | None = None
    effects: Effects = field(default_factory=Effects)
    # Where the next round's batches begin, and the combined verdict of the rounds so far.
    cursors: dict[str, str] = field(default_factory=dict)
    verdict: Verdict = Verdict("done")
    # How many runs the current round has outgrown. Only passes that 0.1.0 began count this.
    outgrown: int = 0
    saved: SavedRound | None = None
    restarts: int = 0
    restart_reason: str = ""
    # Whether the pass has lasted long enough for the memo to show it.
    is_shown: bool = False


@dataclass
class KeyState:
    """What a key's workflow knows, and carries over continue-as-new."""

    passes: int = 0
    failures: int = 0
    suspended: bool = False
    pending: list[Cause] = field(default_factory=list)
    pending_since: float | None = None
    seen_at: float | None = None
    timer_at: float | None = None
    last_start: float | None = None
    recent: list[PassRecord] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    fault_ids: list[str] = field(default_factory=list)
    # When the Events for all of these faults were last posted.
    faults_posted_at: float = 0.0
    running: PassProgress | None = None
    operations: Ledgers = field(default_factory=Ledgers)
    # Whether a worker has turned the pass's step away because of `suspend --all`.
    held: bool = False
    # Why, if the cause is not a suspension.
    held_because: str = ""
    # Whether the cluster has yet to hear of the last `suspend` or `resume`. None if 0.2.0 took that signal.
    unrecorded: bool | None = None


@dataclass
class Start:
    """The workflow's argument."""

    key: str = ""
    cluster: str = ""
    window: float = 1.0
    wait_first: bool = False
    state: KeyState | None = None
    # The names of the controller's operations, as the last step's worker knew them.
    operations: list[str] | None = None
    # Whether that worker wants search attributes.
    search_attributes: bool = False


@dataclass(frozen=True)
class StepRequest:
    key: str
    cluster: str = ""
    arguments: list[Any] = field(default_factory=list)
    may_write: bool = False
    # When the plan was made. None for a step that does its own reading.
    planned_at: float | None = None
    retrying: bool = False
    cursors: dict[str, str] = field(default_factory=dict)
    fault_ids: list[str] = field(default_factory=list)
    # A step of an operation has no plan that can grow old, and its result stands once it has finished.
    in_operation: bool = False
    waits: bool = False
    # After this long the activity may return a ticket, and the step goes on without it. None means never.
    # It is below zero if earlier steps of the workflow task have overdrawn the slot.
    slot_seconds: float | None = None
    # When the previous local step of the same workflow task ended, so that a pause between them is noticed.
    follows: float | None = None
    # Whether this is the workflow's first step, and nothing has woken the workflow but its input.
    is_first: bool = False
    # The workflow knows better than the cluster's record whether its key is suspended.
    overrides_key: bool = False
    # Why the step's operation was cancelled or aborted, if it was.
    cancel_reason: str | None = None


@dataclass
class StepResult:
    value: Any = None
    value_bytes: int = 0
    # See `core/key_order.py`. Only the passes of a controller that has operations get this.
    key_orders: dict[str, list[int]] = field(default_factory=dict)
    effects: Effects = field(default_factory=Effects)
    # Why the step was cut short, if it was: "failed", "timeout", "stale", "refused" (no worker could serve
    # the key), "outside" (of this worker's namespaces) or "suspended" (by `suspend --all`; it never began).
    stopped: str = ""
    error: str = ""
    # A precondition that failed on one object while the others carried on.
    conflict: str = ""
    cursors: dict[str, str] = field(default_factory=dict)
    more: bool = False
    finished_at: float = 0.0
    seconds: float = 0.0
    # Set if the step failed because a watched kind is not served: "own" if the key names an object of that
    # kind, and "watched" otherwise.
    missing_crd: str = ""
    # Set if the step is still running. The result must then be claimed on this task queue.
    ticket: str = ""
    ticket_queue: str = ""
    # The heartbeat timeout for that claim, in seconds.
    ticket_timeout: float = 0.0
    # The worker's view, so that a long-lived workflow follows a changed declaration.
    cluster: str = ""
    window: float | None = None
    wait_first: bool = False
    operations: list[str] = field(default_factory=list)
    search_attributes: bool = False
    # For a step of an operation: what it said it waits for, and whether a retry would fail in the same way.
    waiting_for: str = ""
    permanent: bool = False
    # Whether the step's own result was true, and whether it failed on a write that got no answer.
    is_true: bool = False
    in_doubt: bool = False
    # With "suspended": the cluster's record has this key as suspended, or another Temporal drives it.
    key_suspended: bool = False
    held_because: str = ""


@dataclass(frozen=True)
class TicketClaim:
    """Asks for the result of a step that is still running, and perhaps for the step to stop."""

    ticket: str
    cancel: bool = False


@dataclass(frozen=True)
class Listing:
    """The workflow's memo: enough to list thousands of keys without asking a worker."""

    key: str
    state: str = "pending"
    passes: int = 0
    last_pass: float | None = None
    error: str = ""
    # When the pass under way began. A short pass does not set this.
    running_since: float | None = None
    # What the controller remembers, so that a stuck key can be restarted with it. None if it is over 4 KiB.
    details: dict[str, Any] | None = None
    # Whether the key is suspended only through `suspend --all`.
    held: bool = False
