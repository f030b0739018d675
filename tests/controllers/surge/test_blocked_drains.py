"""Drains on real Deployments and budgets that a surge must help with care, or explain."""

# ruff: noqa: F811

import asyncio
import subprocess
from importlib import import_module

import pytest

from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    POD,
    POD_DISRUPTION_BUDGET,
    find_condition,
)
from longwatch.process.children import Child
from longwatch.testing import eventually
from tests.controllers.cordon.objects import create_budget, set_cordon, set_taint
from tests.controllers.surge.cluster import (
    patient_surge,
    shop,  # noqa: F401
    surge,
)
from tests.controllers.surge.objects import deployment, hpa

GATE = "example.com/ready"
GATED = {"spec": {"template": {"spec": {"readinessGates": [{"conditionType": GATE}]}}}}


def gated(manifest):
    """Its pods become ready only when the test opens their gate."""
    manifest["spec"]["template"]["spec"] |= GATED["spec"]["template"]["spec"]
    return manifest


async def open_gates(shop, app):
    patch = {"status": {"conditions": [{"type": GATE, "status": "True"}]}}
    for name in await eventually(lambda: shop.pods(app)):
        await shop.kube.patch(POD, name, shop.namespace, patch, type="strategic", subresource="status")


def reason(obj, type):
    return (find_condition(obj.get("status", {}).get("conditions"), type) or {}).get("reason")


@pytest.mark.slow
@pytest.mark.promise(name="careful-built-ins")
async def test_under_one_budget_for_two_deployments_the_single_replica_is_never_without_a_ready_pod(
    shop, kube
):
    await shop.create(deployment("app", 3, labels={"release": "shop", "app": "app"}))
    await shop.create(gated(deployment("db", labels={"release": "shop", "app": "db"})))
    await create_budget(kube, shop.namespace, minAvailable=4, selector={"matchLabels": {"release": "shop"}})
    await open_gates(shop, "db")
    await shop.healthy(4)
    await shop.add_node()
    await shop.start(surge)
    await shop.reports("Ready/Reconciled")
    async with shop.fewest_ready() as fewest:
        await set_cordon(kube, shop.nodes[0])
        await shop.surged_to(2, name="db")
        await shop.harness.settled(surge, shop.key)
        await shop.evict("db", "app")
        assert len(await shop.pods("db", shop.nodes[0])) == 1

        async def drained():
            await open_gates(shop, "db")
            return await shop.evict("db", "app")

        await eventually(drained)
        await open_gates(shop, "db")
        await shop.rests_at(1, name="db")
    assert fewest["db"] == 1
    assert [event["regarding"]["name"] for event in await shop.events("Surged")] == ["db"]


def released(name, replicas=1):
    return deployment(name, replicas, labels={"release": "shop", "app": name})


async def share_a_budget(shop, pods):
    selector = {"matchLabels": {"release": "shop"}}
    await create_budget(shop.kube, shop.namespace, minAvailable=pods, selector=selector)
    await shop.healthy(pods)


@pytest.mark.promise(name="careful-built-ins")
async def test_a_second_drain_cannot_spend_a_surge_on_another_workloads_only_pod(shop, kube):
    await shop.create(released("db"))
    (only,) = await eventually(lambda: shop.pods("db", shop.nodes[0]))
    await set_cordon(kube, shop.nodes[0])
    await shop.add_node()
    await shop.create(released("web"))
    await share_a_budget(shop, 2)
    await shop.uncordon()
    await set_cordon(kube, shop.nodes[1])
    await shop.start(patient_surge)
    await shop.harness.settled(surge, shop.key)
    assert not await shop.events("Surged")
    assert "also covers Deployment db" in await shop.degraded("SharedBudget")

    await set_cordon(kube, shop.nodes[0])
    await shop.evict("db")
    assert await shop.pods("db") == [only]

    # With a second replica, db can spare the eviction that a surge allows.
    await shop.uncordon()
    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"minAvailable": 3}})
    await shop.patch(DEPLOYMENT, {"spec": {"replicas": 2}}, "db")
    await shop.surged_to(2)


async def test_a_surge_under_an_hpa_is_taken_back_whole_before_a_new_workloads_only_pod_is_ready(shop, kube):
    await shop.create(hpa())
    await shop.create(released("web"))
    await share_a_budget(shop, 1)
    await shop.add_node()
    await set_cordon(kube, shop.nodes[0])
    await shop.start(patient_surge)
    await shop.surged_to(2)
    await shop.healthy(2)
    await shop.harness.settled(surge, shop.key)

    await shop.create(gated(released("db")))
    await shop.rests_at(1, HORIZONTAL_POD_AUTOSCALER)
    await shop.rests_at(1)
    assert "also covers Deployment db" in await shop.degraded("SharedBudget")


