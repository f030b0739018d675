"""What the cloudmap controller reads, and what it does when a read fails or is behind."""

import pytest

from longwatch.controllers.cloudmap import nodes as cloudmap_nodes
from longwatch.controllers.cloudmap.rules.objects import RECORD, SERVICE_ARN
from longwatch.kube import NODE
from tests.controllers.cloudmap.aws_proxy import Refusal
from tests.controllers.cloudmap.objects import (
    cloudmap,
    world,  # noqa: F401
)
from tests.support.proxy import Proxy

# ruff: noqa: F811


@pytest.mark.slow
async def test_a_deletion_finishes_unprompted_when_two_listings_of_one_pass_disagree(world):
    await world.node()
    await world.pod("web-1", "10.0.0.1")
    await world.start(watcher=False)
    await world.run()
    await world.at_rest()
    stored = (await world.instances())["10.0.0.1"]
    target = {"ServiceId": (await world.service())["Id"], "InstanceId": "10.0.0.1"}
    await world.aws.moto("DeregisterInstance", **target)
    world.aws.calls.clear()

    async def reappear_in_the_second():
        if len(world.aws.sent("ListInstances")) == 2:
            await world.aws.moto("RegisterInstance", **target, Attributes=stored)

    world.aws.before["ListInstances"] = reappear_in_the_second
    await world.delete(wait=False)
    await world.run()
    await world.until(lambda status: status["state"] == "gone")
    assert not await world.get()
    assert len(world.aws.sent("DeregisterInstance")) == 1


async def test_an_unreadable_service_keeps_its_record_and_operations_and_holds_up_no_other(world):
    aws = world.aws
    await world.begin_a_registration()
    old, aws.holding = (await world.service())["Id"], False
    denied = Refusal("AccessDeniedException")
    aws.refuse["ListInstances"] = lambda request, _: request["ServiceId"] == old and denied
    await world.move(serviceName="next")
    assert f"could not read web in {world.namespace}" in (await world.run())["message"]
    await world.holds("10.0.0.1", service="next")
    assert '"service": "web"' in (await world.get())["metadata"]["annotations"][RECORD]
    assert old in [op["service_id"] for op in (await world.status())["details"]["operations"]]

    await aws.finish()
    aws.refuse.clear()
    await world.run()
    await world.at_rest()
    assert not await world.service("web")


@pytest.mark.parametrize(("annotated", "pages"), [("web", 0), ("first", 2), ("deleted", 2)])
async def test_a_service_is_found_by_its_arn_if_that_is_right_else_by_paging_up_to_it(
    world, annotated, pages
):
    arns = {name: (await world.add_service(name))["Arn"] for name in ("first", "web", "last")}
    arns["deleted"] = arns["web"] + "0"
    world.aws.page_size = 1
    earlier = len((await world.aws.moto("ListServices"))["Services"]) - 3
    await world.node(metadata={"annotations": {SERVICE_ARN: arns[annotated]}})
    await world.start(watcher=False)
    await world.run()
    assert (await world.get())["metadata"]["annotations"][SERVICE_ARN] == arns["web"]
    assert len(world.aws.sent("ListServices")) == (pages and earlier + pages)


async def test_a_gates_clock_runs_on_while_health_cannot_be_read(world):
    await world.node()
    await world.pod("web-1", "10.0.0.1", gated=True)
    await world.start(watcher=False, enable_custom_health_check=True, cloudmap_gate_delay="1h")
    await world.run()
    status = await world.until(lambda s: any(p["healthy"] for p in s["details"].get("probes", {}).values()))
    world.aws.refuse["GetInstancesHealthStatus"] = lambda *_: Refusal("InstanceNotFound")
    assert (await world.run())["outcome"] == "again"
    assert (await world.status())["details"]["probes"] == status["details"]["probes"]


async def test_nodes_are_read_by_name_to_register_from_the_cache_to_check_and_not_at_a_start(
    world, stack, kube, harness, monkeypatch
):
    zone, name = "topology.kubernetes.io/zone", world.namespace
    await world.node()
    await world.pod("web-1", "10.0.0.1", node=name)
    await kube.create(NODE, {"metadata": {"name": name, "labels": {zone: "a"}}})
    try:
        async with Proxy(stack.kubeconfig) as api:
            options = {"namespaces": [world.namespace], "kubeconfig": api.kubeconfig_for(stack.kubeconfig)}
            await harness.start(cloudmap, watcher=False, **options)
            await world.run()
            passes = (await world.at_rest())["passes"]
            assert {r.query["fieldSelector"] for r in api.seen(resource="nodes")} == {f"metadata.name={name}"}

            await harness.stop()
            api.requests.clear()
            await harness.start(cloudmap, **options)
            await world.until(lambda status: status["passes"] > passes and not status["running"])
            assert not api.seen(resource="nodes")

            monkeypatch.setattr(cloudmap_nodes, "_NODES_BY_NAME", 0)
            await world.run()
            assert [r.query.get("resourceVersion") for r in api.seen(resource="nodes")] == ["0"]

            await kube.patch(NODE, name, None, {"metadata": {"labels": {zone: "b"}}})
            await world.settled()
            assert (await world.instances())["10.0.0.1"]["AVAILABILITY_ZONE"] == "b"
            await harness.stop()
    finally:
        await kube.delete(NODE, name)
