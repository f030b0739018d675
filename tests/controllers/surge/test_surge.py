"""Surges from beginning to end, on real Deployments and budgets."""

# ruff: noqa: F811

import pytest

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge.rules.marks import MARKER, ORIGINAL
from longwatch.controllers.surge.rules.objects import FINALIZER
from longwatch.controllers.surge.rules.scalers import PAUSED_SCALE_OUT, SCALED_OBJECT
from longwatch.kube import DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER, POD, POD_DISRUPTION_BUDGET, find_condition
from longwatch.testing import eventually
from tests.controllers.cordon.objects import create_autoscaler, create_budget, set_cordon
from tests.controllers.surge.cluster import (
    patient_surge,
    shop,  # noqa: F401
    surge,
)
from tests.controllers.surge.objects import azures_marks, deployment, hpa, marks, scaled_object
from tests.kube.objects import CRD


@pytest.fixture
async def keda(kube):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": SCALED_OBJECT.group,
        "scope": "Namespaced",
        "names": {"kind": SCALED_OBJECT.name, "plural": SCALED_OBJECT.plural},
        "versions": [{"name": SCALED_OBJECT.version, "served": True, "storage": True, "schema": schema}],
    }
    name = "scaledobjects.keda.sh"
    await kube.create(CRD, {"metadata": {"name": name}, "spec": spec})

    async def established():
        conditions = (await kube.get(CRD, name))["status"].get("conditions")
        return (find_condition(conditions, "Established") or {}).get("status") == "True"

    await eventually(established)
    yield
    await kube.delete(CRD, name)


async def test_a_cordon_alone_brings_a_surge_which_lasts_until_the_uncordon(shop, kube):
    await shop.deploy()
    await shop.start(surge)
    await shop.harness.settled(surge, shop.key)
    await set_cordon(kube, shop.nodes[0])
    assert marks(await shop.surged_to(2)).items() >= {MARKER: "2", ORIGINAL: "1"}.items()
    assert (await shop.get(EVICTION_AUTOSCALER))["metadata"]["finalizers"] == [FINALIZER]

    async def two_cooldowns_have_passed():
        recent = (await shop.harness.status(surge, shop.key))["recent"]
        return sum(each["causes"][0]["kind"] == "timer" for each in recent) >= 2

    await eventually(two_cooldowns_have_passed)
    assert not await shop.events("ScaledBack")
    await shop.uncordon()
    await shop.rests_at(1)
    await shop.harness.settled(surge, shop.key)
    autoscaler = await shop.until(EVICTION_AUTOSCALER, lambda obj: not obj["metadata"].get("finalizers"))
    status, metadata = autoscaler["status"], (await shop.get())["metadata"]
    assert (status["minReplicas"], status["deploymentGeneration"]) == (1, metadata["generation"])
    assert [event["note"] for event in await shop.events("Surged") + await shop.events("ScaledBack")] == [
        "Raised replicas from 1 to 2 for the budget web",
        "Lowered replicas from 2 to 1 for the budget web",
    ]


async def test_the_surge_grows_as_more_nodes_are_cordoned(shop, kube):
    await shop.deploy(max_surge=10)
    await shop.start(patient_surge)
    await shop.add_node()
    await set_cordon(kube, shop.nodes[0])
    await shop.surged_to(2)
    await shop.healthy(2)
    await set_cordon(kube, shop.nodes[1])
    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"minAvailable": 2}})  # It blocks again.
    assert marks(await shop.surged_to(3))[ORIGINAL] == "1"


async def test_an_hpas_floor_is_raised_from_the_running_replicas_and_put_back(shop):
    await shop.create(hpa(1, 10))
    await shop.block(replicas=3)
    await shop.start(surge)
    assert marks(await shop.surged_to(4, HORIZONTAL_POD_AUTOSCALER))[ORIGINAL] == "1"
    assert MARKER not in marks(await shop.surged_to(4))
    await shop.uncordon()
    await shop.rests_at(1, HORIZONTAL_POD_AUTOSCALER)
    await shop.rests_at(4)


