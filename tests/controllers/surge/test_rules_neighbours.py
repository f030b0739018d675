"""Surges beside other Deployments, autoscalers that will not scale down, and tools that reset counts."""

from dataclasses import replace

import pytest

from longwatch.controllers.surge.rules.scalers import PAUSED, PAUSED_REPLICAS
from tests.controllers.surge.model import EAS, HPA, PDB, Model, pod
from tests.controllers.surge.objects import deployment, hpa, marks, scaled_object

NO_SCALE_DOWN = {"behavior": {"scaleDown": {"selectPolicy": "Disabled"}}}
NO_METRICS = {"status": {"conditions": [{"type": "ScalingActive", "status": "False"}]}}


def colours(blue, green):
    model = Model(deployment("blue", blue), deployment("green", green), displaced=0)
    model.patch(PDB, {"spec": {"selector": {"matchLabels": None}}})
    model.settle()
    return model


def target(model):
    return model.get(EAS)["spec"]["targetName"]


def test_the_target_is_a_deployment_with_replicas_and_follows_a_switch():
    model = colours(0, 1)
    assert target(model) == "green"
    model.patch("Deployment", {"spec": {"replicas": 1}}, "blue")
    model.settle()
    assert target(model) == "green"
    model.patch("Deployment", {"spec": {"replicas": 0}}, "green")
    model.settle()
    assert target(model) == "blue"


def test_the_owner_of_the_displaced_pods_is_surged_and_stays_the_target_until_the_end():
    model = colours(2, 2)
    model.patch(PDB, {"spec": {"minAvailable": 4}})
    for app, other in (("green", "blue"), ("blue", "green")):
        model.pods["web"] = [pod("cordoned", app=app), pod("open", app=app), *[pod("open", app=other)] * 2]
        model.settle()
        assert (target(model), model.count(name="blue"), model.count(name="green")) == ("green", 2, 3)


@pytest.mark.parametrize(
    ("replicas", "displaced", "known"),
    [(1, [], True), (1, ["blue"], True), (1, ["green"], False), (0, [], False)],
)
def test_other_deployments_are_read_only_if_one_could_be_a_better_target(replicas, displaced, known):
    model = colours(replicas, 0)
    pods, read = [pod("cordoned", app=app) for app in displaced], {"blue": model.get(name="blue")}
    assert replace(model.world(), deployments=read, pods=pods).knows_target() == known


def test_a_target_at_zero_is_left_there_and_reported_while_the_budget_blocks():
    model = Model(deployment(replicas=0, max_surge=3))
    assert (model.settle().fault, model.condition, model.count()) == (
        "TargetAtZero",
        "Degraded/TargetAtZero",
        0,
    )
    model.finish()
    assert model.condition == "Ready/Reconciled"


@pytest.mark.parametrize(("scaler", "field"), [(hpa(), "minReplicas"), (scaled_object(), "minReplicaCount")])
def test_a_floor_that_is_reset_again_and_again_does_not_stack_surges(scaler, field):
    model = Model(deployment(), scaler)
    for _ in range(5):
        model.settle(after=61)
        assert model.count() == 2
        model.patch(scaler["kind"], {"spec": {field: 1}})
        model.settle()


def test_after_a_second_reset_the_next_surge_waits_for_a_cooldown():
    model, counts = Model(deployment()), []
    for _ in range(3):
        model.settle(after=1)
        counts.append(model.count())
        model.patch("Deployment", {"spec": {"replicas": 1}})
        model.plan()  # The step that writes plans again, which is no second reset.
    assert counts == [2, 2, 1]
    assert (model.settle(after=59).fault, model.count()) == ("SurgeContested", 1)
    assert (model.settle(after=1).fault, model.count()) == ("", 2)


def test_replicas_that_are_reset_under_a_raised_floor_are_raised_once_per_cooldown():
    model = Model(deployment(), hpa())
    model.settle()
    for after, replicas in ((0, 2), (59, 1), (1, 2)):
        model.patch("Deployment", {"spec": {"replicas": 1}})
        model.settle(after=after)
        assert model.count() == replicas


@pytest.mark.parametrize("crash", [False, True])
@pytest.mark.parametrize(
    ("scaler", "patch", "replicas"),
    [
        (hpa(), {"spec": NO_SCALE_DOWN}, 1),
        (hpa(), NO_METRICS, 1),
        (hpa(), {"status": {"conditions": [{"type": "ScalingActive", "status": "True"}]}}, 2),
        (scaled_object(), {"spec": {"advanced": {"horizontalPodAutoscalerConfig": NO_SCALE_DOWN}}}, 1),
        (scaled_object(), {"metadata": {"annotations": {PAUSED: "true"}}}, 1),
        (scaled_object(), {"metadata": {"annotations": {f"{PAUSED}-scale-in": "true"}}}, 1),
        (scaled_object(), {"metadata": {"annotations": {PAUSED_REPLICAS: "1"}}}, 1),
        (scaled_object(), {"metadata": {"annotations": {PAUSED_REPLICAS: "2"}}}, 2),
        (scaled_object(), {"metadata": {"annotations": {PAUSED: "false"}}}, 2),
    ],
)
def test_the_replicas_go_back_where_the_autoscaler_would_keep_them(scaler, patch, replicas, crash):
    model, kind = Model(deployment(), scaler), scaler["kind"]
    model.settle()
    model.patch(kind, patch)
    model.displace(0)
    model.settle()
    model.now += 60
    if crash:
        next(model.writes(model.plan()))
        assert model.count() >= model.count(kind)
    model.settle()
    assert (model.count(kind), model.count()) == (1, replicas)
    assert marks(model.get()) | marks(model.get(kind)) == {}


def test_the_replicas_go_back_when_kedas_own_hpa_has_no_metrics():
    model = Model(
        deployment(), scaled_object(), hpa(labels={"scaledobject.keda.sh/name": "web"}) | NO_METRICS
    )
    model.settle()
    assert model.count() == 2
    model.finish()
    assert (model.count("ScaledObject"), model.count(), model.counted) == (1, 1, ["began", "ended"])


def test_replicas_that_the_autoscaler_added_itself_stay_though_it_cannot_scale_down():
    model = Model(deployment(), hpa())
    model.patch(HPA, {"spec": NO_SCALE_DOWN})
    model.settle()
    model.patch("Deployment", {"spec": {"replicas": 6}})
    model.finish()
    assert (model.count(HPA), model.count(), marks(model.get())) == (1, 6, {})


def test_a_surge_whose_pods_never_get_ready_is_reported_after_ten_cooldowns_and_kept():
    model = Model(deployment())
    model.settle()
    assert not model.settle(after=599).fault
    assert model.settle(after=1).fault == "SurgeNotReady"
    assert (model.condition, model.count()) == ("Degraded/SurgeNotReady", 2)
    model.pods["web"].append(pod("open"))
    model.settle()
    assert model.condition == "Ready/Reconciled"