async def test_each_cause_in_the_budget_is_named_with_the_pod_and_each_repair_is_noticed(
    shop, kube, namespace
):
    await shop.block(replicas=2, budget={"minAvailable": None})
    pod = (await shop.pods())[0]
    await shop.start(patient_surge)
    message = await shop.degraded("BudgetAllowsNoDisruption")
    assert message.startswith(
        f"pod {pod} on node {shop.nodes[0]} and 1 more cannot be evicted: a budget with"
    )

    await shop.patch(POD_DISRUPTION_BUDGET, {"spec": {"maxUnavailable": 1}})
    await shop.reports("Ready/Reconciled")
    await create_budget(kube, namespace, "web-too", selector={"matchLabels": {"app": "web"}})
    assert "web and web-too" in await shop.degraded("OverlappingBudgets")
    assert "web-too and web" in await shop.degraded("OverlappingBudgets", "web-too")
    await shop.delete(POD_DISRUPTION_BUDGET, "web-too")
    await shop.reports("Ready/Reconciled")

    template = deployment(labels={"app": "web", "role": "migration"})["spec"]["template"]
    template["spec"] |= {"restartPolicy": "Never", "schedulerName": "none"}
    await shop.create({"kind": "Job", "metadata": {"name": "migrate"}, "spec": {"template": template}})
    message = await shop.degraded("BudgetSyncFailed")
    budget = await shop.get(POD_DISRUPTION_BUDGET)
    assert message.endswith(find_condition(budget["status"]["conditions"], "DisruptionAllowed")["message"])
    assert not await shop.events("Surged")


async def test_a_surge_pod_that_cannot_be_scheduled_is_named_at_once(shop, kube):
    await shop.deploy()
    (old,) = await shop.pods()
    await shop.start(patient_surge)
    await set_cordon(kube, shop.nodes[0])
    message = await shop.degraded("PodUnschedulable")
    (new,) = set(await shop.pods()) - {old}
    assert f"pod {old} on node" in message
    assert f"needs pod {new}, which cannot be scheduled: 0/" in message
    await shop.add_node()
    await shop.reports("Ready/Reconciled")


@pytest.mark.promise(name="careful-built-ins")
async def test_a_stuck_rollout_gets_no_surge_and_loses_no_healthy_pod(shop, kube):
    await shop.deploy(replicas=3)
    await shop.add_node()
    await shop.start(surge)
    async with shop.fewest_ready() as fewest:
        await shop.patch(DEPLOYMENT, GATED)
        await shop.until(DEPLOYMENT, lambda obj: obj["status"]["replicas"] == 4)
        await set_cordon(kube, shop.nodes[0])
        await shop.degraded("RolloutInProgress")
        await shop.uncordon()
        await shop.reports("Ready/Reconciled")
    assert (fewest, await shop.events("Surged")) == ({"web": 3}, [])


@pytest.mark.slow
@pytest.mark.promise(name="careful-built-ins")
async def test_a_scale_back_waits_for_a_rollout_that_got_stuck_during_the_surge(shop):
    await shop.block(replicas=3)
    await shop.start(surge)
    await shop.healthy(4)
    async with shop.fewest_ready() as fewest:
        await shop.patch(DEPLOYMENT, {"spec": GATED["spec"] | {"progressDeadlineSeconds": 1}})
        await shop.until(DEPLOYMENT, lambda obj: obj["status"]["replicas"] == 5)
        await shop.uncordon()
        await shop.until(EVICTION_AUTOSCALER, lambda obj: "stays at 4" in str(obj["status"]["conditions"]))
        await shop.surged_to(4)
        await shop.patch(DEPLOYMENT, {"spec": {"template": {"spec": {"readinessGates": None}}}})
        await shop.rests_at(3)
    assert fewest == {"web": 3}


