"""The surge controller behind a proxy that refuses, delays and counts its requests."""

# ruff: noqa: F811

import pytest

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.kube import DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER
from longwatch.testing import eventually
from tests.controllers.cordon.objects import set_cordon
from tests.controllers.surge.cluster import (
    patient_surge,
    shop,  # noqa: F401
    surge,
)
from tests.controllers.surge.objects import condition, hpa


@pytest.mark.parametrize("resource", ["evictionautoscalers", "deployments", "horizontalpodautoscalers"])
async def test_a_refused_write_is_reported_and_the_surge_begins_once_it_is_allowed(api, shop, resource):
    if resource == "horizontalpodautoscalers":
        await shop.create(hpa())
    await shop.block()
    api.fail(403, verb="patch", resource=resource, times=None)
    await shop.start(surge, kubeconfig=api.kubeconfig, watcher=False)
    status = await shop.harness.settled(surge, shop.key)
    await shop.reports("Degraded/SurgeForbidden")
    assert (status["failures"], status["faults"][0]["reason"]) == (0, "SurgeForbidden")
    await shop.rests_at(1)
    api.heal()  # No watcher runs, so only the key's own timer can notice this.
    await shop.surged_to(2)
    await shop.until(EVICTION_AUTOSCALER, lambda obj: "SurgeForbidden" not in condition(obj))


async def test_a_conflict_and_a_lost_answer_are_retried_without_doubling_the_surge(api, shop):
    await shop.block(max_surge=10)
    api.fail(409, verb="patch", resource="deployments")
    lost = api.fail(500, after=True, verb="patch", resource="deployments", skip=1)
    await shop.start(patient_surge, kubeconfig=api.kubeconfig)
    await lost.reached()
    await shop.harness.settled(surge, shop.key)
    await shop.surged_to(2)
    assert condition(await shop.get(EVICTION_AUTOSCALER)) == "Ready/Reconciled"
    assert not any(b"Degraded" in request.body for request in api.writes)


@pytest.mark.slow
@pytest.mark.promise(name="fresh-writes")
async def test_a_users_rescale_just_before_the_scale_back_lands_is_kept(api, shop):
    await shop.block()
    await shop.start(surge, kubeconfig=api.kubeconfig)
    await shop.surged_to(2)
    held = api.hold(verb="patch", resource="deployments")
    await shop.uncordon()
    assert (await held.reached()).json["spec"] == {"replicas": 1}
    await shop.patch(DEPLOYMENT, {"spec": {"replicas": 4}})
    held.release()
    await shop.rests_at(4)


async def test_a_scale_back_reads_everything_again(api, shop, kube):
    await shop.block()
    await shop.start(patient_surge, kubeconfig=api.kubeconfig)
    await shop.surged_to(2)
    await shop.healthy(2)
    await shop.harness.settled(surge, shop.key)
    await shop.harness.stop()
    await shop.opt("false")
    api.call(lambda _: shop.opt("true"), after=True, verb="list", resource="horizontalpodautoscalers")
    await shop.start(patient_surge, kubeconfig=api.kubeconfig, watcher=False)
    await shop.harness.reconcile(surge, shop.key)
    await shop.surged_to(2)
    assert not await shop.events("ScaledBack")


@pytest.mark.parametrize(("verb", "resource"), [("get", "nodes"), ("list", "pods")])
@pytest.mark.promise(name="fresh-writes")
async def test_what_could_not_be_read_is_not_taken_for_the_end_of_the_drain(api, shop, verb, resource):
    await shop.block()
    await shop.start(surge, kubeconfig=api.kubeconfig)
    await shop.surged_to(2)
    api.fail(403, verb=verb, resource=resource, times=None)

    async def failed_twice():
        return (await shop.harness.status(surge, shop.key))["failures"] >= 2

    await eventually(failed_twice)
    assert not await shop.events("ScaledBack")


async def test_a_surge_whose_autoscaler_was_forced_away_while_longwatch_was_down_is_undone(shop):
    await shop.create(hpa())
    await shop.block()
    await shop.start(patient_surge)
    await shop.surged_to(2)
    await shop.harness.stop()
    await shop.opt(None)
    await shop.patch(EVICTION_AUTOSCALER, {"metadata": {"finalizers": None}})
    await shop.delete(EVICTION_AUTOSCALER)
    await shop.start(patient_surge)
    await shop.rests_at(1, HORIZONTAL_POD_AUTOSCALER)


@pytest.mark.promise(name="no-needless-work")
async def test_a_settled_key_costs_eight_reads_and_lists_no_pods(api, shop, kube):
    await shop.deploy(replicas=3, budget={"minAvailable": 1})
    await set_cordon(kube, shop.nodes[0])
    await shop.start(patient_surge, kubeconfig=api.kubeconfig, watcher=False)
    await shop.harness.settled(surge, shop.key)
    api.requests.clear()
    await shop.harness.reconcile(surge, shop.key)
    assert (len(api.reads), api.writes) == (8, [])
    assert not api.seen(resource="pods")
