"""The batches that an object will take from here on, provided that every node succeeds."""

from collections.abc import Iterator
from dataclasses import dataclass

from longwatch.controllers.rollout.rules.fleet.batches import LARGEST_BATCH, Batch, batch_size, line_of
from longwatch.controllers.rollout.rules.fleet.plan import Plan
from longwatch.controllers.rollout.rules.fleet.room import BUDGET, Picker
from longwatch.controllers.rollout.rules.node.gates import Reason, needs_approval
from longwatch.controllers.rollout.rules.spec.policy import Compartment


@dataclass(frozen=True)
class Forecast:
    """One batch. `number` counts from 1 within its compartment, beginning with a batch under way.

    Attributes:
        limit: What keeps it from being larger, in one word. Empty if it takes all the nodes that are left.
        why: The same in a sentence.
    """

    compartment: str
    number: int
    nodes: list[str]
    under_way: bool
    needs_approval: bool
    limit: str = ""
    why: str = ""


def forecast(plan: Plan) -> list[Forecast]:
    """Other objects are counted as if they had finished."""
    rollout, found = plan.rollout, []
    any_finished = any(each.candidate.finished for each in plan.nodes.values())
    stops_now = needs_approval(rollout, any_finished=any_finished)
    stops_later = rollout.options.approval == "every-batch" or needs_approval(rollout, any_finished=True)
    for compartment, batch in plan.batches:
        has_stopped = False
        for number, (nodes, limit) in enumerate(_batches(plan, compartment, batch), 1):
            under_way = nodes[0] in rollout.members
            stops = not under_way and (stops_now if number == 1 else stops_later)
            stops &= rollout.options.approval == "every-batch" or not has_stopped
            has_stopped |= stops
            name, why = (limit.name, f"Further nodes wait for {limit.waits_for}.") if limit else ("", "")
            found.append(Forecast(compartment.name, number, nodes, under_way, stops, name, why))
    return found


def _batches(plan: Plan, compartment: Compartment, batch: Batch) -> Iterator[tuple[list[str], Reason | None]]:
    assert plan.room
    standings = [plan.nodes[name] for name in compartment.nodes]
    due = [s.candidate for s in standings if not s.candidate.finished and s.obstacle in (None, "order")]
    line = line_of(each for each in due if not each.picked_at)
    state, complete = batch.state, sum(each.candidate.finished for each in standings)
    nodes = [each.name for each in due if each.picked_at]
    while nodes or (line and not state.should_stop):
        limit = None
        if not nodes:
            picker = Picker(plan.room.emptied(), plan.allowances[compartment.name])
            if not (nodes := picker.pick(line, batch_size(compartment, state))):
                return
            for name in nodes:
                del line[name]
            limit = picker.limit or (_size_limit(compartment, len(nodes)) if line else None)
        yield nodes, limit
        complete += len(nodes)
        # The difference also counts the nodes of a batch under way that have completed already.
        score = {"last_batch_size": complete - state.completed_nodes, "last_batch_failed": False}
        state, nodes = state.model_copy(update=score | {"completed_nodes": complete, "failed_nodes": 0}), []


def _size_limit(compartment: Compartment, size: int) -> Reason:
    if size >= compartment.ceiling:
        return Reason(BUDGET, f"room in the budget of {max(1, compartment.ceiling)}")
    if size >= LARGEST_BATCH:
        return Reason("LargestBatch", f"the next batch, since one has at most {LARGEST_BATCH} nodes")
    return Reason("Strategy", f"the next batch of the {compartment.kind} strategy")
