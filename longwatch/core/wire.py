"""Everything that crosses Temporal and so ends up in users' histories.

These names and fields are a stored format: add fields with defaults, and never rename or remove one.
Times are seconds since the epoch.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from functools import lru_cache
from typing import Any, Literal, TypeVar

import orjson
from pydantic import TypeAdapter

from longwatch.core.operations import Operations

T = TypeVar("T")

RECONCILE, SUSPEND, RESUME = "reconcile", "suspend", "resume"
STATUS = "status"
# The query for the whole of a key's state, which `longwatch reconcile --restart` uses.
CARRIED = "longwatch.carried"
MEMO = "longwatch"
STEP_STOPPED = "StepStopped"
# The activity that waits for a step which has given its slot back.
LONG_STEP = "longwatch.long-step"
# The step name of a pass that is one function. It is fixed, so that the function can be renamed.
FUNCTION_STEP = "reconcile"
# A step that does nothing, but is held by `suspend --all` like any other. No function can have this name.
SUSPENSION_CHECK = "check-suspension"

LARGEST_PAYLOAD = 1024 * 1024
STEP_TIME_LIMIT = timedelta(minutes=10)
# How long a workflow has to claim the result of a long step, and the step's worker to take that claim.
LONG_STEP_TIMEOUT = timedelta(seconds=12)

CauseKind = Literal["event", "start", "relist", "resync", "manual", "resume", "timer", "retry", "operation"]
OutcomeName = Literal["done", "again", "failed", "stalled", "gone"]


def activity_name(controller: str, step: str) -> str:
    return f"longwatch.{controller}.{step}"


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
class Entry:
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
    entries: list[Entry] = field(default_factory=list)


@dataclass
class Progress:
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
    running: Progress | None = None
    operations: Operations = field(default_factory=Operations)
    # Whether a worker has turned the pass's step away because of `suspend --all`.
    held: bool = False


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
    # After this long the activity may return a ticket, and the step goes on without it. None means never.
    # It is below zero if earlier steps of the workflow task have overdrawn the slot.
    slot_seconds: float | None = None
    # When the previous local step of the same workflow task ended, so that a pause between them is noticed.
    follows: float | None = None
    # Whether this is the workflow's first step, and nothing has woken the workflow but its input.
    is_first: bool = False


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


@dataclass(frozen=True)
class Claim:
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
    last_pass_ended: float | None = None


@dataclass(frozen=True)
class Checkpoint:
    """What a controller's watcher had passed on to Temporal by the time `at`."""

    at: float
    # A hash of the controller's code and settings.
    code: str
    # Eight bytes for each key, in base64.
    digests: str


@lru_cache(maxsize=256)
def adapter(hint: Any) -> TypeAdapter[Any]:
    return TypeAdapter(hint)


def decode(cls: type[T], value: Any) -> T:
    """Rebuild a dataclass from plain JSON, ignoring fields that a later release added."""
    decoded: T = adapter(cls).validate_python(value)  # type: ignore[arg-type]
    return decoded


def encode(value: Any) -> Any:
    """Plain JSON, which every data converter carries alike. Defaults are written out, so they may change."""
    return adapter(type(value)).dump_python(value, mode="json")  # type: ignore[arg-type]


def checked_size(value: Any, what: str) -> int:
    """The size as JSON. Raises ValueError over 1 MiB, since an oversized payload blocks its workflow."""
    size = len(orjson.dumps(value, default=repr, option=orjson.OPT_NON_STR_KEYS))
    if size > LARGEST_PAYLOAD:
        raise ValueError(f"{what} is {size} bytes, over the limit of 1 MiB; cap its plan with ctx.batch()")
    return size
