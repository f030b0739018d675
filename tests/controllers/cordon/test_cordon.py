import asyncio
from dataclasses import replace
from datetime import timedelta

import pytest

from longwatch.controllers.cordon import cordon as stock_cordon
from longwatch.controllers.eviction import ENABLE, EVICTION_AUTOSCALER
from longwatch.kube import EVENT, NAMESPACE, NODE, POD, POD_DISRUPTION_BUDGET
from longwatch.testing import eventually
from tests.controllers.cordon.objects import (
    create_autoscaler,
    create_budget,
    create_pod,
    disruption_target,
    last_eviction,
    set_cordon,
    set_taint,
)
from tests.support.processes import ROOT

cordon = replace(stock_cordon, window=timedelta())


@pytest.fixture
async def node(kube, namespace):
    await kube.create(NODE, {"metadata": {"name": namespace}})
    yield namespace
    await kube.delete(NODE, namespace)


@pytest.fixture
async def web(kube, namespace, node):
    await create_pod(kube, namespace, "web-1", node)
    await create_budget(kube, namespace)
    await create_autoscaler(kube, namespace)


async def after_passes(harness, node, count=1):
    async def reached():
        status = await harness.status(cordon, node)
        return status and status["passes"] >= count and status

    return await eventually(reached)


async def test_kubectl_cordon_marks_the_pods_and_uncordon_completes_the_workflow(
    stack, kube, harness, namespace, node, web
):
    await create_pod(kube, namespace, "other", node, {"app": "other"})
    await create_pod(kube, namespace, "elsewhere", "another-node")
    await harness.start(cordon)
    await asyncio.to_thread(stack.kubectl, "cordon", node)

    assert (await eventually(lambda: last_eviction(kube, namespace)))["podName"] == "web-1"
    condition = await disruption_target(kube, namespace, "web-1")
    assert condition.pop("lastTransitionTime")
    assert {key: value for key, value in condition.items() if value} == {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "EvictionAttempt",
        "message": "eviction attempt anticipated by node cordon",
    }
    assert not await disruption_target(kube, namespace, "other")
    assert not await disruption_target(kube, namespace, "elsewhere")
    assert (await after_passes(harness, node))["next_deadline"]

    await asyncio.to_thread(stack.kubectl, "uncordon", node)
    await harness.client.get_workflow_handle(f"{harness.instance}/cordon/{node}").result()


async def test_the_sample_manifest_works(stack, kube, harness):
    manifest = ROOT / "examples/manifests/cordon.yaml"
    await harness.start(cordon)
    await kube.create(NODE, {"metadata": {"name": "node-1"}})
    try:
        await asyncio.to_thread(stack.kubectl, "apply", "-f", str(manifest))
        (pod,) = await eventually(lambda: kube.list(POD, "cordon-sample"))
        await set_cordon(kube, "node-1")
        await eventually(lambda: disruption_target(kube, "cordon-sample", pod["metadata"]["name"]))
    finally:
        await kube.delete(NODE, "node-1")
        await kube.delete(NAMESPACE, "cordon-sample")
        for pod in await kube.list(POD, "cordon-sample"):
            await kube.delete(POD, pod["metadata"]["name"], "cordon-sample", grace_period=0)


async def test_a_node_cordoned_before_the_start_is_served_until_it_is_deleted(
    kube, harness, namespace, node, web
):
    await set_cordon(kube, node)
    await harness.start(cordon, namespaces=[namespace])
    await eventually(lambda: disruption_target(kube, namespace, "web-1"))
    await kube.delete(NODE, node)
    await harness.client.get_workflow_handle(f"{harness.instance}/cordon/{node}").result()


async def test_each_autoscaler_is_written_once_per_pass_and_each_pod_once(
    kube, harness, namespace, node, web
):
    for number in range(2, 31):
        await create_pod(kube, namespace, f"web-{number}", node)
    await harness.start(cordon.configured(cooldown="1s"), namespaces=[namespace])
    await set_cordon(kube, node)

    second, first = (await after_passes(harness, node, 2))["recent"][-2:]
    assert (first["outcome"], first["write_count"]) == ("again", 31)
    assert second["writes"] == [f"patch EvictionAutoScaler {namespace}/web"]
    assert [cause["kind"] for cause in second["causes"]] == ["timer"]


