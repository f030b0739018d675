"""From the cluster to Cloud Map: what wakes a VirtualNode, and what its instances look like."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from longwatch.controllers.cloudmap.rules.objects import FINALIZER, RECORD, SERVICE_ARN, VIRTUAL_NODE
from longwatch.kube import DEPLOYMENT, NAMESPACE, NODE, POD
from longwatch.local.kubelet import node as simulated_node
from longwatch.testing import eventually
from tests.controllers.cloudmap.objects import (
    cloudmap,
    pod_status,
    world,  # noqa: F401
)

# ruff: noqa: F811

SAMPLE = Path(__file__).parents[3] / "examples" / "manifests" / "cloudmap.yaml"


@pytest.mark.slow
async def test_the_sample_registers_its_pods_and_its_namespace_can_be_deleted(
    stack, kube, harness, world, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", stack.aws_endpoint)
    local = await world.cloud_namespace("longwatch.local")
    await kube.create(NODE, simulated_node(world.namespace))
    try:
        await asyncio.to_thread(stack.kubectl, "apply", "-f", SAMPLE)
        await harness.start(cloudmap.configured(cloudmap_gate_delay="0s"), namespaces=["cloudmap-sample"])

        async def available():
            deployment = await kube.get(DEPLOYMENT, "catalog", "cloudmap-sample")
            return deployment["status"].get("readyReplicas") == 2

        await eventually(available)
        addresses = [pod["status"]["podIP"] for pod in await kube.list(POD, "cloudmap-sample")]
        await world.holds(*addresses, service="catalog", namespace_id=local)
        await kube.delete(NAMESPACE, "cloudmap-sample")

        async def gone():
            return not await kube.get(NAMESPACE, "cloudmap-sample")

        await eventually(gone, 90)
        assert not await world.service("catalog", local)
    finally:
        await kube.delete(NODE, world.namespace)
        await world.aws.moto("DeleteNamespace", Id=local)


async def test_pods_are_registered_and_removed_as_they_come_and_go(world, kube):
    labels = {"topology.kubernetes.io/region": "eu-west-1", "topology.kubernetes.io/zone": "eu-west-1a"}
    await kube.create(NODE, {"metadata": {"name": world.namespace, "labels": labels}})
    try:
        await world.start()
        uid = (await world.node(attributes={"stage": "prod"}))["metadata"]["uid"]
        await world.pod("web-1", "10.0.0.1", node=world.namespace)
        await world.pod("web-2", "fd00::2")
        await world.pod("unready", "10.0.0.3", ready=False)
        await world.pod("other", "10.0.0.4", labels={"app": "other"})
        instances = await world.holds("10.0.0.1", "fd00::2")
    finally:
        await kube.delete(NODE, world.namespace)
    owner = {"mesh": f"longwatch-{await kube.cluster_uid()}", "node": f"web_{world.namespace}"}
    assert instances["10.0.0.1"] == {
        "AWS_INSTANCE_IPV4": "10.0.0.1",
        "AWS_INSTANCE_PORT": "8080",
        "AWS_INIT_HEALTH_STATUS": "HEALTHY",
        "REGION": "eu-west-1",
        "AVAILABILITY_ZONE": "eu-west-1a",
        "k8s.io/pod": "web-1",
        "k8s.io/namespace": world.namespace,
        "appmesh.k8s.aws/mesh": owner["mesh"],
        "appmesh.k8s.aws/virtualNode": owner["node"],
        "cloudmap.longwatch/owner": f"{await kube.cluster_uid()}/{world.namespace}/web",
        "app": "web",
        "stage": "prod",
    }
    assert instances["fd00::2"]["AWS_INSTANCE_IPV6"] == "fd00::2"
    node, service = await world.get(), await world.service()
    assert world.aws.sent("CreateService") == [
        {"Name": "web", "NamespaceId": world.cloud_id, "CreatorRequestId": uid}
    ]
    assert node["metadata"]["finalizers"] == [FINALIZER]
    assert node["metadata"]["annotations"][SERVICE_ARN] == service["Arn"]
    assert json.loads(node["metadata"]["annotations"][RECORD]) == {
        "uid": uid,
        "registrations": [{"namespace": world.namespace, "service": "web", **owner}],
        "marked": True,
    }
    assert "status" not in node

    await world.set_status("web-2", pod_status("fd00::22"))
    await world.holds("10.0.0.1", "fd00::22")
    await world.remove_pod("web-2")
    await world.holds("10.0.0.1")
    await world.change(podSelector={"matchLabels": {"app": "nothing"}})
    await world.holds()
    await world.delete()
    assert not await world.service()
    await world.until(lambda status: status["state"] == "gone")


@pytest.mark.slow
async def test_a_pod_wakes_only_the_virtual_nodes_that_select_it_or_did(world, kube):
    await world.node("a", service="a")
    await world.node("b", service="b")
    await world.node("dns", serviceDiscovery={"dns": {"hostname": "a"}}, podSelector={})
    await world.pod("pod", "10.0.0.1", ready=False, labels={"app": "a"})
    await world.start()

    async def quiet():
        """The passes of a and b, once none has run for longer than the watcher holds a signal back."""
        counts = None
        while True:
            latest = [(await world.at_rest(name))["passes"] for name in "ab"]
            if latest == counts:
                return counts
            counts = latest
            await asyncio.sleep(0.6)

    before = await quiet()
    await kube.patch(POD, "pod", world.namespace, {"metadata": {"annotations": {"note": "x"}}})
    conditions = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "False"}]
    await world.set_status("pod", {"conditions": conditions, "phase": "Pending", "message": "x"})
    assert await quiet() == before

    await world.set_status("pod", pod_status("10.0.0.1"))
    await world.holds("10.0.0.1", service="a")
    assert (await world.status("b"))["passes"] == before[1]

    await world.relabel("pod", app="b")
    await world.holds(service="a")
    await world.holds("10.0.0.1", service="b")
    await kube.delete(POD, "pod", world.namespace)  # With no kubelet it stays, terminating.
    await world.holds(service="b")
    assert await world.status("dns") is None
    assert "finalizers" not in (await world.get("dns"))["metadata"]


@pytest.mark.promise(name="no-needless-work")
async def test_a_settled_key_costs_one_step_one_call_to_aws_and_no_write(world, harness):
    await world.node()
    for number in range(3):
        await world.pod(f"web-{number}", f"10.0.0.{number}")
    await world.start(watcher=False)
    await world.run()
    await world.at_rest()
    handle = harness.client.get_workflow_handle(f"{harness.instance}/cloudmap/{world.namespace}/web")

    async def steps():
        events = (await handle.fetch_history()).events
        scheduled = [e.HasField("activity_task_scheduled_event_attributes") for e in events]
        return sum(scheduled) + sum(e.HasField("marker_recorded_event_attributes") for e in events)

    before = await steps()
    world.aws.calls.clear()
    record = await world.run()
    assert (record["outcome"], record["write_count"]) == ("done", 0)
    assert [action for action, _ in world.aws.calls] == ["ListInstances"]
    assert await steps() == before + 1


async def test_plan_prints_the_writes_and_makes_none(world, processes):
    before = await world.node()
    await world.pod("web-1", "10.0.0.1")
    key, env = f"{world.namespace}/web", {"AWS_ENDPOINT_URL": world.aws.url}
    result = await processes.run("plan", "cloudmap", key, env=env)

    assert result.returncode == 0, result.stderr
    for write in (FINALIZER, "create Cloud Map service web", "register 10.0.0.1 (web-1)"):
        assert write in result.stdout
    assert await world.get() == before
    assert {action for action, _ in world.aws.calls} == {"ListNamespaces", "ListServices"}


@pytest.mark.slow
async def test_faults_are_reported_and_leave_the_instances_as_they_are(world):
    await world.node(listeners=None, attributes={"greeting": "grüezi"})
    await world.pod("web-1", "10.0.0.1", labels={"app": "web"} | {f"label-{n:02}": "x" for n in range(40)})
    await world.pod("other", "10.0.0.2", labels={"app": "other"})
    await world.start(watcher=False)
    await world.settled()
    instances = await world.holds("10.0.0.1")
    assert "AWS_INSTANCE_PORT" not in instances["10.0.0.1"]
    assert "greeting, label-24" in (await world.warnings())["AttributesLeftOut"]

    await world.kube.patch(VIRTUAL_NODE, "web", world.namespace, {"metadata": {"annotations": {RECORD: "{"}}})
    await world.run()
    assert RECORD in (await world.warnings())["InvalidRecord"]
    assert json.loads((await world.get())["metadata"]["annotations"][RECORD])["registrations"]

    await world.change(
        podSelector={"matchExpressions": [{"key": "app", "operator": "in", "values": ["web"]}]}
    )
    assert (await world.run())["outcome"] == "stalled"
    assert "operator 'in'" in (await world.warnings())["InvalidSelector"]
    await world.change(podSelector={"matchExpressions": None}, awsName="grüezi")
    assert "awsName" in (await world.run())["message"]
    assert await world.instances() == instances

    await world.delete(wait=False)
    await world.run()
    await world.until(lambda status: status["state"] == "gone")
    assert not await world.service()


async def test_nodes_that_cannot_be_listed_fail_the_pass_and_change_no_instance(world, harness):
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    rights = [right for right in cloudmap.rights if right.kind != NODE]
    await harness.start(replace(cloudmap, rights=rights), watcher=False)
    record = await world.run()
    assert record["outcome"] == "failed"
    assert "nodes" in record["message"]
    assert not world.aws.sent("RegisterInstance")
