"""The order of the surge controller's steps."""

from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Gone, KeyWorkflow, Outcome
from longwatch.activities.surge import apply_surge, plan_surge, scale_back
from longwatch.rules.surge import Clocks


@workflow.defn(name="longwatch.surge", sandboxed=False)
class SurgeWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        clocks = self.recall(Clocks) or Clocks()
        plan = await self.read(plan_surge, clocks, summary="Compare the budget with its displaced pods")
        self.remember(plan.clocks)
        parts = {change.part for change in plan.changes}
        if "end" in parts:
            plan = await self.write(scale_back, plan.clocks, rereads=True, summary="End the surge")
            self.remember(plan.clocks)
        elif parts:
            summary = "Raise or hold the replicas" if "begin" in parts else "Write the EvictionAutoScaler"
            plan = await self.write(apply_surge, plan, summary=summary)
        if plan.again is not None:
            return Again(timedelta(seconds=plan.again), plan.message)
        return Gone(plan.message) if plan.gone else Done(plan.message)
