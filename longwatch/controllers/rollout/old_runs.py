"""The steps of an `UpdateNode` that 0.2.0 began, in the order in which its history has them."""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio import workflow

from longwatch import Context, Operation, StepFailed
from longwatch.controllers.rollout.activities.drain import drained, protected_pods_ended, uncordon
from longwatch.controllers.rollout.activities.gates import window_opened
from longwatch.controllers.rollout.activities.stages import complete, run_stages, stage_ended
from longwatch.controllers.rollout.messages import MOST_ROUNDS, Next, Visit, Work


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
