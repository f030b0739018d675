"""Run these with `pytest` in this folder."""

import asyncio
import math
from pathlib import Path

import pytest
from maintenance import MAINTENANCE, Maintain, controller

from longwatch.kube import NODE, POD, POD_DISRUPTION_BUDGET
from longwatch.testing import PodRule, eventually

RULES = [PodRule(container="reboot", reboot=True)]


@pytest.fixture(scope="session", autouse=True)
def crd(stack):
    stack.kubectl("apply", "-f", str(Path(__file__).with_name("crd.yaml")))
    stack.kubectl("wait", "--for=condition=Established", "crd/maintenances.example.com")


@pytest.fixture
async def maintain(kube, nodes, namespace):
    """Makes some nodes and a Maintenance that selects them, and returns the nodes' names."""

    async def make(count, rules=(), **spec):
        labels = {"pool": namespace}
        names = [f"{namespace}-{number}" for number in range(count)]
        for name in names:
            await nodes.add(name, labels=labels, rules=[*RULES, *rules], reboot_seconds=0.5)
        spec |= {"selector": {"matchLabels": labels}, "image": "patch:1"}
        await kube.create(MAINTENANCE, {"metadata": {"name": namespace}, "spec": spec})
        return names

    yield make
    await kube.delete(MAINTENANCE, namespace)


async def is_cordoned(kube, name):
    return (await kube.get(NODE, name))["spec"].get("unschedulable", False)


async def test_each_batch_waits_for_approval_and_each_node_reboots_once(
    kube, nodes, harness, namespace, maintain
):
    names = await maintain(3, maxUnavailable=2)
    await kube.patch(NODE, names[1], None, {"spec": {"unschedulable": True}})
    await harness.start(controller)
    for name in names[:2]:
        await harness.operation(Maintain, name, timeout=60)
    await harness.operation(Maintain, names[2], "running", step="Wait for approval")
    assert not await is_cordoned(kube, names[2])

    await kube.patch(MAINTENANCE, namespace, None, {"spec": {"approvedBatches": 2}})
    finished = await harness.operation(Maintain, names[2], timeout=60)
    assert [await nodes.reboots(name) for name in names] == [1, 1, 1]
    # The second node's cordon was a person's.
    assert [await is_cordoned(kube, name) for name in names] == [False, True, False]
    history = await harness.client.get_workflow_handle(finished["workflow_id"]).fetch_history()
    assert len(history.events) < 150


async def test_a_drain_names_the_budget_that_holds_it_and_goes_on_without_it(
    kube, harness, namespace, maintain
):
    (name,) = await maintain(1)
    metadata = {"name": "web", "namespace": namespace, "labels": {"app": "web"}}
    pod = {"nodeName": name, "containers": [{"name": "web", "image": "web:1"}]}
    await kube.create(POD, {"metadata": metadata, "spec": pod})
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "web"}}}
    await kube.create(POD_DISRUPTION_BUDGET, {"metadata": metadata, "spec": budget})

    async def is_running():
        return (await kube.get(POD, "web", namespace))["status"]["phase"] == "Running"

    async def names_the_budget():
        return (
            "budget"
            in (await harness.operation(Maintain, name, "running", step="Drain"))["waiting_for"].lower()
        )

    await eventually(is_running)
    await harness.start(controller)
    await eventually(names_the_budget)
    await kube.delete(POD_DISRUPTION_BUDGET, "web", namespace)
    await harness.operation(Maintain, name, timeout=25)
    assert not await kube.get(POD, "web", namespace)


async def test_a_node_that_does_not_come_back_is_uncordoned_and_halts_the_rest(
    kube, nodes, harness, namespace, maintain
):
    first, second = await maintain(2, approvedBatches=2)
    await nodes.set_reboot_seconds(first, math.inf)
    await harness.start(controller)
    await harness.skip_timer(Maintain, first, "Check health")
    assert "Check health timed out" in (await harness.operation(Maintain, first, "failed"))["error"]
    assert not await is_cordoned(kube, first)

    async def is_halted():
        return (await harness.status(controller, namespace))["state"] == "stalled"

    await eventually(is_halted)
    await asyncio.sleep(0.5)
    assert not await is_cordoned(kube, second)


async def test_it_survives_a_kill_after_each_step(kube, nodes, harness, maintain):
    (name,) = await maintain(1)
    await harness.start(controller, worker=False)
    kills = await harness.start_crashing_worker("maintenance:controller")
    await harness.operation(Maintain, name, timeout=200)
    assert len(kills) == 10
    assert (await nodes.reboots(name), await is_cordoned(kube, name)) == (1, False)
