"""Cordon, wait, drain, interrupt and uncordon."""

import base64
import json
import math
from datetime import datetime
from itertools import groupby

import pytest

from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.kube import (
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    is_condition_true,
    is_terminating,
    owner_reference,
)
from longwatch.local.kubelet import PodRule
from tests.controllers.rollout.fleet import NOOP, REBOOT, hold, nodewright_only, package
from tests.controllers.rollout.history import moment
from tests.support.kinds import DAEMON_SET

pytestmark = pytest.mark.slow

KERNEL = {"kernel": package(interrupt=REBOOT)}
WHOLE = ["apply", "config", "interrupt", "post-interrupt"]


def restarts(*services):
    return package(interrupt={"type": "service", "services": services})


async def test_a_nodes_timeline_reads_as_the_procedure(fleet):
    [node] = await fleet.add_nodes(1, *map(hold, WHOLE))
    await fleet.add_pod("web", node)
    await fleet.create(packages=KERNEL)
    await fleet.start()
    titles = ["Apply kernel", "Config kernel", "Reboot", "Check kernel"]
    for number, title in enumerate(titles, 1):
        await fleet.harness.operation(UpdateNode, f"demo/{node}", "running", step=title, timeout=60)
        await fleet.direct(node, *map(hold, WHOLE[number:]))
    done = await fleet.harness.operation(UpdateNode, f"demo/{node}", timeout=60)
    status = await fleet.harness.client.get_workflow_handle(done["workflow_id"]).query("status")
    steps = [step for step, _ in groupby(each["step"] for each in status["steps"])]
    assert steps == ["Cordon if needed", "Drain", *titles, "Uncordon"]


def payload(run):
    return json.loads(base64.b64decode(run.pod["initContainers"][0]["args"][3]))


async def add_daemon(fleet, node):
    labels = {"app": "daemon"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "daemon"}]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    owner = await fleet.kube.create(
        DAEMON_SET, {"metadata": {"name": "daemon", "namespace": fleet.apps}, "spec": spec}
    )
    await fleet.add_pod("daemon", node, metadata={"ownerReferences": [owner_reference(owner)]})


