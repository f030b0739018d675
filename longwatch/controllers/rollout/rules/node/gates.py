"""The gates before a batch, and before a node's first eviction. Each gives None for "go", or a reason."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from longwatch.controllers.rollout.rules.node.decision import is_ignored
from longwatch.controllers.rollout.rules.spec.kinds import HELD_BY, HOLDER, VANISHED, Form, name_of, some_of
from longwatch.controllers.rollout.rules.spec.objects import Rollout
from longwatch.controllers.rollout.rules.spec.options import Options
from longwatch.kube import Json, annotations_of, is_condition_true, labels_of

AWAITING_APPROVAL, OUTSIDE_WINDOW, NODE_VANISHED = "AwaitingApproval", "OutsideWindow", "NodeVanished"
REQUIREMENT_NOT_MET, BLOCKED_BY_QUERY, STAGE_REFUSED = "RequirementNotMet", "BlockedByQuery", "StageRefused"
CONDITIONS = (
    *(AWAITING_APPROVAL, OUTSIDE_WINDOW, NODE_VANISHED),
    *(REQUIREMENT_NOT_MET, BLOCKED_BY_QUERY, STAGE_REFUSED),
)
CONTROL_PLANE = "ControlPlane"
CONTROL_PLANE_LABELS = ("node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master")


class Reason(NamedTuple):
    """Why a node may not go. `waits_for` follows the words "waits for"."""

    name: str
    waits_for: str


def hold(node: Json) -> Reason | None:
    """Unlike the other gates, this one also stops a node that is past its first eviction."""
    holder = annotations_of(node).get(HELD_BY) or HOLDER
    if holder == HOLDER:
        return None
    return Reason("NodeHeld", f"the node, which is held by {' '.join(holder.split())[:200]}")


def approval(rollout: Rollout, *, any_finished: bool) -> Reason | None:
    if not needs_approval(rollout, any_finished=any_finished):
        return None
    return Reason(AWAITING_APPROVAL, f"`longwatch rollout approve {rollout.name}`")


def window(options: Options, now: datetime) -> Reason | None:
    if not options.window or options.window.is_open(now):
        return None
    opening = options.window.describe_opening(now)
    return Reason(OUTSIDE_WINDOW, f"the maintenance window, which opens {opening}")


def vanished_nodes(rollout: Rollout) -> Reason | None:
    if not rollout.vanished:
        return None
    remedy = f"kubectl annotate {rollout.form.name.lower()} {rollout.name} {VANISHED}-"
    return Reason(
        NODE_VANISHED,
        f"a person, because {some_of(rollout.vanished)} vanished in a reboot. To go on, run `{remedy}`",
    )


def is_control_plane(node: Json) -> bool:
    return any(label in labels_of(node) for label in CONTROL_PLANE_LABELS)


def control_plane_is_up(form: Form, name: str, nodes: Iterable[Json]) -> Reason | None:
    """Whether a control-plane node may go, as far as the health of the others is concerned."""
    others = (node for node in nodes if is_control_plane(node) and name_of(node) != name)
    down = sorted(
        {name_of(n) for n in others if not is_condition_true(n, "Ready") and not is_ignored(form, n)}
    )
    if not down:
        return None
    return Reason(CONTROL_PLANE, f"the control-plane node {some_of(down)} to be Ready, or to be ignored")


def needs_approval(rollout: Rollout, *, any_finished: bool) -> bool:
    """Only a generation's first batch goes without approval, and only if no node is finished or picked."""
    options = rollout.options
    if not options.approval or not (any_finished or rollout.members or rollout.has_begun):
        return False
    if options.approval == "first-batch":
        return options.approved.rpartition("/")[0] != approval_of(rollout).rpartition("/")[0]
    return options.approved != approval_of(rollout)


def approval_of(rollout: Rollout) -> str:
    """The value that approves the next batch: the object, its generation, and the nodes picked so far.

    Storing a batch raises that count, so the same write uses the approval up, and no crash can reuse it.
    """
    picked = int(rollout.status.get("nodeOrderOffset") or 0) + len(rollout.members)
    return f"{rollout.uid[:8]}/{rollout.generation}/{picked}"
