"""Which service a name means: namespaces of one name, shared namespaces, and names that differ in case."""

import json

import pytest

from longwatch.controllers.cloudmap.rules.objects import RECORD, SERVICE_ARN, VIRTUAL_NODE
from tests.controllers.cloudmap.aws_proxy import OWNER, Refusal
from tests.controllers.cloudmap.objects import (
    pod_status,
    world,  # noqa: F401
)

# ruff: noqa: F811


async def private_namespace(world, name):
    return await world.cloud_namespace(name, "CreatePrivateDnsNamespace", Vpc=world.namespace)


async def annotate(world, arn):
    patch = {"metadata": {"annotations": {SERVICE_ARN: arn}}}
    await world.kube.patch(VIRTUAL_NODE, "web", world.namespace, patch)


@pytest.mark.promise(name="careful-built-ins")
async def test_of_two_namespaces_with_one_name_none_is_guessed_and_the_one_with_the_service_is_used(world):
    twin = await private_namespace(world, world.namespace)
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False)
    await world.run()
    warning = (await world.warnings())["AmbiguousNamespace"]
    assert twin in warning
    assert world.cloud_id in warning
    assert "finalizers" not in (await world.get())["metadata"]

    await world.add_service(NamespaceId=twin)
    await world.holds("10.0.0.1", namespace_id=twin)
    assert not world.aws.sent("CreateService")


async def test_if_both_namespaces_have_the_service_the_arn_decides_and_then_our_instances_do(world, harness):
    twin = await private_namespace(world, world.namespace)
    await world.add_service()
    meant = await world.add_service(NamespaceId=twin)
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False)
    await world.run()
    assert "AmbiguousNamespace" in await world.warnings()
    assert not world.aws.sent("RegisterInstance")

    await annotate(world, meant["Arn"])
    await world.settled()
    await world.holds("10.0.0.1", namespace_id=twin)

    await harness.client.get_workflow_handle(f"{harness.instance}/cloudmap/{world.namespace}/web").terminate()
    await annotate(world, None)
    await world.delete(wait=False)
    await world.run()
    await world.holds(namespace_id=twin)
    assert {request["ServiceId"] for request in world.aws.sent("RegisterInstance")} == {meant["Id"]}


async def test_a_shared_namespace_is_named_by_arn_from_creation_to_deletion(world, harness):
    aws = world.aws
    aws.shared = True
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False, enable_custom_health_check=True)
    await world.settled()
    await world.holds("10.0.0.1")

    await harness.client.get_workflow_handle(f"{harness.instance}/cloudmap/{world.namespace}/web").terminate()
    await world.set_status("web-1", pod_status("10.0.0.1", ready=False))
    aws.calls.clear()
    assert (await world.run())["outcome"] != "failed"
    assert [request["Status"] for request in aws.sent("UpdateInstanceCustomHealthStatus")] == ["UNHEALTHY"]
    assert not aws.sent("ListServices")

    await world.delete(wait=False)
    await world.run()
    await world.until(lambda status: status["state"] == "gone")
    assert not await world.service()
    assert {request["OwnerAccount"] for request in aws.sent("GetOperation")} == {OWNER}


async def test_a_service_that_someone_creates_first_in_a_shared_dns_namespace_is_adopted(world):
    name = f"dns.{world.namespace}"
    private = await private_namespace(world, name)
    world.aws.shared = True
    world.aws.before["CreateService"] = lambda: world.add_service("WEB", NamespaceId=private)
    world.aws.refuse["CreateService"] = lambda *_: Refusal("ServiceAlreadyExists")
    await world.node(cloud=name)
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False)
    assert (await world.run())["outcome"] != "failed"
    assert set(await world.instances("WEB", private)) == {"10.0.0.1"}


async def test_case_matters_in_an_http_namespace_and_not_in_a_dns_one_even_across_a_rename(world):
    name = f"dns.{world.namespace}"
    private = await private_namespace(world, name)
    await world.add_service("Web", NamespaceId=private)
    await world.add_service("Web")
    await world.node(cloud=name)
    await world.node("http")
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False)
    await world.run("http")
    await world.settled()
    assert [request["NamespaceId"] for request in world.aws.sent("CreateService")] == [world.cloud_id]

    await world.move(serviceName="WEB")
    await world.settled()
    await world.at_rest()
    assert set(await world.instances("Web", private)) == {"10.0.0.1"}
    assert not world.aws.sent("DeregisterInstance")
    record = json.loads((await world.get())["metadata"]["annotations"][RECORD])
    assert [each["service"] for each in record["registrations"]] == ["WEB"]