async def test_a_reboot_cordons_waits_for_a_protected_pod_and_drains_before_apply(fleet):
    [node] = await fleet.add_nodes(1, PodRule(pod="web", stop_seconds=600))
    await fleet.add_pod("training", node)
    await fleet.add_pod("web", node)
    await fleet.add_pod(
        "tolerant", node, tolerations=[{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]
    )
    await add_daemon(fleet, node)
    demo = await fleet.create(packages=KERNEL, podNonInterruptLabels={"matchLabels": {"app": "training"}})
    await fleet.start()

    blocked = await demo.reports("Blocked", "NonInterruptPodsRunning")
    assert "training" in blocked["message"]
    await fleet.give_it_time()
    assert (fleet.cordoned(node), demo.annotation(node, "cordon")) == (True, "true")
    assert not is_terminating(fleet.pod("web"))

    await fleet.kube.delete(POD, "training", fleet.apps)
    await fleet.until(lambda: is_terminating(fleet.pod("web")))
    await fleet.give_it_time()
    assert demo.runs() == [], "a stage started while an evicted pod was still ending"
    assert datetime.fromisoformat(demo.annotation(node, "drainStart"))

    await fleet.release()
    await demo.completes()
    assert demo.stages(node) == WHOLE
    assert fleet.history.deleted[POD, "web"] < demo.runs()[0].began
    assert demo.entries(node) == {"kernel|1.0.0": "post-interrupt/complete"}
    assert "interruptPending" not in demo.state(node)["kernel|1.0.0"]
    assert not fleet.cordoned(node)
    assert (demo.annotation(node, "cordon"), demo.annotation(node, "drainStart")) == (None, None)
    assert (is_terminating(fleet.pod("daemon")), fleet.pod("tolerant")) == (False, None)
    assert not demo.condition("Blocked")
    assert await demo.events("Interrupt")
    assert await demo.events("Interrupt", regarding=node)


async def test_a_node_that_is_down_for_its_reboot_keeps_its_place_and_is_no_failure(fleet):
    [first], [second] = (
        await fleet.add_nodes(1, reboot_seconds=math.inf, notice_seconds=0),
        await fleet.add_nodes(1),
    )
    demo = await fleet.create(packages=KERNEL, interruptionBudget={"count": 1})
    await fleet.start()
    await fleet.until(lambda: fleet.node(first)["spec"].get("taints"))
    await fleet.give_it_time()
    assert demo.runs(second) == []
    assert demo.entries(first) == {"kernel|1.0.0": "interrupt/in_progress"}

    await fleet.nodes.set_reboot_seconds(first, 0)
    await demo.completes()
    for node in (first, second):
        assert demo.stages(node) == WHOLE
        assert await fleet.nodes.reboots(node) == 1
        assert not {"erroring", "blocked"} & set(demo.statuses_seen(node))
        assert is_condition_true(fleet.history.at(NODE, node, demo.runs(node)[-1].began), "Ready")
        assert demo.status["nodeBootIds"][node] == fleet.node(node)["status"]["nodeInfo"]["bootID"]
    assert demo.batches() == [[first], [second]]
    assert not demo.batch_state().get("failedNodes")


async def test_service_restarts_merge_into_one_interrupt(fleet):
    [node] = await fleet.add_nodes(1, hold("interrupt"))
    demo = await fleet.create(packages={"aa": restarts("cron"), "bb": restarts("cron", "containerd")})
    await fleet.start()
    await demo.reaches(node, aa="interrupt/in_progress", bb="interrupt/skipped")
    await fleet.release()
    await demo.completes()
    [interrupt] = demo.runs(stage="interrupt")
    assert payload(interrupt) == {"type": "service_restart", "services": ["containerd", "cron"]}
    assert all(run.ended < interrupt.began for run in demo.runs(stage="config"))
    assert sorted(run.package for run in demo.runs(stage="post-interrupt")) == ["aa", "bb"]
    assert await fleet.nodes.reboots(node) == 0


async def test_a_reboot_takes_the_place_of_service_restarts(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create(packages={"aa": restarts("cron"), "bb": restarts("containerd"), **KERNEL})
    await fleet.start()
    await demo.completes()
    [interrupt] = demo.runs(stage="interrupt")
    assert (interrupt.package, payload(interrupt)) == ("kernel", {"type": "node_restart"})
    assert sorted(run.package for run in demo.runs(stage="post-interrupt")) == ["aa", "bb", "kernel"]
    assert await fleet.nodes.reboots(node) == 1


async def test_a_disruption_budget_holds_up_one_node_until_it_is_lifted(fleet):
    held, free = await fleet.add_nodes(2)
    [later] = await fleet.add_nodes(1)
    await fleet.add_pod("web", held)
    await fleet.add_pod("cache", held)
    await fleet.add_pod("bystander", later)
    await fleet.protect("web")
    demo = await fleet.create(packages={"tuning": package(interrupt=NOOP)}, interruptionBudget={"count": 2})
    await fleet.start()
    assert "web" in (await demo.reports("DrainBlocked", "PodDisruptionBudget"))["message"]
    await demo.nodes_read("complete", free)
    assert (demo.runs(held), fleet.cordoned(held), fleet.cordoned(later)) == ([], True, False)
    assert fleet.pod("bystander")

    # The batch is stored first, then the cordon, and only then is anything evicted.
    evicted = next(moment(pod) for pod in fleet.history.versions[POD, "cache"] if is_terminating(pod))
    cordoned = next(moment(node) for node in fleet.versions(held) if node["spec"].get("unschedulable"))
    assert cordoned < evicted
    assert held in fleet.history.at(fleet.form.kind, "demo", cordoned)["status"]["nodePriority"]

    await fleet.kube.delete(POD_DISRUPTION_BUDGET, "web", fleet.apps)
    await demo.completes()
    assert demo.batches() == [[held, free], [later]]
    assert not demo.condition("DrainBlocked")


@nodewright_only
async def test_a_drain_that_times_out_leaves_its_node_erroring_and_cordoned_until_it_empties(fleet):
    [node] = await fleet.add_nodes(1)
    await fleet.add_pod("web", node)
    await fleet.protect("web")
    demo = await fleet.create(packages={"tuning": package(interrupt=NOOP)}, drainConfig={"timeout": "2s"})
    await fleet.start()
    await demo.nodes_read("erroring", node)

    async def warned():
        return await demo.events("DrainTimeout", "Warning") + await demo.events(
            "DrainTimeout", "Warning", node
        )

    await fleet.until(warned)
    await fleet.kube.delete(POD_DISRUPTION_BUDGET, "web", fleet.apps)
    await fleet.give_it_time()
    assert (fleet.cordoned(node), demo.runs()) == (True, [])
    assert fleet.pod("web"), "evictions went on after the timeout"
    await fleet.kube.delete(POD, "web", fleet.apps)
    await demo.completes()


@nodewright_only
async def test_drain_config_decides_which_pods_block_and_how_they_go(fleet):
    [node] = await fleet.add_nodes(1)
    await fleet.add_pod("web", node, volumes=[{"name": "scratch", "emptyDir": {}}])
    await fleet.protect("web")
    demo = await fleet.create(packages={"tuning": package(interrupt=NOOP)}, drainConfig={"force": False})
    await fleet.start()
    await demo.reports("DrainBlocked", "UnmanagedPod")
    await demo.edit(drainConfig={"force": True, "deleteEmptyDirData": False})
    await demo.reports("DrainBlocked", "EmptyDirData")
    await demo.edit(drainConfig={"deleteEmptyDirData": True, "disableEviction": True, "gracePeriod": "7s"})
    await demo.completes()
    deleted = next(filter(is_terminating, fleet.history.versions[POD, "web"]))
    assert deleted["metadata"]["deletionGracePeriodSeconds"] == 7


async def test_a_persons_cordon_is_never_claimed_or_lifted(fleet):
    [node] = await fleet.add_nodes(1)
    await fleet.set_spec(node, unschedulable=True)
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    await demo.completes()
    await demo.delete()
    await demo.goes()
    assert fleet.cordoned(node)
    assert not any(demo.key("cordon") in each["metadata"]["annotations"] for each in fleet.versions(node))


async def test_a_node_that_two_objects_cordoned_is_freed_by_the_last(fleet):
    [node] = await fleet.add_nodes(1, hold("apply"))
    first = await fleet.create("first", packages={"aa": package(interrupt=NOOP)}, priority=1)
    second = await fleet.create("second", packages={"bb": package(interrupt=NOOP)}, priority=2)
    await fleet.start()
    await first.starts(node, "apply")
    await first.switch("disable", True)
    await second.starts(node, "apply")
    assert first.annotation(node, "cordon") == second.annotation(node, "cordon") == "true"

    await fleet.release()
    await second.completes()
    assert (fleet.cordoned(node), second.annotation(node, "cordon")) == (True, None)
    await first.switch("disable", False)
    await first.completes()
    assert (fleet.cordoned(node), first.annotation(node, "cordon")) == (False, None)
