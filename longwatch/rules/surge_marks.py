"""How a surge is recorded on the object that it raised, and the writes that begin and end one.

The record goes into the same write as the raise, so no crash can part them. Upstream's annotations are not
enough for it: `kubectl rollout undo` replaces a Deployment's annotations with those that an old ReplicaSet
copied, which both loses a live marker and brings back a dead one. So the record is a label, one for each
EvictionAutoScaler that holds the surge, and the annotations follow it.
"""

import hashlib
import re
from dataclasses import dataclass, replace

from longwatch.kube import DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER, Json, Kind, annotations_of, labels_of

SCALED_OBJECT = Kind("keda.sh/v1alpha1", "ScaledObject", "scaledobjects")
MARKER = "evictionSurgeReplicas"
ORIGINAL = "eviction-autoscaler.azure.com/original-min-replicas"
HELD_BY = "surge.longwatch/held-by"
HOLDER = "holder.surge.longwatch/"
PAUSED = "autoscaling.keda.sh/paused"
PAUSED_REPLICAS = "autoscaling.keda.sh/paused-replicas"

# Kind -> the field that a surge raises, and its value when unset.
_FLOORS = {
    DEPLOYMENT.name: ("replicas", 1),
    HORIZONTAL_POD_AUTOSCALER.name: ("minReplicas", 1),
    SCALED_OBJECT.name: ("minReplicaCount", 0),
}
_KEDA_MAXIMUM = 100


@dataclass(frozen=True)
class Surge:
    """The floor went from `original` to `count` while `start` replicas ran. Azure's have no `holders`."""

    original: int
    start: int
    count: int
    holders: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Change:
    """One write in the key's namespace, on the condition that the object is still the one that was read."""

    kind: str
    name: str
    body: Json
    verb: str = "patch"
    subresource: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    # "begin" is part of a raise, and "end" rests on grounds that must be read again.
    part: str = ""
    event_reason: str = ""
    event_note: str = ""


@dataclass(frozen=True)
class Workload:
    """A Deployment, if it exists, and the ScaledObjects and then the HPAs that aim at its name."""

    deployment: Json | None
    scalers: tuple[Json, ...] = ()
    # From the EvictionAutoScaler's status, for a surge of Azure's that recorded no original.
    baseline: int = 0

    @property
    def objects(self) -> list[Json]:
        return [*self.scalers, *([self.deployment] if self.deployment else [])]

    @property
    def lever(self) -> Json:
        """The object that bears a surge's marks, or else the one that a new surge would raise."""
        return next(filter(_is_marked, self.objects), self.objects[0])

    @property
    def marked(self) -> bool:
        return any(map(_is_marked, self.objects))

    @property
    def surge(self) -> Surge | None:
        """The surge in force. Marks without one are left over: someone has set another count since."""
        return _surge_on(self.lever, self.baseline) if self.marked else None

    def held_by(self, name: str) -> bool:
        return any(holder(name) in _holders(obj) for obj in self.objects)


def change_to(obj: Json, body: Json) -> Change:
    metadata = obj["metadata"]
    return Change(
        obj["kind"], metadata["name"], body, uid=metadata["uid"], resource_version=metadata["resourceVersion"]
    )


def holder(name: str) -> str:
    """What stands for an EvictionAutoScaler in a label's key, which takes 63 characters."""
    if re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", name):
        return name
    return f"sha_{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def named_holders(obj: Json) -> list[str]:
    """The holders whose names fit in a label. The others' workflows are open, so sweeps find them."""
    return [name for name in _holders(obj) if holder(name) == name]


def floor(obj: Json) -> int:
    field, unset = _FLOORS[obj["kind"]]
    value: int | None = obj["spec"].get(field)
    return unset if value is None else value


def maximum(obj: Json) -> int | None:
    value: int | None = obj["spec"].get("maxReplicas")
    return obj["spec"].get("maxReplicaCount", _KEDA_MAXIMUM) if obj["kind"] == SCALED_OBJECT.name else value


def is_paused(scaler: Json) -> bool:
    return _says(scaler, PAUSED) or _keda_annotation(scaler, PAUSED_REPLICAS) is not None


def made_by_keda(scaler: Json) -> bool:
    """Such an HPA only speaks for its ScaledObject, whose labels and annotations it copies."""
    return scaler.get("kind") != SCALED_OBJECT.name and (
        "scaledobject.keda.sh/name" in labels_of(scaler)
        or any(owner["kind"] == SCALED_OBJECT.name for owner in scaler["metadata"].get("ownerReferences", ()))
    )


def aimed_at(scaler: Json) -> str | None:
    """The name of the Deployment that an HPA or a ScaledObject scales."""
    target = scaler.get("spec", {}).get("scaleTargetRef") or {}
    return target.get("name") if (target.get("kind") or "Deployment").lower() == "deployment" else None


def hold(workload: Workload, surge: Surge, insist: bool = False) -> list[Change]:
    """Make `surge` the one in force. The floor goes first, or an autoscaler would undo the replicas.

    Under an autoscaler, the replicas are raised once for each count, and again only if we `insist`.
    """
    lever, deployment = workload.lever, workload.deployment
    changes = _record(lever, surge, surge.count, "begin")
    if deployment and deployment is not lever:
        # The labels here let the replicas be taken back even if the autoscaler is deleted meanwhile.
        replicas = floor(deployment)
        raised = any(text.endswith(f"-{surge.count}") for text in _holders(deployment).values())
        if replicas and (insist or not raised):
            replicas = max(replicas, surge.count)
        changes += _record(deployment, replace(surge, original=surge.start), replicas, "begin", follows=True)
    return changes


