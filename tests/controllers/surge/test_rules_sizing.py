import pytest
from pydantic import ValidationError

from longwatch.controllers.surge.rules.scalers import PAUSED, PAUSED_REPLICAS, PAUSED_SCALE_OUT
from longwatch.controllers.surge.rules.settings import SurgeSettings
from tests.controllers.surge.model import EAS, HPA, PDB, Model, merged, pod
from tests.controllers.surge.objects import deployment, hpa, marks, scaled_object

NO_SCALE_UP = {"behavior": {"scaleUp": {"selectPolicy": "Disabled"}}}
KEDA_NO_SCALE_UP = {"spec": {"advanced": {"horizontalPodAutoscalerConfig": NO_SCALE_UP}}}


@pytest.mark.parametrize(
    ("baseline", "max_surge", "override", "displaced", "replicas"),
    [
        (1, 1, "", 0, 1),
        (1, 1, "", 2, 2),
        (1, 5, "", 1, 2),
        (3, 2, "", 99, 5),
        (4, None, "", 99, 5),
        (3, "25%", "", 99, 4),
        (3, "50%", "", 99, 5),
        (5, "100%", "", 99, 10),
        (100, 0, "10%", 99, 110),
        (100, "0%", "7", 99, 107),
        (10, "Recreate", "33%", 99, 14),
        (10, 1, "50%", 99, 11),
        (0, 3, "", 0, 0),
    ],
)
def test_it_adds_a_replica_for_each_displaced_pod_within_max_surge(
    baseline, max_surge, override, displaced, replicas
):
    model = Model(deployment("web", baseline, max_surge), displaced=displaced, zero_surge_override=override)
    model.settle()
    assert (model.count(), model.status["minReplicas"], model.condition) == (
        replicas,
        baseline,
        "Ready/Reconciled",
    )
    model.finish()
    assert (model.count(), marks(model.get())) == (baseline, {})


@pytest.mark.parametrize(("needed", "replicas"), [("60%", 3), ("80%", 5), (4, 5)])
def test_it_adds_more_where_one_replica_would_leave_the_budget_blocked(needed, replicas):
    model = Model(deployment(replicas=2, max_surge=9))
    model.patch(PDB, {"spec": {"minAvailable": needed}})
    model.settle()
    assert model.count() == replicas


@pytest.mark.parametrize(
    ("budget", "start", "count"),
    [
        ({"maxUnavailable": 1}, 3, 3),
        ({"maxUnavailable": 1}, 1, 1),
        ({"maxUnavailable": "25%"}, 4, 5),
        ({"maxUnavailable": "25%"}, 2, 2),
        ({"minAvailable": "50%"}, 2, 2),
        ({"minAvailable": "50%"}, 3, 4),
        ({"minAvailable": 2}, 3, 5),
    ],
)
def test_a_drain_that_can_finish_alone_gets_no_replica_that_raises_the_budgets_demand(budget, start, count):
    model = Model(deployment(replicas=start, max_surge=9), displaced=2)
    model.patch(PDB, {"spec": {"minAvailable": None} | budget})
    assert model.settle().again == 60
    assert (model.count(), model.condition) == (count, "Ready/Reconciled")
    assert bool(marks(model.get())) == (count > start)


def test_other_workloads_pods_count_towards_the_budget():
    model = Model(deployment(max_surge=1))
    model.patch(PDB, {"spec": {"minAvailable": 3}})
    model.pods["web"] += [pod("open", app="canary")] * 2
    model.settle()
    assert model.count() == 2


def test_only_pods_that_a_drain_would_evict_from_cordoned_nodes_are_displaced():
    model = Model(deployment(max_surge=10))
    model.pods["web"] = [
        *map(pod, ["cordoned", "also-cordoned", "open", None]),
        pod("cordoned", phase="Succeeded"),
        pod("cordoned", deletionTimestamp="now"),
        pod("cordoned", ownerReferences=[{"kind": "DaemonSet", "name": "logs"}]),
        pod("cordoned", ownerReferences=[], annotations={"kubernetes.io/config.mirror": "hash"}),
    ]
    model.settle()
    assert model.count() == 3


@pytest.mark.parametrize("status", [{"disruptionsAllowed": 1}, {"observedGeneration": 0}])
def test_a_budget_that_allows_an_eviction_or_has_not_been_counted_gets_no_surge(status):
    model = Model(deployment())
    model.patch(PDB, {"status": status})
    model.settle()
    assert model.count() == 1