async def test_always_allow_lets_an_unready_pod_go_without_a_surge_and_a_ready_one_gets_its_surge(shop, kube):
    await shop.create(gated(deployment()))
    await create_budget(kube, shop.namespace, unhealthyPodEvictionPolicy="AlwaysAllow")
    (name,) = await eventually(shop.pods)
    await shop.until(POD, lambda obj: obj["status"]["phase"] == "Running", name)
    await shop.add_node()
    await set_cordon(kube, shop.nodes[0])
    await shop.start(patient_surge)
    status = await shop.harness.settled(surge, shop.key)
    assert status["recent"][0]["message"] == "pods on cordoned nodes: 1, of which the budget blocks 0"
    assert not status["faults"]
    await shop.rests_at(1)
    await open_gates(shop, "web")
    await shop.surged_to(2)


@pytest.mark.parametrize(
    "taint", ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler", "example.com/drain"]
)
async def test_a_drain_by_taint_gets_a_surge_and_other_taints_get_none(shop, kube, taint):
    await shop.deploy()
    await shop.add_node()
    await set_taint(kube, shop.nodes[0], "DeletionCandidateOfClusterAutoscaler", keep=["pool"])
    await shop.start(surge.configured(cordon_taints="example.com/drain") if "example" in taint else surge)
    await shop.harness.settled(surge, shop.key)
    await shop.rests_at(1)
    async with shop.fewest_ready() as fewest:
        await set_taint(kube, shop.nodes[0], taint, keep=["pool"])
        await eventually(shop.evict)
        await shop.rests_at(1)
    assert fewest == {"web": 1}


async def test_a_percentage_budget_drains_once_max_surge_allows_the_count_in_the_message(shop, monkeypatch):
    # This also covers reading all nodes in one list.
    monkeypatch.setattr(import_module("longwatch.controllers.surge.reading"), "_NODES_READ_BY_NAME", 0)
    await shop.block(replicas=3, budget={"minAvailable": "80%"})
    await shop.start(surge)
    assert "only with 5 replicas" in await shop.degraded("SurgeTooSmall")
    await shop.patch(DEPLOYMENT, {"spec": {"strategy": {"rollingUpdate": {"maxSurge": 2}}}})
    await shop.surged_to(5)
    await eventually(shop.evict)
    await shop.rests_at(3)
    assert (await shop.get(POD_DISRUPTION_BUDGET))["metadata"]["generation"] == 1


@pytest.fixture
async def hpa_controller(stack):
    """Kubernetes' own HPA controller, which the local stack does not run. No metrics are served."""
    command = [
        stack.binary("kube-controller-manager"),
        f"--kubeconfig={stack.kubeconfig}",
        "--controllers=horizontalpodautoscaling",
        "--horizontal-pod-autoscaler-sync-period=1s",
        "--leader-elect=false",
        "--secure-port=0",
    ]
    child = Child(command, env=stack.env(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    yield
    await asyncio.to_thread(child.stop, 0)


@pytest.mark.slow
async def test_under_a_real_hpa_without_metrics_the_replicas_go_back(hpa_controller, shop):
    await shop.create(hpa(1, 4))
    await shop.block()
    await shop.until(HORIZONTAL_POD_AUTOSCALER, lambda obj: reason(obj, "ScalingActive"))
    await shop.start(surge)
    await shop.surged_to(2)
    await eventually(shop.evict)
    await shop.rests_at(1, HORIZONTAL_POD_AUTOSCALER)
    await shop.rests_at(1)


@pytest.mark.slow
@pytest.mark.promise(name="no-needless-work")
async def test_a_cordon_causes_passes_only_for_the_budgets_with_pods_on_that_node(shop, kube, namespace):
    idle = [f"app-{number}" for number in range(5)]
    await asyncio.gather(*map(shop.deploy, idle))
    await set_cordon(kube, shop.nodes[0])
    await shop.add_node()
    await shop.deploy()
    await shop.uncordon()
    await shop.start(patient_surge)

    async def passes():
        statuses = [await shop.harness.status(surge, f"{namespace}/{name}") for name in idle]
        assert {status["state"] for status in statuses} == {"idle"}
        return [status["passes"] for status in statuses]

    for name in [*idle, "web"]:
        await shop.reports("Ready/Reconciled", name)
        await shop.harness.settled(surge, f"{namespace}/{name}")
    await asyncio.sleep(1)  # For the sweep that follows the watcher's start.
    before = await eventually(passes)
    await set_cordon(kube, shop.nodes[1])
    await shop.surged_to(2)
    await shop.healthy(2)
    await set_cordon(kube, shop.nodes[1], False)
    await shop.until(EVICTION_AUTOSCALER, lambda obj: "cooldown" in str(obj["status"]["conditions"]))
    assert await passes() == before
