import pytest

from examples.canary.canary import BAKING, CANARY_OF, Promote, container, controller
from longwatch.kube import DEPLOYMENT, NODE, annotations_of
from longwatch.local.kubelet import node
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


async def stable(kube, namespace):
    """The stable Deployment's image, and the one that is announced on it."""
    found = await kube.get(DEPLOYMENT, "web", namespace)
    return container(found)["image"], annotations_of(found).get(BAKING)


@pytest.mark.slow
async def test_another_worker_finishes_the_bake_of_one_that_was_killed(kube, harness, processes, namespace):
    flags = ("--controllers", "canary:controller", "--bake-time", "5s")
    first = await processes.start("worker", *flags, cwd=ROOT / "examples/canary")
    await harness.start(controller, worker=False, namespaces=[namespace])
    baking = await harness.operation(Promote, f"{namespace}/web", "running", step="Let the canary bake")
    await first.kill()
    await harness.stop()
    assert await stable(kube, namespace) == ("web:1", "web:2")

    # No watcher runs now, so only the timer can bring this about.
    await processes.start("worker", *flags, cwd=ROOT / "examples/canary")
    await harness.operation(Promote, f"{namespace}/web")
    assert await stable(kube, namespace) == ("web:2", None)
    history = await harness.client.get_workflow_handle(baking["workflow_id"]).fetch_history()
    assert len([event for event in history.events if event.HasField("timer_started_event_attributes")]) == 1


async def test_a_canary_is_promoted_after_its_bake(kube, harness, namespace):
    await harness.start(controller, namespaces=[namespace])
    await harness.skip_timer(Promote, f"{namespace}/web", "Let the canary bake")
    await harness.operation(Promote, f"{namespace}/web")
    assert await stable(kube, namespace) == ("web:2", None)


async def test_a_canary_withdrawn_during_its_bake_is_not_promoted(kube, harness, namespace):
    await harness.start(controller, namespaces=[namespace])
    await harness.operation(Promote, f"{namespace}/web", "running", step="Let the canary bake")
    await kube.patch(DEPLOYMENT, "canary", namespace, {"metadata": {"labels": None}})
    await harness.operation(Promote, f"{namespace}/web", "cancelled")
    assert await stable(kube, namespace) == ("web:1", None)
