"""The pass of one FleetRollout, and the operation that takes one cluster through it."""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Gone, KeyWorkflow, Operation, Outcome, Stalled, StepFailed
from longwatch.controllers.fleet import activities as steps
from longwatch.controllers.fleet.rules.member import Written
from longwatch.controllers.fleet.rules.waves import WAITING_OUT, Target

# A node reads `erroring` between two attempts at a stage, and for a moment after the edit that repairs it.
_PATIENCE = timedelta(seconds=15)
# An operation's steps do not wake its key, and the status shows them.
_REFRESH, _SOON = timedelta(seconds=10), timedelta(seconds=1)


@workflow.defn(name="longwatch.fleet.UpdateCluster", sandboxed=False)
class UpdateCluster(Operation[Target]):
    """A cluster that is out of reach is neither done nor failed. It keeps its place until it answers."""

    async def perform(self, target: Target) -> str:
        written = await self.until(steps.deliver, target, timeout=None, summary="Write the template")
        await self._roll_out(target, written)
        soak = await self.until(steps.begin_soak, target, written, timeout=None, summary="Begin the soak")
        if soak.seconds:
            length = timedelta(seconds=soak.seconds)
            await self._within(length, "Soak", steps.keep_checking, target, written, soak)
            # That wait also times out while the cluster is out of reach.
            await self._roll_out(target, written)
            await self.until(steps.count_healthy, target, written, soak, timeout=None, summary="End the soak")
        return target.receipt

    async def _roll_out(self, target: Target, written: Written) -> None:
        """Anything but a plain `complete` counts only once it has lasted, and is then seen again."""
        lasted = None
        while True:
            news = await self.until(steps.ended, target, written, timeout=None, summary="Roll out")
            if news.state == lasted == "halted":
                raise StepFailed(f"its rollout has halted: {news.cause}")
            if news.state in ("complete", lasted):
                return
            summary = WAITING_OUT if news.state == "halted" else "Confirm that there is nothing to do"
            has_passed = await self._within(_PATIENCE, summary, steps.has_passed, target, written, news)
            lasted = None if has_passed else news.state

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
