"""When a node is lost, its pods turn `Ready` False and stay `ContainersReady` True."""

import pytest

from longwatch.kube import NODE
from longwatch.testing import eventually
from tests.controllers.cloudmap.objects import world  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
async def set_node(kube, namespace):
    """Sets the `Ready` condition of a node that is named like the namespace, and starts out ready."""

    async def set_ready(status):
        patch = {"status": {"conditions": [{"type": "Ready", "status": status}]}}
        await kube.patch(NODE, namespace, None, patch, subresource="status")

    await kube.create(NODE, {"metadata": {"name": namespace}})
    await set_ready("True")
    yield set_ready
    await kube.delete(NODE, namespace)


def pod_conditions(ready):
    return {"conditions": [{"type": "ContainersReady", "status": "True"}, {"type": "Ready", "status": ready}]}


@pytest.mark.parametrize("custom_health", [False, True])
@pytest.mark.promise(name="careful-built-ins")
async def test_a_pod_on_a_lost_node_gets_no_traffic_until_the_node_returns(world, set_node, custom_health):
    async def serves(expected):
        if custom_health:
            service = (await world.service())["Id"]
            statuses = (await world.aws.moto("GetInstancesHealthStatus", ServiceId=service))["Status"]
            return statuses == {"10.0.0.1": "HEALTHY" if expected else "UNHEALTHY"}
        return bool(await world.instances()) is expected

    await world.node()
    await world.pod("web-1", "10.0.0.1", node=world.namespace)
    await world.set_status("web-1", pod_conditions("True"))
    await world.start(enable_custom_health_check=custom_health)
    await world.holds("10.0.0.1")
    await world.until(lambda status: not status["running"] and not status["details"].get("operations"))

    await set_node("Unknown")
    await world.set_status("web-1", pod_conditions("False"))
    await eventually(lambda: serves(False))
    await set_node("True")
    await world.set_status("web-1", pod_conditions("True"))
    await eventually(lambda: serves(True))


async def test_a_pod_that_waits_for_a_gate_is_registered_and_follows_its_node_with_no_event(world, set_node):
    await world.node()
    await world.pod("web-1", "10.0.0.1", node=world.namespace, gated=True)
    await world.set_status("web-1", pod_conditions("False"))
    await world.start(watcher=False, cloudmap_gate_delay="1h")
    await world.run()
    await world.holds("10.0.0.1")
    await set_node("False")
    await world.holds()
    await set_node("True")
    await world.holds("10.0.0.1")
