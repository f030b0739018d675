"""The order of the skyhook controller's steps."""

from dataclasses import replace

from temporalio import workflow

from longwatch import Done, KeyWorkflow, Outcome
from longwatch.controllers.skyhook.activities import announce_counts, label_nodes, match_nodes
from longwatch.controllers.skyhook.rules import Announcement, Census, Changes, tallies

# More writes than this take seconds, which is too long to hold a workflow task.
_MANY = 200


@workflow.defn(name="longwatch.skyhook", sandboxed=False)
class SkyhookWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        plan = await self.read(match_nodes, summary="Match every node against every Skyhook")
        changes = Changes()
        if plan.relabel:
            slow = len(plan.relabel) > _MANY
            changes = await self.write(
                label_nodes, plan.relabel, rereads=True, slow=slow, summary="Relabel nodes"
            )
        before = self.recall(Census)
        now = tallies(before.skyhooks if before else None, plan.counts, changes)
        self.remember(Census(plan.nodes, now))
        news = [
            Announcement(c.name, c.uid, now[c.name], c.kind) for c in plan.counts if not now[c.name].announced
        ]
        if news and not plan.more:
            await self.write(announce_counts, news, summary="Post Events on Skyhooks")
            told = {name: replace(tally, announced=True) for name, tally in now.items()}
            self.remember(Census(plan.nodes, told))
        return Done(f"nodes: {plan.nodes}, Skyhooks: {plan.skyhooks}")
