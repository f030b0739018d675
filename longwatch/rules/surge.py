"""From one key's objects to its writes. They are ordered so that the pass can stop after any of them."""

from dataclasses import dataclass, field, replace

from longwatch.kube import Json, is_terminating
from longwatch.rules import surge_objects as objects
from longwatch.rules.eviction import opted_in
from longwatch.rules.surge_marks import (
    SCALED_OBJECT,
    Change,
    Surge,
    Workload,
    change_to,
    floor,
    hold,
    holder,
    is_paused,
    release,
)
from longwatch.rules.surge_objects import SurgeSettings, World
from longwatch.rules.surge_sizing import UNSUPPORTED, Obstacle, allowance, frees, wanted

# In cooldowns: how long a surge waits for unready pods, and how often a budget without pods is looked at.
_PATIENCE = 10


@dataclass(frozen=True)
class Clocks:
    """What the workflow remembers, as Unix times. Losing it only starts a wait afresh."""

    quiet_since: float | None = None
    rescaled_at: float | None = None
    unready_since: float | None = None
    # Within a cooldown of `rescaled_at`: we surged again, and then that was reset too.
    raised_again: bool = False
    contested: bool = False


@dataclass(frozen=True)
class SurgePlan:
    message: str = ""
    changes: list[Change] = field(default_factory=list)
    clocks: Clocks = Clocks()
    again: float | None = None
    gone: bool = False
    surged: bool = False
    # The reason for a fault, which `message` explains.
    fault: str = ""


def is_enabled(namespace: Json | None, settings: SurgeSettings) -> bool | None:
    """True if it opts in, False if it opts out, and None if it is silent. Raises ValueError if unclear."""
    if not namespace:
        return None
    said = opted_in(namespace)
    listed = namespace["metadata"]["name"] in settings.surge_namespaces
    return True if said is None and listed else said


def decide(world: World, settings: SurgeSettings, clocks: Clocks, now: float) -> SurgePlan:
    autoscaler, workloads = world.autoscaler, world.workloads()
    target, unclear = objects.target_of(autoscaler), None
    try:
        enabled = is_enabled(world.namespace, settings)
    except ValueError as error:
        enabled, unclear = None, Obstacle("InvalidAnnotation", f"in the namespace, {error}")

    def let_go(*, but: str | None = None) -> list[Change]:
        # A surge of Azure's names no holder, and is ours to finish if it is on our target.
        mine = [name for name, each in workloads.items() if name == target or each.held_by(world.name)]
        return [change for name in mine if name != but for change in release(workloads[name], world.name)]

    if not autoscaler:
        plan = _adopt_budget(world, settings) if enabled else SurgePlan("no EvictionAutoScaler", gone=True)
        if unclear and world.budget:
            plan = SurgePlan(unclear.message, fault=unclear.reason)
        return replace(plan, changes=let_go() + plan.changes)
    unpinned = objects.set_finalizer(autoscaler, present=False)
    if is_terminating(autoscaler):
        return SurgePlan("the EvictionAutoScaler is being deleted", let_go() + unpinned, gone=True)
    if enabled is False:
        delete = replace(change_to(autoscaler, {}), verb="delete", part="end")
        removal = [delete] if objects.is_generated(autoscaler) else []
        return SurgePlan("the namespace opts out", let_go() + unpinned + removal, gone=True)
    if objects.is_generated(autoscaler) and (covered := world.covered()) not in (None, target):
        assert covered
        changes = [*let_go(), objects.retarget(autoscaler, covered)]
        return SurgePlan(f"the budget now covers Deployment {covered}", changes)
    if obstacle := _unusable_target(world, autoscaler):
        changes = let_go() + unpinned + objects.set_status(autoscaler, now, obstacle)
        return SurgePlan(obstacle.message, changes, fault=obstacle.reason)
    assert target
    plan = _Sizing(world, workloads[target], settings, clocks, now, unclear).plan()
    return replace(plan, changes=let_go(but=target) + plan.changes)