@pytest.mark.parametrize(
    ("manifests", "budget", "reason", "words"),
    [
        ([deployment(max_surge=0)], {}, "UnsupportedAutoscalerConfiguration", "--zero-surge-override"),
        ([deployment(max_surge="Recreate")], {}, "UnsupportedAutoscalerConfiguration", "Recreate"),
        ([deployment(max_surge=-1)], {}, "InvalidSurgeConfiguration", "-1"),
        ([deployment(max_surge="5")], {}, "InvalidSurgeConfiguration", "'5'"),
        ([deployment()], {"minAvailable": None, "maxUnavailable": 0}, "BudgetAllowsNoDisruption", "ble: 0"),
        ([deployment()], {"minAvailable": "100%"}, "BudgetAllowsNoDisruption", "minAvailable: 100%"),
        ([deployment()], {"minAvailable": 2}, "SurgeTooSmall", "at most 2 replicas"),
        ([deployment()], {"minAvailable": None}, "BudgetAllowsNoDisruption", "neither minAvailable nor"),
        (
            [deployment(), scaled_object(annotations={PAUSED_SCALE_OUT: "yes"})],
            {},
            "AutoscalerPaused",
            "-out",
        ),
        ([deployment(), merged(hpa(), {"spec": NO_SCALE_UP})], {}, "AutoscalerPaused", "scaling up disabled"),
        ([deployment(), merged(scaled_object(), KEDA_NO_SCALE_UP)], {}, "AutoscalerPaused", "scaling up"),
        ([deployment(), scaled_object(annotations={PAUSED: "true"})], {}, "AutoscalerPaused", "web"),
        ([deployment(), scaled_object(annotations={PAUSED_REPLICAS: "1"})], {}, "AutoscalerPaused", "web"),
        ([deployment(), hpa(1, 1)], {}, "AutoscalerAtMaximum", "HorizontalPodAutoscaler web"),
        ([deployment(), scaled_object(0, 1)], {}, "AutoscalerAtMaximum", "ScaledObject web"),
        (
            [deployment(), hpa(), scaled_object()],
            {},
            "UnsupportedAutoscalerConfiguration",
            "KEDA ScaledObject and a standalone HPA",
        ),
    ],
)
def test_where_no_surge_can_help_the_only_condition_says_why(manifests, budget, reason, words):
    model = Model(*manifests, displaced=0)
    model.patch(PDB, {"spec": budget})
    model.settle()
    model.displace(1)
    plan = model.settle()
    assert (model.condition, plan.fault, model.count()) == (f"Degraded/{reason}", reason, 1)
    assert words in model.message
    assert model.message.startswith("pod web-1 on node cordoned cannot be evicted: ")


@pytest.mark.parametrize("percent", [1, 50, 67, 75, 80, 90, 95, 99])
@pytest.mark.parametrize("replicas", [1, 2, 3, 4, 9])
def test_a_percentage_budget_is_freed_or_the_message_gives_the_count_that_would_free_it(percent, replicas):
    enough = next(n for n in range(replicas, 200) if n * percent <= (n - 1) * 100)
    model = Model(deployment(replicas=replicas, max_surge=2))
    model.patch(PDB, {"spec": {"minAvailable": f"{percent}%"}})
    written = model.get(PDB)["spec"]
    model.settle()
    if enough > replicas + 2:
        assert (model.condition, model.count()) == ("Degraded/SurgeTooSmall", replicas)
        assert f"only with {enough} replicas" in model.message
        assert f"raise maxSurge to {enough - replicas}," in model.message
        model.patch("Deployment", {"spec": {"strategy": {"rollingUpdate": {"maxSurge": enough - replicas}}}})
        model.settle()
    assert enough <= model.count() <= max(enough, replicas + 1)
    assert (model.condition, model.get(PDB)["spec"]) == ("Ready/Reconciled", written)


def test_keda_may_scale_out_when_that_annotation_is_false():
    model = Model(deployment(), scaled_object(annotations={PAUSED_SCALE_OUT: "false"}))
    model.settle()
    assert model.count() == 2


def test_an_obstacle_to_one_drain_goes_with_it():
    model = Model(deployment(max_surge=0))
    model.settle()
    model.announce()
    assert model.finish().again is None
    assert model.condition == "Ready/Reconciled"
    assert model.status["lastEviction"] == model.get(EAS)["spec"]["lastEviction"]


@pytest.mark.parametrize(
    ("scaler", "replicas", "count"),
    [(hpa(1, 10), 4, 6), (hpa(1, 5), 4, 5), (scaled_object(0), 1, 2), (scaled_object(None, None), 2, 3)],
)
def test_under_an_autoscaler_it_starts_from_the_running_replicas_and_keeps_to_the_maximum(
    scaler, replicas, count
):
    model = Model(deployment(replicas=replicas, max_surge="50%"), scaler, displaced=3)
    model.patch(PDB, {"spec": {"minAvailable": replicas}})
    before = model.count(scaler["kind"])
    model.settle()
    assert (model.count(scaler["kind"]), model.count()) == (count, count)
    model.finish()
    assert (model.count(scaler["kind"]), model.count()) == (before, count)


@pytest.mark.parametrize(
    "metadata",
    [{"labels": {"scaledobject.keda.sh/name": "web"}}, {"ownerReferences": [{"kind": "ScaledObject"}]}],
)
def test_kedas_own_hpa_is_left_to_keda(metadata):
    model = Model(deployment(), scaled_object(), hpa(**metadata))
    model.settle()
    assert (model.count("ScaledObject"), model.count(HPA)) == (2, 1)


@pytest.mark.parametrize(
    "settings", [{"zero_surge_override": "-1"}, {"zero_surge_override": "1.5%"}, {"surge_namespaces": "a,*"}]
)
def test_a_malformed_setting_is_refused(settings):
    with pytest.raises(ValidationError, match=r"neither a count|not the name of a namespace"):
        SurgeSettings(**settings)
