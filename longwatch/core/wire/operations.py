"""The names and shapes that operations store in Temporal."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from longwatch.core.keys import within_id_limit

# Workflow code takes the name from here, since it may not import the client.
from longwatch.kube import Kind as Kind

# Signals that people send to an operation. It also takes `suspend` and `resume`.
ABORT, RETRY = "abort", "retry"
# Signals between a key and its operations, and one for tests.
REPORT, HOLD, DISMISS, CANCEL, RESTART, SKIP_WAIT = (
    f"longwatch.{name}" for name in ("report", "hold", "dismiss", "cancel", "restart", "skip-wait")
)
ANNOUNCE, SURVEY = "longwatch.announce-operation", "longwatch.survey-operations"
# The activities that keep operations' records. A key runs the first two, and an operation the last.
CLAIM, FORGET = "longwatch.claim-operations", "longwatch.forget-operations"
RECORD = "longwatch.record-operation"
PROGRESS = "longwatch.read-progress"
# The steps behind `Operation.give_way` and the wait for a suspension's end. No function can have these names.
GIVE_WAY, AWAIT_RESUME = "give-way", "await-resume"
# And those behind `Operation.holding`.
TAKE_HOLD, LET_GO = "take-hold", "let-go"
# The error with which a worker turns a step away, as under `longwatch suspend --all`.
ALL_SUSPENDED = "AllSuspended"
# The error with which it refuses the step of a run that is behind its record.
BEHIND = "BehindItsRecord"
# The milestone of a run that has begun to handle an exception.
CLEAN_UP = "clean-up"
NO_INPUT = "Temporal lost its input, so it can run again only once its key wants it"

# No instance name holds this character, so no listing of an instance's keys meets an operation.
_SEPARATOR = "~"

State = Literal["running", "suspended", "aborting", "failed", "retrying", "done", "cancelled"]
# What a listing can show: an operation cannot say of itself that it is stuck, or that its memo is unreadable.
OPERATION_STATES: tuple[str, ...] = (*get_args(State), "stuck", "unknown")
UNDER_WAY = ("running", "suspended", "aborting")
ENDED = ("done", "cancelled")
News = Literal["running", "stuck", "done", "failed", "terminated", "retry", "withdrawn", "released", "gone"]
# What a retry does with the `once` steps that have begun. Empty if nobody has said.
OnceChoice = Literal["", "repeat", "skip"]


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


def once_name(step: str, earlier: Iterable[str]) -> str:
    """Names a call of a `once` step by how many calls of that step came before it in the run."""
    return f"{step}#{1 + sum(name.startswith(f'{step}#') for name in earlier)}"


def once_question(steps: Sequence[str]) -> str:
    """Why a retry is refused that does not say what to do with these `once` steps."""
    return f"its once step {', '.join(steps)} has begun, so say whether to repeat or to skip it"


@dataclass(frozen=True)
class OperationStates:
    """What `KeyWorkflow.operate` returns: the items of one kind of operation, by state.

    Attributes:
        running: Items whose operation is under way or cleaning up, whether or not they are still wanted.
        waiting: Wanted items that have not started, in the order in which they will.
        done: Wanted items whose operation succeeded with the input that is wanted.
        failed: The error of each item whose operation failed, was aborted or was terminated.
        results: What `perform` returned for each done item, unless that was None or no longer fits its
            annotation.
        stuck: The cause for each running item whose history the workers' code cannot replay.
        outdated: Running items that are now wanted with another input.
        progress: The step of each running item and what that waits for, as one line of text.
    """

    running: list[str] = field(default_factory=list)
    waiting: list[str] = field(default_factory=list)
    done: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    stuck: dict[str, str] = field(default_factory=dict)
    progress: dict[str, str] = field(default_factory=dict)
    outdated: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Hold:
    """An object that an operation holds or waits for. It is the same under every version of its kind."""

    kind: Kind
    name: str
    namespace: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, Kind) or not isinstance(self.name, str):
            raise TypeError("holding() takes a Kind, a name and, for a namespaced kind, a namespace")
        if bool(self.namespace) != self.kind.namespaced:
            needs = "needs a" if self.kind.namespaced else "takes no"
            raise ValueError(f"holding() {needs} namespace for {self.kind.name} {self.name}")

    def __str__(self) -> str:
        return f"{self.kind.name} {'/'.join(filter(None, (self.namespace, self.name)))}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hold) and (self.kind.group, str(self)) == (other.kind.group, str(other))

    def __hash__(self) -> int:
        return hash(str(self))


@dataclass(frozen=True)
class Cancellation:
    """What `KeyWorkflow.cancel` tells an operation. `deadline` is in seconds since the epoch."""

    reason: str
    deadline: float


@dataclass(frozen=True)
class Attempt:
    """One run of an operation from its first step. `token` tells it from earlier ones on the same item."""

    controller: str
    key: str
    operation: str
    item: str
    digest: str = ""
    token: str = ""


@dataclass
class Milestones:
    """What a run has been through that a restore of Temporal must not undo.

    Attributes:
        names: Each `once` step that it has scheduled, each signal from a person, and its first clean-up.
        once: The summary of each `once` step that has run or may have.
        suspended: Whether a person has suspended this very operation.
    """

    names: list[str] = field(default_factory=list)
    once: dict[str, str] = field(default_factory=dict)
    suspended: bool = False


@dataclass(frozen=True)
class FinishedStep:
    summary: str
    started_at: float
    seconds: float
    outcome: str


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
    # Whether the key made its record before it started, which 0.2.0 did not.
    recorded: bool = False
    # What the record says of the failure. `needs_retry` is None until it has been asked.
    needs_retry: bool | None = None
    once: list[str] = field(default_factory=list)
    # The steps of the run that failed.
    steps: list[FinishedStep] = field(default_factory=list)
    # The run stands in for one that Temporal lost, along with its input.
    lacks_input: bool = False
    # Its key let go of it just as the run before ended.
    dismissed: bool = False

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.controller, self.key, self.operation, self.item, self.digest, self.token)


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
    recorded: bool = False
    # The summaries of the `once` steps that have begun.
    once: list[str] = field(default_factory=list)
    # What `perform` returned.
    result: Any = None
    # The objects that enclose the step.
    holds: list[str] = field(default_factory=list)

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.controller, self.key, self.operation, self.item, self.digest, self.token)


@dataclass(frozen=True)
class Report:
    """News of one operation, for its key."""

    operation: str
    item: str
    news: News
    digest: str = ""
    token: str = ""
    error: str = ""
    # Only a person may run it again.
    needs_retry: bool = False
    # With a retry.
    once: OnceChoice = ""
    # With "done": it still has a record.
    kept: bool = False
    # Its run was behind its record, so the key's may be too.
    behind: bool = False
    # With "terminated": Temporal has no workflow for it. A lost one was running, and may start again.
    missing: bool = False
    lost: bool = False
    # With "done": what `perform` returned.
    result: Any = None


@dataclass
class LedgerEntry:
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
    # These are as in `Report`.
    needs_retry: bool = False
    once: OnceChoice = ""
    missing: bool = False
    lost: bool = False
    # When the clean-up of an operation that a pass has cancelled is cut off.
    deadline: float | None = None


@dataclass
class Ledger:
    """A key's record of one kind of operation, by item."""

    open: dict[str, LedgerEntry] = field(default_factory=dict)
    # The digest of the input with which the item succeeded.
    done: dict[str, str] = field(default_factory=dict)
    # Items whose operation another key runs: how often the start was refused, and when to try again.
    taken: dict[str, tuple[int, float]] = field(default_factory=dict)
    # Whether done items may have a record, which must go when they are no longer wanted.
    keeps_records: bool = False
    # What done items returned.
    results: dict[str, Any] = field(default_factory=dict)


