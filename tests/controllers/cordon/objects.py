"""Objects for the cordon and surge controllers' tests."""

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.kube import NODE, POD, POD_DISRUPTION_BUDGET, find_condition


async def set_cordon(kube, node, cordoned=True):
    await kube.patch(NODE, node, None, {"spec": {"unschedulable": cordoned}})


async def set_taint(kube, node, key, *, keep=()):
    """Replace the node's taints with NoSchedule ones: those in `keep`, and `key` unless it is None."""
    taints = [{"key": each, "effect": "NoSchedule"} for each in (*keep, key) if each]
    await kube.patch(NODE, node, None, {"spec": {"taints": taints}})


async def create_pod(kube, namespace, name, node, labels=None, **metadata):
    metadata |= {"name": name, "namespace": namespace, "labels": labels or {"app": "web"}}
    spec = {"nodeName": node, "containers": [{"name": "main", "image": "example"}]}
    return await kube.create(POD, {"metadata": metadata, "spec": spec})


async def create_budget(kube, namespace, name="web", **spec):
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": name}}} | spec
    return await kube.create(
        POD_DISRUPTION_BUDGET, {"metadata": {"name": name, "namespace": namespace}, "spec": spec}
    )


async def create_autoscaler(kube, namespace, name="web", **spec):
    spec = {"targetKind": "deployment", "targetName": name} | spec
    return await kube.create(
        EVICTION_AUTOSCALER, {"metadata": {"name": name, "namespace": namespace}, "spec": spec}
    )


async def disruption_target(kube, namespace, name):
    pod = await kube.get(POD, name, namespace)
    return find_condition(pod["status"].get("conditions"), "DisruptionTarget")


async def last_eviction(kube, namespace, name="web"):
    return (await kube.get(EVICTION_AUTOSCALER, name, namespace))["spec"].get("lastEviction")
