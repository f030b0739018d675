"""An aborted or failed node stays as it is until someone retries it."""

import asyncio
from datetime import UTC, datetime

import pytest

from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.controllers.rollout.rules.fleet.rival import LEASE_NAME
from longwatch.kube import LEASE, POD
from tests.controllers.rollout.fleet import REBOOT, package, skyhook_only

pytestmark = [pytest.mark.slow, skyhook_only]
HELD = "Wait for protected pods"


async def hold_a_node(fleet):
    """A node that is cordoned for a reboot, and waits for a protected pod."""
    [node] = await fleet.add_nodes(1)
    await fleet.add_pod("guard", node)
    spec = {
        "packages": {"kernel": package(interrupt=REBOOT)},
        "podNonInterruptLabels": {"matchLabels": {"app": "guard"}},
    }
    demo, proxy = await fleet.create(**spec), await fleet.proxy()
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    await fleet.harness.operation(UpdateNode, f"demo/{node}", "running", step=HELD, timeout=60)
    return node, demo, proxy


def handle(fleet, suffix):
    return fleet.harness.client.get_workflow_handle(fleet.harness.instance + suffix)


@pytest.mark.promise(name="stopped-stays-stopped")
async def test_an_abort_stands_through_everything_but_a_retry(fleet):
    node, demo, proxy = await hold_a_node(fleet)
    harness, item = fleet.harness, f"demo/{node}"
    await handle(fleet, f"~UpdateNode/{item}").signal("abort")
    await demo.reports("OperationFailed")
    await fleet.kube.delete(POD, "guard", fleet.apps, grace_period=0)

    async def check_still_aborted():
        await fleet.give_it_time()
        assert (await harness.operation(UpdateNode, item, "failed"))["error"] == "aborted"
        await demo.reports("OperationFailed")
        assert "interrupt" not in demo.stages(node)

    await demo.switch("pause", True)
    await demo.reads("paused")
    await handle(fleet, "/rollout/all").terminate()
    await fleet.give_it_time()
    await demo.switch("pause", False)
    await check_still_aborted()

    await fleet.label(node, {"fleet": "none"})
    await fleet.give_it_time()
    await fleet.label(node, {"fleet": fleet.namespace})
    await check_still_aborted()

    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    held = {"holderIdentity": "operator", "leaseDurationSeconds": 600, "renewTime": now}
    await fleet.kube.create(
        LEASE, {"metadata": {"name": LEASE_NAME, "namespace": fleet.namespace}, "spec": held}
    )
    fleet.cleanup.push_async_callback(fleet.kube.delete, LEASE, LEASE_NAME, fleet.namespace)
    await fleet.until(lambda: says(fleet, "NVIDIA's operator"))
    await fleet.kube.delete(LEASE, LEASE_NAME, fleet.namespace)
    await check_still_aborted()

    proxy.fail(403, verb="list", resource="configmaps", times=None)
    assert await says(fleet, "HTTP 403")
    proxy.heal()
    await demo.edit(interruptionBudget={"count": 2})
    await check_still_aborted()

    await handle(fleet, f"~UpdateNode/{item}").signal("retry")
    await demo.completes()
    assert await fleet.nodes.reboots(node) == 1


async def says(fleet, text):
    return text in (await fleet.harness.reconcile(fleet.controller, "all"))["error"]


@pytest.mark.promise(name="fresh-writes")
async def test_an_error_on_a_status_write_cancels_no_operation(fleet):
    node, demo, proxy = await hold_a_node(fleet)
    operation = handle(fleet, f"~UpdateNode/demo/{node}")
    run = (await operation.describe()).run_id
    proxy.fail(500, verb="patch", resource="skyhooks/status", times=None)
    await fleet.add_nodes(1)
    await fleet.until(lambda: says(fleet, "HTTP 500"))
    await fleet.give_it_time()
    await fleet.harness.operation(UpdateNode, f"demo/{node}", "running", step=HELD, timeout=1)
    assert (await operation.describe()).run_id == run
    proxy.heal()
    await fleet.kube.delete(POD, "guard", fleet.apps, grace_period=0)
    await demo.completes()


@pytest.mark.timeout(400)
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_more_than_100_failures_stand_through_a_pause(fleet):
    nodes = await fleet.add_nodes(105)
    demo, proxy = await fleet.create(), await fleet.proxy()
    proxy.fail(422, verb="create", resource="pods", times=None)
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    for node in nodes:
        await fleet.harness.operation(UpdateNode, f"demo/{node}", "failed", timeout=240)
    await demo.nodes_read("erroring", *nodes)
    proxy.heal()
    for paused in (True, False):
        await demo.switch("pause", paused)
        await fleet.give_it_time()
    await demo.nodes_read("erroring", *nodes)
    await asyncio.sleep(2)
    assert demo.runs() == []
