"""Which budgets get an EvictionAutoScaler, and what is reported where no surge can help."""

# ruff: noqa: F811

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.kube import HORIZONTAL_POD_AUTOSCALER, POD, POD_DISRUPTION_BUDGET, owner_reference
from longwatch.testing import eventually
from tests.controllers.cordon.objects import create_autoscaler, create_budget, create_pod, set_cordon
from tests.controllers.surge.cluster import (
    patient_surge,
    shop,  # noqa: F401
)
from tests.controllers.surge.objects import deployment, hpa


async def test_autoscalers_come_with_the_opt_in_and_only_generated_ones_go_with_the_opt_out(
    shop, kube, namespace
):
    await shop.opt(None)
    await shop.deploy()
    await shop.deploy("users")
    await create_autoscaler(kube, namespace, "users")
    await shop.start(patient_surge)
    await shop.reports("Ready/Reconciled", "users")
    assert (await shop.harness.settled(patient_surge, shop.key))["state"] == "gone"
    assert not await shop.get(EVICTION_AUTOSCALER)

    await shop.opt("true")
    made, budget = await shop.reports("Ready/Reconciled"), await shop.get(POD_DISRUPTION_BUDGET)
    assert made["spec"] == {"targetKind": "deployment", "targetName": "web"}
    assert made["metadata"]["annotations"] == {"ownedBy": "EvictionAutoScaler", "target": "web"}
    assert made["metadata"]["ownerReferences"] == [owner_reference(budget)]

    await shop.opt("maybe")
    await shop.reports("Degraded/InvalidAnnotation")
    await shop.opt("false")
    await shop.until(EVICTION_AUTOSCALER, lambda obj: not obj)
    await shop.harness.settled(patient_surge, f"{namespace}/users")
    assert await shop.get(EVICTION_AUTOSCALER, "users")


async def test_a_listed_namespaces_budget_is_served_as_soon_as_its_deployment_comes(shop, kube, namespace):
    await shop.opt(None)
    await create_budget(kube, namespace)
    await shop.start(patient_surge.configured(surge_namespaces=namespace))
    await shop.harness.settled(patient_surge, shop.key)
    await shop.create(deployment("shop", labels={"app": "web"}))
    assert (await shop.reports("Ready/Reconciled"))["spec"]["targetName"] == "shop"


async def test_a_budget_that_selects_a_label_of_the_pods_alone_finds_their_deployment(shop, kube, namespace):
    await shop.deploy()
    await create_budget(kube, namespace, "tagged")
    await shop.start(patient_surge)
    (pod,) = await kube.list(POD, namespace)
    await shop.patch(POD, {"metadata": {"labels": {"tagged": "yes"}}}, pod["metadata"]["name"])
    selector = {"matchLabels": {"app": None, "tagged": "yes"}}
    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"selector": selector}}, "tagged")
    assert (await shop.reports("Ready/Reconciled", "tagged"))["spec"]["targetName"] == "web"


async def test_each_repair_of_a_users_autoscaler_is_noticed(shop, kube, namespace):
    await create_autoscaler(kube, namespace, targetKind="statefulset", targetName="../web")
    await shop.start(patient_surge)
    await shop.reports("Degraded/NoPdb")
    await create_budget(kube, namespace)
    assert (
        "StatefulSet" in (await shop.reports("Degraded/InvalidTarget"))["status"]["conditions"][0]["message"]
    )
    await shop.patch(EVICTION_AUTOSCALER, {"spec": {"targetKind": "deployment"}})
    await shop.reports("Degraded/MissingTarget")
    await shop.patch(EVICTION_AUTOSCALER, {"spec": {"targetName": "web"}})
    await shop.create(deployment())
    await shop.reports("Ready/Reconciled")
    assert [event["type"] for event in await shop.events("InvalidTarget")] == ["Warning"]


async def test_each_obstacle_is_named_in_the_condition_and_an_event_until_the_surge_can_begin(shop):
    await shop.create(hpa(1, 1))
    await shop.block(max_surge="Recreate", budget={"minAvailable": None, "maxUnavailable": 0})
    await shop.start(patient_surge.configured(zero_surge_override="1"))
    await shop.reports("Degraded/BudgetAllowsNoDisruption")
    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"minAvailable": 1, "maxUnavailable": None}})
    await shop.reports("Degraded/AutoscalerAtMaximum")
    await shop.rests_at(1)
    for reason in ("BudgetAllowsNoDisruption", "AutoscalerAtMaximum"):
        assert [event["type"] for event in await shop.events(reason)] == ["Warning"]
    await shop.patch(HORIZONTAL_POD_AUTOSCALER, {"spec": {"maxReplicas": 2}})
    await shop.surged_to(2)
    await shop.reports("Ready/Reconciled")


async def test_a_blocked_budget_over_no_deployment_gets_an_event_and_no_autoscaler(shop, kube, namespace):
    await create_pod(kube, namespace, "database-0", shop.nodes[0])
    await create_budget(kube, namespace)
    await shop.healthy(1)
    await shop.opt(None)  # Only the flag says that the namespace takes part.
    await shop.start(patient_surge.configured(surge_namespaces=namespace))
    await shop.harness.settled(patient_surge, shop.key)
    await set_cordon(kube, shop.nodes[0])
    (event,) = await eventually(lambda: shop.events("InvalidTarget"))
    assert event["regarding"]["kind"] == "PodDisruptionBudget"
    assert not await shop.get(EVICTION_AUTOSCALER)
