"""What the stage machine is given for one turn on a node, and what it answers."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from longwatch.controllers.rollout.rules.node.edits import NodeEdit
from longwatch.controllers.rollout.rules.node.manifests import Launch
from longwatch.controllers.rollout.rules.node.placement import Placement
from longwatch.controllers.rollout.rules.node.reboots import Reboot, is_overdue
from longwatch.controllers.rollout.rules.node.records import Detaching
from longwatch.controllers.rollout.rules.node.runs import Run
from longwatch.controllers.rollout.rules.spec.kinds import Form, NodeKeys, name_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.kube import Json, annotations_of, is_condition_true, labels_of

# What the operation does next. `stop` leaves the node as it is, for the pass to decide. `retry` follows a
# write that was refused. Only histories of 0.2.0 have `interrupt`.
Action = Literal["window", "drain", "wait", "uncordon", "stop", "retry", "interrupt"]


@dataclass(frozen=True)
class NodeView:
    """A node with its pods, and one object's runs on it.

    Attributes:
        others: The names of other objects' stages that are at work.
        closed_gate: What a gate that had to be read waits for, if the node is before its first eviction.
        volumes: The attached volumes that no pod on the node uses, if a reboot may be next.
    """

    node: Json
    pods: list[Json]
    runs: list[Run]
    others: list[str]
    now: datetime
    placement: Placement = field(default_factory=Placement)
    closed_gate: str = ""
    volumes: list[str] = field(default_factory=list)

    def fingerprint(self, keys: NodeKeys, *, with_old_runs: bool = True) -> str:
        """Changes whenever the stage machine might decide differently, apart from a drain's progress.

        The runs that have succeeded and been recorded come last, so leaving them out gives a prefix.
        """
        node, now, annotations = self.node, self.now, annotations_of(self.node)
        health: list[object] = [is_condition_true(node, "Ready"), is_overdue(node, now)]
        if reboot := Reboot.read(annotations, keys.reboot):
            is_late, running = reboot.is_late(now), [run for run in self.runs if run.is_running]
            if running and not is_late:
                # That the node goes down and comes back is no news while the agent has yet to finish.
                health = [reboot.is_done(node, running[0], now)]
            else:
                health += [reboot.has_happened(node), is_late, reboot.has_timed_out(now)]
                health += [[run.is_stuck for run in running], reboot.is_under_way(node, self.pods, now)]
        if detaching := Detaching.read(annotations, keys.detaching):
            health += [attached_volumes(node), now >= detaching.until]
        stored = [annotations.get(key) for key in (keys.state, keys.status, keys.reboot)]
        old = sorted(run.fingerprint for run in self.runs if run.outcome == "succeeded" and not run.is_open)
        runs = sorted({run.fingerprint for run in self.runs}.difference(old))
        parts = [(stored, health, runs, self.others), *([old] if with_old_runs else [])]
        return "".join(hashlib.sha256(repr(part).encode()).hexdigest()[:16] for part in parts)

    def is_still(self, seen: str, keys: NodeKeys) -> bool:
        return self.fingerprint(keys).startswith(seen)


@dataclass
class Turn:
    """The writes of one turn, in the order in which they are made, and what follows them."""

    edit: NodeEdit
    action: Action = "wait"
    waiting_for: str = ""
    title: str = ""
    # It waits for a finished run to be gone, because that has the name which it needs.
    waits_for_a_name: bool = False
    # For a drain, until it times out. For a wait, until the passing of time changes the decision.
    time_left: timedelta | None = None
    record: list[Run] = field(default_factory=list)
    delete: list[Run] = field(default_factory=list)
    suspend: list[Run] = field(default_factory=list)
    resume: list[Run] = field(default_factory=list)
    start: list[Launch] = field(default_factory=list)
    # The entries whose stage has just failed for the first time, for Events.
    failures: list[Json] = field(default_factory=list)
    drain_timed_out: bool = False

    @property
    def has_writes(self) -> bool:
        return any((self.record, self.delete, self.suspend, self.resume, self.start, self.edit.patches()))


def is_admitted(rollout: Rollout, node: Json) -> bool:
    """Whether work may start on the node."""
    return (
        is_at_work(rollout.keys, node)
        and name_of(node) in rollout.members
        and not rollout.is_held
        and not is_ignored(rollout.form, node)
    )


def is_at_work(keys: NodeKeys, node: Json) -> bool:
    """The pass admits a node by setting its status."""
    return annotations_of(node).get(keys.status) in ("in_progress", "erroring")


def is_ignored(form: Form, node: Json) -> bool:
    return labels_of(node).get(form.key("ignore")) == "true"


def attached_volumes(node: Json) -> list[str]:
    status = node.get("status") or {}
    attached = (each["name"] for each in status.get("volumesAttached") or ())
    return sorted({*attached, *(status.get("volumesInUse") or ())})
