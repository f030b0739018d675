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
from tests.controllers.cloudmap.objects import world  # noqa: F401
from tests.controllers.cordon.objects import create_autoscaler, set_cordon
from tests.controllers.skyhook.objects import GPUS, skyhook_object
from tests.faults.scenarios import ClusterProfileScenario, CordonScenario, SkyhookScenario, SurgeScenario
from tests.faults.scenarios_outside import (
    CloudMapScenario,
    bench,  # noqa: F401
    cloud_bench,  # noqa: F401
)

# ruff: noqa: F811


@asynccontextmanager
async def played(on, kind, stages=1):
    """A scenario that has come to rest after its first stages, and the summary that it has then."""
    async with on.set_up(kind) as scenario:
        edits = scenario.stages()
        for number in range(stages):
            summary = await anext(edits)
            if not number:
                await scenario.begin()
            await scenario.reaches(summary)
        scenario.wire.writes.clear()
        yield scenario, summary


@asynccontextmanager
async def between_two_passes(scenario):
    """No pass sees the state in the middle of the block, as if it all fell into one debounce window."""
    held = scenario.api.hold(times=None)
    yield
    held.release()


def lasting(scenario):
    return [write.what for write in scenario.wire.writes if write.lasting]


@pytest.mark.slow
@pytest.mark.promise(name="fresh-writes")
async def test_a_surge_stays_if_its_node_is_cordoned_again_after_the_plan_to_end_it(bench):
    async with played(bench, SurgeScenario, 2) as (scenario, surged):
        cooling = scenario.api.hold(verb="patch", resource="evictionautoscalers/status", after=True)
        await set_cordon(scenario.kube, scenario.name, False)
        await cooling.reached()
        # Once the cooldown is over, the next pass plans the end. The HPAs are its last read.
        await asyncio.sleep(1)
        planned = scenario.api.hold(verb="list", resource="horizontalpodautoscalers", after=True)
        cooling.release()
        await planned.reached()
        await set_cordon(scenario.kube, scenario.name)
        planned.release()
        await scenario.reaches(surged)
        assert not lasting(scenario)


@pytest.mark.slow
async def test_a_service_that_is_wanted_again_after_the_plan_to_delete_it_stays(cloud_bench):
    async with played(cloud_bench, CloudMapScenario) as (scenario, _):
        world, old = scenario.world, f"{scenario.name}-old"
        await world.change(podSelector=None)
        await scenario.reaches(({"RUN-old": {}}, ["RUN-old"], ["web-1"]))
        scenario.wire.writes.clear()
        # The step that deletes services begins by reading the VirtualNode, right after this write.
        scenario.api.call(
            lambda _: world.move(serviceName=old),
            after=True,
            verb="patch",
            where=lambda request: b"cloudMapServiceARN" in request.body,
        )
        await world.move(serviceName=f"{scenario.name}-new")
        await eventually(lambda: "DeleteService RUN-new" in lasting(scenario))
        await scenario.reaches(({"RUN-old": {}}, ["RUN-old"], ["web-1"]))
        assert lasting(scenario) == ["CreateService RUN-new", "DeleteService RUN-new"]


async def test_cordon_tells_an_autoscaler_that_replaced_another(bench):
    async with played(bench, CordonScenario) as (scenario, told):
        async with between_two_passes(scenario):
            await scenario.delete(EVICTION_AUTOSCALER, "web")
            await create_autoscaler(scenario.kube, scenario.name)
        await scenario.reaches(told)


@pytest.mark.promise(name="fresh-writes")
async def test_a_deployment_replaced_in_mid_surge_returns_to_its_own_count(bench):
    async with played(bench, SurgeScenario, 2) as (scenario, _):
        async with between_two_passes(scenario):
            await scenario.delete(DEPLOYMENT, "web")
            # The very count that the old one was raised to, so only the marks tell the two apart.
            await scenario.deploy(2)
            await set_cordon(scenario.kube, scenario.name, False)
        await scenario.reaches(([2], [2]))
        assert not lasting(scenario)


