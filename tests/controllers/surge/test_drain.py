# ruff: noqa: F811

import asyncio
from collections import defaultdict
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest

from longwatch.controllers.cordon import cordon as stock_cordon
from longwatch.controllers.eviction import is_live
from longwatch.kube import DEPLOYMENT, POD, find_condition, informer
from longwatch.testing import eventually
from tests.controllers.cordon.objects import set_cordon
from tests.controllers.surge.cluster import (
    shop,  # noqa: F401
    surge,
)
from tests.controllers.surge.objects import marks

cordon = replace(stock_cordon, window=timedelta()).configured(cooldown="3s")
APPS = [f"app-{number}" for number in range(20)]


async def follow(kube, kind, namespace, see):
    async for event in informer.follow(kube, kind, namespace=namespace):
        match event:
            case informer.Listed(objects):
                see(objects, True)
            case informer.Changed(obj) | informer.Deleted(obj):
                see([obj], isinstance(event, informer.Changed))


async def evict_all(kube, node):
    """One round of a drain, without kubectl's five seconds between rounds. True once the node is empty."""
    pods = [
        pod["metadata"] for pod in await kube.list(POD, fields={"spec.nodeName": node}, metadata_only=True)
    ]
    await asyncio.gather(*(kube.evict(pod["name"], pod["namespace"]) for pod in pods))
    return not pods


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_three_nodes_are_drained_in_turn_under_twenty_single_replica_deployments(shop, kube, namespace):
    await shop.add_node()
    await shop.add_node()
    await asyncio.gather(*map(shop.deploy, APPS))
    ready, fewest, most = defaultdict(set), {}, {}

    def see_pods(pods, present):
        for pod in pods:
            app, condition = (
                pod["metadata"]["labels"]["app"],
                find_condition(pod["status"].get("conditions"), "Ready"),
            )
            serves = present and is_live(pod) and condition and condition["status"] == "True"
            (ready[app].add if serves else ready[app].discard)(pod["metadata"]["uid"])
            fewest[app] = min(fewest.get(app, 1), len(ready[app]))

    def see_deployments(deployments, _):
        for obj in deployments:
            most[obj["metadata"]["name"]] = max(most.get(obj["metadata"]["name"], 0), obj["spec"]["replicas"])

    async def all_back():
        deployments = await kube.list(DEPLOYMENT, namespace)
        counts = {(obj["spec"]["replicas"], obj["status"]["replicas"], *marks(obj)) for obj in deployments}
        return counts == {(1, 1)} and len(await kube.list(POD, namespace)) == len(APPS)

    async with asyncio.TaskGroup() as tasks:
        watches = [
            tasks.create_task(follow(kube, POD, namespace, see_pods)),
            tasks.create_task(follow(kube, DEPLOYMENT, namespace, see_deployments)),
        ]
        await eventually(lambda: len(fewest) == len(most) == len(APPS))
        await shop.start(cordon, replace(surge, window=timedelta(seconds=1)).configured(cooldown="2s"))
        for node in shop.nodes:
            if node == shop.nodes[0]:
                await shop.kubectl("drain", node, "--timeout=200s", timeout=210)
            else:
                await set_cordon(kube, node)
                await eventually(partial(evict_all, kube, node), 200)
            assert not await kube.list(POD, fields={"spec.nodeName": node})
            await set_cordon(kube, node, False)
            await eventually(all_back, 120)
        for watch in watches:
            watch.cancel()
    assert fewest == dict.fromkeys(APPS, 1)
    assert most == dict.fromkeys(APPS, 2)


async def test_the_sample_manifest_is_served(shop, namespace):
    sample = (Path(__file__).parents[3] / "examples/manifests/surge.yaml").read_text()
    await shop.opt(None)
    await shop.kubectl("apply", "-f", "-", input=sample.replace("surge-example", namespace))
    await shop.start(surge)
    await shop.reports("Ready/Reconciled")
