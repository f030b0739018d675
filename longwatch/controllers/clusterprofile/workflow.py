"""The order of the clusterprofile controller's steps."""

from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Gone, KeyWorkflow, Outcome
from longwatch.controllers.clusterprofile.activities import (
    create_profiles,
    delete_profiles,
    plan_profiles,
    update_profiles,
)

# More writes than this take seconds, which is too long to hold a workflow task.
_MANY = 200
_CONFIRM_AFTER = timedelta(milliseconds=500)


@workflow.defn(name="longwatch.clusterprofile", sandboxed=False)
class ClusterProfileWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        # A stale cache could miss a fault that was already reported, and the fault would then come and go.
        try_cache = self.causes == {"event"} and not self.recall(dict)
        summary = "Compare the bound sets' clusters with the profiles"
        plan = await self.read(plan_profiles, try_cache, summary=summary)
        self.remember({"faulty": True} if plan.faulty else {})
        if plan.gone:
            return Gone(plan.gone)
        if plan.create:
            summary, slow = "Create ClusterProfiles", len(plan.create) > _MANY
            await self.write(create_profiles, plan.create, slow=slow, summary=summary)
        if plan.delete:
            summary, slow = "Delete ClusterProfiles that are still unwanted", len(plan.delete) > _MANY
            await self.write(delete_profiles, plan.delete, rereads=True, slow=slow, summary=summary)
        if plan.update:
            summary, slow = "Copy status and labels to ClusterProfiles", len(plan.update) > _MANY
            await self.write(update_profiles, plan.update, rereads=True, slow=slow, summary=summary)
        message = f"clusters selected: {plan.wanted}"
        if plan.undecided:
            message += f", bindings that wait for the hub to set Bound: {plan.undecided}"
        return Again(_CONFIRM_AFTER, message) if plan.provisional else Done(message)