async def test_a_budget_that_replaced_another_gets_an_autoscaler_of_its_own(bench):
    async with played(bench, SurgeScenario, 2) as (scenario, surged):
        async with between_two_passes(scenario):
            await scenario.delete(POD_DISRUPTION_BUDGET, "web")
            await scenario.protect()
        budget = (await scenario.objects(POD_DISRUPTION_BUDGET))["web"]

        async def owned_by_the_new_budget():
            found = (await scenario.objects(EVICTION_AUTOSCALER)).values()
            owners = [owner["uid"] for each in found for owner in each["metadata"]["ownerReferences"]]
            return owners == [budget["metadata"]["uid"]]

        await eventually(owned_by_the_new_budget)
        await scenario.reaches(surged)


async def test_a_node_that_replaced_another_is_labelled(bench):
    async with played(bench, SkyhookScenario) as (scenario, labelled):
        async with between_two_passes(scenario):
            await scenario.delete(NODE, f"{scenario.name}-a")
            await scenario.add_node("a")
        await scenario.reaches(labelled)


async def test_a_skyhook_that_replaced_another_is_told_its_counts(bench):
    async with played(bench, SkyhookScenario) as (scenario, labelled):
        async with between_two_passes(scenario):
            await scenario.delete(SKYHOOK, scenario.name)
            new = await scenario.kube.create(SKYHOOK, scenario.own(skyhook_object(scenario.name, GPUS)))
        await eventually(lambda: scenario.kube.list(EVENT, fields={"regarding.uid": new["metadata"]["uid"]}))
        await scenario.reaches(labelled)


async def test_a_cluster_that_replaced_another_does_not_inherit_its_status(bench):
    async with played(bench, ClusterProfileScenario) as (scenario, profiles):
        async with between_two_passes(scenario):
            await scenario.delete(CLUSTER, f"{scenario.name}-a")
            await scenario.add_cluster("a", None)
        state = await scenario.reaches(profiles | {"RUN-a": ("", None)})
        assert not any(state["ClusterProfile"]["RUN-a"]["status"].values())


@pytest.mark.promise(name="fresh-writes")
async def test_a_pod_that_replaced_another_has_its_own_instance_and_gate(cloud_bench):
    async with played(cloud_bench, CloudMapScenario) as (scenario, (_, recorded, gates)):
        async with between_two_passes(scenario):
            await scenario.delete(POD, "web-1", grace_period=0)
            await scenario.world.pod("web-1", "10.0.0.3", gated=True)
        await scenario.reaches(({"RUN-old": {"10.0.0.2": "HEALTHY", "10.0.0.3": "HEALTHY"}}, recorded, gates))


@pytest.mark.slow
async def test_a_virtual_node_forced_away_and_replaced_is_claimed_and_does_not_own_the_old_service(
    cloud_bench,
):
    async with played(cloud_bench, CloudMapScenario) as (scenario, served):
        async with between_two_passes(scenario):
            await scenario.patch(VIRTUAL_NODE, "web", {"metadata": {"finalizers": None}})
            await scenario.delete(VIRTUAL_NODE, "web")
            await scenario.add_virtual_node()
        await scenario.reaches(served)
        assert not lasting(scenario)
        await scenario.delete(VIRTUAL_NODE, "web")
        await scenario.reaches(({"RUN-old": {}}, [], ["web-1"]), gone=True)


@pytest.mark.slow
@pytest.mark.promise(name="clean-up")
async def test_namespaces_that_hold_the_finalizers_of_surge_and_cloudmap_finish_deleting(cloud_bench):
    async def delete_namespace(kind, stages, held, left):
        async with played(cloud_bench, kind, stages) as (scenario, _):
            assert (await scenario.objects(held))["web"]["metadata"]["finalizers"]
            await scenario.delete(NAMESPACE, scenario.name)
            # The namespace controller would wait out the pods' grace period, since they have no kubelet.
            for pod in await scenario.objects(POD):
                await scenario.delete(POD, pod, grace_period=0)

            async def gone():
                return not await scenario.kube.get(NAMESPACE, scenario.name)

            await eventually(gone, 90)
            await scenario.reaches(left, gone=True)

    async with asyncio.TaskGroup() as both:
        both.create_task(delete_namespace(SurgeScenario, 2, EVICTION_AUTOSCALER, ([], [])))
        both.create_task(delete_namespace(CloudMapScenario, 1, VIRTUAL_NODE, ({}, [], [])))
