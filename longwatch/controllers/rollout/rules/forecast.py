"""The batches that an object will take from here on, provided that every node succeeds."""

from collections.abc import Iterator
from dataclasses import dataclass

from longwatch.controllers.rollout.rules.batches import Batch, batch_size, place_in_line
from longwatch.controllers.rollout.rules.fleet import Plan
from longwatch.controllers.rollout.rules.gates import needs_approval
from longwatch.controllers.rollout.rules.policy import Compartment


@dataclass(frozen=True)
class Forecast:
    """One batch. `number` counts from 1 within its compartment, beginning with a batch under way."""

    compartment: str
    number: int
    nodes: list[str]
    under_way: bool
    needs_approval: bool


def forecast(plan: Plan) -> list[Forecast]:
    """A node that only waits for an earlier object is counted as if that object had finished."""
    rollout, found = plan.rollout, []
    any_finished = any(each.candidate.finished for each in plan.nodes.values())
    stops_now = needs_approval(rollout, any_finished=any_finished)
    stops_later = rollout.options.approval == "every-batch" or needs_approval(rollout, any_finished=True)
    for compartment, batch in plan.batches:
        has_stopped = False
        for number, nodes in enumerate(_batches(plan, compartment, batch), 1):
            under_way = nodes[0] in rollout.members
            stops = not under_way and (stops_now if number == 1 else stops_later)
            stops &= rollout.options.approval == "every-batch" or not has_stopped
            has_stopped |= stops
            found.append(Forecast(compartment.name, number, nodes, under_way, stops))
    return found


def _batches(plan: Plan, compartment: Compartment, batch: Batch) -> Iterator[list[str]]:
    standings = [plan.nodes[name] for name in compartment.nodes]
    due = [s.candidate for s in standings if not s.candidate.finished and s.obstacle in (None, "order")]
    line = [each.name for each in sorted(due, key=place_in_line) if not each.picked_at]
    state, complete = batch.state, sum(each.candidate.finished for each in standings)
    nodes = [each.name for each in due if each.picked_at]
    while nodes or (line and not state.should_stop):
        if not nodes:
            size = batch_size(compartment, state)
            nodes, line = line[:size], line[size:]
        yield nodes
        complete += len(nodes)
        # The difference also counts the nodes of a batch under way that have completed already.
        score = {"last_batch_size": complete - state.completed_nodes, "last_batch_failed": False}
        state, nodes = state.model_copy(update=score | {"completed_nodes": complete, "failed_nodes": 0}), []
