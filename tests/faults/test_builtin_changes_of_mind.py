"""Objects that are wanted again, replaced under their name, or deleted with their namespace."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from longwatch.controllers.cloudmap.rules.objects import VIRTUAL_NODE
from longwatch.controllers.clusterprofile.rules import CLUSTER
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.skyhook.rules import SKYHOOK
from longwatch.kube import DEPLOYMENT, EVENT, NAMESPACE, NODE, POD, POD_DISRUPTION_BUDGET
from longwatch.testing import eventually
from tests.support.cloudmap import world  # noqa: F401
from tests.support.eviction import create_autoscaler, set_cordon
from tests.support.lives import ClusterProfileLife, CordonLife, SkyhookLife, SurgeLife
from tests.support.lives_outside import CloudMapLife, bench, cloud_bench  # noqa: F401
from tests.support.skyhook import GPUS, skyhook_object

# ruff: noqa: F811


@asynccontextmanager
async def lived(on, kind, stages=1):
    """A life that has come to rest after its first stages, and the summary that it has then."""
    async with on.born(kind) as life:
        edits = life.stages()
        for number in range(stages):
            summary = await anext(edits)
            if not number:
                await life.begin()
            await life.reaches(summary)
        life.wire.writes.clear()
        yield life, summary


@asynccontextmanager
async def between_two_passes(life):
    """No pass sees the state in the middle of the block, as if it all fell into one debounce window."""
    held = life.api.hold(times=None)
    yield
    held.release()


def lasting(life):
    return [write.what for write in life.wire.writes if write.lasting]


@pytest.mark.slow
async def test_a_surge_stays_if_its_node_is_cordoned_again_after_the_plan_to_end_it(bench):
    async with lived(bench, SurgeLife, 2) as (life, surged):
        cooling = life.api.hold(verb="patch", resource="evictionautoscalers/status", after=True)
        await set_cordon(life.kube, life.name, False)
        await cooling.reached()
        # Once the cooldown is over, the next pass plans the end. The HPAs are its last read.
        await asyncio.sleep(1)
        planned = life.api.hold(verb="list", resource="horizontalpodautoscalers", after=True)
        cooling.release()
        await planned.reached()
        await set_cordon(life.kube, life.name)
        planned.release()
        await life.reaches(surged)
        assert not lasting(life)


@pytest.mark.slow
async def test_a_service_that_is_wanted_again_after_the_plan_to_delete_it_stays(cloud_bench):
    async with lived(cloud_bench, CloudMapLife) as (life, _):
        world, old = life.world, f"{life.name}-old"
        await world.change(podSelector=None)
        await life.reaches(({"RUN-old": {}}, ["RUN-old"], ["web-1"]))
        life.wire.writes.clear()
        # The step that deletes services begins by reading the VirtualNode, right after this write.
        life.api.call(
            lambda _: world.move(serviceName=old),
            after=True,
            verb="patch",
            where=lambda request: b"cloudMapServiceARN" in request.body,
        )
        await world.move(serviceName=f"{life.name}-new")
        await eventually(lambda: "DeleteService RUN-new" in lasting(life))
        await life.reaches(({"RUN-old": {}}, ["RUN-old"], ["web-1"]))
        assert lasting(life) == ["CreateService RUN-new", "DeleteService RUN-new"]


async def test_cordon_tells_an_autoscaler_that_replaced_another(bench):
    async with lived(bench, CordonLife) as (life, told):
        async with between_two_passes(life):
            await life.delete(EVICTION_AUTOSCALER, "web")
            await create_autoscaler(life.kube, life.name)
        await life.reaches(told)


async def test_a_deployment_replaced_in_mid_surge_returns_to_its_own_count(bench):
    async with lived(bench, SurgeLife, 2) as (life, _):
        async with between_two_passes(life):
            await life.delete(DEPLOYMENT, "web")
            # The very count that the old one was raised to, so only the marks tell the two apart.
            await life.deploy(2)
            await set_cordon(life.kube, life.name, False)
        await life.reaches(([2], [2]))
        assert not lasting(life)


async def test_a_budget_that_replaced_another_gets_an_autoscaler_of_its_own(bench):
    async with lived(bench, SurgeLife, 2) as (life, surged):
        async with between_two_passes(life):
            await life.delete(POD_DISRUPTION_BUDGET, "web")
            await life.protect()
        budget = (await life.objects(POD_DISRUPTION_BUDGET))["web"]

        async def owned_by_the_new_budget():
            found = (await life.objects(EVICTION_AUTOSCALER)).values()
            owners = [owner["uid"] for each in found for owner in each["metadata"]["ownerReferences"]]
            return owners == [budget["metadata"]["uid"]]

        await eventually(owned_by_the_new_budget)
        await life.reaches(surged)


async def test_a_node_that_replaced_another_is_labelled(bench):
    async with lived(bench, SkyhookLife) as (life, labelled):
        async with between_two_passes(life):
            await life.delete(NODE, f"{life.name}-a")
            await life.add_node("a")
        await life.reaches(labelled)


async def test_a_skyhook_that_replaced_another_is_told_its_counts(bench):
    async with lived(bench, SkyhookLife) as (life, labelled):
        async with between_two_passes(life):
            await life.delete(SKYHOOK, life.name)
            new = await life.kube.create(SKYHOOK, life.own(skyhook_object(life.name, GPUS)))
        await eventually(lambda: life.kube.list(EVENT, fields={"regarding.uid": new["metadata"]["uid"]}))
        await life.reaches(labelled)


async def test_a_cluster_that_replaced_another_does_not_inherit_its_status(bench):
    async with lived(bench, ClusterProfileLife) as (life, profiles):
        async with between_two_passes(life):
            await life.delete(CLUSTER, f"{life.name}-a")
            await life.add_cluster("a", None)
        state = await life.reaches(profiles | {"RUN-a": ("", None)})
        assert not any(state["ClusterProfile"]["RUN-a"]["status"].values())


async def test_a_pod_that_replaced_another_has_its_own_instance_and_gate(cloud_bench):
    async with lived(cloud_bench, CloudMapLife) as (life, (_, recorded, gates)):
        async with between_two_passes(life):
            await life.delete(POD, "web-1", grace_period=0)
            await life.world.pod("web-1", "10.0.0.3", gated=True)
        await life.reaches(({"RUN-old": {"10.0.0.2": "HEALTHY", "10.0.0.3": "HEALTHY"}}, recorded, gates))


@pytest.mark.slow
async def test_a_virtual_node_forced_away_and_replaced_is_claimed_and_does_not_own_the_old_service(
    cloud_bench,
):
    async with lived(cloud_bench, CloudMapLife) as (life, served):
        async with between_two_passes(life):
            await life.patch(VIRTUAL_NODE, "web", {"metadata": {"finalizers": None}})
            await life.delete(VIRTUAL_NODE, "web")
            await life.add_virtual_node()
        await life.reaches(served)
        assert not lasting(life)
        await life.delete(VIRTUAL_NODE, "web")
        await life.reaches(({"RUN-old": {}}, [], ["web-1"]), gone=True)


@pytest.mark.slow
async def test_namespaces_that_hold_the_finalizers_of_surge_and_cloudmap_finish_deleting(cloud_bench):
    async def delete_namespace(kind, stages, held, left):
        async with lived(cloud_bench, kind, stages) as (life, _):
            assert (await life.objects(held))["web"]["metadata"]["finalizers"]
            await life.delete(NAMESPACE, life.name)
            # The namespace controller would wait out the pods' grace period, since they have no kubelet.
            for pod in await life.objects(POD):
                await life.delete(POD, pod, grace_period=0)

            async def gone():
                return not await life.kube.get(NAMESPACE, life.name)

            await eventually(gone, 90)
            await life.reaches(left, gone=True)

    async with asyncio.TaskGroup() as both:
        both.create_task(delete_namespace(SurgeLife, 2, EVICTION_AUTOSCALER, ([], [])))
        both.create_task(delete_namespace(CloudMapLife, 1, VIRTUAL_NODE, ({}, [], [])))
