"""A rollout outlives its worker and Temporal's data, and takes over from NVIDIA's operator."""

import asyncio
import re
from collections import Counter

import pytest

from longwatch.kube import DEPLOYMENT, POD, is_condition_true, is_terminating
from longwatch.local.kubelet import PodRule
from tests.controllers.rollout.fleet import REBOOT, during, hold, package
from tests.controllers.rollout.history import moment
from tests.controllers.rollout.objects import entry

pytestmark = pytest.mark.slow

WHOLE = ["apply", "config", "interrupt", "post-interrupt"]
KERNEL = {"kernel": package(interrupt=REBOOT, configMap={"args.conf": "iommu=pt"})}


async def check_each_node_was_updated_once(fleet, demo):
    for node in fleet.names:
        assert demo.stages(node, "kernel") == WHOLE
        assert demo.entries(node)["kernel|1.0.0"] == "post-interrupt/complete"
        assert await fleet.nodes.reboots(node) == 1
        assert demo.annotation(node, "cordon") is None


def timeless(request):
    return request.path, re.sub(rb"\d\d:\d\d:\d\dZ", b"", request.body)


@pytest.mark.timeout(600)
async def test_losing_the_worker_and_all_history_after_every_write_repeats_no_stage(fleet):
    """Each instance of the controller gets one write through, and is not told that it succeeded."""
    [node] = await fleet.add_nodes(1)
    await fleet.add_pod("web", node)
    demo = await fleet.create(packages=KERNEL)
    proxy, last_writes, fatal = await fleet.proxy(), set(), []

    def is_fatal(request):
        # Stopping at a write that an earlier instance made too, but for the time in it, would never end.
        new = timeless(request) not in last_writes
        if request.is_write and request.resource != "events" and new and not fatal:
            fatal.append(request)
        return request in fatal

    # The client does not retry a 403, so the worker can be stopped without waiting for its step.
    answer_lost = proxy.fail(403, after=True, where=is_fatal, times=None)
    proxy.fail(403, verb="write", where=lambda request: fatal and request not in fatal, times=None)
    while demo.status.get("status") != "complete":
        assert len(last_writes) < 100, "the rollout makes no progress"
        await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
        write = await answer_lost.reached(len(last_writes) + 1, timeout=60)
        print(f"stopping after {write.verb} {write.resource}")
        await fleet.lose_history()
        await fleet.now()
        last_writes.add(timeless(write))
        fatal.clear()

    await fleet.start()
    await demo.completes()
    await check_each_node_was_updated_once(fleet, demo)
    assert (fleet.cordoned(node), fleet.pod("web"), demo.status["nodeOrderOffset"]) == (False, None, 1)


async def test_losing_all_history_during_each_stage_adopts_the_running_stage(fleet):
    [node] = await fleet.add_nodes(1, *map(hold, WHOLE))
    demo = await fleet.create(packages=KERNEL)
    await fleet.start()
    for number, stage in enumerate(WHOLE, 1):
        await demo.starts(node, stage)
        await fleet.lose_history()
        await fleet.start()
        await fleet.harness.reconcile(fleet.controller, "all")
        await fleet.direct(node, *map(hold, WHOLE[number:]))
    await demo.completes()
    await check_each_node_was_updated_once(fleet, demo)
    assert not fleet.cordoned(node)


async def test_it_carries_on_from_the_state_that_nvidias_operator_left_at_each_stage(fleet):
    demo = await fleet.create(packages={"kernel": package(interrupt=REBOOT)})
    remaining = {}
    for number, stage in enumerate(WHOLE):
        for state, skipped in (("in_progress", number), ("complete", number + 1)):
            [node] = await fleet.add_nodes(1)
            await fleet.set_spec(node, unschedulable=True)
            await fleet.annotate(node, {demo.key("cordon"): "true", demo.key("status"): "in_progress"})
            await demo.set_state(node, entry(stage, state, name="kernel"))
            remaining[node] = WHOLE[skipped:]
    await demo.edit_status(
        status="in_progress", nodePriority=dict.fromkeys(remaining, "2026-01-01T00:00:00Z")
    )
    await fleet.start()
    await demo.completes()
    assert {node: demo.stages(node) for node in remaining} == remaining
    await fleet.until(lambda: not any(map(fleet.cordoned, remaining)))


async def run_a_service(fleet, replicas):
    labels = {"app": "web"}
    pod = {"nodeSelector": {"member": fleet.namespace}, "containers": [{"name": "web", "image": "web"}]}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    named = {"name": "web", "namespace": fleet.apps}
    await fleet.kube.create(DEPLOYMENT, {"metadata": named, "spec": spec | {"replicas": replicas}})
    fleet.cleanup.push_async_callback(fleet.kube.delete, DEPLOYMENT, "web", fleet.apps)
    await fleet.until(lambda: fewest_ready(fleet)[1] == replicas)


def fewest_ready(fleet, since=0):
    """The fewest pods of the service that were ready at any moment after `since`, and how many are now."""
    versions = [
        pod
        for (kind, name), pods in fleet.history.versions.items()
        if kind == POD and name.startswith("web-")
        for pod in pods
    ]
    ready, counts = {}, []
    for pod in sorted(versions, key=moment):
        ready[pod["metadata"]["uid"]] = is_condition_true(pod, "Ready") and not is_terminating(pod)
        if moment(pod) > since:
            counts.append(sum(ready.values()))
    return min(counts, default=0), sum(ready.values())


@pytest.mark.timeout(600)
async def test_twelve_nodes_reboot_three_at_a_time_under_a_budget_while_the_process_is_killed_twice(
    fleet, processes
):
    nodes = await fleet.add_nodes(
        12, during("apply", seconds=0.5), PodRule(pod="web-*", stop_seconds=1), reboot_seconds=1
    )
    await run_a_service(fleet, replicas=8)
    await fleet.protect("web", available=6)
    await fleet.set_spec(nodes[4], unschedulable=True)
    proxy, began = await fleet.proxy(), await fleet.now()
    packages = KERNEL | {"tuning": package("1.2.0", dependsOn={"kernel": "1.0.0"})}
    demo = await fleet.create(packages=packages, interruptionBudget={"count": 3})

    process = await processes.start(*fleet.command(proxy.kubeconfig))
    for moment_to_kill in (
        lambda: demo.runs(nodes[1], "interrupt"),
        lambda: demo.runs(nodes[7], "config"),
    ):
        await fleet.until(moment_to_kill, 200)
        await process.kill()
        process = await processes.start(*fleet.command(proxy.kubeconfig))
    await demo.completes(300)
    await asyncio.sleep(2)  # Late writes count too.

    await check_each_node_was_updated_once(fleet, demo)
    assert all(demo.stages(node, "tuning") == ["apply", "config"] for node in nodes)
    assert demo.batches() == [nodes[start : start + 3] for start in range(0, 12, 3)]
    assert demo.most_at_once() == 3
    assert fewest_ready(fleet, began)[0] in (6, 7)
    assert [node for node in nodes if fleet.cordoned(node)] == [nodes[4]]
    assert demo.condition("Ready")["message"].startswith("12/12 nodes complete")
    kinds = Counter(f"{write.verb} {write.resource} {write.status}" for write in proxy.writes)
    print(f"API writes: {len(proxy.writes)}", kinds)
    assert len(proxy.writes) < 800
