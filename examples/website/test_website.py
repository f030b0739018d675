"""Run `pytest` in this folder. It starts a real API server and Temporal on loopback."""

from pathlib import Path

import pytest
from website import DIRECTORY, WEBSITE, Website, controller

from longwatch.kube import CONFIG_MAP, DEPLOYMENT, EVENT, NODE, SERVICE, find_condition
from longwatch.testing import eventually


@pytest.fixture(scope="session", autouse=True)
def crd(stack):
    path = Path(__file__).with_name("crd.yaml")
    stack.kubectl("apply", "-f", path)
    stack.kubectl("wait", "--for=condition=Established", "-f", path)


async def create_blog(kube, namespace):
    metadata = {"name": "blog", "namespace": namespace}
    return await kube.create(WEBSITE, {"metadata": metadata, "spec": {"image": "nginx:1.29"}})


async def ready_condition(kube, namespace):
    site = await kube.get(WEBSITE, "blog", namespace, model=Website)
    return find_condition(site.status.conditions, "Ready")


async def test_a_deleted_child_comes_back(harness, kube, namespace):
    site = await create_blog(kube, namespace)
    await harness.start(controller, namespaces=[namespace])
    await harness.settled(controller, f"{namespace}/blog")

    await kube.delete(SERVICE, "blog", namespace)
    service = await eventually(lambda: kube.get(SERVICE, "blog", namespace))
    assert service["metadata"]["ownerReferences"][0]["uid"] == site["metadata"]["uid"]


async def test_a_website_is_ready_once_its_pods_run(harness, kube, namespace):
    await create_blog(kube, namespace)
    await harness.start(controller, namespaces=[namespace])
    assert (await eventually(lambda: ready_condition(kube, namespace)))["reason"] == "RollingOut"

    simulated = {"local.longwatch/kubelet": "simulated"}
    await kube.create(NODE, {"metadata": {"name": "node-1", "labels": simulated}})
    await eventually(lambda: kube.list(EVENT, namespace, fields={"reason": "Serving"}))
    assert (await ready_condition(kube, namespace))["status"] == "True"
    await kube.delete(NODE, "node-1")


async def test_a_change_is_rolled_out_and_a_deletion_waits_for_the_directory(harness, kube, namespace):
    await create_blog(kube, namespace)
    await harness.start(controller, namespaces=[namespace])
    await eventually(lambda: ready_condition(kube, namespace))
    await kube.patch(WEBSITE, "blog", namespace, {"spec": {"replicas": 0}})
    await eventually(lambda: kube.list(EVENT, namespace, fields={"reason": "Serving"}))
    assert (await kube.get(DEPLOYMENT, "blog", namespace))["spec"]["replicas"] == 0
    assert "blog" in (await kube.get(CONFIG_MAP, DIRECTORY, namespace))["data"]

    async def is_gone():
        return not await kube.get(WEBSITE, "blog", namespace)

    await kube.delete(WEBSITE, "blog", namespace)
    await eventually(is_gone)
    assert "data" not in await kube.get(CONFIG_MAP, DIRECTORY, namespace)


async def test_someone_elses_service_is_left_alone(harness, kube, namespace):
    metadata = {"name": "blog", "namespace": namespace}
    theirs = await kube.create(SERVICE, {"metadata": metadata, "spec": {"ports": [{"port": 22}]}})
    await create_blog(kube, namespace)
    await harness.start(controller, watcher=False)

    assert (await harness.reconcile(controller, f"{namespace}/blog"))["state"] == "stalled"
    assert await kube.get(SERVICE, "blog", namespace) == theirs
    assert (await ready_condition(kube, namespace))["reason"] == "NameTaken"
