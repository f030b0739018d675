"""A namespace with simulated nodes of its own, for the surge controller's tests on the local stack."""

import asyncio
import json
from collections import defaultdict
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch.controllers.eviction import ENABLE, EVICTION_AUTOSCALER, is_live
from longwatch.controllers.surge import surge as stock_surge
from longwatch.controllers.surge.rules.scalers import SCALED_OBJECT, floor
from longwatch.kube import (
    DEPLOYMENT,
    EVENT,
    HORIZONTAL_POD_AUTOSCALER,
    JOB,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    NotFound,
    informer,
    is_condition_true,
)
from longwatch.local.kubelet import node
from longwatch.testing import eventually
from tests.controllers.cordon.objects import create_budget, set_cordon
from tests.controllers.surge.objects import condition, deployment, marks

surge = replace(stock_surge, window=timedelta()).configured(cooldown="1s")
# Its timers never fire within a test, so whatever happens under it was caused by a watch.
patient_surge = surge.configured(cooldown="1h")

_KINDS = {kind.name: kind for kind in (DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER, SCALED_OBJECT, JOB)}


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

    def placed(self, manifest):
        manifest["metadata"]["namespace"] = self.namespace
        if "template" in manifest["spec"]:
            placement = {"nodeSelector": {"pool": self.namespace}, "tolerations": [{"key": "pool"}]}
            manifest["spec"]["template"]["spec"] |= placement
        return manifest

    async def create(self, manifest):
        return await self.kube.create(_KINDS[manifest["kind"]], self.placed(manifest))

    async def apply(self, *manifests, manager="helm"):
        """A server-side apply that fails on a conflict, as Helm's does."""
        text = "\n".join(json.dumps(self.placed(manifest)) for manifest in manifests)
        await self.kubectl("apply", "--server-side", f"--field-manager={manager}", "-f", "-", input=text)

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

    async def degraded(self, reason, name="web"):
        """Wait for this reason, and return its message."""
        return (await self.reports(f"Degraded/{reason}", name))["status"]["conditions"][0]["message"]

    async def pods(self, app="web", node=None):
        """The names of the app's pods."""
        fields = {"spec.nodeName": node} if node else None
        pods = await self.kube.list(POD, self.namespace, labels={"app": app}, fields=fields)
        return sorted(pod["metadata"]["name"] for pod in pods if is_live(pod))

    async def evict(self, *apps):
        """One round of a drain of the first node, in the order of `apps`. True once it has none of them."""
        names = [name for app in apps or ["web"] for name in await self.pods(app, self.nodes[0])]
        for name in names:
            await self.kube.evict(name, self.namespace)
        return not names

    @asynccontextmanager
    async def fewest_ready(self):
        """Yields the lowest number of ready pods that each app has had so far, from a watch on the pods."""
        ready, fewest = defaultdict(set), {}

        def see(pod, present):
            app, serves = pod["metadata"]["labels"]["app"], is_live(pod) and is_condition_true(pod, "Ready")
            (ready[app].add if present and serves else ready[app].discard)(pod["metadata"]["uid"])
            if app in fewest:
                fewest[app] = min(fewest[app], len(ready[app]))

        async def follow():
            async for event in informer.follow(self.kube, POD, namespace=self.namespace):
                match event:
                    case informer.Listed(pods):
                        for pod in pods:
                            see(pod, True)
                    case informer.ListDone():
                        fewest.update({app: len(uids) for app, uids in ready.items()} | fewest)
                    case informer.Changed(pod) | informer.Deleted(pod):
                        see(pod, isinstance(event, informer.Changed))

        task = asyncio.create_task(follow())
        try:
            await eventually(lambda: fewest)
            yield fewest
            assert not task.done()
        finally:
            task.cancel()

    async def events(self, reason):
        return await self.kube.list(EVENT, self.namespace, fields={"reason": reason})

    async def close(self):
        await self.harness.stop()
        for autoscaler in await self.kube.list(EVICTION_AUTOSCALER, self.namespace):
            with suppress(NotFound):
                freed = {"metadata": {"finalizers": None}}
                await self.patch(EVICTION_AUTOSCALER, freed, autoscaler["metadata"]["name"])
        for kind in (POD_DISRUPTION_BUDGET, HORIZONTAL_POD_AUTOSCALER, DEPLOYMENT, JOB, POD):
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
