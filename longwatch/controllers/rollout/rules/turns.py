"""What the stage machine is given for one turn on a node, and what it answers."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from longwatch.controllers.rollout.rules.edits import NodeEdit
from longwatch.controllers.rollout.rules.forms import NodeKeys, name_of
from longwatch.controllers.rollout.rules.manifests import Launch
from longwatch.controllers.rollout.rules.objects import Rollout
from longwatch.controllers.rollout.rules.runs import Run
from longwatch.kube import Json, annotations_of, is_condition_true, labels_of

# What the operation does next. `stop` leaves the node as it is, for the pass to decide.
Action = Literal["window", "drain", "wait", "interrupt", "uncordon", "stop"]


@dataclass(frozen=True)
class NodeView:
    """A node with its pods, and one object's runs on it. `others` names other objects' stages at work."""

    node: Json
    pods: list[Json]
    runs: list[Run]
    others: list[str]
    now: datetime

    def fingerprint(self, keys: NodeKeys) -> str:
        """Changes whenever the stage machine might decide differently, apart from a drain's progress."""
        annotations = annotations_of(self.node)
        runs = sorted(run.fingerprint for run in self.runs)
        node = (
            annotations.get(keys.state),
            annotations.get(keys.status),
            is_condition_true(self.node, "Ready"),
        )
        return hashlib.sha256(repr((node, runs, self.others)).encode()).hexdigest()[:16]


@dataclass
class Turn:
    """The writes of one turn, in the order in which they are made, and what follows them."""

    edit: NodeEdit
    action: Action = "wait"
    waiting_for: str = ""
    drain_time_left: timedelta | None = None
    record: list[Run] = field(default_factory=list)
    delete: list[Run] = field(default_factory=list)
    suspend: list[Run] = field(default_factory=list)
    resume: list[Run] = field(default_factory=list)
    start: list[Launch] = field(default_factory=list)
    # The entries whose stage has just succeeded or first failed, for Events.
    results: list[Json] = field(default_factory=list)
    drain_timed_out: bool = False

    @property
    def has_writes(self) -> bool:
        return any((self.record, self.delete, self.suspend, self.resume, self.start, self.edit.patches()))


def is_admitted(rollout: Rollout, node: Json) -> bool:
    """Whether work may start on the node. The pass admits a node by setting its status."""
    return (
        annotations_of(node).get(rollout.keys.status) in ("in_progress", "erroring")
        and name_of(node) in rollout.members
        and not rollout.is_held
        and not is_ignored(rollout, node)
    )


def is_ignored(rollout: Rollout, node: Json) -> bool:
    return labels_of(node).get(rollout.form.key("ignore")) == "true"