@pytest.mark.slow
async def test_a_scaled_objects_floor_is_raised_once_it_may_scale_out_and_goes_back_to_zero(keda, shop):
    await shop.create(scaled_object(0, annotations={PAUSED_SCALE_OUT: "true"}))
    await shop.create(hpa(labels={"scaledobject.keda.sh/name": "web"}))
    await shop.block()
    await shop.start(patient_surge)
    await shop.degraded("AutoscalerPaused")
    await shop.patch(SCALED_OBJECT, {"metadata": {"annotations": {PAUSED_SCALE_OUT: None}}})
    await shop.surged_to(2, SCALED_OBJECT)
    await shop.surged_to(2)
    await shop.opt("false")
    await shop.rests_at(0, SCALED_OBJECT)
    await shop.rests_at(1, HORIZONTAL_POD_AUTOSCALER)


async def test_a_surge_begun_by_azures_controller_is_finished(shop, kube, namespace):
    await shop.deploy(replicas=2, budget={"minAvailable": 1}, annotations=azures_marks(1, 2))
    eviction = {"podName": "web-1", "evictionTime": "2020-01-01T00:00:00Z"}
    await create_autoscaler(kube, namespace, lastEviction=eviction)
    await shop.start(surge)
    await shop.rests_at(1)
    await shop.until(EVICTION_AUTOSCALER, lambda obj: obj["status"].get("lastEviction") == eviction)


async def test_a_user_who_rescales_in_mid_surge_keeps_their_number(shop):
    await shop.block()
    await shop.start(patient_surge)
    await shop.surged_to(2)
    await shop.kubectl("scale", "deployment/web", "--replicas=5")
    await shop.rests_at(5)
    await shop.healthy(5)
    await shop.harness.settled(surge, shop.key)
    await shop.rests_at(5)
    assert (await shop.get(EVICTION_AUTOSCALER))["status"]["minReplicas"] == 5


@pytest.mark.slow
async def test_kubectl_rollout_undo_does_not_strand_a_surge(shop):
    await shop.deploy()
    await shop.kubectl("set", "image", "deployment/web", "main=second")
    await shop.kubectl("rollout", "status", "deployment/web")
    await set_cordon(shop.kube, shop.nodes[0])
    await shop.start(patient_surge)
    await shop.surged_to(2)
    await shop.harness.stop()
    await shop.kubectl("rollout", "undo", "deployment/web")
    assert MARKER not in marks(await shop.get())
    await shop.uncordon()
    await shop.start(surge)
    await shop.rests_at(1)


@pytest.mark.parametrize("kind", [POD_DISRUPTION_BUDGET, EVICTION_AUTOSCALER], ids=lambda kind: kind.name)
async def test_deleting_the_budget_or_the_autoscaler_undoes_the_surge_and_ends_the_workflow(shop, kind):
    await shop.block()
    await shop.start(patient_surge)
    await shop.surged_to(2)
    await shop.opt(None)
    await shop.delete(kind)
    await shop.rests_at(1)
    await shop.until(EVICTION_AUTOSCALER, lambda obj: not obj)

    async def gone():
        return (await shop.harness.status(surge, shop.key))["state"] == "gone"

    await eventually(gone)


async def test_two_budgets_share_a_surge_until_the_last_lets_go(shop, kube, namespace):
    await shop.create(deployment(replicas=2))
    for name in ("web", "second"):
        await create_budget(kube, namespace, name, selector={"matchLabels": {"half": name}})
    await shop.until(DEPLOYMENT, lambda obj: obj["status"].get("readyReplicas") == 2)
    for name, pod in zip(("web", "second"), await shop.pods(), strict=True):
        await shop.patch(POD, {"metadata": {"labels": {"half": name}}}, pod)
        await shop.healthy(1, name)
    await set_cordon(kube, shop.nodes[0])
    await shop.start(patient_surge)
    await shop.until(DEPLOYMENT, lambda obj: "second,web" in marks(obj).values())
    await shop.delete(POD_DISRUPTION_BUDGET)
    await shop.until(EVICTION_AUTOSCALER, lambda obj: not obj)
    await shop.surged_to(3)
    await shop.delete(POD_DISRUPTION_BUDGET, "second")
    await shop.rests_at(2)


async def test_the_target_follows_the_budgets_selector_and_the_old_one_is_restored(shop):
    await shop.block()
    await shop.create(deployment("other"))
    await shop.start(patient_surge)
    await shop.surged_to(2)
    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"selector": {"matchLabels": {"app": "other"}}}})
    await shop.until(EVICTION_AUTOSCALER, lambda obj: obj["spec"]["targetName"] == "other")
    assert (await shop.get())["spec"]["replicas"] == 1
