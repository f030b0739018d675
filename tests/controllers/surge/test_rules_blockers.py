"""Drains that a surge cannot help or could harm: what is reported, and what is left alone."""

import math
import random

import pytest

from longwatch.controllers.surge.rules.plan import Clocks, clocks_of, details_of
from tests.controllers.surge.model import HPA, PDB, Model, pod
from tests.controllers.surge.objects import deployment, hpa

ROLLING = {"status": {"replicas": 4, "updatedReplicas": 1}}
ROLLED = {"status": {"replicas": 4, "updatedReplicas": 4, "conditions": None}}


def test_two_budgets_on_one_pod_are_reported_though_each_allows_a_disruption():
    model = Model(deployment())
    model.patch(PDB, {"status": {"disruptionsAllowed": 2}})
    model.add_budget("web-too")
    model.settle()
    assert (model.condition, model.count()) == ("Degraded/OverlappingBudgets", 1)
    assert "pod web-1 on node cordoned cannot be evicted: both the budgets web and web-too" in model.message
    model.patch(PDB, {"spec": {"selector": {"matchLabels": {"app": "other"}}}}, "web-too")
    model.settle()
    assert model.condition == "Ready/Reconciled"


@pytest.mark.parametrize("observed", [0, 1])
def test_a_budget_that_cannot_be_synced_is_reported_with_its_own_message(observed):
    model = Model(deployment())
    failed = {"type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed", "message": "no scale"}
    model.patch(PDB, {"status": {"observedGeneration": observed, "conditions": [failed]}})
    model.settle()
    assert (model.condition, model.count()) == ("Degraded/BudgetSyncFailed", 1)
    assert model.message.endswith(": no scale")


@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        ({"status": {"observedGeneration": 0}}, "BudgetSyncFailed"),
        ({"spec": {"minAvailable": None, "maxUnavailable": 1}}, "PodsNotReady"),
    ],
)
def test_a_drain_that_only_has_to_wait_is_reported_after_ten_cooldowns(patch, reason):
    model = Model(deployment(replicas=2))
    model.pods["web"].append(pod("open", ready=False, name="slow"))
    model.patch(PDB, patch)
    model.settle()
    assert not model.settle(after=599).fault
    assert (model.settle(after=1).fault, model.count()) == (reason, 2)


def test_the_wait_starts_again_whenever_a_pod_leaves():
    model = Model(deployment(replicas=9), displaced=3)
    model.patch(PDB, {"spec": {"minAvailable": None, "maxUnavailable": 1}})
    model.settle()
    model.clocks["web"] |= details_of(Clocks(blocked_pods=3))
    model.displace(2)
    assert not model.settle(after=599).fault
    assert not model.settle(after=599).fault
    assert model.settle(after=1).fault == "PodsNotReady"


def test_a_pod_that_cannot_be_scheduled_or_created_is_reported_at_once_and_the_surge_stays():
    model = Model(deployment(max_surge=5))
    model.settle()
    failure = {"type": "ReplicaFailure", "status": "True", "message": "exceeded quota"}
    model.patch("Deployment", {"status": {"conditions": [failure]}})
    assert (model.settle().fault, "exceeded quota" in model.message) == ("PodsNotCreated", True)
    waiting = pod(None, ready=False, phase="Pending", name="web-new")
    waiting["status"]["conditions"] = [{"type": "PodScheduled", "reason": "Unschedulable", "message": "full"}]
    model.pods["web"].append(waiting)
    assert (model.settle().fault, model.count()) == ("PodUnschedulable", 2)
    assert "pod web-new, which cannot be scheduled: full" in model.message
    model.pods["web"].append(pod("cordoned"))
    model.settle()
    assert model.count() == 3