def release(workload: Workload, name: str) -> list[Change]:
    """Let go of the surge, and undo it unless another holds it. Left-over marks go, and their count stays."""
    surge, lever = workload.surge, workload.lever if workload.objects else None
    others = surge.holders - {holder(name)} if surge else frozenset()
    if others and not workload.held_by(name):
        return []
    if not others and (changes := _undo_for_autoscaler(workload)):
        return changes
    changes = []
    # The lever goes last: while it is marked, the Deployment's labels do not pass for a surge of its own.
    for obj in reversed(workload.objects):
        follows = obj is workload.deployment and obj is not lever
        own = None if follows else _surge_on(obj, workload.baseline)
        if not surge or not others:
            changes += _record(obj, None, own.original if own else floor(obj), "end")
        elif follows or obj is lever:
            kept = replace(surge, holders=others, original=surge.start if follows else surge.original)
            changes += _record(obj, kept, floor(obj), "end", follows=follows)
    return changes


def _undo_for_autoscaler(workload: Workload) -> list[Change]:
    """Under an autoscaler that will not lower the replicas, the writes that take back ours too."""
    deployment, surge = workload.deployment, workload.surge
    if not deployment or (lever := workload.lever) is deployment:
        return []
    raised = _surge_on(deployment, 0)
    if not raised or not _keeps(lever, raised.count):
        return []
    # The floor goes first, or the autoscaler would raise the replicas again. After a crash between the two,
    # the Deployment's labels pass for a surge of its own, which ends the same way.
    lowest = surge.original if surge else floor(lever)
    replicas = min(max(raised.start, lowest), raised.count)
    return _record(lever, None, lowest, "end") + _record(deployment, None, replicas, "end")


def _keeps(scaler: Json, replicas: int) -> bool:
    """Whether the autoscaler would leave these replicas running for good, though nobody asked for them."""
    if _keda_annotation(scaler, PAUSED_REPLICAS) == str(replicas):
        return False
    spec = scaler["spec"]
    config = (spec.get("advanced") or {}).get("horizontalPodAutoscalerConfig") or spec
    policy = ((config.get("behavior") or {}).get("scaleDown") or {}).get("selectPolicy")
    return policy == "Disabled" or is_paused(scaler) or _says(scaler, f"{PAUSED}-scale-in")


def _keda_annotation(scaler: Json, name: str) -> str | None:
    return annotations_of(scaler).get(name) if scaler["kind"] == SCALED_OBJECT.name else None


def _says(scaler: Json, name: str) -> bool:
    value = _keda_annotation(scaler, name)
    return value is not None and value.lower() not in ("false", "f", "0")


def _holders(obj: Json) -> dict[str, str]:
    labels = labels_of(obj)
    return {key.removeprefix(HOLDER): value for key, value in labels.items() if key.startswith(HOLDER)}


def _is_marked(obj: Json) -> bool:
    return bool(_holders(obj) or {MARKER, ORIGINAL, HELD_BY} & set(annotations_of(obj)))


def _surge_on(obj: Json, baseline: int) -> Surge | None:
    annotations = annotations_of(obj)
    lowest = 1 if obj["kind"] == DEPLOYMENT.name else 0
    if holders := _holders(obj):
        numbers = [_number(part) for part in max(holders.values()).split("-")]
        if len(numbers) != 3:
            return None
        surge = Surge(numbers[0], numbers[1], numbers[2], frozenset(holders))
    elif HELD_BY in annotations:
        return None  # Ours, but without the label: a rollback brought it back.
    else:
        original = _number(annotations.get(ORIGINAL, ""))
        original = original if original >= lowest else baseline or -1
        surge = Surge(original, original, _number(annotations.get(MARKER, "")))
    return surge if lowest <= surge.original <= surge.start <= surge.count == floor(obj) else None


def _number(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else -1


def _record(obj: Json, surge: Surge | None, count: int, part: str, *, follows: bool = False) -> list[Change]:
    """The write, if one is needed, that leaves `obj` at `count` with the marks of `surge` and no others."""
    labels: Json = {HOLDER + name: None for name in _holders(obj)}
    annotations: Json = dict.fromkeys((MARKER, ORIGINAL, HELD_BY))
    if surge:
        labels |= {HOLDER + name: f"{surge.original}-{surge.start}-{surge.count}" for name in surge.holders}
    if surge and not follows:
        held_by = ",".join(sorted(surge.holders))
        annotations = {MARKER: str(surge.count), ORIGINAL: str(surge.original), HELD_BY: held_by}
    metadata = {}
    for field, wanted in (("labels", labels), ("annotations", annotations)):
        present = obj["metadata"].get(field) or {}
        if different := {key: value for key, value in sorted(wanted.items()) if present.get(key) != value}:
            metadata[field] = different
    change = replace(change_to(obj, {"metadata": metadata}), part=part)
    if count == floor(obj):
        return [change] if metadata else []
    field = _FLOORS[obj["kind"]][0]
    reason, verb = ("Surged", "Raised") if count > floor(obj) else ("ScaledBack", "Lowered")
    return [
        replace(
            change,
            body={"metadata": metadata, "spec": {field: count}},
            event_reason=reason,
            event_note=f"{verb} {field} from {floor(obj)} to {count}",
        )
    ]
