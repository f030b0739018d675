"""The names and shapes that operations store in Temporal.

Like those in `wire.py`, they are a stored format: add fields with defaults, and never rename or remove one.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from longwatch.core.keys import within_id_limit

# Signals that people send to an operation. It also takes `suspend` and `resume`.
ABORT, RETRY = "abort", "retry"
# Signals between a key and its operations, and one for tests.
REPORT, HOLD, DISMISS, RESTART, SKIP_WAIT = (
    f"longwatch.{name}" for name in ("report", "hold", "dismiss", "restart", "skip-wait")
)
ANNOUNCE, SURVEY = "longwatch.announce-operation", "longwatch.survey-operations"
# The step behind `Operation.give_way`. No function can have this name.
GIVE_WAY = "give-way"
# The error with which a step is turned away under `longwatch suspend --all`.
ALL_SUSPENDED = "AllSuspended"

# No instance name holds this character, so no listing of an instance's keys meets an operation.
_SEPARATOR = "~"

State = Literal["running", "suspended", "aborting", "failed", "retrying", "done", "cancelled"]
News = Literal["running", "stuck", "done", "failed", "terminated", "retry", "withdrawn", "released", "gone"]


def operation_prefix(instance: str, operation: str | None = None) -> str:
    return f"{instance}{_SEPARATOR}{operation}/" if operation else f"{instance}{_SEPARATOR}"


def operation_id(instance: str, operation: str, item: str) -> str:
    return within_id_limit(operation_prefix(instance, operation) + item)


def instance_of(workflow_id: str) -> str:
    return workflow_id.partition(_SEPARATOR)[0]


def split_operation_id(workflow_id: str) -> tuple[str, str]:
    """The operation and the item in an id. The item is cut short if the id was."""
    operation, _, item = workflow_id.partition(_SEPARATOR)[2].partition("/")
    return operation, item


def operations_queue(instance: str) -> str:
    """The task queue of operations' steps. It has its own slots, so a wait takes none from a pass."""
    return f"{instance}{_SEPARATOR}operations"


@dataclass(frozen=True)
class OperationStates:
    """What `KeyWorkflow.operate` returns: the items of one kind of operation, by state.

    Attributes:
        running: Items whose operation is under way or cleaning up, whether or not they are still wanted.
        waiting: Wanted items that have not started, in the order in which they will.
        done: Wanted items whose operation succeeded with the input that is wanted.
        failed: The error of each item whose operation failed, was aborted or was terminated.
    """

    running: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OperationStart:
    """The argument of an operation's workflow."""

    controller: str
    key: str
    operation: str
    item: str
    input: Any = None
    digest: str = ""
    # Tells this attempt from earlier ones on the same item.
    token: str = ""
    cluster: str = ""
    # The key was suspended between a retry and this run.
    held: bool = False
    # Set in the run that follows a failure. That run only waits for `retry`.
    error: str | None = None


@dataclass(frozen=True)
class OperationListing:
    """The memo of an operation's workflow, which is enough to list it without a worker."""

    controller: str
    key: str
    operation: str
    item: str
    digest: str = ""
    token: str = ""
    state: str = "running"
    step: str = ""
    # When the step began, in seconds since the epoch.
    since: float | None = None
    error: str = ""


@dataclass(frozen=True)
class Report:
    """News of one operation, for its key."""

    operation: str
    item: str
    news: News
    digest: str = ""
    token: str = ""
    error: str = ""


@dataclass
class Entry:
    """What a key knows of an operation that is running or has failed."""

    digest: str
    token: str
    # "starting" lasts until Temporal has confirmed the start.
    state: Literal["starting", "running", "failed"] = "starting"
    # Why it failed, or why a running one is stuck.
    error: str = ""
    # It failed because its workflow was closed from outside, so it takes no more signals.
    terminated: bool = False
    # Someone asked for a retry, or gave up the place of a failed one.
    retry: bool = False
    released: bool = False
    # What the operation has been told. `held` is None while that is not known.
    held: bool | None = False
    dismissed: bool = False


@dataclass
class Ledger:
    """A key's record of one kind of operation, by item."""

    open: dict[str, Entry] = field(default_factory=dict)
    # The digest of the input with which the item succeeded.
    done: dict[str, str] = field(default_factory=dict)
    # Items whose operation another key runs: how often the start was refused, and when to try again.
    taken: dict[str, tuple[int, float]] = field(default_factory=dict)


@dataclass
class Operations:
    """A key's record of all its operations. It is carried over continue-as-new."""

    ledgers: dict[str, Ledger] = field(default_factory=dict)
    # Taken in when the next pass begins, so that a pass sees an end only if its reads came after that end.
    reports: list[Report] = field(default_factory=list)
    # When the record was last compared with Temporal's. None until a new workflow has done so.
    surveyed_at: float | None = None


@dataclass(frozen=True)
class SurveyRequest:
    controller: str
    key: str
    # What the key believes of each operation that it has open.
    known: list[Report]
    # Also find the operations of an earlier workflow of this key.
    adopt: bool
    # The ids of those that the earlier workflow handed over. A listing may not show them yet.
    handed_over: list[str] = field(default_factory=list)


@dataclass
class Survey:
    reports: list[Report] = field(default_factory=list)
    # For adoption: the digest of each finished item, by operation.
    done: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class OperationStep:
    """The argument of the activity that carries out one step or wait."""

    key: str
    cluster: str
    operation: str
    item: str
    mode: Literal["read", "write", "once", "until"]
    arguments: list[Any]
    # In seconds. None waits without limit.
    timeout: float | None


@dataclass(frozen=True)
class Announcement:
    """The start or end of an operation, for the log, the metrics and a Kubernetes Event."""

    listing: OperationListing
    cluster: str
