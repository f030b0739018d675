"""The order of the skyhook controller's steps."""

from dataclasses import asdict

from temporalio import workflow

from longwatch import Done, KeyWorkflow, Outcome
from longwatch.activities.skyhook import announce_counts, label_nodes, match_nodes
from longwatch.rules.skyhook import Announcement, Changes, Tally, tallies


@workflow.defn(name="longwatch.skyhook", sandboxed=False)
class SkyhookWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        plan = await self.read(match_nodes, summary="Match every node against every Skyhook")
        changes = Changes()
        if count := len(plan.relabel):
            summary = f"Relabel nodes ({count})"
            changes = await self.write(
                label_nodes, plan.relabel, rereads=True, slow=count > 200, summary=summary
            )
        now = tallies(self._tallies(), plan.counts, changes)
        self.details.update(nodes=plan.nodes, skyhooks={name: asdict(one) for name, one in now.items()})
        news = [Announcement(c.name, c.uid, now[c.name]) for c in plan.counts if not now[c.name].announced]
        if news and not plan.more:
            await self.write(announce_counts, news, summary=f"Post Events on Skyhooks ({len(news)})")
            for one in news:
                self.details["skyhooks"][one.name]["announced"] = True
        return Done(f"nodes: {plan.nodes}, Skyhooks: {plan.skyhooks}")

    def _tallies(self) -> dict[str, Tally] | None:
        if "skyhooks" not in self.details:
            return None
        return {name: Tally(**fields) for name, fields in self.details["skyhooks"].items()}
