"""Changes to one node, gathered so that they take as few writes as possible."""

from collections.abc import Mapping
from datetime import datetime

from longwatch.controllers.eviction import is_cordoned
from longwatch.controllers.rollout.rules.node.holdups import PROTECTED, read_holdups
from longwatch.controllers.rollout.rules.node.package_state import State, compact, read_state
from longwatch.controllers.rollout.rules.node.reboots import Reboot, earlier_reboots
from longwatch.controllers.rollout.rules.node.records import NodeRecord, OutOfService
from longwatch.controllers.rollout.rules.node.taints import taints_of
from longwatch.controllers.rollout.rules.spec.kinds import (
    FORMS,
    HELD_BY,
    HOLDER,
    NODEWRIGHT,
    OUT_PREFIX,
    SKYHOOK,
    Form,
    NodeKeys,
    name_of,
)
from longwatch.kube import Json, annotations_of, find_condition, labels_of, timestamp

_WORST_FIRST = ("erroring", "blocked", "in_progress", "paused", "waiting")
_CORDON_HOLDERS = tuple(
    form.key(key) for form in FORMS.values() for key in ("cordon_", "runtimeRequiredCordon")
)
# These keep load balancers, the cluster autoscaler and Karpenter away from a node that is out of service.
_NO_TRAFFIC = "node.kubernetes.io/exclude-from-external-load-balancers"
_KEEP_AWAY = (
    _NO_TRAFFIC,
    "cluster-autoscaler.kubernetes.io/scale-down-disabled",
    "karpenter.sh/do-not-disrupt",
)


def conditions_of(node: Json) -> list[Json]:
    return (node.get("status") or {}).get("conditions") or []


def has_begun(annotations: Mapping[str, str], keys: NodeKeys) -> bool:
    """Whether the node is past its first eviction."""
    if out := OutOfService.read(annotations, keys.out):
        return out.has_begun
    # 0.2.0 or NVIDIA's operator may have taken it out of service.
    is_held = keys.cordon in annotations and PROTECTED not in read_holdups(annotations, keys)
    return is_held or keys.drain_start in annotations


