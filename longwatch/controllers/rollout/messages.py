"""What the workflow, the operation and their steps tell each other. All of it ends up in histories."""

from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from longwatch import Failed, Outcome, Stalled
from longwatch.controllers.rollout.rules.fleet.lulls import Lull
from longwatch.controllers.rollout.rules.node.decision import Action
from longwatch.controllers.rollout.rules.node.soak import Phase
from longwatch.controllers.rollout.rules.spec.kinds import FORMS, NodeKeys, revision_of
from longwatch.controllers.rollout.rules.spec.packages import DrainConfig

# A stage that keeps failing would fill the history. After this many rounds the pass starts a new operation.
MOST_ROUNDS = 200
# A Lease expires without an event.
_RIVAL_RECHECK = timedelta(seconds=10)


@dataclass(frozen=True)
class Visit:
    """The input of an operation: one generation of one object, on one node."""

    form: str
    rollout: str
    uid: str
    generation: int
    node: str

    @property
    def item(self) -> str:
        return f"{self.rollout}/{self.node}"

    @property
    def revision(self) -> str:
        return revision_of(self.uid, self.generation)

    @property
    def keys(self) -> NodeKeys:
        return NodeKeys(FORMS[self.form], self.rollout)


@dataclass(frozen=True)
class KnownOperations:
    """What the last pass learnt about the operations.

    Attributes:
        running: For each object with operations under way, the `Due.revision` that they started with.
        failed: The error of each failed item.
        lull: What spares the next passes a list of the fleet.
    """

    running: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    lull: Lull | None = None


@dataclass(frozen=True)
class Look:
    """The input of a pass's step.

    Attributes:
        running: The items whose operation is under way.
    """

    operations: KnownOperations
    running: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Due:
    """The nodes on which one object needs an operation."""

    form: str
    rollout: str
    uid: str
    generation: int
    nodes: list[str]

    @property
    def revision(self) -> str:
        return revision_of(self.uid, self.generation)

    def visits(self) -> list[Visit]:
        return [Visit(self.form, self.rollout, self.uid, self.generation, node) for node in self.nodes]


@dataclass(frozen=True)
class Picked:
    """The result of a pass's look at the cluster.

    Attributes:
        refusal: Why this instance cannot run rollouts at all.
        rival: What shows that NVIDIA's operator is running.
        unfinished: The pass left some writes for the next one.
        has_deferred: Only histories of 0.2.0 have this.
        must_look_again: It waits for something that no watch reports, such as a closed gate.
    """

    due: list[Due] = field(default_factory=list)
    summary: str = ""
    nodes: int = 0
    refusal: str = ""
    rival: str = ""
    unfinished: bool = False
    has_deferred: bool = False
    must_look_again: bool = False
    lull: Lull | None = None

    def obstacle(self) -> Outcome | None:
        """The outcome of a pass that was not allowed to look."""
        if self.refusal:
            return Stalled(self.refusal)
        if self.rival:
            message = f"writing nothing while NVIDIA's operator runs: {self.rival}"
            return Failed(message, retry_within=_RIVAL_RECHECK)
        return None


@dataclass(frozen=True)
class Work:
    """`order` is the node's position in the rollout. The first step finds it, and all stages share it."""

    visit: Visit
    order: int | None = None


@dataclass(frozen=True)
class Drain:
    """The part of the spec that a drain follows.

    Attributes:
        seconds_left: None without a timeout.
        is_held: Protected pods must end first.
    """

    protected: dict[str, Any]
    config: DrainConfig
    seconds_left: float | None = None
    is_held: bool = False


@dataclass(frozen=True)
class Next:
    """What the operation does next.

    Attributes:
        seen: A wait ends early once the node no longer has this fingerprint.
        interrupt_follows: Only histories of 0.2.0 have this.
        title: Names a wait in the timeline.
        seconds_left: A wait ends after this long, when a reboot is late or has timed out.
    """

    action: Action
    order: int | None = None
    seen: str = ""
    waiting_for: str = ""
    drain: Drain | None = None
    soaks: bool = False
    interrupt_follows: bool = False
    seconds_left: float | None = None
    title: str = ""


@dataclass(frozen=True)
class Soak:
    """Where a node's soak stands. `state` is the node's entries, to notice that someone has reset them."""

    phase: Phase = "starting"
    seconds_left: float | None = None
    state: str = ""
