"""When an edit to a package's configMap takes effect, and what it does to the nodes' entries."""

import json
from dataclasses import dataclass, field
from typing import Literal

from longwatch.controllers.rollout.rules.fleet.plan import Plan
from longwatch.controllers.rollout.rules.node import package_state
from longwatch.controllers.rollout.rules.node.package_state import UNINSTALLS, State
from longwatch.controllers.rollout.rules.spec.kinds import OWN_PREFIX, some_of
from longwatch.controllers.rollout.rules.spec.objects import (
    GRAPH_INVALID,
    OPTION_INVALID,
    SPEC_INVALID,
    Rollout,
)
from longwatch.controllers.rollout.rules.spec.packages import Package
from longwatch.kube import Json, annotations_of, find_condition

# On a package's ConfigMap, from its update until every node is back at `config`: the changed keys.
# With it, a pass can finish a change that a crash cut short.
CHANGED_KEYS = f"{OWN_PREFIX}changed-keys"
REPEATED_STAGES = ("config", "interrupt", "post-interrupt")


@dataclass(frozen=True)
class ConfigChange:
    """What follows from a difference between a package's configMap and its ConfigMap.

    Attributes:
        action: `store` only updates the ConfigMap. `reconfigure` also sends the nodes back to `config`.
        keys: What `status.configUpdates` then lists for the package.
    """

    action: Literal["store", "reconfigure", "wait"]
    keys: list[str] = field(default_factory=list)
    waiting_for: str = ""


def config_change(plan: Plan, package: Package, live: Json | None) -> ConfigChange | None:
    """What to do about the package's ConfigMap, `live`. None if it is up to date."""
    rollout, data = plan.rollout, (live or {}).get("data") or {}
    if live and CHANGED_KEYS in annotations_of(live):
        return ConfigChange("reconfigure", _unfinished_change(live))
    changed = {
        key for key in data.keys() | package.config_map.keys() if data.get(key) != package.config_map.get(key)
    }
    if not changed:
        return None
    held = {
        name: s.state[package.key] for name, s in plan.nodes.items() if s.state and package.key in s.state
    }
    if not held or (live is None and not _was_edited_in(rollout, package)):
        return ConfigChange("store")
    if rollout.is_held:
        return ConfigChange("wait", waiting_for="the object is paused or disabled")
    erroring = {entry["stage"] for entry in held.values() if entry["state"] == "erroring"}
    if removing := [name for name, entry in held.items() if entry["stage"] in UNINSTALLS]:
        # The edit may be the repair of a failing uninstall script.
        wait = ConfigChange("wait", waiting_for=f"it is being uninstalled from {some_of(removing)}")
        return ConfigChange("store") if erroring & set(UNINSTALLS) else wait
    if package.uninstall.apply:
        return ConfigChange("store")
    behind = [name for name, each in plan.nodes.items() if each.state is None or package.name in each.stages]
    if not behind:
        return ConfigChange("reconfigure", sorted(changed))
    if erroring & set(REPEATED_STAGES):
        return ConfigChange("reconfigure", sorted({*changed, *rollout.config_updates.get(package.name, ())}))
    return ConfigChange("wait", waiting_for=f"the package is not done on {some_of(behind)}")


def keeping_own_interrupt(rollout: Rollout, package: Package, state: State) -> State:
    """Note an interrupt of the package's own that has yet to run, which a config change would cancel."""
    entry = state.get(package.key)
    if not entry or not package.interrupt or rollout.config_updates.get(package.name):
        return state
    is_owed = package_state.next_stage(rollout, package, state) in ("apply", "upgrade", "config", "interrupt")
    return state | {package.key: entry | {"interruptPending": True}} if is_owed else state


def back_at_config(package: Package, state: State) -> State:
    entry = state.get(package.key)
    if not entry or entry["stage"] not in REPEATED_STAGES:
        return state
    return state | {package.key: entry | {"stage": "config", "state": "in_progress", "restarts": 0}}


def _was_edited_in(rollout: Rollout, package: Package) -> bool:
    """Tells a package's first configMap from a ConfigMap that was lost, or went with an earlier object."""
    conditions = rollout.status.get("conditions")
    # While the spec was invalid, its edits were reported on but not acted on.
    was_invalid = any(
        find_condition(conditions, name) for name in (SPEC_INVALID, GRAPH_INVALID, OPTION_INVALID)
    )
    is_edited = not rollout.is_observed or was_invalid
    return is_edited and rollout.known_versions.get(package.name) == package.version


def _unfinished_change(live: Json) -> list[str]:
    try:
        return [str(key) for key in json.loads(annotations_of(live)[CHANGED_KEYS])]
    except (ValueError, TypeError):
        return sorted(live.get("data") or ())