async def test_a_pod_that_changed_since_the_read_is_marked_by_the_next_pass(
    api, kube, harness, namespace, node, web
):
    await harness.start(cordon, kubeconfig=api.kubeconfig, namespaces=[namespace])
    api.fail(409, resource="pods/status")
    await set_cordon(kube, node)
    second, first = (await after_passes(harness, node, 2))["recent"][-2:]
    assert first["writes"] == [f"patch EvictionAutoScaler {namespace}/web"]
    assert second["writes"][0] == f"patch Pod/status {namespace}/web-1"


async def test_heartbeats_and_its_own_writes_wake_nothing(kube, harness, namespace, node, web):
    await harness.start(cordon, namespaces=[namespace])
    await set_cordon(kube, node)
    await after_passes(harness, node)
    for second in range(5):
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": f"2030-01-01T00:00:0{second}Z"}
        await kube.patch(NODE, node, None, {"status": {"conditions": [ready]}}, subresource="status")
    await set_taint(kube, node, "node.kubernetes.io/unschedulable")  # As Kubernetes does after a cordon.
    await asyncio.sleep(1)
    assert (await harness.status(cordon, node))["passes"] == 1


async def test_a_taint_that_announces_a_drain_counts_as_a_cordon_until_it_goes(
    kube, harness, namespace, node, web
):
    await harness.start(cordon.configured(cordon_taints="example.com/drain"), namespaces=[namespace])
    for key in ("karpenter.sh/disrupted", "example.com/drain"):
        await kube.patch(EVICTION_AUTOSCALER, "web", namespace, {"spec": {"lastEviction": None}})
        await set_taint(kube, node, key)
        await eventually(lambda: last_eviction(kube, namespace))
        await set_taint(kube, node, "DeletionCandidateOfClusterAutoscaler")
        await harness.client.get_workflow_handle(f"{harness.instance}/cordon/{node}").result()


async def test_the_reads_of_a_pass_go_out_in_two_rounds(api, kube, harness, namespace, node, web):
    await set_cordon(kube, node)
    await harness.start(cordon, kubeconfig=api.kubeconfig, namespaces=[namespace], watcher=False)
    await harness.reconcile(cordon, node)
    rounds = [
        [api.hold(verb="get", resource="nodes"), api.hold(verb="list", resource="pods")],
        [
            api.hold(verb="get", resource="namespaces"),
            api.hold(verb="list", resource="evictionautoscalers"),
            api.hold(verb="list", resource="poddisruptionbudgets"),
        ],
    ]
    api.requests.clear()
    running = asyncio.create_task(harness.reconcile(cordon, node))
    for held in rounds:
        await asyncio.gather(*(each.reached() for each in held))
        for each in held:
            each.release()
    await running
    assert len(api.reads) == 5


async def test_a_new_autoscaler_a_new_budget_and_a_changed_selector_are_seen_at_once(
    kube, harness, namespace, node
):
    for app in ("a", "b", "c"):
        await create_pod(kube, namespace, app, node, {"app": app})
    await create_budget(kube, namespace, "a")
    await create_autoscaler(kube, namespace, "b")
    await harness.start(cordon, namespaces=[namespace])
    await set_cordon(kube, node)
    assert (await after_passes(harness, node))["recent"][0]["write_count"] == 0

    await create_autoscaler(kube, namespace, "a")
    await eventually(lambda: disruption_target(kube, namespace, "a"))
    await create_budget(kube, namespace, "b")
    await eventually(lambda: disruption_target(kube, namespace, "b"))
    await kube.patch(
        POD_DISRUPTION_BUDGET, "b", namespace, {"spec": {"selector": {"matchLabels": {"app": "c"}}}}
    )
    await eventually(lambda: disruption_target(kube, namespace, "c"))


@pytest.mark.parametrize(("selector", "marked"), [(None, False), ({}, True)])
async def test_a_null_selector_matches_no_pod_and_an_empty_one_every_pod(
    kube, harness, namespace, node, selector, marked
):
    await create_pod(kube, namespace, "any", node, {"x": "y"})
    await create_budget(kube, namespace, selector=selector)
    await create_autoscaler(kube, namespace)
    await harness.start(cordon, namespaces=[namespace])
    await set_cordon(kube, node)
    await after_passes(harness, node)
    assert bool(await disruption_target(kube, namespace, "any")) is marked


