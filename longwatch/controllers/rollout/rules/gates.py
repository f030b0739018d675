"""The gates before a batch: approval, and the maintenance window. Both decide from the cluster alone."""

from dataclasses import dataclass
from datetime import datetime

from longwatch.controllers.eviction import is_cordoned
from longwatch.controllers.rollout.rules.entries import read_state
from longwatch.controllers.rollout.rules.forms import some_of
from longwatch.controllers.rollout.rules.objects import Rollout
from longwatch.kube import Json, annotations_of

AWAITING_APPROVAL, OUTSIDE_WINDOW = "AwaitingApproval", "OutsideWindow"


@dataclass(frozen=True)
class Gate:
    """Why the next batch, which would be `nodes`, does not start. `condition` goes into the status."""

    condition: str
    message: str
    nodes: list[str]


def closed_gate(rollout: Rollout, nodes: list[str], now: datetime, *, any_finished: bool) -> Gate | None:
    """The gate that holds back a batch of these nodes. Approval comes first, so it can be given by day."""
    if not nodes:
        return None
    batch, window = f"The next batch ({some_of(nodes)})", rollout.options.window
    if needs_approval(rollout, any_finished=any_finished):
        message = f"{batch} waits for `longwatch rollout approve {rollout.name}`."
        return Gate(AWAITING_APPROVAL, message, nodes)
    if window and not window.is_open(now):
        message = f"{batch} waits for the maintenance window, which opens {window.describe_opening(now)}."
        return Gate(OUTSIDE_WINDOW, message, nodes)
    return None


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


def must_wait_for_window(rollout: Rollout, node: Json, now: datetime) -> bool:
    """Whether it is too late to take the node out of service. A node that is under way may finish."""
    if not rollout.options.window or rollout.options.window.is_open(now):
        return False
    keys, annotations = rollout.keys, annotations_of(node)
    if not is_cordoned(node):
        return True
    # Under a person's cordon the node has no cordon annotation, so its drain or its entries must tell.
    state = read_state(node, keys) or {}
    has_begun = any(
        package.key in state and (package.interrupt or package.name in rollout.config_updates)
        for package in rollout.packages.values()
    )
    return not (keys.cordon in annotations or keys.drain_start in annotations or has_begun)
