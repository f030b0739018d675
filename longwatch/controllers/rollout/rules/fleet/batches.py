"""One compartment's batches: their size, their score, and which nodes may be worked on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from longwatch.controllers.rollout.rules.fleet.room import Picker
from longwatch.controllers.rollout.rules.node.gates import Reason
from longwatch.controllers.rollout.rules.spec.policy import Compartment, Strategy
from longwatch.kube import Json, Model

# A key has at most this many open operations, and each member of a batch takes room in the status.
LARGEST_BATCH = 1000


class BatchState(Model):
    current_batch: int = 1
    consecutive_failures: int = 0
    completed_nodes: int = 0
    failed_nodes: int = 0
    should_stop: bool = False
    last_batch_size: int = 0
    last_batch_failed: bool = False

    def stored(self) -> Json:
        return {name: value for name, value in self.model_dump(by_alias=True).items() if value}


class CompartmentStatus(Model):
    in_progress: int = 0
    completed: int = 0
    batch_state: BatchState = BatchState()


@dataclass(frozen=True)
class Candidate:
    """What picking needs to know about a node.

    Attributes:
        status: The status on the node, from before this pass.
        disturbed: The object has cordoned it or runs a stage on it, so it is picked before others.
        picked_at: When it became a member of a batch, if it is one.
        is_protected: It has a pod that must end by itself.
    """

    name: str
    finished: bool = False
    eligible: bool = True
    status: str = ""
    disturbed: bool = False
    picked_at: str | None = None
    zone: str = ""
    is_protected: bool = False


@dataclass(frozen=True)
class Batch:
    state: BatchState
    # The nodes that may be worked on, and those of them that were picked just now.
    admitted: list[str] = field(default_factory=list)
    picked: list[str] = field(default_factory=list)
    # Why no further node was admitted, if the cluster could not spare one.
    limit: Reason | None = None


def batch_size(compartment: Compartment, state: BatchState) -> int:
    strategy, nodes = compartment.strategy, len(compartment.nodes)
    if strategy is None:
        return max(1, min(compartment.ceiling, LARGEST_BATCH))
    last = state.last_batch_size
    slow = state.last_batch_failed and _is_below_safety_limit(strategy, state, nodes)
    if compartment.kind == "fixed" or not last:
        size = strategy.initial_batch
    elif compartment.kind == "linear":
        size = last - strategy.delta if slow else last + strategy.delta
    else:
        size = last // strategy.growth_factor if slow else last * strategy.growth_factor
    left = nodes - state.completed_nodes - state.failed_nodes
    return max(1, min(size, compartment.ceiling, left, LARGEST_BATCH))


def advance(
    compartment: Compartment,
    before: CompartmentStatus,
    nodes: Sequence[Candidate],
    picker: Picker,
    *,
    may_pick: bool,
    is_rolling: bool = False,
) -> Batch:
    """Score the batch if it has ended, and then pick the next. `nodes` come oldest first."""
    members = [node for node in nodes if node.picked_at and node.eligible and not node.finished]
    failed = [node for node in members if node.status == "erroring"]
    running = [node for node in members if node.status != "erroring"]
    state = _counted(compartment, before, nodes, len(failed), has_ended=not running)
    # A failed node halts its compartment, unless the policy says how many failures to put up with.
    moves_on = compartment.strategy is not None and compartment.strategy.failure_threshold is not None
    holding, size = running if moves_on else members, batch_size(compartment, state)
    working = [node.name for node in holding if node.status in ("in_progress", "erroring")]
    for name in working:
        picker.keep(name)
    # A member that lost its place, and is eligible again, waits until the batch has room for it.
    returning = [node for node in holding if node.status not in ("in_progress", "erroring")]
    returning.sort(key=lambda node: (not node.disturbed, node.picked_at))
    working += picker.pick({node.name: node for node in returning}, max(0, size - len(working)))
    picked = []
    if may_pick and not state.should_stop and (not holding or (is_rolling and not failed)):
        due = (node for node in nodes if node.eligible and not node.finished and not node.picked_at)
        most = min(compartment.ceiling, LARGEST_BATCH) - len(holding) if holding else size
        picked = picker.pick(line_of(due), max(0, most))
    return Batch(
        state, [*(node.name for node in failed if moves_on), *working, *picked], picked, picker.limit
    )


def line_of(nodes: Iterable[Candidate]) -> dict[str, Candidate]:
    """The nodes in the order in which they go. They are given oldest first."""

    def place(node: Candidate) -> tuple[bool, int, str, bool]:
        return (
            not node.disturbed,
            {"blocked": 1, "erroring": 2}.get(node.status, 0),
            node.zone,
            node.is_protected,
        )

    return {node.name: node for node in sorted(nodes, key=place)}


def _counted(
    compartment: Compartment,
    before: CompartmentStatus,
    nodes: Sequence[Candidate],
    failed: int,
    has_ended: bool,
) -> BatchState:
    """Only members count towards a score, so nodes that join or leave the compartment do not skew it.

    A member leaves the status when it completes. While a batch runs, its successes so far are therefore
    kept as the difference between `completed` and `batchState.completedNodes`.
    """
    state, complete = before.batch_state, sum(node.finished for node in nodes)
    members = [node for node in nodes if node.picked_at]
    just_finished = sum(node.finished for node in members)
    earlier = max(0, before.completed - state.completed_nodes) if members or before.in_progress else 0
    successes = min(earlier + just_finished, complete)
    if not has_ended:
        counts = {"completed_nodes": complete - successes, "failed_nodes": min(state.failed_nodes, failed)}
        return state.model_copy(update=counts)
    failures = max(0, failed - state.failed_nodes)
    # After a reset in mid-batch, the difference also holds the nodes of earlier batches.
    successes = min(successes, max(batch_size(compartment, state) - failures, just_finished))
    state = state.model_copy(update={"completed_nodes": complete, "failed_nodes": failed})
    if compartment.strategy and (before.in_progress or just_finished) and successes + failures:
        return _scored(compartment.strategy, state, successes, failures, len(nodes))
    return state


def _scored(strategy: Strategy, state: BatchState, successes: int, failures: int, nodes: int) -> BatchState:
    has_failed = successes * 100 // (successes + failures) < strategy.batch_threshold
    in_a_row = state.consecutive_failures + 1 if has_failed else 0
    is_too_many = strategy.failure_threshold is not None and in_a_row >= strategy.failure_threshold
    score: Mapping[str, object] = {
        "current_batch": state.current_batch + 1,
        "last_batch_size": successes + failures,
        "last_batch_failed": has_failed,
        "consecutive_failures": in_a_row,
        "should_stop": state.should_stop or (is_too_many and _is_below_safety_limit(strategy, state, nodes)),
    }
    return state.model_copy(update=score)


def _is_below_safety_limit(strategy: Strategy, state: BatchState, nodes: int) -> bool:
    return (state.completed_nodes + state.failed_nodes) * 100 // max(nodes, 1) < strategy.safety_limit