async def test_a_namespace_that_opts_out_or_is_unclear_is_left_alone_until_it_changes(
    kube, harness, namespace, node, web
):
    async def annotate(value):
        await kube.patch(NAMESPACE, namespace, None, {"metadata": {"annotations": {ENABLE: value}}})

    await annotate("false")
    await harness.start(cordon, namespaces=[namespace])
    await set_cordon(kube, node)
    assert (await after_passes(harness, node))["recent"][0]["write_count"] == 0

    await annotate("maybe")
    status = await after_passes(harness, node, 2)
    assert status["state"] == "stalled"
    assert "not 'maybe'" in status["error"]
    events = await kube.list(EVENT, fields=f"regarding.name={namespace},reason=InvalidAnnotation")
    assert [event["type"] for event in events] == ["Warning"]
    assert not await last_eviction(kube, namespace)

    await annotate(None)
    await eventually(lambda: last_eviction(kube, namespace))


async def test_finished_terminating_and_mirror_pods_are_skipped(kube, harness, namespace, node, web):
    await kube.patch(POD, "web-1", namespace, {"status": {"phase": "Succeeded"}}, subresource="status")
    await create_pod(kube, namespace, "static", node, annotations={"kubernetes.io/config.mirror": "x"})
    await create_pod(kube, namespace, "leaving", node)
    await kube.delete(POD, "leaving", namespace, grace_period=600)
    await harness.start(cordon, namespaces=[namespace])
    await set_cordon(kube, node)
    assert (await after_passes(harness, node))["recent"][0]["write_count"] == 0


async def test_a_jobs_pod_counts_as_an_eviction_but_gets_no_condition(kube, harness, namespace, node):
    job = {"apiVersion": "batch/v1", "kind": "Job", "name": "batch", "uid": await create_job(kube, namespace)}
    await create_pod(kube, namespace, "batch-1", node, ownerReferences=[job])
    await create_budget(kube, namespace)
    await create_autoscaler(kube, namespace)
    await harness.start(cordon, namespaces=[namespace])
    await set_cordon(kube, node)
    assert (await eventually(lambda: last_eviction(kube, namespace)))["podName"] == "batch-1"
    assert not await disruption_target(kube, namespace, "batch-1")


async def create_job(kube, namespace):
    template = {"spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "example"}]}}
    body = {"metadata": {"name": "batch", "namespace": namespace}, "spec": {"template": template}}
    return (await kube.create(replace(POD, api_version="batch/v1", name="Job", plural="jobs"), body))[
        "metadata"
    ]["uid"]


async def test_anothers_true_condition_is_kept_and_a_false_one_is_replaced(
    kube, harness, namespace, node, web
):
    await create_pod(kube, namespace, "web-2", node)
    future, past = "2099-01-01T00:00:00Z", "2020-01-01T00:00:00Z"
    theirs = {"type": "DisruptionTarget", "status": "True", "reason": "Theirs", "lastTransitionTime": future}
    lapsed = {
        "type": "DisruptionTarget",
        "status": "False",
        "lastTransitionTime": past,
        "lastProbeTime": past,
    }
    for name, condition in (("web-1", theirs), ("web-2", lapsed)):
        patch = {"status": {"conditions": [{"type": "Ready", "status": "True"}, condition]}}
        await kube.patch(POD, name, namespace, patch, subresource="status")
    await harness.start(cordon, namespaces=[namespace])
    await set_cordon(kube, node)
    await after_passes(harness, node)

    assert (await disruption_target(kube, namespace, "web-1"))["reason"] == "Theirs"
    conditions = {c["type"]: c for c in (await kube.get(POD, "web-2", namespace))["status"]["conditions"]}
    assert conditions["Ready"]["status"] == conditions["DisruptionTarget"]["status"] == "True"
    assert conditions["DisruptionTarget"]["lastTransitionTime"] > past
    assert not conditions["DisruptionTarget"].get("lastProbeTime")