def _adopt_budget(world: World, settings: SurgeSettings) -> SurgePlan:
    if not world.budget or not world.namespace or is_terminating(world.namespace):
        return SurgePlan("no budget", gone=True)
    if covered := world.covered():
        return SurgePlan(f"the budget covers Deployment {covered}", [objects.create(world.budget, covered)])
    cooldown = settings.cooldown.total_seconds()
    if world.displaced() and objects.is_blocked(world.budget):
        message = "the budget blocks pods on a cordoned node, and only a Deployment's can be surged"
        return SurgePlan(message, again=cooldown, fault="InvalidTarget")
    # Labels that only the pods carry can come without any event that we watch.
    return SurgePlan("the budget covers no Deployment", again=None if world.pods else _PATIENCE * cooldown)


def _unusable_target(world: World, autoscaler: Json) -> Obstacle | None:
    spec = autoscaler.get("spec") or {}
    name, kind = spec.get("targetName"), spec.get("targetKind", "")
    if not world.budget:
        return Obstacle("NoPdb", "there is no PodDisruptionBudget of this name")
    if not name:
        return Obstacle("EmptyTarget", "spec.targetName is empty")
    if kind.lower() == "statefulset":
        return Obstacle("InvalidTarget", "a StatefulSet is never surged: its pods are not interchangeable")
    if kind != "deployment":
        return Obstacle("InvalidTarget", f"spec.targetKind must be 'deployment', not {kind!r:.80}")
    if name not in world.deployments:
        return Obstacle("MissingTarget", f"there is no Deployment {name!r:.260}")
    if objects.is_generated(autoscaler) and not world.covered():
        return Obstacle("MissingTarget", "the budget covers no Deployment")
    if name not in world.candidates():
        return Obstacle("TargetNotCovered", f"the budget selects no pod of Deployment {name}")
    return None


def _moves_generation(change: Change, deployment: Json) -> bool:
    """A Deployment's generation counts changes to its annotations too."""
    counted = "spec" in change.body or "annotations" in change.body["metadata"]
    return counted and change.uid == deployment["metadata"]["uid"]


