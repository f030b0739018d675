"""Services: their creation, sharing, renaming and removal, and taking over from upstream's controller."""

import json
from contextlib import suppress

import pytest

from longwatch import Right
from longwatch.controllers.cloudmap import pending, survey
from longwatch.controllers.cloudmap.rules.objects import FINALIZER, MESH, RECORD, SERVICE_ARN, VIRTUAL_NODE
from longwatch.kube import NODE, KindMissing
from longwatch.testing import eventually
from tests.controllers.cloudmap.aws_proxy import Refusal
from tests.controllers.cloudmap.objects import world  # noqa: F401
from tests.kube.objects import CRD

# ruff: noqa: F811


async def test_a_dns_service_gets_records_of_the_clusters_family(world, kube):
    private = f"private.{world.namespace}"
    await world.cloud_namespace(private, "CreatePrivateDnsNamespace", Vpc=world.namespace)
    await world.pod("four", "10.0.0.1", labels={"app": "four"})
    await world.pod("six", "fd00::1", labels={"app": "six"})
    await world.start(watcher=False, cloudmap_dns_ttl=60)
    status = {"addresses": [{"type": "InternalIP", "address": "fd00::99"}]}
    await kube.create(NODE, {"metadata": {"name": f"0-{world.namespace}"}, "status": status})
    try:
        await world.node("four", service="four", cloud=private)
        await world.node("six", service="six", cloud=private)
        await world.node("empty", service="empty", cloud=private, podSelector=None)
        for name in ("four", "six", "empty"):
            await world.run(name)
    finally:
        await kube.delete(NODE, f"0-{world.namespace}")
    assert {request["Name"]: request["DnsConfig"] for request in world.aws.sent("CreateService")} == {
        name: {"RoutingPolicy": "MULTIVALUE", "DnsRecords": [{"Type": type, "TTL": 60}]}
        for name, type in {"four": "A", "six": "AAAA", "empty": "AAAA"}.items()
    }
    assert [request["InstanceId"] for request in world.aws.sent("RegisterInstance")] == [
        "10.0.0.1",
        "fd00::1",
    ]


async def test_a_missing_namespace_is_reported_holds_no_finalizer_and_is_picked_up(world):
    late = f"late.{world.namespace}"
    await world.node(cloud=late)
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False)
    await world.run()
    assert late in (await world.warnings())["NamespaceNotFound"]
    assert "finalizers" not in (await world.get())["metadata"]

    late_id = await world.cloud_namespace(late)
    await world.holds("10.0.0.1", namespace_id=late_id)

    await world.aws.moto("DeleteService", Id=(await world.service("web", late_id))["Id"])
    await world.aws.moto("DeleteNamespace", Id=late_id)
    await world.delete(wait=False)
    await world.run()
    assert not await world.get()


@pytest.mark.slow
async def test_a_shared_service_keeps_other_owners_instances_and_outlives_its_creator(world, monkeypatch):
    # b takes the address as soon as it is free, so a may never see its own deregistration in a list.
    monkeypatch.setattr(pending, "LIST_LAG", 0.5)
    await world.node("a")
    await world.pod("a-1", "10.0.0.1", labels={"app": "a"})
    await world.start()
    ours = (await world.holds("10.0.0.1"))["10.0.0.1"]
    # Another cluster has a VirtualNode of the same name and namespace.
    theirs = ours | {"appmesh.k8s.aws/mesh": "longwatch-another-cluster"}
    service_id = (await world.service())["Id"]
    await world.aws.moto("RegisterInstance", ServiceId=service_id, InstanceId="10.9.9.9", Attributes=theirs)

    await world.node("b", podSelector={"matchLabels": {"app": "a"}})
    await world.until(lambda status: status["faults"], "b")
    assert f"a_{world.namespace}" in (await world.warnings())["InstanceClash"]
    assert (await world.instances())["10.0.0.1"] == ours

    await world.delete("a")
    taken_over = await world.holds("10.0.0.1", "10.9.9.9")
    assert taken_over["10.0.0.1"]["appmesh.k8s.aws/virtualNode"] == f"b_{world.namespace}"
    await world.aws.moto("DeregisterInstance", ServiceId=service_id, InstanceId="10.9.9.9")
    await world.delete("b")
    assert await world.service()
    assert not world.aws.sent("DeleteService")


@pytest.mark.slow
async def test_new_names_are_filled_before_the_old_are_emptied(world):
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    await world.pod("web-2", "10.0.0.2")
    await world.start()
    await world.holds("10.0.0.1", "10.0.0.2")

    await world.change(awsName="renamed")

    async def renamed():
        return {a["appmesh.k8s.aws/virtualNode"] for a in (await world.instances()).values()} == {"renamed"}

    await eventually(renamed)
    assert not world.aws.sent("DeregisterInstance")

    world.aws.refuse["CreateService"] = lambda *_: Refusal("ResourceLimitExceeded", "too many services")
    await world.move(serviceName="next")
    await world.until(lambda status: "too many services" in (status["error"] or ""))
    await world.remove_pod("web-2")
    await world.holds("10.0.0.1")

    world.aws.refuse.clear()
    await world.run()
    await world.holds("10.0.0.1", service="next")

    async def recorded_only_the_new():
        annotations = (await world.get())["metadata"]["annotations"]
        names = [(each["service"], each["node"]) for each in json.loads(annotations[RECORD])["registrations"]]
        return names == [("next", "renamed")] and annotations

    assert (await eventually(recorded_only_the_new))[SERVICE_ARN] == (await world.service("next"))["Arn"]
    assert not await world.service("web")

    await world.change(serviceDiscovery=None)
    await world.until(lambda status: status["state"] == "gone")
    assert not await world.service("next")
    assert not (await world.get())["metadata"].keys() & {"annotations", "finalizers"}


