"""A namespace with simulated nodes of its own, for the surge controller's tests on the local stack."""

import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch.controllers.surge import surge as stock_surge
from longwatch.kube import (
    DEPLOYMENT,
    EVENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
)
from longwatch.local.kubelet import node
from longwatch.rules.eviction import ENABLE, EVICTION_AUTOSCALER
from longwatch.rules.surge_marks import SCALED_OBJECT, floor
from longwatch.testing import eventually
from tests.support.eviction import create_budget, set_cordon
from tests.support.surge import condition, deployment, marks

surge = replace(stock_surge, window=timedelta()).configured(cooldown="1s")
# Whatever happens under this one was not the work of a timer.
patient_surge = surge.configured(cooldown="1h")

_KINDS = {kind.name: kind for kind in (DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER, SCALED_OBJECT)}


class Shop:
    def __init__(self, stack, kube, harness, namespace):
        self.stack, self.kube, self.harness, self.namespace = stack, kube, harness, namespace
        self.key, self.nodes = f"{namespace}/web", []

    async def add_node(self):
        manifest = node(f"{self.namespace}-{len(self.nodes)}", {"pool": self.namespace})
        # Other tests' pending pods must not land here.
        await self.kube.create(
            NODE, manifest | {"spec": {"taints": [{"key": "pool", "effect": "NoSchedule"}]}}
        )
        self.nodes.append(manifest["metadata"]["name"])

    async def create(self, manifest):
        manifest["metadata"]["namespace"] = self.namespace
        if manifest["kind"] == DEPLOYMENT.name:
            placement = {"nodeSelector": {"pool": self.namespace}, "tolerations": [{"key": "pool"}]}
            manifest["spec"]["template"]["spec"] |= placement
        return await self.kube.create(_KINDS[manifest["kind"]], manifest)

    async def deploy(self, name="web", replicas=1, budget=None, **options):
        """A ready Deployment, whose budget needs every replica unless `budget` says otherwise."""
        await self.create(deployment(name, replicas, **options))
        await create_budget(self.kube, self.namespace, name, **({"minAvailable": replicas} | (budget or {})))
        await self.healthy(replicas, name)

    async def block(self, **options):
        """Deploy `web` to the first node, cordon that, and add another."""
        await self.deploy(**options)
        await self.add_node()
        await set_cordon(self.kube, self.nodes[0])

    async def uncordon(self):
        await set_cordon(self.kube, self.nodes[0], False)

    async def start(self, *controllers, **options):
        await self.harness.start(*controllers, namespaces=[self.namespace], **options)

    async def opt(self, value):
        await self.kube.patch(NAMESPACE, self.namespace, None, {"metadata": {"annotations": {ENABLE: value}}})

    async def kubectl(self, *arguments, **options):
        return await asyncio.to_thread(self.stack.kubectl, "-n", self.namespace, *arguments, **options)

    async def get(self, kind=DEPLOYMENT, name="web"):
        return await self.kube.get(kind, name, self.namespace)

    async def patch(self, kind, patch, name="web"):
        await self.kube.patch(kind, name, self.namespace, patch)

    async def delete(self, kind, name="web"):
        await self.kube.delete(kind, name, self.namespace)

    async def until(self, kind, check, name="web"):
        async def holds():
            obj = await self.get(kind, name)
            assert check(obj), obj
            return obj or True

        return await eventually(holds)

    async def healthy(self, pods, name="web"):
        await self.until(POD_DISRUPTION_BUDGET, lambda obj: obj["status"]["currentHealthy"] == pods, name)

    async def surged_to(self, count, kind=DEPLOYMENT, name="web"):
        return await self.until(kind, lambda obj: floor(obj) == count and marks(obj), name)

    async def rests_at(self, count, kind=DEPLOYMENT, name="web"):
        await self.until(kind, lambda obj: floor(obj) == count and not marks(obj), name)

    async def reports(self, wanted, name="web"):
        return await self.until(EVICTION_AUTOSCALER, lambda obj: condition(obj) == wanted, name)

    async def events(self, reason):
        return await self.kube.list(EVENT, self.namespace, fields={"reason": reason})

    async def close(self):
        await self.harness.stop()
        for autoscaler in await self.kube.list(EVICTION_AUTOSCALER, self.namespace):
            unpinned = {"metadata": {"finalizers": None}}
            await self.patch(EVICTION_AUTOSCALER, unpinned, autoscaler["metadata"]["name"])
        for kind in (POD_DISRUPTION_BUDGET, DEPLOYMENT, POD):
            for obj in await self.kube.list(kind, self.namespace, metadata_only=True):
                await self.delete(kind, obj["metadata"]["name"])
        for name in self.nodes:
            await self.kube.delete(NODE, name)


@pytest.fixture
async def shop(stack, kube, harness, namespace):
    made = Shop(stack, kube, harness, namespace)
    await asyncio.gather(made.add_node(), made.opt("true"))
    yield made
    await made.close()
