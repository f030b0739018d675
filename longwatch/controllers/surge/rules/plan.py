"""What a pass's read step hands to its write step, and what the workflow keeps between passes."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from longwatch.kube import Json


class Obstacle(Exception):
    """Why a surge cannot help. It becomes the reason and the message of the Degraded condition."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason, self.message = reason, message


@dataclass(frozen=True)
class Change:
    """One write in the key's namespace, on the condition that the object is still the one that was read."""

    kind: str
    name: str
    body: Json
    # "patch", "create", "delete", or "hand back", which returns a count's ownership; see ownership.py.
    verb: str = "patch"
    subresource: str | None = None
    uid: str | None = None
    resource_version: str | None = None
    # "begin" if it raises or holds a count. "end" if it lowers or deletes, so its step reads again first.
    part: str = ""
    event_reason: str = ""
    event_note: str = ""
    # What the metrics count once this write has been made.
    counted_as: str = ""
    # The write is skipped if an earlier write to the budget was refused.
    needs_budget_write: bool = False


@dataclass(frozen=True)
class Notice:
    """A fault that is reported on a budget or a Deployment, and not in the EvictionAutoScaler's status."""

    about: Json
    reason: str
    message: str


@dataclass(frozen=True)
class Clocks:
    """What the workflow remembers, with times in Unix seconds. Losing it only restarts a wait."""

    # Since when no pod has been displaced, which is where the cooldown starts.
    quiet_since: float | None = None
    # When someone else last changed the count during a surge.
    rescaled_at: float | None = None
    # Since when the drain has been waiting for pods to become ready.
    unready_since: float | None = None
    # Within a cooldown of `rescaled_at`, a new surge began, and then its count was changed too.
    raised_again: bool = False
    contested: bool = False
    surged_at: float | None = None
    # How many of the displaced pods the metrics have already counted as blocked.
    blocked_pods: int = 0


@dataclass(frozen=True)
class SurgePlan:
    message: str = ""
    changes: list[Change] = field(default_factory=list)
    clocks: Clocks = Clocks()
    # Seconds until the next pass, if one is needed without an event.
    again: float | None = None
    gone: bool = False
    # Whether a surge was under way before these changes, and is still held after them.
    surged: bool = False
    # The reason for a fault, which `message` explains.
    fault: str = ""
    notices: list[Notice] = field(default_factory=list)
    blocked_pods: int = 0


# The names under which people see each field of Clocks, in `longwatch describe` and the `status` query.
_TIMES = {
    "surged_at": "surge began at",
    "unready_since": "waiting for ready pods since",
    "quiet_since": "no pod displaced since",
    "rescaled_at": "count changed by someone else at",
}
_OTHERS = {
    "raised_again": "surged again after that change",
    "contested": "next surge waits for a cooldown",
    "blocked_pods": "pods whose eviction was blocked",
}


def details_of(clocks: Clocks) -> Json:
    """The clocks as people read them: only those that are set, with plain names and UTC times."""
    times = {
        label: datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        for name, label in _TIMES.items()
        if (seconds := getattr(clocks, name))
    }
    return times | {label: getattr(clocks, name) for name, label in _OTHERS.items() if getattr(clocks, name)}


def clocks_of(details: Json) -> Clocks:
    """The reverse of `details_of`. It also reads what 0.1.0 stored, which was Clocks' own fields."""
    values: dict[str, Any] = {name: details[name] for name in _TIMES | _OTHERS if name in details}
    values |= {name: details[label] for name, label in _OTHERS.items() if label in details}
    for name, label in _TIMES.items():
        if label in details:
            values[name] = datetime.fromisoformat(details[label]).timestamp()
    return Clocks(**values)


def change_to(obj: Json, body: Json) -> Change:
    metadata = obj["metadata"]
    return Change(
        obj["kind"], metadata["name"], body, uid=metadata["uid"], resource_version=metadata["resourceVersion"]
    )


def notice_on(obj: Json, reason: str, message: str) -> Notice:
    """Keeps only what identifies the object, because a plan is stored in the workflow's history."""
    metadata = {name: obj["metadata"][name] for name in ("name", "namespace", "uid")}
    about = {"apiVersion": obj["apiVersion"], "kind": obj["kind"], "metadata": metadata}
    return Notice(about, reason, message)


def describe(obj: Json) -> str:
    """Such as "Deployment web"."""
    return f"{obj['kind']} {obj['metadata']['name']}"
