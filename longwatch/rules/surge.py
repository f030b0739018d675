"""From one key's objects to its writes. They are ordered so that the pass can stop after any of them."""

from dataclasses import dataclass, field, replace

from longwatch.kube import Json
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
    if autoscaler["metadata"].get("deletionTimestamp"):
        return SurgePlan("the EvictionAutoScaler is being deleted", let_go() + unpinned, gone=True)
    if enabled is False:
        delete = replace(change_to(autoscaler, {}), verb="delete", part="end")
        removal = [*unpinned, delete] if objects.is_generated(autoscaler) else []
        return SurgePlan("the namespace opts out", let_go() + removal, gone=True)
    if objects.is_generated(autoscaler) and (covered := world.covered()) not in (None, target):
        assert covered
        changes = [*let_go(), objects.retarget(autoscaler, covered)]
        return SurgePlan(f"the budget now covers Deployment {covered}", changes)
    if obstacle := _unusable_target(world, autoscaler):
        changes = let_go() + objects.set_status(autoscaler, now, obstacle)
        return SurgePlan(obstacle.message, changes, fault=obstacle.reason)
    assert target
    plan = _Sizing(world, workloads[target], settings, clocks, now, unclear).plan()
    return replace(plan, changes=let_go(but=target) + plan.changes)


def _adopt_budget(world: World, settings: SurgeSettings) -> SurgePlan:
    if not world.budget or not world.namespace or world.namespace["metadata"].get("deletionTimestamp"):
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
        if len({scaler["kind"] == SCALED_OBJECT.name for scaler in workload.scalers}) == 2:
            message = "both a KEDA ScaledObject and a standalone HPA scale the Deployment; remove one"
            self.obstacle = Obstacle(UNSUPPORTED, message)

    def plan(self) -> SurgePlan:
        name, surge = self.world.name, self.surge
        if self.workload.marked and not surge:
            # Clearing the marks wakes the key, and that pass starts from the new count.
            changes = release(self.workload, name)
            message = f"keeping the count of {floor(self.workload.lever)} that someone else set"
            return self._concluded(message, changes, self.cooldown, Clocks(rescaled_at=self.now))
        grown = self._grown()
        if self.displaced:
            if not grown:
                return self._concluded(f"pods on cordoned nodes: {self.displaced}", [], self.cooldown)
            message = f"surged from {grown.start} to {grown.count}; pods on cordoned nodes: {self.displaced}"
            return self._concluded(message, self._held(grown), self.cooldown)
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
            return self._concluded(message, self._held(surge), left, Clocks(quiet_since=since))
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
        pressed = self.displaced and objects.is_blocked(self.budget)
        announced = objects.unfinished_eviction(self.autoscaler) and self._left_since(0) > 0
        if self.obstacle or not replicas or not (pressed or announced):
            return surge
        start = max(floor(lever), replicas)
        base = surge or Surge(floor(lever), start, 0)
        if not base.holders and replicas > base.count:
            base = replace(base, start=start)  # Azure's surge counts from the floor, however many pods run.
        other_pods = self.world.other_pods(self.deployment)
        try:
            allowed = allowance(self.deployment, base.start, self.settings.zero_surge_override)
            if not pressed or (
                not surge and self._just_rescaled() and frees(self.budget, start + other_pods)
            ):
                return surge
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
        return replace(base, count=max(count, base.count))

    def _just_rescaled(self) -> bool:
        """The pods that a user has just asked for need time to count towards the budget."""
        return 0 <= self.now - (self.clocks.rescaled_at or 0) < self.cooldown

    def _held(self, surge: Surge) -> list[Change]:
        surge = replace(surge, holders=surge.holders | {holder(self.world.name)})
        return objects.set_finalizer(self.autoscaler, present=True) + hold(self.workload, surge)

    def _concluded(
        self, message: str, changes: list[Change], again: float | None, clocks: Clocks | None = None
    ) -> SurgePlan:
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
            clocks or Clocks(rescaled_at=self.clocks.rescaled_at if self._just_rescaled() else None),
            again,
            surged=bool(self.surge),
            fault=self.obstacle.reason if self.obstacle else "",
        )
