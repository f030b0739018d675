"""The rollout controller's one key: it picks nodes, and keeps an operation running on each."""

from datetime import timedelta
from typing import Any

from temporalio import workflow

from longwatch import Again, Done, KeyWorkflow, OperationStates, Outcome
from longwatch.controllers.rollout import old_runs
from longwatch.controllers.rollout.activities.glance import is_unchanged
from longwatch.controllers.rollout.activities.picking import pick_nodes
from longwatch.controllers.rollout.messages import KnownOperations, Look, Picked
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.controllers.rollout.rules.fleet.batches import LARGEST_BATCH
from longwatch.controllers.rollout.rules.fleet.lulls import NODES_PER_SECOND_OF_REST, Lull

_SOON = timedelta(milliseconds=200)
_RESTART_DELAY = timedelta(seconds=1)
_GATE_RECHECK = timedelta(seconds=15)


@workflow.defn(name="longwatch.rollout", sandboxed=False)
class RolloutWorkflow(KeyWorkflow):
    async def reconcile(self) -> Outcome:
        known = self.recall(KnownOperations) or KnownOperations()
        if not workflow.patched("states-from-the-key"):
            return await old_runs.reconcile(self, known, self._operate)
        states = await self.operation_states(UpdateNode, progress=False)
        if known.lull and (outcome := await self._sit_out(known.lull, states)):
            return outcome
        busy = _objects_of(states.running)
        revisions = {name: known.running.get(name, "") for name in sorted({*busy, *known.running})}
        self.remember(KnownOperations(revisions))
        before = KnownOperations(revisions, states.failed)
        look, summary = Look(before, states.running), "Match, order and pick nodes"
        survey = await self.write(pick_nodes, look, rereads=True, slow=True, summary=summary)
        # A pass that has not read the cluster does not know what is wanted.
        if outcome := survey.obstacle():
            return outcome
        after, must_restart, states = await self._operate(survey, {n: r for n, r in revisions.items() if r})
        self.remember(KnownOperations(after.running))
        has_news = after.failed != before.failed or before.running.keys() - after.running.keys()
        # A pass starts at most 100 operations, and a lull would keep the next from starting the rest.
        if survey.lull and not (has_news or must_restart or states.waiting):
            lull = survey.lull.begun(workflow.now(), survey.summary, len(states.running), len(states.failed))
            self.remember(KnownOperations(after.running, lull=lull))
        elif after.running and survey.nodes > NODES_PER_SECOND_OF_REST:
            rest = timedelta(seconds=survey.nodes / NODES_PER_SECOND_OF_REST)
            await self.sleep(rest, summary="Let node changes gather")
        if survey.unfinished or has_news:
            return Again(_SOON, survey.summary)
        if must_restart:
            return Again(_RESTART_DELAY, survey.summary)
        return Again(_GATE_RECHECK, survey.summary) if survey.must_look_again else Done(survey.summary)

    async def _sit_out(self, lull: Lull, states: OperationStates) -> Outcome | None:
        """The outcome of a pass that need not list the fleet, or None if it must."""
        now = workflow.now()
        if self.causes & {"manual", "retry"} or not lull.lasts(now, len(states.running), len(states.failed)):
            return None
        if not await self.read(is_unchanged, lull.objects, summary="Look for edits"):
            return None
        end = lull.end(len(states.running))
        return Again(end - now, lull.summary) if end else Done(lull.summary)

    async def _operate(
        self, survey: Picked, running: dict[str, str]
    ) -> tuple[KnownOperations, bool, OperationStates]:
        """Returns what the next pass must know, whether an operation waits to start again, and the states.

        Cancelling an operation undoes nothing, and the next one goes on from what the cluster records. So an
        edit takes effect at once: the object's operations are cancelled, and start again when all have ended.
        """
        current = [due for due in survey.due if running.get(due.rollout, due.revision) == due.revision]
        wanted = {visit.item: visit for due in current for visit in due.visits()}
        options: dict[str, Any] = {"cancel_unwanted": True, "count_failed": False}
        states = await self.operate(UpdateNode, wanted, limit=LARGEST_BATCH, progress=False, **options)
        if done := set(states.done):
            # These have ended and are due again. An item runs again only after it was not wanted.
            others = {item: visit for item, visit in wanted.items() if item not in done}
            states = await self.operate(UpdateNode, others, limit=LARGEST_BATCH, progress=False, **options)
        revisions = {due.rollout: due.revision for due in current} | running
        known = KnownOperations(
            {name: revisions.get(name, "") for name in _objects_of(states.running)},
            {item: states.failed[item] for item in sorted(states.failed) if item in wanted},
        )
        return known, bool(done), states


def _objects_of(items: list[str]) -> list[str]:
    return sorted({item.partition("/")[0] for item in items})
