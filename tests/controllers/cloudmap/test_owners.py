"""VirtualNodes with equal owner names, and the instances that were registered without an owner's mark."""

import json

import pytest

from longwatch.controllers.cloudmap import survey
from longwatch.controllers.cloudmap.rules.objects import FINALIZER, RECORD, SERVICE_ARN
from longwatch.testing import eventually
from tests.controllers.cloudmap.objects import world  # noqa: F401

# ruff: noqa: F811

OWNER = "cloudmap.longwatch/owner"
MESH_REF = {"name": "prod", "uid": "1"}


def unmarked(world, address, app, mesh="prod"):
    """An instance as 0.1.0, 0.2.0 and AWS's controller write it."""
    return {
        "AWS_INSTANCE_IPV4": address,
        "AWS_INSTANCE_PORT": "8080",
        "AWS_INIT_HEALTH_STATUS": "HEALTHY",
        "k8s.io/pod": f"{app}-{address.rpartition('.')[2]}",
        "k8s.io/namespace": world.namespace,
        "appmesh.k8s.aws/mesh": mesh,
        "appmesh.k8s.aws/virtualNode": "same",
        "app": app,
    }


async def served_before(world, service, name="web", *, recorded_mesh=None, **spec):
    """A VirtualNode as AWS's controller leaves it, or with a mesh to record, as 0.1.0 and 0.2.0 do."""
    metadata = {"finalizers": [FINALIZER], "annotations": {SERVICE_ARN: service["Arn"]}}
    uid = (await world.node(name, metadata=metadata, awsName="same", **spec))["metadata"]["uid"]
    if recorded_mesh:
        names = {"namespace": world.namespace, "service": "web", "mesh": recorded_mesh, "node": "same"}
        await world.annotate(name, {RECORD: json.dumps({"uid": uid, "registrations": [names]})})


async def register(world, address, attributes):
    request = {"ServiceId": (await world.service())["Id"], "InstanceId": address, "Attributes": attributes}
    await world.aws.carry_out("RegisterInstance", request)


def deregistered(world):
    return [request["InstanceId"] for request in world.aws.sent("DeregisterInstance")]


async def marked(world, address):
    async def mark():
        return (await world.instances())[address].get(OWNER)

    return await eventually(mark)


async def finish_deleting(world, name="web"):
    await world.delete(name, wait=False)
    await world.run(name)
    await world.until(lambda status: status["state"] == "gone", name)


@pytest.mark.promise(name="careful-built-ins")
async def test_virtual_nodes_of_one_namespace_with_one_aws_name_keep_each_others_instances(world):
    await world.start(watcher=False)
    for number, name in enumerate("ab", 1):
        await world.node(name, awsName="same")
        await world.pod(f"{name}-{number}", f"10.0.0.{number}", labels={"app": name})
        await world.run(name)
        await world.at_rest(name)
    await world.run("a")
    assert deregistered(world) == []
    await finish_deleting(world, "a")
    assert list(await world.instances()) == ["10.0.0.2"]


@pytest.mark.promise(name="careful-built-ins")
async def test_a_new_virtual_node_spares_its_namesakes_in_other_clusters_old_or_new(world, monkeypatch):
    theirs = {
        "10.9.0.1": unmarked(world, "10.9.0.1", "web") | {OWNER: f"elsewhere/{world.namespace}/web"},
        "10.9.0.2": unmarked(world, "10.9.0.2", "web"),
    }
    await world.add_service(instances=theirs)
    await world.node(awsName="same", meshRef=MESH_REF)
    await world.pod("web-1", "10.0.0.1")
    await world.pod("clash", "10.9.0.1")
    await world.start(watcher=False)
    await world.run()
    assert deregistered(world) == []
    monkeypatch.setattr(survey, "ADOPTION_WAIT", 0)
    await world.holds("10.0.0.1", *theirs)
    await world.run()
    warnings = await world.warnings()
    assert f"elsewhere/{world.namespace}/web" in warnings["InstanceClash"]
    assert "10.9.0.2" in warnings["UnclaimedInstances"]
    await finish_deleting(world)
    assert await world.instances() == theirs


@pytest.mark.slow
async def test_at_an_upgrade_each_of_two_namesakes_adopts_and_cleans_up_its_own(world, kube):
    cluster = await kube.cluster_uid()
    apps = {"10.0.0.1": "a", "10.0.0.2": "b", "10.0.0.3": "a", "10.0.0.4": "b"}
    before = {address: unmarked(world, address, app, f"longwatch-{cluster}") for address, app in apps.items()}
    service = await world.add_service(instances=before)
    for number, name in enumerate("ab", 1):
        await served_before(world, service, name, recorded_mesh=f"longwatch-{cluster}")
        await world.pod(f"{name}-{number}", f"10.0.0.{number}", labels={"app": name})
    await world.start(watcher=False)
    await world.run("a")
    assert deregistered(world) == ["10.0.0.3"]
    await world.run("b")
    for name in "ab":
        assert not (await world.at_rest(name))["faults"]
    assert deregistered(world) == ["10.0.0.3", "10.0.0.4"]
    assert await world.instances() == {
        address: before[address] | {OWNER: f"{cluster}/{world.namespace}/{apps[address]}"}
        for address in ("10.0.0.1", "10.0.0.2")
    }


@pytest.mark.slow
@pytest.mark.parametrize("recorded_mesh", [None, "prod"])
async def test_under_a_mesh_only_what_no_cluster_adopts_is_removed_and_only_once(
    world, monkeypatch, recorded_mesh
):
    ours, dead, theirs, later = "10.0.0.1", "10.0.0.2", "10.9.0.3", "10.9.0.4"
    before = {address: unmarked(world, address, "web") for address in (ours, dead, theirs)}
    service = await world.add_service(instances=before)
    await served_before(world, service, recorded_mesh=recorded_mesh, meshRef=MESH_REF)
    await world.pod("web-1", ours)
    await world.start(watcher=False)
    await world.run()
    assert deregistered(world) == []
    await marked(world, ours)
    assert f"{dead}, {theirs}" in (await world.warnings())["UnclaimedInstances"]

    await register(world, theirs, before[theirs] | {OWNER: f"elsewhere/{world.namespace}/web"})
    monkeypatch.setattr(survey, "ADOPTION_WAIT", 0)
    await world.holds(ours, theirs)
    assert not (await world.at_rest())["faults"]

    await register(world, later, unmarked(world, later, "web"))
    await world.run()
    await finish_deleting(world)
    assert deregistered(world) == [dead, ours]


@pytest.mark.slow
async def test_a_deletion_before_the_upgrade_spares_a_namesake_and_leaves_nothing_behind(world, monkeypatch):
    apps = {"10.0.0.1": "a", "10.0.0.2": "b", "10.0.0.3": "a"}
    service = await world.add_service(instances={ip: unmarked(world, ip, app) for ip, app in apps.items()})
    for number, name in enumerate("ab", 1):
        await served_before(world, service, name, meshRef=MESH_REF)
        await world.pod(f"{name}-{number}", f"10.0.0.{number}", labels={"app": name})
    await world.delete("a", wait=False)
    await world.start(watcher=False)
    await world.run("a")
    assert deregistered(world) == ["10.0.0.1"]
    await world.run("b")
    await marked(world, "10.0.0.2")
    assert await world.get("a")

    monkeypatch.setattr(survey, "ADOPTION_WAIT", 0)
    await world.until(lambda status: status["state"] == "gone", "a")
    assert list(await world.instances()) == ["10.0.0.2"]