class _Sizing:
    """The plan for an EvictionAutoScaler whose budget and Deployment exist."""

    def __init__(
        self,
        world: World,
        workload: Workload,
        settings: SurgeSettings,
        clocks: Clocks,
        now: float,
        obstacle: Obstacle | None,
    ) -> None:
        assert world.autoscaler
        assert world.budget
        assert workload.deployment
        self.world, self.workload, self.settings, self.clocks, self.now = (
            world,
            workload,
            settings,
            clocks,
            now,
        )
        self.autoscaler, self.budget, self.deployment = world.autoscaler, world.budget, workload.deployment
        self.cooldown, self.displaced = settings.cooldown.total_seconds(), world.displaced()
        self.obstacle, self.surge = obstacle, workload.surge
        self.pressed = bool(self.displaced) and objects.is_blocked(self.budget)
        # The pods that a user has just asked for need time to count towards the budget.
        self.just_rescaled = 0 <= now - (clocks.rescaled_at or 0) < self.cooldown
        self.recent = (
            replace(clocks, quiet_since=None, unready_since=None) if self.just_rescaled else Clocks()
        )
        if len({scaler["kind"] == SCALED_OBJECT.name for scaler in workload.scalers}) == 2:
            message = "both a KEDA ScaledObject and a standalone HPA scale the Deployment; remove one"
            self.obstacle = Obstacle(UNSUPPORTED, message)

    def plan(self) -> SurgePlan:
        name, surge = self.world.name, self.surge
        if self.workload.marked and not surge:
            # Clearing the marks wakes the key, and that pass starts from the new count.
            message = f"keeping the count of {floor(self.workload.lever)} that someone else set"
            clocks = replace(self.recent, rescaled_at=self.now, contested=self.recent.raised_again)
            return self._concluded(message, release(self.workload, name), self.cooldown, clocks)
        grown = self._grown()
        if self.displaced:
            if not grown:
                return self._concluded(f"pods on cordoned nodes: {self.displaced}", [], self.cooldown)
            message = f"surged from {grown.start} to {grown.count}; pods on cordoned nodes: {self.displaced}"
            clocks = replace(self.recent, raised_again=self.just_rescaled, unready_since=self._unready(grown))
            # Replicas that were reset under a raised floor are raised again, at most once per cooldown.
            insist = floor(self.deployment) < (surge.count if surge else 0) and not self.just_rescaled
            clocks = replace(clocks, rescaled_at=self.now) if insist else clocks
            changes = self._held(grown, insist=insist and not self.obstacle)
            return self._concluded(message, changes, self.cooldown, clocks, held=True)
        if surge and (not surge.holders or self.workload.held_by(name)):
            return self._cool_down(surge)
        if objects.unfinished_eviction(self.autoscaler) and (left := self._left_since(0)) > 0:
            return self._concluded("no surge is needed", [], left)
        return self._concluded("no surge is needed", [], None)

    def _cool_down(self, surge: Surge) -> SurgePlan:
        since = min(self.clocks.quiet_since or self.now, self.now)
        left, message = self._left_since(since), "waiting out the cooldown"
        if left <= 0 and self.world.ready() < surge.start:
            left = min(since + _PATIENCE * self.cooldown - self.now, self.cooldown)
            message = "waiting for pods to be ready"
        if left > 0:
            message = f"surged from {surge.start} to {surge.count}; {message}"
            return self._concluded(message, self._held(surge), left, Clocks(quiet_since=since), held=True)
        changes = release(self.workload, self.world.name)
        # The clock stays, or a failed write would start the cooldown again.
        return self._concluded("no surge is needed", changes, None, Clocks(quiet_since=since))

    def _left_since(self, since: float) -> float:
        evicted = objects.eviction_time(self.autoscaler)
        # A time far ahead is a mistake, and must not hold the surge until then.
        return max(since, evicted if evicted < self.now + self.cooldown else 0) + self.cooldown - self.now

    def _grown(self) -> Surge | None:
        """The surge that the displaced pods call for, never below the one in force. Notes any obstacle."""
        surge, lever, replicas = self.surge, self.workload.lever, floor(self.deployment)
        announced = objects.unfinished_eviction(self.autoscaler) and self._left_since(0) > 0
        if self.obstacle or not (self.pressed or (announced and replicas)):
            return surge
        start = max(floor(lever), replicas)
        base = surge or Surge(floor(lever), start, 0)
        if not base.holders and replicas > base.count:
            base = replace(base, start=start)  # Azure's surge counts from the floor, however many pods run.
        other_pods = self.world.other_pods(self.deployment)
        # Replicas above an autoscaler's floor may be an earlier surge's, and must not be built upon.
        settling = not surge and (self.just_rescaled or replicas > floor(lever))
        try:
            self._check_scalable()
            allowed = allowance(self.deployment, base.start, self.settings.zero_surge_override)
            if not self.pressed or (settling and frees(self.budget, start + other_pods)):
                return surge
            if not surge and self.recent.contested:
                message = f"something keeps resetting {lever['kind']} {lever['metadata']['name']}"
                raise Obstacle("SurgeContested", f"{message}; the next surge waits for a cooldown")
            count = wanted(
                self.budget,
                lever,
                start=base.start,
                allowed=allowed,
                displaced=self.displaced,
                other_pods=other_pods,
            )
        except Obstacle as obstacle:
            self.obstacle = obstacle
            return surge
        return replace(base, count=max(count, base.count)) if count > base.start else surge

    def _check_scalable(self) -> None:
        if not floor(self.deployment):
            name = self.deployment["metadata"]["name"]
            raise Obstacle(
                "TargetAtZero", f"the budget blocks a drain, but Deployment {name} has no replicas"
            )
        for scaler in filter(is_paused, self.workload.scalers):
            raise Obstacle("AutoscalerPaused", f"ScaledObject {scaler['metadata']['name']} is paused")

    def _unready(self, surge: Surge) -> float | None:
        """Since when the drain has waited for this surge's pods. Notes an obstacle once that is too long."""
        expected = surge.count + self.world.other_pods(self.deployment)
        if not self.pressed or surge != self.surge or self.world.ready() >= expected:
            return None
        since = min(self.clocks.unready_since or self.now, self.now)
        if not self.obstacle and self.now - since >= _PATIENCE * self.cooldown:
            self.obstacle = Obstacle(
                "SurgeNotReady",
                f"surged to {surge.count}, but after {_PATIENCE} cooldowns too few pods are ready to free "
                "the budget; look for a quota, a full cluster or a failing probe",
            )
        return since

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
        # The finalizer goes with the surge, or it would hang a deletion that outlasts our rights.
        changes = changes if held else changes + objects.set_finalizer(self.autoscaler, present=False)
        fields: Json = {
            "minReplicas": self.surge.original if self.surge else floor(self.workload.lever),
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
            surged=bool(self.surge),
            fault=self.obstacle.reason if self.obstacle else "",
        )
