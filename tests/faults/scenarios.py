"""Scripted scenarios, from creation to deletion, for the built-ins that write only to the cluster."""

from longwatch.controllers.clusterprofile import clusterprofile
from longwatch.controllers.clusterprofile.rules import (
    BINDING,
    CLUSTER,
    CLUSTER_SET,
    MEMBER_LABEL,
    PROFILE,
    SET_LABEL,
)
from longwatch.controllers.cordon import cordon
from longwatch.controllers.eviction import ENABLE, EVICTION_AUTOSCALER
from longwatch.controllers.skyhook import skyhook
from longwatch.controllers.skyhook.rules import SKYHOOK
from longwatch.controllers.surge import surge
from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    find_condition,
)
from longwatch.testing import eventually
from tests.controllers.clusterprofile import hub
from tests.controllers.cordon.objects import create_autoscaler, create_budget, create_pod, set_cordon
from tests.controllers.skyhook.objects import GPU, GPUS, skyhook_object
from tests.controllers.surge.objects import deployment, hpa, marks
from tests.faults.crashing import Scenario


class CordonScenario(Scenario):
    controller, length = cordon, 3
    settings = {"cooldown": "1h"}  # noqa: RUF012
    kinds = (NODE, POD, EVICTION_AUTOSCALER)

    async def stages(self):
        kube, name = self.kube, self.name
        self.key = name
        await kube.create(NODE, self.own({"metadata": {"name": name}, "spec": {"unschedulable": True}}))
        for app, pod in (("web", "web-1"), ("web", "web-2"), ("db", "db-1")):
            await create_pod(kube, name, pod, name, {"app": app})
        for app in ("web", "db"):
            await create_budget(kube, name, app)
        await create_autoscaler(kube, name, "web")
        yield ["web-1", "web-2"], ["web"]
        await create_autoscaler(kube, name, "db")
        yield ["db-1", "web-1", "web-2"], ["db", "web"]
        await set_cordon(kube, name, False)
        yield ["db-1", "web-1", "web-2"], ["db", "web"]

    def summary(self, state):
        """The marked pods, and the autoscalers that were told."""
        conditions = {name: pod["status"].get("conditions") for name, pod in state["Pod"].items()}
        return (
            [name for name in conditions if find_condition(conditions[name], "DisruptionTarget")],
            [name for name, obj in state["EvictionAutoScaler"].items() if "lastEviction" in obj["spec"]],
        )


class SurgeScenario(Scenario):
    """The Deployment is paused and its pod is the test's, so every run reads the same counts."""

    controller, length = surge, 6
    settings = {"cooldown": "1s"}  # noqa: RUF012
    kinds = (NODE, POD_DISRUPTION_BUDGET, EVICTION_AUTOSCALER, DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER, POD)

    async def stages(self):
        kube, name = self.kube, self.name
        await kube.create(NODE, self.own({"metadata": {"name": name}}))
        await self.opt("true")
        await self.deploy(1)
        await create_pod(kube, name, "web-1", name)
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        await self.patch(POD, "web-1", {"status": ready}, subresource="status")
        await self.protect()
        yield [1], [1]
        await set_cordon(kube, name)
        yield ["2 surged"], [1]
        await set_cordon(kube, name, False)
        yield [1], [1]
        await kube.create(HORIZONTAL_POD_AUTOSCALER, hpa(floor=2, namespace=name))
        yield [1, 2], [2]
        await set_cordon(kube, name)
        yield ["3 surged", "3 surged"], [2]
        await self.opt("false")
        yield [3, 2], []

    async def opt(self, value):
        await self.patch(NAMESPACE, self.name, {"metadata": {"annotations": {ENABLE: value}}})

    async def deploy(self, replicas):
        manifest = deployment(replicas=replicas, namespace=self.name)
        manifest["spec"]["paused"] = True
        await self.kube.create(DEPLOYMENT, manifest)

    async def protect(self):
        await create_budget(self.kube, self.name)

        async def counted():
            return (await self.objects(POD_DISRUPTION_BUDGET))["web"]["status"]["currentHealthy"]

        await eventually(counted)

    async def state(self):
        kinds = (EVICTION_AUTOSCALER, DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER)
        return {kind.name: await self.objects(kind) for kind in kinds}

    def summary(self, state):
        """The replicas and the HPA's floor, and the EvictionAutoScaler's baseline."""
        counts = []
        for kind, field in (("Deployment", "replicas"), ("HorizontalPodAutoscaler", "minReplicas")):
            for obj in state[kind].values():
                counts.append(f"{obj['spec'][field]} surged" if marks(obj) else obj["spec"][field])
        return counts, [
            each.get("status", {}).get("minReplicas") for each in state["EvictionAutoScaler"].values()
        ]


class SkyhookScenario(Scenario):
    controller, length, ends = skyhook, 3, False
    kinds = (SKYHOOK, NODE)

    async def stages(self):
        self.key = "all"
        for node in "ab":
            await self.add_node(node)
        await self.kube.create(SKYHOOK, self.own(skyhook_object(self.name, GPUS)))
        yield ["selected", "selected"]
        ignore = {"metadata": {"labels": {"skyhook.nvidia.com/ignore": "true"}}}
        await self.patch(NODE, f"{self.name}-a", ignore)
        yield ["ignored", "selected"]
        await self.delete(SKYHOOK, self.name)
        yield [None, None]

    async def add_node(self, node):
        await self.kube.create(NODE, self.own({"metadata": {"name": f"{self.name}-{node}", "labels": GPU}}))

    def summary(self, state):
        return [node["metadata"]["labels"].get("skyhook.longwatch/RUN") for node in state["Node"].values()]


class ClusterProfileScenario(Scenario):
    controller, length = clusterprofile, 4
    kinds = (BINDING, PROFILE, CLUSTER_SET, CLUSTER)

    async def stages(self):
        self.key = name = self.name
        self.hub = hub.Hub(self.kube, name)
        for cluster in "abc":
            await self.add_cluster(cluster, hub.HEALTHY)
        await self.hub.add(CLUSTER_SET, self.own(hub.label_set(name, self.selecting("a", "b"))))
        await self.hub.add(BINDING, hub.binding(name))
        yield {"RUN-a": ("", "v1.30.0"), "RUN-b": ("", "v1.30.0")}
        selector = {"labelSelector": self.selecting("b", "c")}
        await self.patch(CLUSTER_SET, name, {"spec": {"clusterSelector": selector}})
        yield {"RUN-b": ("", "v1.30.0"), "RUN-c": ("", "v1.30.0")}
        await self.hub.relabel(CLUSTER, f"{name}-b", {MEMBER_LABEL: "prod"})
        yield {"RUN-b": ("prod", "v1.30.0"), "RUN-c": ("", "v1.30.0")}
        await self.delete(BINDING, name)
        yield {}

    async def add_cluster(self, site, status):
        await self.hub.add(CLUSTER, self.own(hub.cluster(f"{self.name}-{site}", {"site": site}, status)))

    def selecting(self, *sites):
        return {"matchExpressions": [{"key": "site", "operator": "In", "values": sites}]}

    async def state(self):
        return {PROFILE.name: await self.objects(PROFILE)}

    def summary(self, state):
        """Each profile's cluster set and version."""
        return {
            name: (
                profile["metadata"]["labels"].get(SET_LABEL),
                profile.get("status", {}).get("version", {}).get("kubernetes"),
            )
            for name, profile in state["ClusterProfile"].items()
        }
