"""Decides when a surge begins, grows and ends, for a budget and a Deployment that both exist."""

from dataclasses import replace

from longwatch.controllers.surge.rules import blockers, objects, sharing
from longwatch.controllers.surge.rules.marks import Surge, Workload, hold, holder, release
from longwatch.controllers.surge.rules.plan import Change, Clocks, Obstacle, SurgePlan, describe
from longwatch.controllers.surge.rules.scalers import SCALED_OBJECT, floor, why_it_may_not_grow
from longwatch.controllers.surge.rules.sizing import UNSUPPORTED, allowance, frees, wanted
from longwatch.controllers.surge.rules.world import World
from longwatch.kube import Json

# For how many cooldowns a wait is normal. A budget that selects no pod is also looked at this often.
PATIENCE = 10


class Surging:
    """Works out one pass's plan. An obstacle keeps a surge from beginning or growing, and is reported."""

    def __init__(
        self, world: World, workload: Workload, clocks: Clocks, now: float, obstacle: Obstacle | None
    ) -> None:
        assert world.autoscaler
        assert world.budget
        assert workload.deployment
        self.world, self.workload, self.clocks, self.now = world, workload, clocks, now
        self.autoscaler, self.budget, self.deployment = world.autoscaler, world.budget, workload.deployment
        self.cooldown, self.surge = world.settings.cooldown.total_seconds(), workload.surge
        self.other_pods = world.other_pods(self.deployment)
        self.needs_room = bool(world.blocked) and objects.is_current(self.budget)
        # The pods that a user has just asked for need time to count towards the budget.
        self.just_rescaled = 0 <= now - (clocks.rescaled_at or 0) < self.cooldown
        self.recent = (
            replace(clocks, quiet_since=None, unready_since=None) if self.just_rescaled else Clocks()
        )
        self.obstacle = blockers.in_the_budget(world)
        if len({scaler["kind"] == SCALED_OBJECT.name for scaler in workload.scalers}) == 2:
            message = "both a KEDA ScaledObject and a standalone HPA scale the Deployment; remove one"
            self._note(Obstacle(UNSUPPORTED, message))
        self._note(obstacle)

    def plan(self) -> SurgePlan:
        name, surge = self.world.name, self.surge
        if self.workload.marked and not surge:
            # Clearing the marks wakes the key, and that pass starts from the new count.
            message = f"keeping the count of {floor(self.workload.primary)} that someone else set"
            clocks = replace(self.recent, rescaled_at=self.now, contested=self.recent.raised_again)
            return self._concluded(message, release(self.workload, name), self.cooldown, clocks)
        if surge and (danger := sharing.endangered(self.world, self.deployment, surge.count)):
            self._note(danger)
            return self._concluded("", release(self.workload, name, urgent=True), self.cooldown)
        grown = self._grown()
        if self.world.displaced:
            return self._during_drain(grown)
        if surge and (not surge.holders or self.workload.held_by(name)):
            return self._cool_down(surge)
        # With no surge, this only hands back a count that is still ours, as it is after a crash.
        changes = [] if surge else release(self.workload, name)
        if objects.unfinished_eviction(self.autoscaler) and (left := self._left_since(0)) > 0:
            return self._concluded("no surge is needed", changes, left)
        return self._concluded("no surge is needed", changes, None)

    def _note(self, obstacle: Obstacle | None) -> None:
        """The first obstacle is the one that is reported."""
        if obstacle and not self.obstacle:
            self.obstacle = blockers.naming(self.world.blocked, obstacle)

    def _during_drain(self, surge: Surge | None) -> SurgePlan:
        displaced, blocked = len(self.world.displaced), len(self.world.blocked)
        message = f"pods on cordoned nodes: {displaced}, of which the budget blocks {blocked}"
        clocks = replace(self.recent, unready_since=self._waiting_since(surge))
        if not surge:
            return self._concluded(message, [], self.cooldown, clocks)
        clocks = replace(clocks, raised_again=self.just_rescaled)
        # Replicas that were reset under a raised floor are raised again, at most once per cooldown.
        insist = floor(self.deployment) < (self.surge.count if self.surge else 0) and not self.just_rescaled
        clocks = replace(clocks, rescaled_at=self.now) if insist else clocks
        changes = self._held(surge, insist=insist and not self.obstacle)
        self._note_why_pods_are_missing(surge, clocks.unready_since)
        message = f"surged from {surge.start} to {surge.count}; {message}"
        return self._concluded(message, changes, self.cooldown, clocks, held=True)

    def _cool_down(self, surge: Surge) -> SurgePlan:
        since = min(self.clocks.quiet_since or self.now, self.now)
        patience_left = since + PATIENCE * self.cooldown - self.now
        left, message = self._left_since(since), "waiting out the cooldown"
        if left <= 0 and self.world.ready() < surge.start:
            left, message = min(patience_left, self.cooldown), "waiting for pods to be ready"
        if left <= 0 and blockers.is_rolling_out(self.world, self.deployment):
            left, message = self.cooldown, "waiting for the rollout to finish"
            if patience_left <= 0 or blockers.rollout_failed(self.deployment):
                cause = f"{describe(self.deployment)} stays at {surge.count} until its rollout ends"
                effect = "scaling back now could remove a healthy pod; fix the rollout or undo it"
                self._note(Obstacle("RolloutInProgress", f"{cause}, because {effect}"))
        if left > 0:
            message = f"surged from {surge.start} to {surge.count}; {message}"
            return self._concluded(message, self._held(surge), left, Clocks(quiet_since=since), held=True)
        changes = release(self.workload, self.world.name)
        # The clock is kept, or a failed write would start the cooldown again.
        return self._concluded("no surge is needed", changes, None, Clocks(quiet_since=since))

    def _left_since(self, since: float) -> float:
        """The seconds left of the cooldown that began at `since`, or at the last eviction if later."""
        evicted = objects.eviction_time(self.autoscaler)
        # A time far ahead is a mistake, and must not hold the surge until then.
        return max(since, evicted if evicted < self.now + self.cooldown else 0) + self.cooldown - self.now

    def _grown(self) -> Surge | None:
        """The surge that the blocked pods call for, which is never below the one under way."""
        try:
            return self.surge if self.obstacle else self._sized() or self.surge
        except Obstacle as obstacle:
            self._note(obstacle)
            return self.surge

    def _sized(self) -> Surge | None:
        """A new or a larger surge, or None if none is needed. Raises Obstacle if none is possible."""
        world, surge = self.world, self.surge
        primary, replicas = self.workload.primary, floor(self.deployment)
        announced = objects.unfinished_eviction(self.autoscaler) and self._left_since(0) > 0
        # An announced eviction is checked too, so that a Deployment that allows no surge is reported early.
        if not self.needs_room and not (announced and replicas and not world.displaced):
            return None
        start = max(floor(primary), replicas)
        base = surge or Surge(floor(primary), start, 0)
        if not base.holders and replicas > base.count:
            base = replace(base, start=start)  # Azure's surge counts from the floor, however many pods run.
        self._check_scalable()
        allowed = allowance(self.deployment, base.start, world.settings.zero_surge_override)
        # Replicas above an autoscaler's floor may be left from an earlier surge, and must not be built upon.
        settling = not surge and (self.just_rescaled or replicas > floor(primary))
        if not self.needs_room or (settling and frees(self.budget, start + self.other_pods)):
            return None
        if not surge and self.recent.contested:
            message = f"something keeps resetting {describe(primary)}; the next surge waits for a cooldown"
            raise Obstacle("SurgeContested", message)
        shared = sharing.not_the_targets(world, self.deployment)
        if not (shared := shared or sharing.short_of_pods(world, self.deployment, base.start)):
            count = wanted(
                self.budget,
                primary,
                start=base.start,
                allowed=allowed,
                displaced=sharing.replicas_to_add(world, self.deployment),
                other_pods=self.other_pods,
            )
            if count <= base.start:
                return None
            if not (shared := sharing.endangered(world, self.deployment, count)):
                return replace(base, count=max(count, base.count))
        if frees(self.budget, max(base.start, base.count) + self.other_pods):
            return None  # The drain only has to wait for pods to become ready.
        raise shared

    def _check_scalable(self) -> None:
        if not floor(self.deployment):
            raise Obstacle("TargetAtZero", f"{describe(self.deployment)} has no replicas")
        for scaler in self.workload.scalers:
            if why := why_it_may_not_grow(scaler):
                raise Obstacle("AutoscalerPaused", f"{describe(scaler)} {why}")
        if self.needs_room and blockers.is_rolling_out(self.world, self.deployment):
            raise Obstacle(
                "RolloutInProgress",
                f"{describe(self.deployment)} gets no surge until its rollout ends, because a new replica "
                "could go to a ReplicaSet that never becomes ready",
            )

    def _waiting_since(self, surge: Surge | None) -> float | None:
        """Since when the budget has blocked the drain for lack of ready pods, with no pod leaving."""
        expected = (surge.count if surge else floor(self.deployment)) + self.other_pods
        all_ready = self.world.ready() >= expected and objects.is_current(self.budget)
        if not self.world.blocked or surge != self.surge or all_ready:
            return None
        moved_on = len(self.world.displaced) < self.clocks.blocked_pods
        since = self.now if moved_on else min(self.clocks.unready_since or self.now, self.now)
        if not surge:
            self._note_why_pods_are_missing(None, since)
        return since

    def _note_why_pods_are_missing(self, surge: Surge | None, since: float | None) -> None:
        if since is None:
            return
        self._note(blockers.pods_cannot_start(self.world, self.deployment))
        if self.now - since < PATIENCE * self.cooldown:
            return
        if not objects.is_current(self.budget):
            message = "Kubernetes' disruption controller has not updated the budget's status"
            self._note(Obstacle("BudgetSyncFailed", f"{message} for {PATIENCE} cooldowns"))
        cause = f"after {PATIENCE} cooldowns too few pods are ready; {blockers.first_unready(self.world)}"
        if surge:
            self._note(Obstacle("SurgeNotReady", f"surged to {surge.count}, but {cause}"))
        self._note(Obstacle("PodsNotReady", cause))

    def _held(self, surge: Surge, *, insist: bool = False) -> list[Change]:
        surge = replace(surge, holders=surge.holders | {holder(self.world.name)})
        return objects.set_finalizer(self.autoscaler, present=True) + hold(self.workload, surge, insist)

    def _concluded(
        self,
        message: str,
        changes: list[Change],
        again: float | None,
        clocks: Clocks | None = None,
        *,
        held: bool = False,
    ) -> SurgePlan:
        """The plan, with the writes to the EvictionAutoScaler added after `changes`."""
        # The finalizer is removed with the surge. If it stayed, it would block deletions after an uninstall.
        changes = changes if held else changes + objects.set_finalizer(self.autoscaler, present=False)
        fields: Json = {
            "minReplicas": self.surge.original if self.surge else floor(self.workload.primary),
            "deploymentGeneration": self.deployment["metadata"]["generation"]
            + sum(_moves_generation(change, self.deployment) for change in changes),
        }
        if again is None and (eviction := objects.unfinished_eviction(self.autoscaler)):
            fields["lastEviction"] = eviction
        status = objects.set_status(self.autoscaler, self.now, self.obstacle or message, **fields)
        return SurgePlan(
            self.obstacle.message if self.obstacle else message,
            changes + status,
            clocks or self.recent,
            again,
            surged=held and bool(self.surge),
            fault=self.obstacle.reason if self.obstacle else "",
        )


def _moves_generation(change: Change, deployment: Json) -> bool:
    """A Deployment's generation also counts changes to its annotations."""
    counted = "spec" in change.body or "annotations" in change.body["metadata"]
    return counted and change.uid == deployment["metadata"]["uid"]
