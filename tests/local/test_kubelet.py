import subprocess
import uuid
from datetime import UTC, datetime

import pytest

from longwatch.kube import DEPLOYMENT, NODE, POD, POD_DISRUPTION_BUDGET
from longwatch.kube.conditions import set_condition
from longwatch.local.kubelet import node
from longwatch.testing import eventually

CONTAINERS = [{"name": "main", "image": "example.invalid/web"}]


@pytest.fixture
async def add_node(kube, namespace):
    names = []

    async def add(name=None, *, simulated=True):
        names.append(name or f"node-{uuid.uuid4().hex[:8]}")
        manifest = node(names[-1], {"pool": namespace}) if simulated else {"metadata": {"name": names[-1]}}
        await kube.create(NODE, manifest)
        return names[-1]

    yield add
    for name in names:
        await kube.delete(NODE, name)


@pytest.fixture
def pods(kube, namespace):
    return Pods(kube, namespace)


class Pods:
    def __init__(self, kube, namespace):
        self.kube, self.namespace = kube, namespace

    async def add(self, name, node_name, **spec):
        spec |= {"nodeName": node_name, "containers": CONTAINERS}
        await self.kube.create(POD, {"metadata": {"name": name, "namespace": self.namespace}, "spec": spec})

    async def get(self, name):
        return await self.kube.get(POD, name, self.namespace)

    async def set_status(self, name, **status):
        patch = {"status": status}
        await self.kube.patch(POD, name, self.namespace, patch, type="strategic", subresource="status")

    async def wait(self, name, **expected):
        async def reached():
            pod = await self.get(name)
            assert expected.items() <= conditions(pod).items()
            return pod

        return await eventually(reached)

    async def wait_until_gone(self, name):
        async def gone():
            return await self.get(name) is None

        await eventually(gone)


def conditions(obj):
    return {condition["type"]: condition["status"] for condition in obj["status"].get("conditions", [])}


@pytest.mark.slow
async def test_a_budget_blocks_a_drain_until_there_is_one_more_replica(stack, kube, namespace, add_node):
    first = await add_node()
    named, labels = {"metadata": {"name": "web", "namespace": namespace}}, {"app": "web"}
    selector = {"selector": {"matchLabels": labels}}
    pod = {
        "metadata": {"labels": labels},
        "spec": {"containers": CONTAINERS, "nodeSelector": {"pool": namespace}},
    }
    await kube.create(DEPLOYMENT, {**named, "spec": {**selector, "replicas": 1, "template": pod}})
    await kube.create(POD_DISRUPTION_BUDGET, {**named, "spec": {**selector, "minAvailable": 1}})

    async def healthy(count):
        budget = await kube.get(POD_DISRUPTION_BUDGET, "web", namespace)
        return budget["status"]["currentHealthy"] == count

    await eventually(lambda: healthy(1))
    second = await add_node()
    with pytest.raises(subprocess.CalledProcessError) as blocked:
        stack.kubectl("drain", first, "--timeout=2s")
    assert "would violate the pod's disruption budget" in blocked.value.stderr

    await kube.patch(DEPLOYMENT, "web", namespace, {"spec": {"replicas": 2}})
    await eventually(lambda: healthy(2))
    stack.kubectl("drain", first, "--timeout=50s")
    assert {pod["spec"].get("nodeName") for pod in await kube.list(POD, namespace)} <= {second, None}
    assert conditions(await kube.get(NODE, second)) == {"Ready": "True"}
    await kube.delete(DEPLOYMENT, "web", namespace)


async def test_ready_follows_the_readiness_gates_and_other_conditions_stay(pods, add_node):
    await pods.add("web", await add_node(), readinessGates=[{"conditionType": "example.com/gate"}])
    await pods.wait("web", ContainersReady="True", Ready="False")
    mark = set_condition([], "DisruptionTarget", True, "Test", now=datetime.now(UTC))
    await pods.set_status("web", conditions=mark)
    for status in ("True", "False"):
        await pods.set_status("web", conditions=[{"type": "example.com/gate", "status": status}])
        await pods.wait("web", Ready=status, DisruptionTarget="True", **{"example.com/gate": status})


async def test_other_nodes_pods_and_finished_pods_are_left_alone(kube, namespace, pods, add_node):
    ours, other = await add_node(), await add_node(simulated=False)
    await pods.add("elsewhere", other)
    await pods.add("job", ours)
    await pods.wait("job", Ready="True")
    await pods.set_status("job", phase="Succeeded", conditions=[{"type": "Ready", "status": "False"}])
    await kube.delete(POD, "elsewhere", namespace)
    await pods.add("later", ours)
    await pods.wait("later", Ready="True")

    assert (await pods.get("elsewhere"))["status"]["phase"] == "Pending"
    assert conditions(await pods.get("job"))["Ready"] == "False"
    assert conditions(await kube.get(NODE, other)) == {}
    await kube.delete(POD, "elsewhere", namespace, grace_period=0)


async def test_a_pod_waits_for_its_node_and_goes_with_it(kube, namespace, pods, add_node):
    await pods.add("early", f"{namespace}-late")
    await pods.add("marker", await add_node())
    await pods.wait("marker", Ready="True")
    late = await add_node(f"{namespace}-late")
    await pods.wait("early", Ready="True")
    await kube.delete(NODE, late)
    await pods.wait_until_gone("early")
    assert await pods.get("marker")


@pytest.mark.slow
async def test_a_restarted_kubelet_catches_up_and_gives_no_address_twice(
    stack, kube, namespace, pods, add_node
):
    name = await add_node()

    async def restart_around(change):
        stack.stop("kubelet", kill=True)
        try:
            await change
        finally:
            stack.start_again("kubelet")

    await restart_around(pods.add("old", name))
    old = await pods.wait("old", Ready="True")
    await pods.add("doomed", name)
    await pods.wait("doomed", Ready="True")

    async def meanwhile():
        await kube.delete(POD, "doomed", namespace)
        for number in range(20):
            await pods.add(f"new-{number}", name)

    await restart_around(meanwhile())
    new = [await pods.wait(f"new-{number}", Ready="True") for number in range(20)]
    await pods.wait_until_gone("doomed")
    assert len({pod["status"]["podIP"] for pod in [old, *new]}) == 21
    assert await pods.get("old") == old
