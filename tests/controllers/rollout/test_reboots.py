"""A reboot counts when the boot ID has changed, whatever its container does."""

import asyncio
import math

import pytest

from longwatch.kube import NODE, annotations_of
from longwatch.local.kubelet import PodRule
from longwatch.local.kubelet.nodes import REBOOT as REBOOTING
from longwatch.local.kubelet.nodes import SHUTDOWN_SECONDS
from tests.controllers.rollout import reboots
from tests.controllers.rollout.fleet import REBOOT, during, hold, nodewright_only, package, skyhook_only

pytestmark = pytest.mark.slow

KERNEL = {"kernel": package(interrupt=REBOOT)}
ONE = {"count": 1}


async def goes_down(fleet, node):
    await fleet.until(lambda: annotations_of(fleet.node(node)).get(REBOOTING, "").startswith("down"))


@pytest.mark.promise(name="careful-rollouts")
async def test_a_node_stays_out_until_a_delayed_reboot_has_come(fleet):
    [first] = await fleet.add_nodes(1, reboot_kind="delayed", shutdown_seconds=math.inf)
    await fleet.add_nodes(1)
    await fleet.start()
    await reboots.late_reboot(fleet, lambda: fleet.annotate(first, {SHUTDOWN_SECONDS: "0"}))


async def test_an_edit_during_config_leaves_the_interrupt_a_folder(fleet):
    await fleet.add_nodes(1, hold("config"))
    await fleet.add_nodes(1)
    await fleet.start()
    await reboots.edit_before_the_interrupt(fleet, fleet.release)


@pytest.mark.promise(name="careful-rollouts")
async def test_a_shutdown_that_ends_the_agent_is_no_failure(fleet):
    async def go_down_once_the_exit_is_noted():
        blocked = "rollout.longwatch/blocked_slow"
        await fleet.until(lambda: "exited with 1" in annotations_of(fleet.node(first)).get(blocked, ""))
        await fleet.annotate(first, {SHUTDOWN_SECONDS: "0"})

    [first] = await fleet.add_nodes(1, reboot_kind="slow-shutdown", shutdown_seconds=math.inf)
    await fleet.add_nodes(1)
    await fleet.start()
    async with asyncio.TaskGroup() as both:
        both.create_task(reboots.slow_shutdown(fleet))
        both.create_task(go_down_once_the_exit_is_noted())


async def test_graceful_shutdowns_and_an_agent_that_fails_in_the_new_boot_take_one_reboot(fleet):
    await fleet.add_nodes(1, reboot_kind="graceful")
    await fleet.add_nodes(1, reboot_kind="graceful-unreported")
    await fleet.add_nodes(1, during("interrupt", exit_codes=[1]))
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    await demo.completes()
    for node in fleet.names:
        reboots.check_one_reboot(fleet, demo, node)
        assert await fleet.nodes.reboots(node) == 1


@pytest.mark.parametrize(
    ("host", "says"),
    [
        ({"reboot_seconds": math.inf, "notice_seconds": 1}, "timed out waiting for the node to be Ready"),
        (
            {"reboot_kind": "delayed", "shutdown_seconds": math.inf},
            "a new boot ID; its container exited with 0",
        ),
    ],
    ids=["it never returns", "it never goes down"],
)
async def test_a_reboot_is_late_and_then_fails_and_the_node_goes_on_when_it_comes(
    fleet, processes, host, says
):
    [first], [second] = await fleet.add_nodes(1, **host), await fleet.add_nodes(1)
    demo = await fleet.create(packages=KERNEL, interruptionBudget=ONE)
    await fleet.start(rollout_job_stage_timeout="12s")
    assert first in (await demo.reports("NodeLate"))["message"]
    await demo.nodes_read("erroring", first)
    await fleet.until(lambda: says in (demo.condition("StageFailed") or {}).get("message", ""))
    shown = (await processes.run("rollout", "status", "demo")).stdout
    assert ("halted" in shown, "timed out" in shown, "No controller" in shown) == (True, True, False)
    assert await demo.events("NodeLate", "Warning")
    assert await demo.events("StageFailed", "Warning")
    assert demo.runs(second) == []

    await fleet.annotate(first, {SHUTDOWN_SECONDS: "0"})
    await fleet.nodes.set_reboot_seconds(first, 0)
    await demo.completes()
    assert [await fleet.nodes.reboots(node) for node in fleet.names] == [1, 1]


@nodewright_only
async def test_a_reboot_that_fails_keeps_its_exit_code_and_last_lines_after_its_pod_has_gone(
    fleet, processes
):
    output = "\n".join(["Traceback", "reboot: permission denied", *(f"setting {n}" for n in range(21))])
    [node] = await fleet.add_nodes(
        1, PodRule(container="interrupt", reboot=False, exit_codes=[3], log=output)
    )
    demo = await fleet.create(packages={"kernel": package(interrupt=REBOOT, stageTimeout="12s")})
    await fleet.start()
    await demo.nodes_read("erroring", node)
    [job] = demo.runs(stage="interrupt")
    await fleet.until(lambda: any(c["type"] == "Failed" for c in job.last["status"]["conditions"]))
    await fleet.give_it_time()
    notes = [event["note"] for event in await demo.events("StageFailed", "Warning")]
    shown = (await processes.run("rollout", "status", "demo")).stdout
    for text in (demo.condition("StageFailed")["message"], notes[-1], shown):
        assert "exited with 3" in text
        assert "permission denied" in text
    for name in ("/rollout/all", f"~UpdateNode/demo/{node}"):
        history = await fleet.harness.client.get_workflow_handle(
            fleet.harness.instance + name
        ).fetch_history()
        assert not any(b"permission denied" in event.SerializeToString() for event in history.events)


