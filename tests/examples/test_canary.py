import pytest

from examples.canary.canary import BAKING, CANARY_OF, container, controller
from longwatch.kube import DEPLOYMENT, NODE
from longwatch.local.kubelet import node
from longwatch.testing import eventually
from tests.support.processes import ROOT


@pytest.fixture(autouse=True)
async def deployments(kube, namespace):
    # The taint keeps other tests' pending pods away.
    taints = [{"key": "reserved", "effect": "NoSchedule"}]
    await kube.create(NODE, node(namespace) | {"spec": {"taints": taints}})
    for name, image, labels in (("web", "web:1", {}), ("canary", "web:2", {CANARY_OF: "web"})):
        pod = {"nodeName": namespace, "containers": [{"name": name, "image": image}]}
        spec = {
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": pod},
        }
        metadata = {"name": name, "namespace": namespace, "labels": labels}
        await kube.create(DEPLOYMENT, {"metadata": metadata, "spec": spec})
    yield
    for name in ("web", "canary"):
        await kube.delete(DEPLOYMENT, name, namespace)
    await kube.delete(NODE, namespace)


async def bakes(harness, namespace):
    """The start of each bake's timer in the history."""
    if not await harness.status(controller, f"{namespace}/canary"):
        return []
    handle = harness.client.get_workflow_handle(f"{harness.instance}/canary/{namespace}/canary")
    return [e for e in (await handle.fetch_history()).events if b"bake" in e.user_metadata.summary.data]


async def ended_with(harness, namespace, message):
    async def found():
        status = await harness.status(controller, f"{namespace}/canary")
        return next((one for one in status["recent"] if one["message"].startswith(message)), None)

    return await eventually(found)


async def test_another_worker_finishes_the_wait_of_one_that_was_killed(kube, harness, processes, namespace):
    flags = ("--controllers", "canary:controller", "--bake-time", "5s")
    first = await processes.start("worker", *flags, cwd=ROOT / "examples/canary")
    await harness.start(controller, worker=False, namespaces=[namespace])
    (timer,) = await eventually(lambda: bakes(harness, namespace))
    await first.kill()
    await harness.stop()
    stable = await kube.get(DEPLOYMENT, "web", namespace)
    assert (container(stable)["image"], stable["metadata"]["annotations"][BAKING]) == ("web:1", "web:2")

    # No watcher runs now, so only the timer can bring this about.
    await processes.start("worker", *flags, cwd=ROOT / "examples/canary")
    finished = await ended_with(harness, namespace, "promoted")
    stable = await kube.get(DEPLOYMENT, "web", namespace)
    assert container(stable)["image"] == "web:2"
    assert BAKING not in stable["metadata"]["annotations"]
    assert finished["writes"] == [f"patch Deployment {namespace}/web"] * 2
    assert await bakes(harness, namespace) == [timer]


async def test_a_canary_withdrawn_after_the_read_is_not_promoted(stack, kube, api, harness, namespace):
    announcement = api.hold(verb="patch", resource="deployments")
    kubeconfig = api.kubeconfig_for(stack.kubeconfig)
    await harness.start(controller.configured(bake_time="0"), namespaces=[namespace], kubeconfig=kubeconfig)
    await announcement.reached()
    await kube.patch(DEPLOYMENT, "canary", namespace, {"metadata": {"labels": None}})
    announcement.release()

    await ended_with(harness, namespace, "not promoted")
    stable = await kube.get(DEPLOYMENT, "web", namespace)
    assert container(stable)["image"] == "web:1"
    assert BAKING not in stable["metadata"]["annotations"]
