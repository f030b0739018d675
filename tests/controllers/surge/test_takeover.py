"""Budgets that are generated on request, and a cluster where Azure's controller ran."""

# ruff: noqa: F811

import pytest

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.surge.rules.budgets import CREATE
from longwatch.controllers.surge.rules.objects import FINALIZER
from longwatch.controllers.surge.rules.pins import PIN, PIN_FINALIZER, SNAPSHOT
from longwatch.kube import DEPLOYMENT, HORIZONTAL_POD_AUTOSCALER, POD_DISRUPTION_BUDGET, owner_reference
from longwatch.testing import eventually
from tests.controllers.cordon.objects import create_autoscaler, create_budget
from tests.controllers.surge.cluster import (
    patient_surge,
    shop,  # noqa: F401
    surge,
)
from tests.controllers.surge.objects import azures_marks, deployment, hpa

AZURES = {"ownedBy": "EvictionAutoScaler", "target": "web"}


async def needs(shop, count):
    return await shop.until(
        POD_DISRUPTION_BUDGET, lambda obj: obj and obj["spec"].get("minAvailable") == count
    )


async def has_no_budget(shop):
    await shop.until(POD_DISRUPTION_BUDGET, lambda obj: not obj)


@pytest.mark.slow
async def test_on_request_a_budget_is_created_kept_up_and_deleted_as_its_deployment_changes(
    shop, kube, namespace
):
    await shop.opt(None)
    await shop.start(patient_surge.configured(surge_create_budgets=True, surge_enabled_by_default=True))
    await shop.create(deployment("lenient"))
    await shop.create(deployment("recreated", max_surge="Recreate"))
    web = await shop.create(deployment(replicas=2, max_unavailable=0))
    budget = await needs(shop, 2)
    assert (budget["metadata"]["annotations"], budget["spec"]["selector"]) == (
        AZURES,
        web["spec"]["selector"],
    )
    assert budget["metadata"]["ownerReferences"] == [owner_reference(web)]
    await shop.reports("Ready/Reconciled")
    (event,) = await eventually(lambda: shop.events("BudgetCouldNotBeFreed"))
    assert event["regarding"]["name"] == "recreated"
    assert len(await kube.list(POD_DISRUPTION_BUDGET, namespace)) == 1

    await shop.create(hpa(1))
    await needs(shop, 1)
    await shop.delete(HORIZONTAL_POD_AUTOSCALER)
    await needs(shop, 2)
    await create_budget(kube, namespace, "theirs", selector=web["spec"]["selector"])
    await has_no_budget(shop)
    await shop.delete(POD_DISRUPTION_BUDGET, "theirs")
    await needs(shop, 2)
    await shop.patch(DEPLOYMENT, {"metadata": {"annotations": {CREATE: "false"}}})
    await has_no_budget(shop)
    await shop.patch(DEPLOYMENT, {"metadata": {"annotations": None}})
    await needs(shop, 2)
    await shop.opt("false")
    await has_no_budget(shop)
    await shop.opt(None)
    await needs(shop, 2)


@pytest.mark.promise(name="careful-built-ins")
async def test_with_no_flag_azures_budget_follows_a_scale_down_and_none_is_created_or_deleted(shop, kube):
    await shop.create(deployment("bare", max_unavailable=0))
    await shop.deploy(replicas=3, max_unavailable=0)
    metadata = {"annotations": AZURES, "ownerReferences": [owner_reference(await shop.get())]}
    await shop.patch(POD_DISRUPTION_BUDGET, {"metadata": metadata})
    await shop.opt(None)  # Azure's controller served some namespaces without the annotation.
    await shop.start(patient_surge)
    await shop.harness.settled(surge, shop.key)
    await shop.patch(DEPLOYMENT, {"spec": {"replicas": 1}})
    await needs(shop, 1)
    for value in ("true", "false"):
        await shop.opt(value)
        for name in ("web", "bare"):
            await shop.harness.settled(surge, f"{shop.namespace}/{name}")
    await shop.patch(POD_DISRUPTION_BUDGET, {"metadata": {"annotations": {"ownedBy": None}}})
    await shop.until(POD_DISRUPTION_BUDGET, lambda obj: not obj["metadata"].get("ownerReferences"))
    assert len(await kube.list(POD_DISRUPTION_BUDGET, shop.namespace)) == 1


async def pin(shop, snapshot='{"maxUnavailable":"20%"}'):
    await shop.patch(POD_DISRUPTION_BUDGET, {"metadata": {"annotations": {PIN: "1", SNAPSHOT: snapshot}}})
    await create_autoscaler(shop.kube, shop.namespace)
    await shop.patch(EVICTION_AUTOSCALER, {"metadata": {"finalizers": [FINALIZER, PIN_FINALIZER]}})
    status = {"minReplicas": 1, "deploymentGeneration": 1, "pdbFloorPinned": True}
    await shop.kube.patch(
        EVICTION_AUTOSCALER, "web", shop.namespace, {"status": status}, subresource="status"
    )


async def test_azures_surge_and_pin_last_until_the_drain_ends_and_then_leave_nothing(shop):
    await shop.block(replicas=2, budget={"minAvailable": 1}, annotations=azures_marks(1, 2))
    await pin(shop)
    await shop.start(surge)
    await shop.harness.settled(surge, shop.key)
    await needs(shop, 1)
    await shop.uncordon()
    await shop.rests_at(1)
    autoscaler = await shop.until(EVICTION_AUTOSCALER, lambda obj: not obj["metadata"].get("finalizers"))
    budget = await shop.get(POD_DISRUPTION_BUDGET)
    assert budget["spec"] == {"maxUnavailable": "20%", "selector": {"matchLabels": {"app": "web"}}}
    assert "annotations" not in budget["metadata"]
    assert "pdbFloorPinned" not in autoscaler["status"]


@pytest.mark.parametrize("reason", ["BudgetNotRestored", "WriteForbidden"])
@pytest.mark.promise(name="careful-built-ins")
async def test_a_pinned_autoscaler_can_be_deleted_even_if_its_budget_cannot_be_restored(api, shop, reason):
    await shop.deploy()
    await shop.opt(None)
    await (pin(shop) if reason == "WriteForbidden" else pin(shop, "{"))
    api.fail(403, verb="patch", resource="poddisruptionbudgets", times=None)
    await shop.start(surge, kubeconfig=api.kubeconfig)
    await eventually(lambda: shop.events(reason))
    await shop.harness.settled(surge, shop.key)
    finalizers = (await shop.get(EVICTION_AUTOSCALER))["metadata"].get("finalizers")
    assert finalizers == ([PIN_FINALIZER] if reason == "WriteForbidden" else None)
    await shop.delete(EVICTION_AUTOSCALER)
    await shop.until(EVICTION_AUTOSCALER, lambda obj: not obj)
    await needs(shop, 1)
    if reason == "WriteForbidden":
        api.heal()
        await needs(shop, None)
