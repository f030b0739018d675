"""How a surge is recorded on the object that it raised, and the writes that begin and end one.

The record, called the marks, is in the same write as the new count, so a crash cannot separate the two.
Azure's annotations are not enough for it. `kubectl rollout undo` replaces a Deployment's annotations with
those that an old ReplicaSet copied, which can remove a current marker or bring back an old one. So the record
is a label, one for each EvictionAutoScaler that holds the surge, and the annotations only repeat it.
"""

import hashlib
import re
from dataclasses import dataclass, replace

from longwatch.controllers.surge.rules import ownership
from longwatch.controllers.surge.rules.plan import Change, change_to
from longwatch.controllers.surge.rules.scalers import floor, floor_field, lacks_metrics, would_keep
from longwatch.kube import DEPLOYMENT, Json, annotations_of, labels_of

MARKER = "evictionSurgeReplicas"
ORIGINAL = "eviction-autoscaler.azure.com/original-min-replicas"
HELD_BY = "surge.longwatch/held-by"
HOLDER = "holder.surge.longwatch/"
HAND_BACK = "hand back"
SURGE_BEGAN, SURGE_ENDED = "began", "ended"


@dataclass(frozen=True)
class Surge:
    """A surge under way.

    Attributes:
        original: The replicas, or the autoscaler's minimum, before the surge. It is restored at the end.
        start: How many replicas ran when it began, which under an autoscaler may be more than `original`.
        count: What the replicas, or the minimum, were raised to.
        holders: The EvictionAutoScalers that need it. Empty for a surge of Azure's controller.
    """

    original: int
    start: int
    count: int
    holders: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Workload:
    """A Deployment, if it exists, with the ScaledObjects and then the HPAs that scale it."""

    deployment: Json | None
    scalers: tuple[Json, ...] = ()
    # From the EvictionAutoScaler's status, for a surge of Azure's that recorded no original.
    baseline: int = 0
    # The HPAs that KEDA keeps for the ScaledObjects. They are read and never written.
    keda_hpas: tuple[Json, ...] = ()

    @property
    def objects(self) -> list[Json]:
        return [*self.scalers, *([self.deployment] if self.deployment else [])]

    @property
    def primary(self) -> Json:
        """The object that has a surge's marks, or else the one that a new surge would raise."""
        return next(filter(is_marked, self.objects), self.objects[0])

    @property
    def marked(self) -> bool:
        return any(map(is_marked, self.objects))

    @property
    def surge(self) -> Surge | None:
        """The surge under way. If there are marks and no surge, someone has set another count since."""
        return _surge_on(self.primary, self.baseline) if self.marked else None

    def held_by(self, name: str) -> bool:
        return any(holder(name) in _holders(obj) for obj in self.objects)


def holder(name: str) -> str:
    """The EvictionAutoScaler's name as it appears in a label's key, which allows only 63 characters."""
    if re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", name):
        return name
    return f"sha_{hashlib.sha256(name.encode()).hexdigest()[:32]}"


def named_holders(obj: Json) -> list[str]:
    """The holders whose names fit in a label. The others' workflows are open, so sweeps find them."""
    return [name for name in _holders(obj) if holder(name) == name]


def has_our_traces(workload: Workload) -> bool:
    """Whether it has marks or a borrowed count that do not belong to a surge of Azure's controller."""
    if workload.surge and not workload.surge.holders:
        return False
    return any(
        _holders(obj) or HELD_BY in annotations_of(obj) or ownership.is_borrowed(obj)
        for obj in workload.objects
    )


def hold(workload: Workload, surge: Surge, insist: bool = False) -> list[Change]:
    """The writes that begin or update `surge`. The floor is first, or its autoscaler would undo the rest.

    Under an autoscaler, the replicas are raised once for each count. With `insist` they are raised again,
    for when someone has lowered them since.
    """
    primary, deployment = workload.primary, workload.deployment
    changes = _record(primary, surge, surge.count, "begin")
    if deployment and deployment is not primary:
        # The labels here let the replicas be taken back even if the autoscaler is deleted meanwhile.
        replicas = floor(deployment)
        raised = any(text.endswith(f"-{surge.count}") for text in _holders(deployment).values())
        if replicas and (insist or not raised):
            replicas = max(replicas, surge.count)
        changes += _record(deployment, replace(surge, original=surge.start), replicas, "begin", follows=True)
    if not workload.marked:
        changes[0] = replace(changes[0], counted_as=SURGE_BEGAN)
    return changes


