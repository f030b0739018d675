"""The order of the surge controller's steps."""

from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Gone, KeyWorkflow, Outcome
from longwatch.controllers.surge.activities import apply_surge, plan_surge, scale_back
from longwatch.controllers.surge.rules.plan import clocks_of, details_of


@workflow.defn(name="longwatch.surge", sandboxed=False)
class SurgeWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        clocks = clocks_of(self.recall(dict) or {})
        plan = await self.read(plan_surge, clocks, summary="Compare the budget with its displaced pods")
        # Remembered before the write too, so that a failed write does not restart the cooldown.
        self.remember(details_of(plan.clocks))
        parts = {change.part for change in plan.changes}
        if "end" in parts:
            summary = "Read again, then scale back or clean up"
            plan = await self.write(scale_back, plan.clocks, rereads=True, summary=summary)
        elif parts:
            summary = "Raise or hold the replicas" if "begin" in parts else "Write the status or the budget"
            plan = await self.write(apply_surge, plan, summary=summary)
        self.remember(details_of(plan.clocks))
        if plan.again is not None:
            return Again(timedelta(seconds=plan.again), plan.message)
        return Gone(plan.message) if plan.gone else Done(plan.message)
