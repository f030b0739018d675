"""Everything that crosses Temporal and so ends up in users' histories.

These names and fields are a stored format: add fields with defaults, and never rename or remove one.
Times are seconds since the epoch.
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, TypeVar

import orjson
from pydantic import TypeAdapter

T = TypeVar("T")

RECONCILE, SUSPEND, RESUME = "reconcile", "suspend", "resume"
STATUS = "status"
MEMO = "longwatch"
STEP_STOPPED = "StepStopped"
# The step of a pass that is one function. Not its own name, so that a rename leaves open workflows alone.
FUNCTION_STEP = "reconcile"

LARGEST_PAYLOAD = 1024 * 1024

CauseKind = Literal["event", "start", "relist", "resync", "manual", "resume", "timer", "retry"]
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
    """An outcome in transit."""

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


@dataclass
class Progress:
    """A pass under way. It carries on from here if its run has to continue as new."""

    causes: list[Cause]
    started_at: float = 0.0
    seen_at: float | None = None
    effects: Effects = field(default_factory=Effects)
    # Where the next round's batches begin, and what the rounds so far came to.
    cursors: dict[str, str] = field(default_factory=dict)
    verdict: Verdict = Verdict("done")
    # Runs that the current round has outgrown.
    outgrown: int = 0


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
    running: Progress | None = None


@dataclass
class Start:
    """The workflow's argument."""

    key: str = ""
    cluster: str = ""
    window: float = 1.0
    wait_first: bool = False
    state: KeyState | None = None


@dataclass(frozen=True)
class StepRequest:
    key: str
    cluster: str = ""
    arguments: list[Any] = field(default_factory=list)
    may_write: bool = False
    # When the plan was made. None for a step that reads its own grounds.
    planned_at: float | None = None
    retrying: bool = False
    cursors: dict[str, str] = field(default_factory=dict)
    fault_ids: list[str] = field(default_factory=list)


@dataclass
class StepResult:
    value: Any = None
    value_bytes: int = 0
    effects: Effects = field(default_factory=Effects)
    # Why the step was cut short, if it was: "failed", "timeout", "stale", "refused" (no worker could serve
    # the key) or "outside" (of this worker's namespaces).
    stopped: str = ""
    error: str = ""
    # A precondition that failed on one object while the others carried on.
    conflict: str = ""
    cursors: dict[str, str] = field(default_factory=dict)
    more: bool = False
    finished_at: float = 0.0
    # The worker's view, so that a long-lived workflow follows a changed declaration.
    cluster: str = ""
    window: float | None = None
    wait_first: bool = False


@dataclass(frozen=True)
class Listing:
    """The workflow's memo: enough to list thousands of keys without asking a worker."""

    key: str
    state: str = "pending"
    passes: int = 0
    last_pass: float | None = None
    error: str = ""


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
    """Past Temporal's own limit, a payload would fail its workflow task for good."""
    size = len(orjson.dumps(value, default=repr, option=orjson.OPT_NON_STR_KEYS))
    if size > LARGEST_PAYLOAD:
        raise ValueError(f"{what} is {size} bytes, over the limit of 1 MiB; cap its plan with ctx.batch()")
    return size