async def test_names_are_recorded_first_and_cleaned_up_though_they_changed_while_it_was_down(world, kube):
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    world.aws.refuse["CreateService"] = lambda *_: Refusal("ResourceLimitExceeded")
    await world.start(watcher=False)
    await world.run()
    metadata = (await world.get())["metadata"]
    assert (metadata["finalizers"], list(metadata["annotations"])) == ([FINALIZER], [RECORD])
    world.aws.refuse.clear()
    await world.settled()
    await world.holds("10.0.0.1")

    await world.harness.stop()
    await kube.patch(VIRTUAL_NODE, "web", world.namespace, {"metadata": {"finalizers": [FINALIZER, "a.b/c"]}})
    await world.move(serviceName="never-used")
    await world.delete(wait=False)
    await world.start()
    await world.until(lambda status: status["state"] == "gone")
    assert not await world.service()
    assert not await world.service("never-used")
    assert (await world.get())["metadata"]["finalizers"] == ["a.b/c"]


@pytest.fixture
async def mesh_crd(kube):
    """Longwatch's own CRDs have no Mesh."""
    name = f"{MESH.plural}.{MESH.group}"
    if await kube.get(CRD, name):
        yield
        return
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": MESH.group, "scope": "Cluster", "names": {"kind": MESH.name, "plural": MESH.plural}}
    spec["versions"] = [{"name": MESH.version, "served": True, "storage": True, "schema": schema}]
    await kube.create(CRD, {"metadata": {"name": name}, "spec": spec})

    async def served():
        with suppress(KindMissing):
            return await kube.list(MESH) == []

    await eventually(served)
    yield
    await kube.delete(CRD, name)


@pytest.mark.slow
async def test_a_virtual_node_that_upstream_served_keeps_its_instances(world, kube, mesh_crd, monkeypatch):
    mesh = await kube.create(MESH, {"metadata": {"name": world.namespace}, "spec": {"awsName": "prod"}})
    reference = {"name": world.namespace, "uid": mesh["metadata"]["uid"]}
    stored = {
        "AWS_INSTANCE_IPV4": "10.0.0.1",
        "AWS_INSTANCE_PORT": "8080",
        "AWS_INIT_HEALTH_STATUS": "HEALTHY",
        "k8s.io/pod": "web-1",
        "k8s.io/namespace": world.namespace,
        "appmesh.k8s.aws/mesh": "prod",
        "appmesh.k8s.aws/virtualNode": "web_prod",
        "app": "web",
    }
    try:
        service = await world.add_service(instances={"10.0.0.1": stored})
        served = {"finalizers": [FINALIZER], "annotations": {SERVICE_ARN: service["Arn"]}}
        await world.node(metadata=served, meshRef=reference, awsName="web_prod")
        await world.pod("web-1", "10.0.0.1")
        await world.start(watcher=False)
        await world.run()
        await world.at_rest()
        adopted = stored | {"cloudmap.longwatch/owner": f"{await kube.cluster_uid()}/{world.namespace}/web"}
        assert await world.instances() == {"10.0.0.1": adopted}
        assert not world.aws.sent("DeregisterInstance")
    finally:
        await kube.delete(MESH, world.namespace)
    assert (await world.run())["write_count"] == 0

    # One that was already being deleted, stuck for want of its Mesh.
    monkeypatch.setattr(survey, "ADOPTION_WAIT", 0)
    stuck = stored | {"appmesh.k8s.aws/mesh": world.namespace, "appmesh.k8s.aws/virtualNode": "stuck"}
    await world.aws.moto("RegisterInstance", ServiceId=service["Id"], InstanceId="10.0.0.2", Attributes=stuck)
    await world.node("stuck", metadata=served, meshRef=reference, awsName="stuck")
    await world.delete("stuck", wait=False)
    await world.run("stuck")
    await world.until(lambda status: status["state"] == "gone", "stuck")
    assert await world.instances() == {"10.0.0.1": adopted}


async def test_a_mesh_reference_works_without_the_mesh_crd(world, monkeypatch):
    unserved = type(MESH)("absent.longwatch/v1", "Mesh", "meshes", namespaced=False)
    monkeypatch.setattr(survey, "MESH", unserved)
    await world.node(meshRef={"name": "retired", "uid": "1"})
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False, rights=[Right(unserved, "get")])
    await world.run()
    assert (await world.instances())["10.0.0.1"]["appmesh.k8s.aws/mesh"] == "retired"


async def test_a_virtual_node_that_never_registered_is_let_go_without_aws(world):
    world.aws.refuse["ListNamespaces"] = lambda *_: Refusal("AccessDeniedException")
    await world.node(metadata={"finalizers": [FINALIZER]})
    await world.delete(wait=False)
    await world.start(watcher=False)
    assert (await world.run())["outcome"] == "gone"
    assert not await world.get()
