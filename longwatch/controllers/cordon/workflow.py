"""The order of the cordon controller's steps."""

from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Gone, KeyWorkflow, Outcome
from longwatch.controllers.cordon.activities import mark_pods, match_pods, record_evictions


@workflow.defn(name="longwatch.cordon", sandboxed=False)
class CordonWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        plan = await self.read(match_pods, summary="Match the node's pods to EvictionAutoScalers")
        if not plan.cordoned:
            return Gone("the node is uncordoned or gone")
        changed = 0
        if plan.pods:
            changed = await self.write(mark_pods, plan.pods, summary="Set DisruptionTarget on pods")
        if plan.evictions:
            summary = "Write lastEviction on EvictionAutoScalers"
            await self.write(record_evictions, plan.evictions, summary=summary)
        return Again(
            timedelta(seconds=1 if changed else plan.cooldown),
            f"pods under an EvictionAutoScaler: {plan.matched}",
        )
