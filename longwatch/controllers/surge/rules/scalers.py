"""Reads the objects whose count a surge raises: Deployments, HPAs and KEDA's ScaledObjects."""

from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    Json,
    Kind,
    annotations_of,
    find_condition,
    labels_of,
)

SCALED_OBJECT = Kind("keda.sh/v1alpha1", "ScaledObject", "scaledobjects")
PAUSED = "autoscaling.keda.sh/paused"
PAUSED_REPLICAS = f"{PAUSED}-replicas"
PAUSED_SCALE_IN = f"{PAUSED}-scale-in"
PAUSED_SCALE_OUT = f"{PAUSED}-scale-out"

# For each kind, the field that a surge raises and the value that it has when unset.
_FLOORS = {
    DEPLOYMENT.name: ("replicas", 1),
    HORIZONTAL_POD_AUTOSCALER.name: ("minReplicas", 1),
    SCALED_OBJECT.name: ("minReplicaCount", 0),
}
_KEDA_MAXIMUM = 100


def floor_field(obj: Json) -> str:
    return _FLOORS[obj["kind"]][0]


def floor(obj: Json) -> int:
    """A Deployment's replicas, or an autoscaler's minimum."""
    field, unset = _FLOORS[obj["kind"]]
    value: int | None = obj["spec"].get(field)
    return unset if value is None else value


def maximum(obj: Json) -> int | None:
    value: int | None = obj["spec"].get("maxReplicas")
    return obj["spec"].get("maxReplicaCount", _KEDA_MAXIMUM) if obj["kind"] == SCALED_OBJECT.name else value


def made_by_keda(scaler: Json) -> bool:
    """Whether this is the HPA that KEDA keeps for a ScaledObject, whose labels and annotations it copies."""
    return scaler.get("kind") != SCALED_OBJECT.name and (
        "scaledobject.keda.sh/name" in labels_of(scaler)
        or any(owner["kind"] == SCALED_OBJECT.name for owner in scaler["metadata"].get("ownerReferences", ()))
    )


def aimed_at(scaler: Json) -> str | None:
    """The name of the Deployment that an HPA or a ScaledObject scales."""
    target = scaler.get("spec", {}).get("scaleTargetRef") or {}
    return target.get("name") if (target.get("kind") or "Deployment").lower() == "deployment" else None


def why_it_may_not_grow(scaler: Json) -> str | None:
    """How the autoscaler's owner has forbidden more replicas, if they have."""
    if _is_paused(scaler):
        return "is paused"
    if _is_set(scaler, PAUSED_SCALE_OUT):
        return f"is annotated {PAUSED_SCALE_OUT}"
    return "has scaling up disabled" if _is_disabled(scaler, "scaleUp") else None


def would_keep(scaler: Json, replicas: int) -> bool:
    """Whether the autoscaler would leave these replicas running for good, though nobody asked for them."""
    if _keda_annotation(scaler, PAUSED_REPLICAS) == str(replicas):
        return False
    forbidden = _is_disabled(scaler, "scaleDown") or _is_paused(scaler) or _is_set(scaler, PAUSED_SCALE_IN)
    return forbidden or lacks_metrics(scaler)


def lacks_metrics(scaler: Json) -> bool:
    """Without metrics, an HPA enforces its minimum and its maximum, and otherwise never scales."""
    active = find_condition((scaler.get("status") or {}).get("conditions"), "ScalingActive")
    return bool(active and active.get("status") == "False")


def _is_paused(scaler: Json) -> bool:
    return _is_set(scaler, PAUSED) or _keda_annotation(scaler, PAUSED_REPLICAS) is not None


def _is_disabled(scaler: Json, direction: str) -> bool:
    spec = scaler["spec"]
    config = (spec.get("advanced") or {}).get("horizontalPodAutoscalerConfig") or spec
    return ((config.get("behavior") or {}).get(direction) or {}).get("selectPolicy") == "Disabled"


def _keda_annotation(scaler: Json, name: str) -> str | None:
    return annotations_of(scaler).get(name) if scaler["kind"] == SCALED_OBJECT.name else None


def _is_set(scaler: Json, name: str) -> bool:
    """KEDA takes any value that is not a false boolean for true."""
    value = _keda_annotation(scaler, name)
    return value is not None and value not in ("0", "f", "F", "false", "False", "FALSE")
