"""The record that an Intent stands for, and which record to send to its planner next."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from pydantic import Field

from longwatch import Settings
from longwatch.controllers.intent.rules.observations import Observed, fingerprint
from longwatch.kube import Kind, Model, Resource

INTENT = Kind("ido.intel.com/v1alpha1", "Intent", "intents")

_REFERENCE = re.compile(r"(?:([a-z0-9][a-z0-9-]{0,62})/)?([a-z0-9][a-z0-9.-]{0,252})")
# A namespace, a slash and a name. The schema sets no limit, and the record must fit in `status`.
_LONGEST_REFERENCE = 63 + 1 + 253


class IntentSettings(Settings):
    planner_task_queue: str = Field(
        "", description="The task queue of the planner's plan_intent activity. Unset, nothing is sent."
    )
    planner_timeout: timedelta = Field(
        timedelta(seconds=30),
        ge=timedelta(seconds=1),
        description="How long a record may wait and be planned before a fresh one replaces it.",
    )
    allow_cross_namespace_targets: bool = Field(
        False, description="Let an Intent name a target in another namespace."
    )
    intent_observe: bool = Field(
        False,
        description="Add the Intent's KPIProfiles and its target's pods to each record, and follow them.",
    )


class TargetRef(Model):
    name: str
    kind: str = "Deployment"


class Objective(Model):
    value: float
    measured_by: str
    tolerance: float = 0.0


class IntentSpec(Model):
    target_ref: TargetRef
    objectives: list[Objective]
    priority: float = 0.01
    active: bool = True


class Intent(Resource):
    spec: IntentSpec


@dataclass(frozen=True)
class Record:
    """The planner's argument, field for field. The defaults are those of a deletion."""

    key: str
    uid: str = ""
    sequence: int = 0
    deleted: bool = True
    priority: float = -1.0
    target_key: str = ""
    target_kind: str = ""
    actively_managed: bool = False
    objectives: dict[str, float] = field(default_factory=dict)
    tolerations: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Reading:
    """What a pass found. An Intent that exists has a uid, and a record unless it is refused."""

    planner: str = ""
    timeout: float = 0
    uid: str = ""
    record: Record | None = None
    observed: Observed | None = None


@dataclass(frozen=True)
class Delivery:
    """The latest attempt. Until it is acknowledged, the planner may or may not hold its record."""

    record: Record
    planner: str = ""
    acknowledged: bool = False
    # While no planner is set, this is the last one that was.
    former_planner: str = ""
    # The fingerprint of the profiles and pods that were sent with the record.
    observed: str = ""


class Refusal(Exception):
    """The planner must not be given this Intent."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def record_of(intent: Intent, *, allow_cross_namespace: bool = False) -> Record:
    """Build the Intent's record, or raise Refusal. If objectives share a `measuredBy`, the last one wins."""
    spec, namespace = intent.spec, intent.metadata.namespace or ""
    if spec.priority < 0:
        raise Refusal("InvalidPriority", "spec.priority is negative, which a planner may take for a deletion")
    if any(len(objective.measured_by) > _LONGEST_REFERENCE for objective in spec.objectives):
        raise Refusal("InvalidObjective", f"a measuredBy has at most {_LONGEST_REFERENCE} characters")
    return Record(
        key=f"{namespace}/{intent.metadata.name}",
        uid=intent.metadata.uid,
        deleted=False,
        priority=spec.priority,
        target_key=_target_key(spec.target_ref.name, namespace, allow_cross_namespace),
        target_kind=spec.target_ref.kind,
        actively_managed=spec.active,
        objectives={objective.measured_by: objective.value for objective in spec.objectives},
        tolerations={objective.measured_by: objective.tolerance for objective in spec.objectives},
    )


def repeated_profiles(intent: Intent) -> list[str]:
    counts = Counter(objective.measured_by for objective in intent.spec.objectives)
    return [profile for profile, count in counts.items() if count > 1]


def next_record(key: str, reading: Reading, last: Delivery | None, *, resend: bool) -> Record | None:
    """The record to send now, with no sequence yet, or None if the planner is up to date."""
    if not last:
        # A deletion is sent even for an unknown key, since a terminated workflow may have delivered it.
        return reading.record if reading.uid else Record(key)
    withdrawal = Record(key, last.record.uid)
    same_planner = last.planner == reading.planner
    replaced = bool(reading.uid) and last.record.uid not in ("", reading.uid)
    if replaced and same_planner and last.planner and not (last.record.deleted and last.acknowledged):
        return withdrawal
    wanted = reading.record or withdrawal
    if same_planner and replace(last.record, sequence=0) == wanted:
        outdated = last.observed != fingerprint(reading.observed) or not last.acknowledged
        return wanted if reading.planner and (resend or outdated) else None
    return wanted


def next_sequence(last: Delivery | None, now: datetime) -> int:
    """Microseconds since the epoch. A plain counter would start again with each new workflow of the key."""
    return max(int(now.timestamp() * 1_000_000), last.record.sequence + 1 if last else 0)


def split_reference(reference: str, own_namespace: str) -> tuple[str, str] | None:
    """The namespace and name in `name` or `namespace/name`, or None if it is neither."""
    match = _REFERENCE.fullmatch(reference)
    return (match[1] or own_namespace, match[2]) if match else None


def _target_key(reference: str, own_namespace: str, allow_cross_namespace: bool) -> str:
    parts = split_reference(reference, own_namespace)
    if not parts:
        raise Refusal(
            "InvalidTarget", f"spec.targetRef.name is {reference[:80]!r}; write name or namespace/name"
        )
    namespace, name = parts
    if namespace != own_namespace and not allow_cross_namespace:
        raise Refusal(
            "CrossNamespaceTarget",
            f"the target is in namespace {namespace}; move the Intent there, "
            "or run Longwatch with --allow-cross-namespace-targets",
        )
    return f"{namespace}/{name}"
