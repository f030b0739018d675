"""A rollout and another controller's operation never work on one node at once."""

from dataclasses import replace

import pytest

from longwatch import Right, Watch
from longwatch.controllers.rollout.rules.spec import kinds
from longwatch.kube import CONFIG_MAP, NODE, annotations_of, is_terminating
from longwatch.records import holds
from tests.controllers.rollout.fleet import REBOOT, hold, nodewright_only, package
from tests.support.procedures import WAIT, gate_is_open
from tests.workflows.operations import composing
from tests.workflows.operations.composing import BODIES, Driver

KERNEL = {"kernel": package(interrupt=REBOOT)}


def test_rollout_uses_the_names_that_operations_do():
    assert kinds.HELD_BY == holds.HELD_BY == "operation.longwatch/held-by"
    awaits = kinds.NodeKeys(kinds.SKYHOOK, "demo").awaits
    assert awaits == f"{holds.AWAITED_BY}rollout_demo" == "awaited-by.operation.longwatch/rollout_demo"


@pytest.mark.slow
@nodewright_only
@pytest.mark.promise(name="limits-and-holds")
async def test_a_rollout_and_an_operation_wait_for_each_other_and_say_so(fleet, monkeypatch):
    async def switch_over(operation, job):
        async with operation.holding(NODE, node):
            await operation.until(gate_is_open, job, timeout=None, summary=WAIT)

    async def waiting_for(item):
        return (await changes.state(item, "running"))["waiting_for"]

    async def names_the_rollout():
        return f"rollout demo waits for Node {node}" in await waiting_for("a")

    async def waits_for_the_rollout():
        return await waiting_for("b") == f"Node {node}, which is held by rollout"

    monkeypatch.setitem(BODIES, "node", switch_over)
    [node] = await fleet.add_nodes(1, hold("apply"))
    await fleet.add_pod("primary", node)
    # Other tests leave their keys in other namespaces.
    own = Watch(CONFIG_MAP, label_selector=f"test={fleet.apps}")
    rights = [*composing.controller.rights, Right(NODE, "get patch")]
    database = replace(composing.controller, watches=[own], rights=rights)
    changes = Driver(fleet.kube, fleet.apps, fleet.harness)
    await fleet.harness.start(fleet.controller, database)
    await changes.want("a", {"value": "node"})
    await fleet.kube.patch(CONFIG_MAP, "a", fleet.apps, {"metadata": {"labels": {"test": fleet.apps}}})
    await changes.waits("a")

    demo = await fleet.create(packages=KERNEL, drainConfig={"disableEviction": True, "force": True})
    await demo.reports("NodeAtGate")
    await fleet.until(names_the_rollout)
    assert "which is held by Change a" in annotations_of(fleet.node(node))["rollout.longwatch/blocked_demo"]
    assert not fleet.cordoned(node)
    assert not is_terminating(fleet.pod("primary"))

    await changes.open("ab")
    await fleet.until(lambda: fleet.cordoned(node))
    await changes.want("ab", {"value": "node"})
    await fleet.until(waits_for_the_rollout)
    await fleet.release()
    await demo.completes()
    await changes.state("b")
    await fleet.now()
    assert [key for key in annotations_of(fleet.node(node)) if "operation.longwatch/" in key] == []
    cordoned = [each for each in fleet.versions(node) if each["spec"].get("unschedulable")]
    assert {holds.holder_of(each) for each in cordoned} == {"rollout"}
    await changes.remove()