@dataclass
class Ledgers:
    """A key's record of all its operations. It is carried over continue-as-new."""

    ledgers: dict[str, Ledger] = field(default_factory=dict)
    # Taken in when the next pass begins, so that a pass sees an end only if its reads came after that end.
    reports: list[Report] = field(default_factory=list)
    # When the record was last compared with Temporal's. None until a new workflow has done so.
    surveyed_at: float | None = None
    # False until what 0.2.0 knew has been given records in the cluster.
    recorded: bool = False


@dataclass(frozen=True)
class SurveyRequest:
    controller: str
    key: str
    # What the key believes of each operation that it has open.
    known: list[Report]
    # Also find the operations of an earlier workflow of this key.
    adopt: bool
    # The ids of those that the earlier workflow handed over. One that 0.2.0 started may have no record yet.
    handed_over: list[str] = field(default_factory=list)
    cluster: str = ""
    # The digest of each item that finished under 0.2.0, by operation.
    done: dict[str, dict[str, str]] = field(default_factory=dict)
    # The ids of cancelled operations whose grace period is over.
    overdue: list[str] = field(default_factory=list)


@dataclass
class Survey:
    reports: list[Report] = field(default_factory=list)
    # For adoption: the digest of each finished item, by operation.
    done: dict[str, dict[str, str]] = field(default_factory=dict)
    results: dict[str, dict[str, Any]] = field(default_factory=dict)
    # False from a worker of 0.2.0, which can take a survey during a rolling update, and writes no records.
    recorded: bool = False


