"""The passes and the `UpdateNode` of runs that 0.2.0 began, in the order of their histories."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from itertools import islice

from temporalio import workflow

from longwatch import Again, Context, Done, KeyWorkflow, Operation, OperationStates, Outcome, StepFailed
from longwatch.controllers.rollout.activities.drain import drained, protected_pods_ended, uncordon
from longwatch.controllers.rollout.activities.gates import window_opened
from longwatch.controllers.rollout.activities.picking import pick_nodes
from longwatch.controllers.rollout.activities.stages import complete, run_stages, stage_ended
from longwatch.controllers.rollout.messages import (
    MOST_ROUNDS,
    KnownOperations,
    Look,
    Next,
    Picked,
    Visit,
    Work,
)

_NODES_PER_SECOND_OF_REST = 400
# This many errors fit in what a workflow can remember.
_MOST_FAILURES = 100


async def reconcile(
    key: KeyWorkflow,
    before: KnownOperations,
    operate: Callable[[Picked, dict[str, str]], Awaitable[tuple[KnownOperations, bool, OperationStates]]],
) -> Outcome:
    """Such a run remembers the failures itself, and lists the fleet in every pass."""
    summary = "Match, order and pick nodes"
    survey = await key.write(pick_nodes, Look(before), rereads=True, slow=True, summary=summary)
    after, must_restart, _ = await operate(survey, before.running)
    after = KnownOperations(after.running, dict(islice(after.failed.items(), _MOST_FAILURES)))
    key.remember(after)
    if outcome := survey.obstacle():
        return outcome
    if after.running and survey.nodes > _NODES_PER_SECOND_OF_REST:
        rest = timedelta(seconds=survey.nodes / _NODES_PER_SECOND_OF_REST)
        await key.sleep(rest, summary="Let node changes gather")
    if survey.unfinished or after.failed != before.failed or before.running.keys() - after.running.keys():
        return Again(timedelta(milliseconds=200), survey.summary)
    if must_restart or survey.has_deferred:
        return Again(timedelta(seconds=1 if must_restart else 5), survey.summary)
    return Again(timedelta(seconds=15), survey.summary) if survey.must_look_again else Done(survey.summary)


async def cordon(ctx: Context, visit: Visit) -> None:
    """`run_stages` cordons the node."""


async def interrupt(ctx: Context, work: Work) -> Next:
    return await run_stages(ctx, work)


STEPS = (cordon, interrupt, window_opened, drained, stage_ended)


async def perform(
    operation: Operation[Visit], visit: Visit, soak: Callable[[Visit], Awaitable[None]]
) -> None:
    if workflow.patched("give-way"):
        await operation.give_way()
    due = await operation.write(run_stages, Work(visit))
    work = Work(visit, due.order)
    for _ in range(MOST_ROUNDS):
        match due.action:
            case "window":
                await operation.until(window_opened, visit, due, timeout=None)
            case "drain":
                await operation.write(cordon, visit)
                await operation.until(protected_pods_ended, visit, due, timeout=None)
                await _drain(operation, visit, due)
            case "wait":
                await operation.until(stage_ended, visit, due, timeout=None)
            case "uncordon":
                await operation.write(uncordon, visit)
                if due.soaks:
                    await soak(visit)
                await operation.write(complete, visit)
                return
            case "stop":
                return
        interrupts = due.action == "interrupt" or due.interrupt_follows
        due = await operation.write(interrupt if interrupts else run_stages, work)


async def _drain(operation: Operation[Visit], visit: Visit, due: Next) -> None:
    left = due.drain and due.drain.seconds_left
    try:
        await operation.until(
            drained, visit, due, timeout=timedelta(seconds=left) if left and left > 0 else None
        )
    except StepFailed as error:
        if not error.timed_out:
            raise
