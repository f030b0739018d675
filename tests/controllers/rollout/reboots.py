"""Reboots as real hosts make them. Each scenario runs on the simulated kubelet and on virtual machines.

The caller has added two nodes to the fleet, prepared the first as the scenario says, and started the
controller. Each scenario makes an object of its own name, reboots each node, and returns the object.
Only `late_reboot` and `slow_shutdown` need the second node.
"""

from longwatch.kube import NODE, annotations_of
from tests.controllers.rollout.fleet import REBOOT, package
from tests.controllers.rollout.history import moment

WHOLE = ["apply", "config", "interrupt", "post-interrupt"]
PATIENCE = 1500


def boot_id(node):
    return node["status"]["nodeInfo"]["bootID"]


async def late_reboot(fleet, let_it_reboot, kernel=None):
    """Something delays the first node's shutdown until `let_it_reboot`, so its agent exits with 0 before."""
    first, second = fleet.names
    before = await _reboots(fleet)
    demo = await fleet.create("late", packages=_packages(kernel), interruptionBudget={"count": 1})
    await fleet.until(lambda: [run for run in demo.runs(first, "interrupt") if run.succeeded])
    await fleet.until(
        lambda: '"hasRun":true' in annotations_of(fleet.node(first))["rollout.longwatch/reboot_late"]
    )
    await fleet.give_it_time()
    assert demo.entries(first) == {"kernel|1.0.0": "interrupt/in_progress"}
    assert (demo.stages(first), demo.runs(second), fleet.cordoned(first)) == (WHOLE[:3], [], True)
    await let_it_reboot()
    return await _ends_well(fleet, demo, before)


async def edit_before_the_interrupt(fleet, let_config_end, kernel=None):
    """`config` lasts on the first node until `let_config_end`, and meanwhile the generation goes up."""
    first, before = fleet.names[0], await _reboots(fleet)
    demo = await fleet.create("edited", packages=_packages(kernel), interruptionBudget={"count": 1})
    await demo.starts(first, "config")
    await demo.edit(priority=7)
    await fleet.give_it_time()
    await let_config_end()
    await _ends_well(fleet, demo, before)
    config, interrupt = (run.variable("SKYHOOK_RESOURCE_ID") for run in demo.runs(first)[1:3])
    assert config != interrupt
    return demo


async def slow_shutdown(fleet, kernel=None):
    """The first node's kubelet outlives its containers, and reports that the agent has exited with 1."""
    before = await _reboots(fleet)
    strategy = {"fixed": {"initialBatch": 1, "failureThreshold": 3}}
    policy = await fleet.create_policy("tolerant", default={"budget": {"count": 1}, "strategy": strategy})
    demo = await fleet.create("slow", packages=_packages(kernel), deploymentPolicy=policy)
    await _ends_well(fleet, demo, before)
    notes = [
        annotations_of(node).get("rollout.longwatch/blocked_slow", "")
        for node in fleet.versions(fleet.names[0])
    ]
    assert any("exited with 1" in note for note in notes), "the kubelet never reported the exit"
    return demo


async def _ends_well(fleet, demo, before):
    await demo.completes(PATIENCE)
    assert await _reboots(fleet) == [count + 1 for count in before]
    assert demo.most_at_once() == 1
    for node in fleet.names:
        check_one_reboot(fleet, demo, node)
    return demo


def check_one_reboot(fleet, demo, node):
    """`post-interrupt` and the uncordon came in the new boot, and nothing counted as a failure."""
    runs = demo.runs(node)
    assert list(dict.fromkeys(run.stage for run in runs)) == WHOLE
    assert "erroring" not in demo.statuses_seen(node)
    old = boot_id(fleet.history.at(NODE, node, runs[0].began))
    assert boot_id(fleet.history.at(NODE, node, runs[-1].began)) != old
    in_old_boot = [
        each for each in fleet.versions(node) if moment(each) > runs[0].began and boot_id(each) == old
    ]
    assert all(each["spec"].get("unschedulable") for each in in_old_boot)
    assert not fleet.cordoned(node)


def _packages(kernel):
    return {"kernel": (kernel or package()) | {"interrupt": REBOOT}}


async def _reboots(fleet):
    return [await fleet.nodes.reboots(node) for node in fleet.names]
