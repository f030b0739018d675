"""When changes to nodes call for no decision, so that passes need not list the fleet.

That is so with no rollout object, and while a batch is at work. An edit to an object always ends a lull.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from longwatch.controllers.rollout.rules.fleet.plan import Cluster, Plan

# Up to this many nodes, the status follows each change at once.
_SMALL_FLEET = 10
# A lull grows with the fleet, so that listing takes the same share of the time in any.
_NODES_PER_SECOND, _SHORTEST, _LONGEST = 20, 2, 60
# While nodes are at work, passes that list the fleet are a second apart for this many nodes.
NODES_PER_SECOND_OF_REST = 400


@dataclass(frozen=True)
class Lull:
    """A time in which passes only look for edits.

    Attributes:
        objects: A digest of the objects as the last pass left them.
        seconds: How long it may last, or None for no limit.
        is_one_batch: No node can be picked until all operations have ended. Otherwise any one's end counts.
        rest: How many seconds it lasts even if an operation ends, so that one list serves several ends.
        running: How many operations were under way when it began.
        failed: How many had failed.
    """

    objects: str
    seconds: float | None = None
    is_one_batch: bool = False
    rest: float = 0
    until: datetime | None = None
    summary: str = ""
    running: int = 0
    failed: int = 0

    def begun(self, now: datetime, summary: str, running: int, failed: int) -> "Lull":
        until = None if self.seconds is None else now + timedelta(seconds=self.seconds)
        return replace(self, until=until, summary=summary, running=running, failed=failed)

    def lasts(self, now: datetime, running: int, failed: int) -> bool:
        if failed != self.failed or running > self.running:
            return False
        if self.until is None:
            return not running
        return running > 0 and now < (self.end(running) or now)

    def end(self, running: int) -> datetime | None:
        """When it is over, with that many operations left."""
        if self.until and self.seconds and running < self.running and not self.is_one_batch:
            return self.until - timedelta(seconds=self.seconds - self.rest)
        return self.until


def lull(cluster: Cluster, plans: Sequence[Plan], objects: str) -> Lull | None:
    if not cluster.rollouts:
        return Lull(objects)
    # A new node must get its taint before pods land on it, and lose it as soon as it is done.
    is_urgent = any(plan.rollout.spec.runtime_required for plan in plans)
    if is_urgent or len(cluster.nodes) <= _SMALL_FLEET or not any(plan.admitted for plan in plans):
        return None
    unfinished = [plan for plan in plans if not plan.is_complete]
    is_one_batch = [(len(plan.batches), plan.rollout.options.pace) for plan in unfinished] == [(1, "batches")]
    seconds = min(max(len(cluster.nodes) / _NODES_PER_SECOND, _SHORTEST), _LONGEST)
    return Lull(objects, seconds, is_one_batch, min(len(cluster.nodes) / NODES_PER_SECOND_OF_REST, seconds))
