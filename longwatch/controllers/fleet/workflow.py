"""The pass of one FleetRollout, and the operation that takes one cluster through it."""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Gone, KeyWorkflow, Operation, Outcome, Stalled, StepFailed
from longwatch.controllers.fleet import activities as steps
from longwatch.controllers.fleet.rules.waves import WAITING_OUT, Target

# A node reads `erroring` between two attempts at a stage, and for a moment after the edit that repairs it.
_HALT_PATIENCE = timedelta(seconds=15)
# An operation's steps do not wake its key, and the status shows them.
_REFRESH, _SOON = timedelta(seconds=10), timedelta(seconds=1)


@workflow.defn(name="longwatch.fleet.UpdateCluster", sandboxed=False)
class UpdateCluster(Operation[Target]):
    """A cluster that is out of reach is neither done nor failed. It keeps its place until it answers."""

    async def perform(self, target: Target) -> str:
        written = await self.until(steps.deliver, target, timeout=None, summary="Write the template")
        while True:
            news = await self.until(steps.ended, target, written, timeout=None, summary="Roll out")
            if news == steps.COMPLETE:
                break
            if not await self._within(_HALT_PATIENCE, WAITING_OUT, steps.recovered, target, written):
                raise StepFailed(f"its rollout has halted: {news}")
        soak = await self.until(steps.begin_soak, target, written, timeout=None, summary="Begin the soak")
        if soak.seconds:
            await self._within(
                timedelta(seconds=soak.seconds), "Soak", steps.is_healthy, target, written, soak, True
            )
            # That wait also times out while the cluster is out of reach.
            await self.until(
                steps.is_healthy, target, written, soak, False, timeout=None, summary="End the soak"
            )
        return target.receipt

    async def _within(
        self, timeout: timedelta, summary: str, step: Callable[..., Awaitable[bool]], *arguments: object
    ) -> bool:
        try:
            return await self.until(step, *arguments, timeout=timeout, summary=summary)
        except StepFailed as error:
            if error.timed_out:
                return False
            raise


@workflow.defn(name="longwatch.fleet", sandboxed=False)
class FleetWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        states = await self.operation_states(UpdateCluster)
        plan = await self.write(steps.advance, states, rereads=True, summary="Advance the waves")
        if not plan:
            return Gone("the FleetRollout is deleted, and its clusters keep their objects")
        if plan.wanted is not None:
            now = await self.operate(
                UpdateCluster,
                plan.wanted,
                limit=len(plan.wanted),
                cancel_unwanted=True,
                count_failed=False,
                progress=False,
            )
            if {*now.running} != {*states.running} or now.failed != states.failed:
                return Again(_SOON, plan.message)
        if states.running or plan.state == "running":
            return Again(_REFRESH, plan.message)
        return (
            Done(plan.message) if plan.state in ("complete", "awaiting-approval") else Stalled(plan.message)
        )
