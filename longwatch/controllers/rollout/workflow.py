"""The rollout controller's one key: it picks nodes, and keeps an operation running on each."""

from datetime import timedelta

from temporalio import workflow

from longwatch import Again, Done, Failed, KeyWorkflow, Outcome, Stalled
from longwatch.controllers.rollout.activities.picking import pick_nodes
from longwatch.controllers.rollout.messages import Look, Operations, Survey
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.controllers.rollout.rules.batches import LARGEST_BATCH

_SOON = timedelta(milliseconds=200)
_RESTART_DELAY = timedelta(seconds=1)
# How long after the last event a status change that can wait is written.
_QUIET = timedelta(seconds=5)
# A Lease expires without an event.
_RIVAL_RECHECK = timedelta(seconds=10)
# Every pass reads every node. So in a large cluster passes are spaced out, by a second for this many nodes.
_NODES_PER_SECOND_OF_REST = 400
# This many errors fit in what a workflow can remember.
_MOST_FAILURES = 100


@workflow.defn(name="longwatch.rollout", sandboxed=False)
class RolloutWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        before = self.recall(Operations) or Operations()
        look = Look(before, in_burst=self.causes == {"event"})
        survey = await self.write(
            pick_nodes, look, rereads=True, slow=True, summary="Match, order and pick nodes"
        )
        after, must_restart = await self._operate(survey, before)
        self.remember(after)
        if survey.refusal:
            return Stalled(survey.refusal)
        if survey.rival:
            message = f"writing nothing while NVIDIA's operator runs: {survey.rival}"
            return Failed(message, retry_within=_RIVAL_RECHECK)
        if after.running and survey.nodes > _NODES_PER_SECOND_OF_REST:
            rest = timedelta(seconds=survey.nodes / _NODES_PER_SECOND_OF_REST)
            await self.sleep(rest, summary="Let node changes gather")
        has_news = after.failed != before.failed or before.running.keys() - after.running.keys()
        if survey.unfinished or has_news:
            return Again(_SOON, survey.summary)
        if must_restart or survey.has_deferred:
            return Again(_RESTART_DELAY if must_restart else _QUIET, survey.summary)
        return Done(survey.summary)

    async def _operate(self, survey: Survey, before: Operations) -> tuple[Operations, bool]:
        """Returns what the next pass must know, and whether an operation is waiting to start again.

        Cancelling an operation undoes nothing, and the next one goes on from what the cluster records. So an
        edit takes effect at once: the object's operations are cancelled, and start again when all have ended.
        """
        current = [due for due in survey.due if before.running.get(due.rollout, due.revision) == due.revision]
        wanted = {visit.item: visit for due in current for visit in due.visits()}
        options = {"cancel_unwanted": True, "count_failed": False}
        states = await self.operate(UpdateNode, wanted, limit=LARGEST_BATCH, **options)
        if done := set(states.done):
            # These have ended and are due again. An item runs again only after it was not wanted.
            others = {item: visit for item, visit in wanted.items() if item not in done}
            states = await self.operate(UpdateNode, others, limit=LARGEST_BATCH, **options)
        revisions = {due.rollout: due.revision for due in current} | before.running
        busy = sorted({item.partition("/")[0] for item in states.running})
        failed = sorted(item for item in states.failed if item in wanted)[:_MOST_FAILURES]
        known = Operations(
            {name: revisions.get(name, "") for name in busy}, {i: states.failed[i] for i in failed}
        )
        return known, bool(done)