class NodeEdit:
    """A working copy of the parts of a node that a rollout writes."""

    def __init__(self, node: Json, now: datetime) -> None:
        self.node, self.name, self._now = node, name_of(node), now
        self.annotations, self.labels = dict(annotations_of(node)), dict(labels_of(node))
        self.taints, self.unschedulable = taints_of(node), is_cordoned(node)
        self._conditions: dict[str, Json] = {}

    @property
    def metadata(self) -> Json:
        return {"name": self.name, "annotations": self.annotations, "labels": self.labels}

    def annotate(self, key: str, value: str | None) -> None:
        if value is None:
            self.annotations.pop(key, None)
        else:
            self.annotations[key] = value

    def store(self, key: str, record: NodeRecord | None) -> None:
        self.annotate(key, record.stored() if record else None)

    def set_status(self, keys: NodeKeys, status: str) -> None:
        self.annotations[keys.status] = self.labels[keys.status] = status
        self.annotations.setdefault(keys.version, keys.form.operator_version)
        if status not in ("in_progress", "erroring"):
            self.annotate(keys.admission, None)
            self.annotate(keys.awaits, None)

    def set_holdups(self, keys: NodeKeys, messages: Mapping[str, str]) -> None:
        self.annotate(keys.blocked, compact(dict(sorted(messages.items()))) if messages else None)

    def set_conditions(self, keys: NodeKeys, state: State | None, is_done: bool) -> None:
        """The messages are fixed: NVIDIA's operator never updates a condition that has another."""
        reason = "Complete" if is_done else "Incomplete"
        self._set_condition(keys.not_ready, not is_done, reason, f"{keys.form.name} {keys.name} Ready")
        erroring = state is None or any(entry["state"] in ("erroring", "unknown") for entry in state.values())
        reason = "Package(s) Erroring or Unknown" if erroring else "Not Erroring"
        self._set_condition(keys.erroring, erroring, reason, f"Package Erroring or Unknown for {keys.name}")

    def summarize(self, form: Form) -> None:
        """Set the labels that sum up all the objects on the node."""
        prefix = form.key("status_")
        statuses = {value for key, value in self.annotations.items() if key.startswith(prefix)}
        if not statuses:
            self.labels.pop(form.key("status"), None)
        elif statuses - {"disabled"} == {"complete"}:
            self.labels[form.key("status")], self.labels[form.key("bootstrapped")] = "complete", "true"
            self.annotations.setdefault(form.key("bootstrappedAt"), timestamp(self._now))
        else:
            self.labels[form.key("status")] = next((s for s in _WORST_FIRST if s in statuses), "unknown")

    def cordon(self, keys: NodeKeys) -> None:
        """A cordon that no rollout holds is a person's. It gets no annotation, so it is never lifted."""
        if not self.unschedulable or self._has_cordon_holder():
            self.annotations[keys.cordon], self.unschedulable = "true", True
        if not self.annotations.get(HELD_BY):
            self.annotations[HELD_BY] = HOLDER
        if OutOfService.read(self.annotations, keys.out):
            return
        missing = [key for key in _KEEP_AWAY if key not in self._home_of(key)]
        for key in missing:
            self._home_of(key)[key] = "true"
        added, begun = {*missing, *self._added_by_rollouts()}, has_begun(annotations_of(self.node), keys)
        since = self._now.replace(microsecond=0)
        self.store(keys.out, OutOfService(since=since, added=tuple(sorted(added)), has_begun=begun))

    def begin(self, keys: NodeKeys) -> None:
        """Note that no gate stops the node from here on."""
        if (out := OutOfService.read(self.annotations, keys.out)) and not out.has_begun:
            self.store(keys.out, out.model_copy(update={"has_begun": True}))

    def uncordon(self, keys: NodeKeys) -> None:
        added = self._added_by_rollouts()
        self.annotate(keys.out, None)
        for key in added - self._added_by_rollouts():
            self._home_of(key).pop(key, None)
        is_out = any(key.startswith(OUT_PREFIX) for key in self.annotations)
        if self.annotations.get(HELD_BY) == HOLDER and not is_out:
            del self.annotations[HELD_BY]
        self._lift_cordon(keys)

    def _lift_cordon(self, keys: NodeKeys) -> None:
        if self.annotations.pop(keys.cordon, None) is None:
            return
        if keys.form is NODEWRIGHT:
            # A migration copies the annotation to the new prefix, and leaves the old one.
            self.annotations.pop(NodeKeys(SKYHOOK, keys.name).cordon, None)
        self.unschedulable &= self._has_cordon_holder()

    def note_reboot(self, keys: NodeKeys, agent_id: str) -> None:
        """The ids of other generations do not come again, so they are dropped."""
        generation, earlier = agent_id.partition("_")[0], earlier_reboots(self.annotations, keys)
        ids = {agent_id, *(each for each in earlier if each.partition("_")[0] == generation)}
        self.annotate(keys.rebooted, " ".join(sorted(ids)))

    def clear_leftovers(self, keys: NodeKeys) -> None:
        """Remove the records of an update that NVIDIA's operator has finished."""
        if reboot := Reboot.read(self.annotations, keys.reboot):
            self.note_reboot(keys, reboot.agent_id)
        self.uncordon(keys)
        for key in (keys.reboot, keys.interrupt, keys.detaching):
            self.annotate(key, None)

    def end_drain(self, keys: NodeKeys) -> None:
        for key in (keys.drain_start, keys.drain_blocked, keys.blocked, keys.awaits):
            self.annotations.pop(key, None)

    def forget_status(self, keys: NodeKeys) -> None:
        self.end_drain(keys)
        self.annotations.pop(keys.status, None)
        self.labels.pop(keys.status, None)
        self.annotate(keys.admission, None)

    def release(self, keys: NodeKeys, *, has_namesake: bool = False) -> None:
        """Remove an object's traces. Its progress stays, so that a new object of that name repeats no work.

        With `has_namesake`, an object of the other kind needs the annotations that the two have in common.
        """
        shared = {
            key: self.annotations[key] for key in keys.shared if has_namesake and key in self.annotations
        }
        (self._lift_cordon if has_namesake else self.uncordon)(keys)
        self.forget_status(keys)
        for key in (keys.interrupt, keys.soak, keys.rebooted, keys.detaching):
            self.annotate(key, None)
        for key in () if read_state(self.node, keys) else (keys.state, keys.version, keys.reboot):
            self.annotate(key, None)
        self.annotations |= shared
        for name in (keys.not_ready, keys.erroring):
            if find_condition(conditions_of(self.node), name):
                self._conditions[name] = {"type": name, "$patch": "delete"}

    def patches(self) -> list[tuple[str | None, Json]]:
        """The strategic merge patches that store the changes, each with its subresource.

        The status subresource takes metadata too, so only a change to both spec and conditions needs two.
        """
        old = {"annotations": annotations_of(self.node), "labels": labels_of(self.node)}
        metadata = merge_patch(old, {"annotations": self.annotations, "labels": self.labels})
        first: Json = {"metadata": metadata} if metadata else {}
        spec: Json = {}
        if self.unschedulable != is_cordoned(self.node):
            spec["unschedulable"] = self.unschedulable or None
        if self.taints != taints_of(self.node):
            spec["taints"] = self.taints or None
        status = {"status": {"conditions": list(self._conditions.values())}} if self._conditions else {}
        if spec:
            return [(None, first | {"spec": spec}), *([("status", status)] if status else [])]
        return [("status" if status else None, first | status)] if first or status else []

    def _home_of(self, key: str) -> dict[str, str]:
        return self.labels if key == _NO_TRAFFIC else self.annotations

    def _added_by_rollouts(self) -> set[str]:
        records = (
            OutOfService.read(self.annotations, k) for k in self.annotations if k.startswith(OUT_PREFIX)
        )
        return {key for record in records if record for key in record.added if key in _KEEP_AWAY}

    def _has_cordon_holder(self) -> bool:
        return any(key.startswith(_CORDON_HOLDERS) for key in self.annotations)

    def _set_condition(self, name: str, status: bool, reason: str, message: str) -> None:
        wanted = {"type": name, "status": str(status), "reason": reason, "message": message}
        if not wanted.items() <= (find_condition(conditions_of(self.node), name) or {}).items():
            now = timestamp(self._now)
            self._conditions[name] = wanted | {"lastHeartbeatTime": now, "lastTransitionTime": now}


def merge_patch(old: Mapping[str, object], new: Mapping[str, object]) -> Json:
    """The JSON merge patch that turns `old` into `new`."""
    patch: Json = dict.fromkeys(old.keys() - new.keys())
    for key, value in new.items():
        if (before := old.get(key)) != value:
            are_maps = isinstance(before, Mapping) and isinstance(value, Mapping)
            patch[key] = merge_patch(before, value) if are_maps else value  # type: ignore[arg-type]
    return patch
