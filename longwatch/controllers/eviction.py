"""What the controllers that deal with drains share: the EvictionAutoScaler API, cordons and taints."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import cache

from pydantic import Field, field_validator

from longwatch import Cache, Settings
from longwatch.kube import NODE, InvalidSelector, Json, Kind, Selector, annotations_of, is_terminating

EVICTION_AUTOSCALER = Kind("eviction-autoscaler.azure.com/v1", "EvictionAutoScaler", "evictionautoscalers")
ENABLE = "eviction-autoscaler.azure.com/enable"
# The fields of a Node that `is_draining` needs.
DRAIN_FIELDS = ("spec.unschedulable", "spec.taints.key", "spec.taints.effect")

# Karpenter's taint since its version 1, and before it.
_KARPENTER_TAINTS = ("karpenter.sh/disrupted", "karpenter.sh/disruption")
_DRAIN_TAINTS = (*_KARPENTER_TAINTS, "ToBeDeletedByClusterAutoscaler")
# What Go's strconv.ParseBool accepts, which is what Azure's controller uses.
_SPELLINGS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True) | dict.fromkeys(
    ("0", "f", "F", "false", "False", "FALSE"), False
)


class DrainSettings(Settings):
    cooldown: timedelta = Field(
        default=timedelta(minutes=1),
        ge=timedelta(seconds=1),
        description="How often to look at a cordoned node, and how long a surge outlasts its last eviction.",
    )
    cordon_taints: tuple[str, ...] = Field(
        default=(),
        description="Keys of taints that count as a cordon, besides Karpenter's and the cluster "
        "autoscaler's. Separate them with commas.",
    )

    @field_validator("cordon_taints")
    @classmethod
    def _are_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        for key in keys:
            try:
                Selector.parse({"matchLabels": {key: ""}})  # Taints and labels have the same kind of key.
            except InvalidSelector:
                raise ValueError(
                    f"{key!r:.80} is not a taint's key, such as example.com/draining; give no value or effect"
                ) from None
        return keys


def read_switch(obj: Json, annotation: str) -> bool | None:
    """The value of a true-or-false annotation, or None without one. Raises ValueError for other text."""
    value = annotations_of(obj).get(annotation)
    if value is not None and value not in _SPELLINGS:
        raise ValueError(f'the annotation {annotation} must be "true" or "false", not {value[:40]!r}')
    return None if value is None else _SPELLINGS[value]


def is_live(pod: Json) -> bool:
    """Whether the pod has neither finished nor begun to terminate."""
    finished = pod.get("status", {}).get("phase") in ("Succeeded", "Failed")
    return not finished and not is_terminating(pod)


def is_drained(pod: Json) -> bool:
    """Whether a drain evicts this pod. It leaves DaemonSets' pods and mirror pods where they are."""
    mirror = "kubernetes.io/config.mirror" in annotations_of(pod)
    daemon = any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences") or ())
    return is_live(pod) and not mirror and not daemon


def is_cordoned(node: Json) -> bool:
    return bool((node.get("spec") or {}).get("unschedulable"))


def is_tolerated(taint: Json, tolerations: Iterable[Json]) -> bool:
    return any(
        each.get("effect") in (None, "", taint.get("effect"))
        and each.get("key") in (None, "", taint["key"])
        and (each.get("operator") == "Exists" or each.get("value", "") == taint.get("value", ""))
        for each in tolerations
    )


def drain_taints(node: Json, settings: DrainSettings) -> list[Json]:
    """The node's taints that announce a drain. A taint that still lets pods be scheduled does not."""
    keys = (*_DRAIN_TAINTS, *settings.cordon_taints)
    taints = node.get("spec", {}).get("taints") or ()
    return [taint for taint in taints if taint["key"] in keys and taint["effect"] != "PreferNoSchedule"]


def is_draining(node: Json, settings: DrainSettings) -> bool:
    return is_cordoned(node) or bool(drain_taints(node, settings))


def is_displaced(pod: Json, node: Json | None, settings: DrainSettings) -> bool:
    """Whether the pod's node is being drained, by a tool that will evict this pod."""
    if not node or not is_drained(pod):
        return False
    # Only Karpenter spares the pods that tolerate its taint.
    return is_cordoned(node) or any(
        taint["key"] not in _KARPENTER_TAINTS or not is_tolerated(taint, pod["spec"].get("tolerations") or ())
        for taint in drain_taints(node, settings)
    )


def draining_nodes(watched: Cache) -> frozenset[str]:
    """The names of the nodes being drained, from a watch on `DRAIN_FIELDS`."""
    return watched.index(NODE, _draining_index(watched.settings(DrainSettings)))


@cache
def _draining_index(settings: DrainSettings) -> Callable[[list[Json]], frozenset[str]]:
    """Cached, because `Cache.index` keeps a result only for the very same function."""
    return lambda nodes: frozenset(node["metadata"]["name"] for node in nodes if is_draining(node, settings))
