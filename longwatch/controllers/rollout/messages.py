"""What the workflow, the operation and their steps tell each other. All of it ends up in histories."""

from dataclasses import dataclass, field
from typing import Any

from longwatch.controllers.rollout.rules.forms import FORMS, NodeKeys
from longwatch.controllers.rollout.rules.soak import Phase
from longwatch.controllers.rollout.rules.spec import DrainConfig
from longwatch.controllers.rollout.rules.turns import Action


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
    def keys(self) -> NodeKeys:
        return NodeKeys(FORMS[self.form], self.rollout)


@dataclass(frozen=True)
class Operations:
    """What the last pass learnt about the operations.

    Attributes:
        running: For each object with operations under way, the `Due.revision` that they started with.
        failed: The error of each failed item.
    """

    running: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Look:
    """The input of a pass's step.

    Attributes:
        in_burst: Only watch events woke the pass, so more are likely to follow. A status change that only
            copies the nodes' annotations is then put off.
    """

    operations: Operations
    in_burst: bool = False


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
        return f"{self.uid}/{self.generation}"

    def visits(self) -> list[Visit]:
        return [Visit(self.form, self.rollout, self.uid, self.generation, node) for node in self.nodes]


@dataclass(frozen=True)
class Survey:
    """The result of a pass's look at the cluster.

    Attributes:
        refusal: Why this instance cannot run rollouts at all.
        rival: What shows that NVIDIA's operator is running.
        unfinished: The pass left some writes for the next one.
        has_deferred: It put off a status change, because of `Look.in_burst`.
    """

    due: list[Due] = field(default_factory=list)
    summary: str = ""
    nodes: int = 0
    refusal: str = ""
    rival: str = ""
    unfinished: bool = False
    has_deferred: bool = False


@dataclass(frozen=True)
class Work:
    """`order` is the node's position in the rollout. The first step finds it, and all stages share it."""

    visit: Visit
    order: int | None = None


@dataclass(frozen=True)
class Drain:
    """The part of the spec that a drain follows. `seconds_left` is None without a timeout."""

    protected: dict[str, Any]
    config: DrainConfig
    seconds_left: float | None = None


@dataclass(frozen=True)
class Next:
    """What the operation does next.

    Attributes:
        seen: A wait ends early once the node no longer has this fingerprint.
        interrupt_follows: The awaited stage is the last before an interrupt, so one step can record the
            first and start the second.
    """

    action: Action
    order: int | None = None
    seen: str = ""
    waiting_for: str = ""
    drain: Drain | None = None
    soaks: bool = False
    interrupt_follows: bool = False


@dataclass(frozen=True)
class Soak:
    """Where a node's soak stands. `state` is the node's entries, to notice that someone has reset them."""

    phase: Phase = "starting"
    seconds_left: float | None = None
    state: str = ""