@dataclass(frozen=True)
class StartRequest:
    attempt: Attempt
    # Whether a person asked for it, and what they chose.
    retry: bool = False
    once: OnceChoice = ""
    # The last start found the item's workflow id in use.
    was_taken: bool = False


@dataclass(frozen=True)
class ClaimRequest:
    cluster: str
    starts: list[StartRequest]
    # The token of each operation that the key counts, by workflow id.
    known: dict[str, str]
    at: float


@dataclass
class Claims:
    """The items that must not start. All others have their records."""

    # The cluster has a record that the key does not count, so none may start.
    is_behind: bool = False
    # Items on which another key has an operation.
    taken: list[str] = field(default_factory=list)
    # Items that are done, or that wait for a person.
    refused: list[Report] = field(default_factory=list)


@dataclass(frozen=True)
class ForgetRequest:
    controller: str
    key: str
    cluster: str
    # Attempts that have no workflow to end them.
    closed: list[Attempt] = field(default_factory=list)
    # Done items that are no longer wanted, by operation. None stands for all of the key's.
    done: dict[str, list[str]] | None = field(default_factory=dict)


@dataclass(frozen=True)
class RecordRequest:
    listing: OperationListing
    cluster: str
    reached: Milestones
    # Also post the Event of the operation's end.
    announce: bool = False
    # Whatever the run has held, for the case that someone has deleted its record.
    holds: list[Hold] = field(default_factory=list)


@dataclass(frozen=True)
class Recorded:
    """What an operation's record says. For a run that is behind it, that is not what the run asked for."""

    state: str
    error: str = ""
    needs_retry: bool = False
    once: list[str] = field(default_factory=list)
    result: Any = None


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
    # The attempt and what it has reached. None in a step that 0.2.0 scheduled.
    listing: OperationListing | None = None
    reached: Milestones = field(default_factory=Milestones)
    # For a `once` step: its name among the milestones, and its summary.
    once: tuple[str, str] | None = None
    # An abort, or a `resume` for this very operation, overrides its key's suspension.
    overrides_key: bool = False
    # The seconds between a wait's looks while nothing that it watches changes. None for the default.
    every: float | None = None
    cancel_reason: str | None = None
    # The objects of the `holding` blocks around the step.
    holds: list[Hold] = field(default_factory=list)


@dataclass(frozen=True)
class Announcement:
    """The start or end of an operation, for the log, the metrics and a Kubernetes Event."""

    listing: OperationListing
    cluster: str
