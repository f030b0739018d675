"""Turns one key's objects into its writes, in an order that lets the pass stop after any of them."""

from dataclasses import replace

from longwatch.controllers.surge.rules import blockers, budgets, objects, pins
from longwatch.controllers.surge.rules.marks import SURGE_BEGAN, release
from longwatch.controllers.surge.rules.plan import Change, Clocks, Obstacle, SurgePlan, change_to
from longwatch.controllers.surge.rules.settings import is_enabled
from longwatch.controllers.surge.rules.surging import PATIENCE, Surging
from longwatch.controllers.surge.rules.world import World
from longwatch.kube import Json, is_terminating


def decide(world: World, clocks: Clocks, now: float) -> SurgePlan:
    try:
        enabled, unclear = is_enabled(world.namespace, world.settings), None
    except ValueError as error:
        enabled, unclear = None, Obstacle("InvalidAnnotation", f"in the namespace, {error}")
    plan = _plan_surge(world, enabled, unclear, clocks, now)
    plan = budgets.with_upkeep(pins.with_release(plan, world), world, opted_out=enabled is False)
    if plan.notices and plan.gone:
        # An open workflow keeps the fault in `longwatch get`. Not every cause of one has a watch.
        plan = replace(plan, gone=False, again=PATIENCE * world.settings.cooldown.total_seconds())
    return _with_measurements(plan, world, clocks, now)


def _plan_surge(
    world: World, enabled: bool | None, unclear: Obstacle | None, clocks: Clocks, now: float
) -> SurgePlan:
    autoscaler, workloads = world.autoscaler, world.workloads
    target = objects.target_of(autoscaler)

    def let_go(*, but: str | None = None) -> list[Change]:
        # A surge of Azure's names no holder. We finish it if it is on our target.
        mine = [name for name, each in workloads.items() if name == target or each.held_by(world.name)]
        return [change for name in mine if name != but for change in release(workloads[name], world.name)]

    if not autoscaler:
        plan = _adopt_budget(world) if enabled else SurgePlan("no EvictionAutoScaler", gone=True)
        if unclear and world.budget:
            plan = SurgePlan(unclear.message, fault=unclear.reason)
        return replace(plan, changes=let_go() + plan.changes)
    no_finalizer = objects.set_finalizer(autoscaler, present=False)
    if is_terminating(autoscaler):
        return SurgePlan("the EvictionAutoScaler is being deleted", let_go() + no_finalizer, gone=True)
    if enabled is False:
        delete = replace(change_to(autoscaler, {}), verb="delete", part="end")
        removal = [delete] if objects.is_generated(autoscaler) else []
        return SurgePlan("the namespace opts out", let_go() + no_finalizer + removal, gone=True)
    if objects.is_generated(autoscaler) and (best := world.best_target()) not in (None, target):
        assert best
        changes = [*let_go(), objects.retarget(autoscaler, best)]
        return SurgePlan(f"the target is now Deployment {best}", changes)
    if obstacle := _unusable_target(world, autoscaler):
        obstacle = blockers.naming(world.blocked, obstacle)
        changes = let_go() + no_finalizer + objects.set_status(autoscaler, now, obstacle)
        return SurgePlan(obstacle.message, changes, fault=obstacle.reason)
    assert target
    plan = Surging(world, workloads[target], clocks, now, unclear).plan()
    return replace(plan, changes=let_go(but=target) + plan.changes)


def _adopt_budget(world: World) -> SurgePlan:
    if not world.budget or not world.namespace or is_terminating(world.namespace):
        return SurgePlan("no budget", gone=True)
    if best := world.best_target():
        return SurgePlan(f"the budget covers Deployment {best}", [objects.create(world.budget, best)])
    cooldown, obstacle = world.settings.cooldown.total_seconds(), blockers.in_the_budget(world)
    if not obstacle and world.blocked and objects.is_current(world.budget):
        message = "the budget blocks it, and only a Deployment's pods can be surged"
        obstacle = blockers.naming(world.blocked, Obstacle("InvalidTarget", message))
    if obstacle:
        return SurgePlan(obstacle.message, again=cooldown, fault=obstacle.reason)
    # A pod can gain the selected labels without an event that wakes this key.
    return SurgePlan("the budget covers no Deployment", again=None if world.pods else PATIENCE * cooldown)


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
    if objects.is_generated(autoscaler) and not world.best_target():
        return Obstacle("MissingTarget", "the budget covers no Deployment")
    if name not in world.candidates():
        return Obstacle("TargetNotCovered", f"the budget selects no pod of Deployment {name}")
    return None


def _with_measurements(plan: SurgePlan, world: World, before: Clocks, now: float) -> SurgePlan:
    """Carry over what the metrics need: when the surge began, and how many blocked pods were counted."""
    surged_at = before.surged_at if any(w.held_by(world.name) for w in world.workloads.values()) else None
    if any(change.counted_as == SURGE_BEGAN for change in plan.changes):
        surged_at = now
    counted = min(before.blocked_pods, len(world.displaced))
    clocks = replace(plan.clocks, surged_at=surged_at, blocked_pods=counted)
    return replace(plan, clocks=clocks, blocked_pods=len(world.blocked))