@pytest.mark.parametrize(
    ("state", "budget", "count"),
    [
        ({"ready": False}, {"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}}, 1),
        ({"ready": True}, {"spec": {"unhealthyPodEvictionPolicy": "AlwaysAllow"}}, 2),
        ({"ready": False}, {"status": {"currentHealthy": 1, "desiredHealthy": 1}}, 1),
        ({"ready": False}, {"status": {"currentHealthy": 0, "desiredHealthy": 1}}, 2),
        ({"ready": False, "phase": "Pending"}, {}, 1),
    ],
)
def test_a_pod_that_can_be_evicted_as_it_is_needs_no_surge(state, budget, count):
    model = Model(deployment())
    model.pods["web"] = [pod("cordoned", **state)]
    model.patch(PDB, budget)
    model.settle()
    assert (model.count(), model.condition) == (count, "Ready/Reconciled")


def test_no_surge_begins_during_a_rollout():
    model = Model(deployment(replicas=3) | ROLLING)
    assert (model.settle().fault, model.count()) == ("RolloutInProgress", 3)
    model.patch("Deployment", ROLLED)
    assert (model.settle().fault, model.count()) == ("", 4)


@pytest.mark.parametrize(("second_replica_set", "count"), [(False, 4), (True, 3)])
def test_a_paused_deployment_is_surged_unless_it_was_paused_half_way(second_replica_set, count):
    model = Model(deployment(replicas=3) | ROLLING)
    model.patch("Deployment", {"spec": {"paused": True}})
    owners, labels = [{"kind": "ReplicaSet", "name": "web-abc"}], {"app": "web", "pod-template-hash": "abc"}
    model.pods["web"] += [pod("open", ownerReferences=owners, labels=labels)] * second_replica_set
    model.settle()
    assert model.count() == count


@pytest.mark.parametrize("scalers", [[], [hpa(3)]])
def test_a_scale_back_waits_for_a_rollout_and_says_so_once_that_has_failed(scalers):
    model, kind = Model(deployment(replicas=3), *scalers), HPA if scalers else "Deployment"
    model.settle()
    model.patch("Deployment", ROLLING)
    assert (model.finish().fault, model.count(kind)) == ("", 4)
    failed = {"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"}
    model.patch("Deployment", {"status": {"conditions": [failed]}})
    assert (model.settle().fault, model.count(kind)) == ("RolloutInProgress", 4)
    model.patch("Deployment", ROLLED)
    assert (model.settle().fault, model.count(kind)) == ("", 3)


def shared(**nodes):
    """One budget that needs every pod of several Deployments, each given as the nodes of its pods."""
    model = Model(*(deployment(name, len(on), max_surge=9) for name, on in nodes.items()))
    total = sum(map(len, nodes.values()))
    model.patch(PDB, {"spec": {"minAvailable": total, "selector": {"matchLabels": None}}})
    model.pods["web"] = [pod(node, app=name) for name, on in nodes.items() for node in on]
    return model


def counts(model):
    return {obj["metadata"]["name"]: obj["spec"]["replicas"] for obj in model.all("Deployment")}


def test_the_smallest_displaced_workload_is_surged_by_one():
    model = shared(app=["cordoned"] * 3, db=["cordoned"])
    assert (model.settle().fault, counts(model)) == ("", {"app": 3, "db": 2})


def test_two_displaced_single_replicas_get_no_surge():
    model = shared(app=["cordoned"], db=["cordoned"])
    assert (model.settle().fault, counts(model)) == ("SharedBudget", {"app": 1, "db": 1})
    assert "also covers Deployment db" in model.message


@pytest.mark.parametrize(("node", "words"), [("cordoned", "also covers"), ("open", "it belongs to")])
def test_a_statefulsets_only_pod_is_not_let_go_by_a_deployments_surge(node, words):
    model = shared(app=[node] * 3)
    model.patch(PDB, {"spec": {"minAvailable": 4}})
    model.pods["web"].append(
        pod("cordoned", app="db", ownerReferences=[{"kind": "StatefulSet", "name": "db"}])
    )
    assert (model.settle().fault, counts(model)) == ("SharedBudget", {"app": 3})
    assert f"{words} StatefulSet db" in model.message


def test_a_canary_that_the_targets_selector_also_matches_is_another_workload():
    model = shared(web=["cordoned"] * 2)
    model.add_autoscaler()
    model.patch(PDB, {"spec": {"minAvailable": 3}})
    owners, labels = (
        [{"kind": "ReplicaSet", "name": "web-canary-abc"}],
        {"app": "web", "pod-template-hash": "abc"},
    )
    model.pods["web"].append(pod("cordoned", ownerReferences=owners, labels=labels))
    assert (model.settle().fault, model.count()) == ("SharedBudget", 2)
    assert "Deployment web-canary," in model.message


@pytest.mark.parametrize("ready", [True, False])
def test_a_single_replica_on_a_node_that_is_not_being_drained_prevents_a_surge(ready):
    model = shared(app=["cordoned"], db=["open"])
    model.pods["web"][1] = pod("open", app="db", ready=ready)
    assert (model.settle().fault, counts(model)) == ("SharedBudget", {"app": 1, "db": 1})
    assert "also covers Deployment db" in model.message


@pytest.mark.parametrize("node", ["cordoned", "open"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_surge_that_comes_to_endanger_another_workload_is_undone_at_once(node, scaled):
    model = shared(web=["cordoned"], db=["open"] * 2)
    if scaled:
        model.add(hpa())
    model.settle()
    assert model.count() == 2
    model.patch(PDB, {"spec": {"minAvailable": 2}})
    model.pods["web"] = [pod(node), pod("open", app="db")]
    model.settle()
    assert (model.count(), model.count(HPA if scaled else "Deployment")) == (1, 1)


def test_the_extra_pods_of_the_targets_rollout_count_towards_the_danger():
    model = shared(web=["cordoned"], db=["open"] * 2)
    model.settle()
    model.pods["web"].append(pod("open"))
    assert (model.settle().fault, model.count()) == ("", 2)
    model.pods["web"].append(pod("open"))
    assert (model.settle().fault, model.count()) == ("SharedBudget", 1)


@pytest.mark.parametrize("least", [2, "90%"])
def test_no_surge_stands_in_for_a_statefulsets_only_pod_while_that_is_replaced(least):
    model = shared(web=["cordoned"])
    model.patch(PDB, {"spec": {"minAvailable": least}, "status": {"expectedPods": 2}})
    owners = [{"kind": "StatefulSet", "name": "db"}]
    model.pods["web"].append(
        pod("open", app="db", ownerReferences=owners, deletionTimestamp="2030-01-01T00:00:00Z")
    )
    assert (model.settle().fault, model.count()) == ("SharedBudget", 1)
    assert "lacks 1 of the pods" in model.message


def test_a_surge_neither_grows_nor_ends_while_an_evicted_pod_of_another_workload_is_missing():
    model = shared(web=["cordoned"], db=["open"] * 2, queue=["cordoned", "open", "open"])
    model.settle()
    model.pods["web"].remove(pod("cordoned", app="queue"))
    model.settle()
    assert counts(model) == {"web": 2, "db": 2, "queue": 3}


@pytest.mark.promise(name="careful-built-ins")
def test_no_order_of_evictions_that_a_surge_allows_leaves_a_workload_without_a_ready_pod():
    """The worst case: every pod gets ready, then drains of any nodes spend all they may on one workload."""
    surges = 0
    for seed in range(300):
        rng = random.Random(seed)
        nodes = {
            name: rng.choices(["cordoned", "open"], k=rng.randint(1, 4)) for name in "abc"[: seed % 2 + 2]
        }
        model, total = shared(**nodes), sum(map(len, nodes.values()))
        percent = rng.choice([None, None, 100 * (total - 1) // total + 1])
        if percent:
            model.patch(PDB, {"spec": {"minAvailable": f"{percent}%"}, "status": {"expectedPods": total}})
        last = model.pods["web"][-1]
        if last["spec"]["nodeName"] == "open" and rng.random() < 0.5:
            last["status"]["conditions"] = []
        if rng.random() < 0.3:
            model.add_autoscaler(targetName=rng.choice(list(nodes)))
        plan = model.settle()
        added = {name: count - len(nodes[name]) for name, count in counts(model).items()}
        pods = total + sum(added.values())
        evictions = pods - (math.ceil(pods * percent / 100) if percent else total)
        for name, on in nodes.items():
            assert len(on) + added[name] - evictions >= 1, seed
            assert not added[name] or "cordoned" in on, seed
        displaced = any("cordoned" in on for on in nodes.values())
        assert bool(plan.fault) == (displaced and not any(added.values())), seed
        surges += any(added.values())
    assert surges > 120


def test_the_details_are_plain_words_and_times_and_those_of_0_1_0_still_open():
    clocks = Clocks(surged_at=1.8e9, quiet_since=1.8e9 + 61.5, contested=True, blocked_pods=2)
    assert details_of(clocks) == {
        "surge began at": "2027-01-15T08:00:00.000Z",
        "no pod displaced since": "2027-01-15T08:01:01.500Z",
        "next surge waits for a cooldown": True,
        "pods whose eviction was blocked": 2,
    }
    assert clocks_of(details_of(clocks)) == clocks
    assert details_of(Clocks()) == {}
    stored = {
        "quiet_since": 5.0,
        "rescaled_at": None,
        "unready_since": 7.0,
        "raised_again": True,
        "contested": False,
    }
    assert clocks_of(stored) == Clocks(quiet_since=5.0, unready_since=7.0, raised_again=True)