@skyhook_only
async def test_an_agent_that_reboots_nothing_needs_the_setting(fleet):
    [node] = await fleet.add_nodes(1, PodRule(container="interrupt", reboot=False))
    demo = await fleet.create(packages=KERNEL)
    await fleet.start(rollout_verify_reboot=False)
    await demo.completes()
    assert (demo.stages(node), await fleet.nodes.reboots(node)) == (reboots.WHOLE, 0)


@skyhook_only
async def test_a_node_that_is_reset_does_not_wait_for_a_reboot_that_the_agent_skips(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    done = await demo.completes()
    await demo.set_state(node, None)
    await demo.starts(node, "post-interrupt", since=done)
    await demo.completes()
    assert await fleet.nodes.reboots(node) == 1


@skyhook_only
async def test_reapplying_after_the_rollouts_own_reboot_comes_to_an_end(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create(packages=KERNEL)
    await fleet.start(rollout_reapply_on_reboot=True)
    await fleet.until(lambda: demo.stages(node).count("apply") == 2)
    await demo.completes()
    assert await fleet.nodes.reboots(node) == 1


@pytest.mark.parametrize("is_back", [False, True], ids=["it is down", "it is back"])
async def test_a_reboot_that_another_operator_began_ends_with_one_reboot(fleet, is_back):
    [node] = await fleet.add_nodes(1, reboot_seconds=math.inf)
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    await goes_down(fleet, node)
    await fleet.harness.stop()
    await fleet.annotate(
        node, {key: None for key in annotations_of(fleet.node(node)) if "rollout.longwatch" in key}
    )
    if is_back:
        await fleet.nodes.set_reboot_seconds(node, 0)
        await fleet.until(lambda: REBOOTING not in annotations_of(fleet.node(node)))
    await fleet.lose_history()
    await fleet.start()
    await fleet.give_it_time()
    await fleet.nodes.set_reboot_seconds(node, 0)
    await demo.completes()
    reboots.check_one_reboot(fleet, demo, node)
    assert await fleet.nodes.reboots(node) == 1


async def test_a_node_keeps_its_place_when_its_object_is_deleted_and_applied_again_in_its_reboot(fleet):
    [first], [second] = await fleet.add_nodes(1, reboot_seconds=math.inf), await fleet.add_nodes(1)
    old = await fleet.create(packages=KERNEL, interruptionBudget=ONE)
    await fleet.start()
    await goes_down(fleet, first)
    await old.delete()
    await old.goes()
    await fleet.give_it_time()
    new = await fleet.create(packages=KERNEL, interruptionBudget=ONE)
    await new.nodes_read("waiting", second)
    await fleet.give_it_time()
    assert [fleet.cordoned(node) for node in fleet.names] == [True, False]

    await fleet.nodes.set_reboot_seconds(first, 0)
    await new.completes()
    assert [await fleet.nodes.reboots(node) for node in fleet.names] == [1, 1]
    assert new.most_at_once() == 1


@skyhook_only
async def test_a_node_whose_object_is_deleted_in_its_reboot_is_uncordoned_when_it_is_back(fleet):
    [node] = await fleet.add_nodes(1, reboot_seconds=math.inf)
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    await goes_down(fleet, node)
    await demo.delete()
    await demo.goes()
    await fleet.give_it_time()
    assert fleet.cordoned(node)
    await fleet.nodes.set_reboot_seconds(node, 0)
    await fleet.until(lambda: not fleet.cordoned(node))


async def test_a_node_that_vanishes_in_its_reboot_halts_the_rollout_and_an_earlier_deletion_does_not(
    fleet, processes
):
    [early] = await fleet.add_nodes(1, hold("config"))
    [lost], [last] = await fleet.add_nodes(1, reboot_seconds=math.inf), await fleet.add_nodes(1)
    demo = await fleet.create(packages=KERNEL, interruptionBudget=ONE)
    await fleet.start()
    await demo.starts(early, "config")
    await fleet.kube.delete(NODE, early)
    await goes_down(fleet, lost)
    await fleet.kube.delete(NODE, lost)
    message = (await demo.reports("NodeVanished"))["message"]
    await fleet.give_it_time()
    assert (lost in message, early in message) == (True, False)
    assert (demo.status["status"], demo.runs(last)) == ("erroring", [])
    assert "halted" in (await processes.run("rollout", "status", "demo")).stdout

    fleet.stack.kubectl(*message.split("`")[1].split()[1:])
    await demo.completes()
