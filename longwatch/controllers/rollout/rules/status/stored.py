"""A rollout object's status, kept within the size that the API server can store."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import orjson

from longwatch.controllers.rollout.rules.fleet.plan import Plan
from longwatch.controllers.rollout.rules.node.package_state import FIELDS, State
from longwatch.controllers.rollout.rules.node.reboots import boot_id
from longwatch.controllers.rollout.rules.spec.kinds import some_of
from longwatch.controllers.rollout.rules.status.conditions import (
    CONFIG_PENDING,
    OPERATION_FAILED,
    TRUNCATED,
    Condition,
    plan_conditions,
    ready_conditions,
    stored_conditions,
)
from longwatch.kube import Json, timestamp

# nodeState is only a copy of the nodes' annotations, and makes every read and write of the object dearer.
_LARGEST_NODE_STATE = 128 * 1024
# etcd takes 1.5 MiB by default. managedFields need no room: the API server drops them if they do not fit.
_LARGEST_OBJECT = 1280 * 1024
_LARGEST_MANAGED_FIELDS = 32 * 1024
# The CRDs give these a default. Other fields are left out while they are empty.
_ALWAYS_PRESENT = ("nodesInProgress", "packageList")


@dataclass(frozen=True)
class StatusUpdate:
    """The status that an object should have, with the conditions in it that tell of a plan."""

    plan: Plan
    status: Json
    conditions: list[Condition]

    def as_stored(self, metadata: Json | None = None) -> Plan:
        """The plan, with its object as it is once this status is written."""
        rollout = self.plan.rollout
        obj = rollout.obj | {"status": self.status, "metadata": metadata or rollout.obj["metadata"]}
        return replace(self.plan, rollout=replace(rollout, obj=obj))


def rebooted_nodes(plan: Plan) -> dict[str, str]:
    """The new boot IDs of the nodes that have rebooted since the status was written."""
    stored = plan.rollout.status.get("nodeBootIds") or {}
    current = {name: boot_id(each.node) for name, each in plan.nodes.items() if stored.get(name)}
    return {name: new for name, new in current.items() if new not in ("", stored[name])}


def departed_nodes(plan: Plan) -> set[str]:
    """The nodes in the status that are gone or no longer selected."""
    maps = (plan.rollout.status.get(field) or {} for field in ("nodeStatus", "nodeBootIds", "nodePriority"))
    return set() if plan.is_invalid else {name for each in maps for name in each} - plan.nodes.keys()


def report(
    plan: Plan,
    now: datetime,
    *,
    keep_boot_ids: bool = False,
    config_waits: Sequence[str] = (),
    failures: Mapping[str, str] | None = None,
) -> StatusUpdate:
    """The status that follows from a plan.

    Args:
        keep_boot_ids: Leave changed boot IDs alone, since each may be saved only after its node is reset.
        config_waits: Why each configMap edit has not taken effect yet.
        failures: The error of each node whose operation has failed.
    """
    conditions = list(plan_conditions(plan))
    if config_waits:
        conditions.append(Condition(CONFIG_PENDING, "WaitingForNodes", "; ".join(config_waits)))
    if failures:
        errors = some_of(f"node {node}: {error}" for node, error in sorted(failures.items()))
        remedy = f"`longwatch retry UpdateNode {plan.rollout.name}/{min(failures)}`"
        conditions.append(Condition(OPERATION_FAILED, OPERATION_FAILED, f"{errors}; to go on, run {remedy}"))
    by_node = {name: plan.node_status(name) for name in plan.nodes}
    is_ready = plan.is_complete and not plan.problem and not config_waits
    overall = _overall(plan, set(by_node.values()), is_ready)
    status = plan.rollout.status | {"status": overall}
    if not plan.is_invalid:
        status |= _progress(plan, by_node, now, keep_boot_ids)
        if overall == "complete":
            status["observedGeneration"] = plan.rollout.generation
        conditions += _fit(plan, status)
    status["conditions"] = stored_conditions(
        plan, ready_conditions(plan, overall, by_node, is_ready) + conditions, now
    )
    status = {field: value for field, value in status.items() if value or field in _ALWAYS_PRESENT}
    return StatusUpdate(plan, status, conditions)


def _overall(plan: Plan, statuses: set[str], is_ready: bool) -> str:
    unfinished = statuses - {"complete"}
    if plan.rollout.paused:
        return "paused"
    if is_ready:
        return "complete"
    if plan.rollout.disabled:
        return "disabled"
    if plan.problem:
        return "blocked"
    if plan.rollout.vanished:
        return "erroring"
    if plan.waits_for_whole_object or not unfinished:
        return "waiting"
    if "in_progress" in unfinished:
        return "in_progress"
    return unfinished.pop() if len(unfinished) == 1 else "unknown"


def _progress(plan: Plan, by_node: dict[str, str], now: datetime, keep_boot_ids: bool) -> Json:
    rollout, counts = plan.rollout, Counter(by_node.values())
    members = {
        name: picked_at
        for name, picked_at in rollout.members.items()
        if name in plan.nodes and not plan.nodes[name].candidate.finished
    }
    stored_ids = rollout.status.get("nodeBootIds") or {}
    boot_ids = {name: boot_id(each.node) or stored_ids.get(name, "") for name, each in plan.nodes.items()}
    if keep_boot_ids:
        boot_ids |= {name: stored_ids[name] for name in rebooted_nodes(plan)}
    progress = {
        "nodeStatus": by_node,
        "nodeState": {name: _copy(each.state) for name, each in plan.nodes.items() if each.state},
        "nodeBootIds": boot_ids,
        "nodePriority": members
        | {name: timestamp(now) for _, batch in plan.batches for name in batch.picked},
        "nodeOrderOffset": (rollout.status.get("nodeOrderOffset") or 0) + len(rollout.members) - len(members),
        "completeNodes": f"{counts['complete']}/{len(by_node)}",
        "nodesInProgress": counts["in_progress"] + counts["erroring"],
        "packageList": ",".join(sorted(package.title for package in rollout.spec.packages.values())),
        "configUpdates": rollout.config_updates,
    }
    # Without its policy, an object keeps the batch state that it has.
    return progress if plan.problem else progress | {"compartmentStatuses": _compartments(plan, by_node)}


def _copy(state: State) -> State:
    """The CRDs would drop any other field, and the status would then never match."""
    return {
        key: {"image": ""} | {field: entry[field] for field in FIELDS if entry.get(field)} | _identity(entry)
        for key, entry in state.items()
    }


def _identity(entry: Json) -> Json:
    return {"name": entry["name"], "version": entry["version"]}


def _compartments(plan: Plan, by_node: dict[str, str]) -> Json:
    statuses = {}
    for compartment, batch in plan.batches:
        completed = sum(plan.nodes[name].candidate.finished for name in compartment.nodes)
        statuses[compartment.name] = {
            "matched": len(compartment.nodes),
            "ceiling": compartment.ceiling,
            "inProgress": sum(by_node[name] == "in_progress" for name in compartment.nodes),
            "completed": completed,
            "progressPercent": completed * 100 // max(len(compartment.nodes), 1),
            **({"batchState": batch.state.stored()} if compartment.strategy else {}),
        }
    return statuses


def _fit(plan: Plan, status: Json) -> list[Condition]:
    """Take out of `status` what does not fit, starting with what the nodes also record, and say so."""
    left_out = []
    if _size(status["nodeState"]) > _LARGEST_NODE_STATE:
        current = {name: state for name, state in status["nodeState"].items() if name in plan.admitted}
        status["nodeState"] = current if _size(current) <= _LARGEST_NODE_STATE else {}
        left_out.append(f"nodeState leaves nodes out: read their annotation {plan.rollout.keys.state}")
    obj = plan.rollout.obj
    # The conditions are not counted, because they depend on the result.
    room = _LARGEST_OBJECT - _size([obj.get("spec"), obj["metadata"].get("annotations")])
    explanations = {
        "nodeStatus": f"read the nodes' label {plan.rollout.keys.status}",
        "nodeBootIds": "packages are not reapplied after a reboot",
    }
    for field, explanation in explanations.items():
        if _size(status | {"conditions": None}) > room:
            status[field] = {}
            left_out.append(f"{field} is left out: {explanation}")
    return [Condition(TRUNCATED, "TooManyNodes", "; ".join(left_out))] if left_out else []


def trimmed_managed_fields(entries: list[Json]) -> list[Json] | None:
    """The object's managedFields without the large records of updates to its status. None if there are none.

    Such a record names each node several times, which doubles the cost of every read and write of the object.
    It only serves to make a server-side apply to the status conflict.
    """

    def is_bulk(entry: Json) -> bool:
        is_status_update = (entry.get("operation"), entry.get("subresource")) == ("Update", "status")
        return is_status_update and _size(entry) > _LARGEST_MANAGED_FIELDS

    kept = [entry for entry in entries if not is_bulk(entry)]
    return None if len(kept) == len(entries) else kept


def _size(value: object) -> int:
    return len(orjson.dumps(value))
