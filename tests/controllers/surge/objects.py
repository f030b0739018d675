"""Manifests for the surge controller's tests, and what to read off them."""

from longwatch.controllers.surge.rules.marks import HELD_BY, HOLDER, MARKER, ORIGINAL
from longwatch.controllers.surge.rules.ownership import OWNERS


def deployment(name="web", replicas=1, max_surge="25%", labels=None, *, max_unavailable=None, **metadata):
    labels = labels or {"app": name}
    strategy = {"type": "Recreate"} if max_surge == "Recreate" else {"rollingUpdate": {"maxSurge": max_surge}}
    if max_unavailable is not None:
        strategy["rollingUpdate"]["maxUnavailable"] = max_unavailable
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "example"}]}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "strategy": strategy, "template": pod}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def hpa(floor=1, maximum=10, target="web", **metadata):
    aim = {"apiVersion": "apps/v1", "kind": "Deployment", "name": target}
    return {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": "web", **metadata},
        "spec": {"scaleTargetRef": aim, "minReplicas": floor, "maxReplicas": maximum},
    }


def scaled_object(floor=1, maximum=10, target="web", **metadata):
    return {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": "ScaledObject",
        "metadata": {"name": "web", **metadata},
        "spec": {"scaleTargetRef": {"name": target}, "minReplicaCount": floor, "maxReplicaCount": maximum},
    }


def azures_marks(original, count):
    return {MARKER: str(count)} | ({} if original is None else {ORIGINAL: str(original)})


def marks(obj):
    """Every label and annotation that a surge leaves on `obj`."""
    both = obj["metadata"].get("labels", {}) | obj["metadata"].get("annotations", {})
    names = (MARKER, ORIGINAL, HELD_BY, OWNERS)
    return {key: both[key] for key in both if key in names or key.startswith(HOLDER)}


def count_owners(obj, field="replicas"):
    """The field managers that own the count, each with its operation and subresource."""
    entries = obj["metadata"].get("managedFields", [])
    owners = (each for each in entries if f"f:{field}" in each["fieldsV1"].get("f:spec", {}))
    return sorted((each["manager"], each["operation"], each.get("subresource", "")) for each in owners)


def condition(autoscaler):
    """Such as "Degraded/NoPdb". There is never more than one."""
    conditions = (autoscaler or {}).get("status", {}).get("conditions", [])
    return " ".join(f"{each['type']}/{each['reason']}" for each in conditions)
