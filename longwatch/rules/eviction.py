"""The eviction-autoscaler API, which the cordon and surge controllers share."""

from datetime import timedelta

from pydantic import Field

from longwatch import Settings
from longwatch.kube import Json, Kind, annotations_of, is_terminating

EVICTION_AUTOSCALER = Kind("eviction-autoscaler.azure.com/v1", "EvictionAutoScaler", "evictionautoscalers")
ENABLE = "eviction-autoscaler.azure.com/enable"

# What Go's strconv.ParseBool accepts, which is what Azure's controller uses.
_SPELLINGS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)


class CooldownSettings(Settings):
    cooldown: timedelta = Field(
        default=timedelta(minutes=1),
        ge=timedelta(seconds=1),
        description="How often to look at a cordoned node, and how long a surge outlasts its last eviction.",
    )


def opted_in(namespace: Json) -> bool | None:
    """What the namespace's annotation says, or None without one. Raises ValueError if it says neither."""
    value = annotations_of(namespace).get(ENABLE)
    if value is not None and value not in _SPELLINGS:
        raise ValueError(f'the annotation {ENABLE} must be "true" or "false", not {value[:40]!r}')
    return None if value is None else _SPELLINGS[value]


def is_live(pod: Json) -> bool:
    """Finished and terminating pods need no eviction."""
    finished = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
    return not finished and not is_terminating(pod)


def is_drained(pod: Json) -> bool:
    """A drain leaves DaemonSets' pods and mirror pods where they are."""
    mirror = "kubernetes.io/config.mirror" in annotations_of(pod)
    daemon = any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences") or ())
    return is_live(pod) and not mirror and not daemon