def release(workload: Workload, name: str | None, *, urgent: bool = False) -> list[Change]:
    """The writes that let go of the surge, and undo it unless another key holds it too.

    If someone has set another count since, the marks are removed and that count stays. If it is `urgent`,
    the replicas are not left for an autoscaler to lower in its own time. With no `name`, every key lets go.
    """
    surge, primary = workload.surge, workload.primary if workload.objects else None
    others = surge.holders - {holder(name)} if surge and name else frozenset()
    if name and others and not workload.held_by(name):
        return []
    changes = [] if others else _undo_for_autoscaler(workload, urgent)
    # The primary comes last. While it is marked, the Deployment's labels are not read as a separate surge.
    for obj in () if changes else reversed(workload.objects):
        follows = obj is workload.deployment and obj is not primary
        own = None if follows else _surge_on(obj, workload.baseline)
        if not surge or not others:
            changes += _record(obj, None, own.original if own else floor(obj), "end")
        elif follows or obj is primary:
            kept = replace(surge, holders=others, original=surge.start if follows else surge.original)
            changes += _record(obj, kept, floor(obj), "end", follows=follows)
    if others:
        return changes
    if surge or any(map(_holders, workload.objects)):
        changes[-1] = replace(changes[-1], counted_as=SURGE_ENDED)
    return changes + [change for obj in reversed(workload.objects) for change in _hand_back(obj, changes)]


def _hand_back(obj: Json, earlier: list[Change]) -> list[Change]:
    """The write that returns the count to its owners. Its step fills in managedFields from a fresh read."""
    own = [change.body for change in earlier if change.uid == obj["metadata"]["uid"]]
    notes = ownership.OWNERS in annotations_of(obj) or any(
        ownership.OWNERS in body["metadata"].get("annotations", ()) for body in own
    )
    if not notes and not ownership.is_borrowed(obj):
        return []
    metadata = {"annotations": {ownership.OWNERS: None}} if notes else {}
    return [replace(change_to(obj, {"metadata": metadata}), verb=HAND_BACK)]


def _undo_for_autoscaler(workload: Workload, urgent: bool) -> list[Change]:
    """Under an autoscaler that will not lower the replicas in time, the writes that lower them as well."""
    deployment, surge = workload.deployment, workload.surge
    if not deployment or (primary := workload.primary) is deployment:
        return []
    if not (raised := _surge_on(deployment, 0)):
        return []
    if not (urgent or would_keep(primary, raised.count) or any(map(lacks_metrics, workload.keda_hpas))):
        return []
    # The floor comes first, or the autoscaler would raise the replicas again. After a crash between the two,
    # the Deployment's labels are read as a surge of its own, which ends the same way.
    lowest = surge.original if surge else floor(primary)
    replicas = min(max(raised.start, lowest), raised.count)
    return _record(primary, None, lowest, "end") + _record(deployment, None, replicas, "end")


def _holders(obj: Json) -> dict[str, str]:
    labels = labels_of(obj)
    return {key.removeprefix(HOLDER): value for key, value in labels.items() if key.startswith(HOLDER)}


def is_marked(obj: Json) -> bool:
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
        return None  # Our annotations without the label are old ones that a rollback brought back.
    else:
        original = _number(annotations.get(ORIGINAL, ""))
        original = original if original >= lowest else baseline or -1
        surge = Surge(original, original, _number(annotations.get(MARKER, "")))
    return surge if lowest <= surge.original <= surge.start <= surge.count == floor(obj) else None


def _number(text: str) -> int:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else -1


def _record(obj: Json, surge: Surge | None, count: int, part: str, *, follows: bool = False) -> list[Change]:
    """The write, if one is needed, that leaves `obj` at `count` with the marks of `surge` and no others.

    `follows` is for a Deployment under an autoscaler. It gets the labels, and the autoscaler the annotations.
    """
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
    if owners := ownership.note_owners(obj, MARKER):
        metadata["annotations"] = metadata.get("annotations", {}) | owners
    field = floor_field(obj)
    reason, verb = ("Surged", "Raised") if count > floor(obj) else ("ScaledBack", "Lowered")
    return [
        replace(
            change,
            body={"metadata": metadata, "spec": {field: count}},
            event_reason=reason,
            event_note=f"{verb} {field} from {floor(obj)} to {count}",
        )
    ]
