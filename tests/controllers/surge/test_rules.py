import pytest

from longwatch.controllers.surge.rules.marks import HELD_BY, MARKER, ORIGINAL
from longwatch.controllers.surge.rules.objects import FINALIZER
from tests.controllers.surge.model import EAS, HPA, PDB, Model, pod
from tests.controllers.surge.objects import azures_marks, deployment, hpa, marks, scaled_object


@pytest.fixture
def surged():
    model = Model(deployment(max_surge=10))
    model.settle()
    assert model.count() == 2
    return model


def test_the_baseline_and_generation_follow_a_deployment_that_is_not_surged():
    model = Model(deployment(), displaced=0)
    assert model.settle().again is None
    assert (model.status["minReplicas"], model.status["deploymentGeneration"]) == (1, 1)
    model.patch("Deployment", {"spec": {"replicas": 5}})
    model.settle()
    assert (model.status["minReplicas"], model.status["deploymentGeneration"], model.count()) == (5, 2, 5)
    assert not model.get(EAS)["metadata"].get("finalizers")


def test_one_pass_over_a_new_autoscaler_writes_the_finalizer_then_the_surge_then_the_status():
    model = Model(deployment())
    model.add_autoscaler()
    written = list(model.writes(model.plan()))
    assert [(change.kind, *change.body) for change in written] == [
        (EAS, "metadata"),
        ("Deployment", "metadata", "spec"),
        (EAS, "status"),
    ]
    assert model.get(EAS)["metadata"]["finalizers"] == [FINALIZER]
    assert not model.plan().changes


def test_the_finalizer_goes_once_the_surge_is_undone_and_no_sooner(surged):
    surged.displace(0)
    surged.settle()
    surged.now += 60
    seen = [(surged.count(), surged.get(EAS)["metadata"]["finalizers"]) for _ in surged.writes(surged.plan())]
    assert seen == [(1, [FINALIZER]), (1, []), (1, [])]


@pytest.mark.parametrize("scalers", [[], [hpa()], [scaled_object()]])
def test_it_tops_up_never_lowers_and_goes_back_to_the_first_original(scalers):
    model, kind = Model(deployment(max_surge=10), *scalers), scalers[0]["kind"] if scalers else "Deployment"
    for displaced, count in ((2, 3), (4, 5), (1, 5)):
        model.displace(displaced)
        assert model.settle(after=120).again == 60
        assert (model.count(kind), model.count()) == (count, count)
        assert marks(model.get(kind)).items() >= {MARKER: str(count), ORIGINAL: "1"}.items()
    assert (MARKER in marks(model.get())) == (not scalers)
    model.finish()
    assert (model.count(kind), marks(model.get(kind)), marks(model.get())) == (1, {}, {})


def test_the_cooldown_runs_from_when_the_last_pod_left_however_old_the_announcement(surged):
    surged.announce(ago=120)
    surged.patch(PDB, {"status": {"disruptionsAllowed": 1}})
    surged.settle(after=600)
    surged.displace(0)
    assert surged.settle().again == 60
    assert (surged.settle(after=59).again, surged.count()) == (1, 2)
    assert "lastEviction" not in surged.status
    assert (surged.settle(after=1).again, surged.count()) == (None, 1)
    assert surged.status["lastEviction"] == surged.get(EAS)["spec"]["lastEviction"]


@pytest.mark.parametrize(("ago", "replicas"), [(-30, 2), (-9e6, 1)])
def test_a_later_announcement_prolongs_the_cooldown_unless_its_time_is_absurd(surged, ago, replicas):
    surged.announce(ago)
    surged.finish()
    assert surged.count() == replicas


def test_a_budget_that_never_unblocks_and_a_rollout_do_not_keep_the_surge(surged):
    surged.patch(PDB, {"spec": {"minAvailable": None, "maxUnavailable": 0}})
    surged.patch("Deployment", {"spec": {"template": {"metadata": {"annotations": {"restarted": "now"}}}}})
    assert surged.finish().again is None
    assert (surged.count(), surged.condition) == (1, "Ready/Reconciled")


def test_it_waits_for_ready_pods_but_not_for_ever(surged):
    surged.pods["web"] = [pod("open", ready=False)] * 2
    surged.settle()
    assert (surged.settle(after=500).again, surged.count()) == (60, 2)
    assert (surged.settle(after=100).again, surged.count()) == (None, 1)


@pytest.mark.parametrize(("theirs", "meanwhile"), [(10, 10), (0, 0), (1, 2)])
def test_a_user_who_rescales_keeps_their_number(surged, theirs, meanwhile):
    surged.patch("Deployment", {"spec": {"replicas": theirs}})
    surged.settle()
    assert (surged.count(), surged.status["minReplicas"]) == (meanwhile, theirs)
    surged.finish()
    assert (surged.count(), marks(surged.get())) == (theirs, {})


def test_a_floor_that_a_user_set_or_that_was_never_raised_is_kept():
    model = Model(deployment(replicas=4), hpa(2), displaced=0)
    model.add_autoscaler({"minReplicas": 1, "deploymentGeneration": 1})
    model.announce(ago=120)
    model.settle()
    assert model.count(HPA) == 2
    model.displace(1)
    model.patch(PDB, {"spec": {"minAvailable": 4}})
    model.settle()
    assert model.count(HPA) == 5
    model.patch(HPA, {"spec": {"minReplicas": 7}})
    model.finish()
    assert (model.count(HPA), marks(model.get(HPA)), marks(model.get())) == (7, {}, {})


@pytest.mark.parametrize(
    ("upset", "condition"),
    [
        (lambda model: model.delete(PDB), "Degraded/NoPdb"),
        (lambda model: model.patch(EAS, {"spec": {"targetName": ""}}), "Degraded/EmptyTarget"),
        (lambda model: model.patch(EAS, {"spec": {"targetName": "absent"}}), "Degraded/MissingTarget"),
        (lambda model: model.patch(EAS, {"spec": {"targetKind": "Deployment"}}), "Degraded/InvalidTarget"),
        (lambda model: model.patch(EAS, {"spec": {"targetKind": "StatefulSet"}}), "Degraded/InvalidTarget"),
        (lambda model: model.patch(PDB, {"spec": {"selector": None}}), "Degraded/TargetNotCovered"),
        (lambda model: model.opt("false"), "Ready/Reconciled"),
        (lambda model: model.delete(EAS), ""),
        (lambda model: model.objects.pop((EAS, "web")), ""),
        (lambda model: (model.add(hpa()), model.add(scaled_object()), model.delete(EAS)), ""),
    ],
)
def test_a_surge_is_undone_at_once_when_the_reason_for_it_goes(upset, condition):
    model = Model(deployment(replicas=5, max_surge=2), displaced=2)
    model.opt(None)
    model.add_autoscaler()
    model.settle()
    assert model.count() == 7
    upset(model)
    model.settle()
    assert (model.count(), marks(model.get()), model.condition) == (5, {}, condition)
    assert not (model.get(EAS) or {}).get("metadata", {}).get("finalizers")


@pytest.mark.parametrize(
    "upset",
    [
        lambda model: model.opt("maybe"),
        lambda model: model.add(hpa()),
        lambda model: (model.add(hpa()), model.add(scaled_object())),
        lambda model: model.patch("Deployment", {"spec": {"strategy": {"type": "Recreate"}}}),
    ],
)
def test_a_surge_that_could_not_begin_now_still_runs_its_course(surged, upset):
    upset(surged)
    assert (surged.settle().again, surged.count()) == (60, 2)
    surged.finish()
    assert (surged.count(), marks(surged.get())) == (1, {})


@pytest.mark.parametrize(
    "upset",
    [
        lambda model: model.delete(HPA),
        lambda model: model.patch(HPA, {"spec": {"scaleTargetRef": {"name": "other"}}}),
        lambda model: model.patch(HPA, {"spec": {"scaleTargetRef": {"kind": "StatefulSet"}}}),
    ],
)
def test_the_replicas_go_back_when_their_autoscaler_leaves_in_mid_surge(upset):
    model = Model(deployment(replicas=3), hpa())
    model.patch(PDB, {"spec": {"minAvailable": 3}})
    model.settle()
    assert model.count() == 4
    upset(model)
    model.finish()
    assert (model.count(), marks(model.get())) == (3, {})
    assert not model.get(HPA) or (model.count(HPA), marks(model.get(HPA))) == (1, {})


@pytest.mark.parametrize(
    ("original", "baseline", "after"), [(3, 9, 3), (None, 2, 2), ("x", 2, 2), (0, 2, 2), (None, 0, 5)]
)
def test_a_surge_begun_by_azures_controller_is_finished(original, baseline, after):
    model = Model(deployment(replicas=5, annotations=azures_marks(original, 5)), displaced=0)
    model.add_autoscaler({"minReplicas": baseline, "deploymentGeneration": 1})
    model.settle()
    assert model.count() == 5
    model.finish()
    assert (model.count(), marks(model.get())) == (after, {})


@pytest.mark.parametrize(("replicas", "count"), [(2, 2), (6, 7)])
def test_azures_surge_under_keda_is_not_doubled_and_its_floor_goes_back_to_zero(replicas, count):
    model = Model(
        deployment(replicas=replicas, max_surge=2), scaled_object(2, annotations=azures_marks(0, 2))
    )
    model.settle()
    assert model.count("ScaledObject") == count
    model.finish()
    assert (model.count("ScaledObject"), marks(model.get("ScaledObject"))) == (0, {})


def test_a_rollback_neither_loses_a_surge_nor_revives_one(surged):
    copied = surged.get()["metadata"]["annotations"]
    surged.patch("Deployment", {"metadata": {"annotations": None}})
    surged.finish()
    assert surged.count() == 1
    surged.patch("Deployment", {"metadata": {"annotations": copied}, "spec": {"replicas": 2}})
    surged.finish()
    assert (surged.count(), marks(surged.get())) == (2, {})


@pytest.mark.parametrize("second", ["second", "a" * 253])
def test_two_budgets_share_one_surge_until_both_have_let_go(surged, second):
    surged.sees_other_budgets = False
    surged.add_budget(second, displaced=1)
    surged.settle(second)
    surged.finish()
    assert surged.count() == 2
    assert "web" not in marks(surged.get())[HELD_BY]
    surged.delete(EAS)
    surged.settle(after=600)
    assert surged.count() == 2
    surged.finish(second)
    assert (surged.count(), marks(surged.get())) == (1, {})


def test_a_surge_is_undone_before_the_target_follows_the_budget(surged):
    surged.add(deployment("other"))
    surged.patch(PDB, {"spec": {"selector": {"matchLabels": {"app": "other"}}}})
    assert [change.kind for change in surged.writes(surged.plan())] == ["Deployment", EAS]
    assert (surged.count(), surged.get(EAS)["spec"]["targetName"]) == (1, "other")


@pytest.mark.parametrize(
    ("annotation", "listed", "created"),
    [
        ("True", "", True),
        (None, "a,shop", True),
        (None, "a", False),
        ("0", "shop", False),
        ("?", "shop", False),
    ],
)
def test_only_a_namespace_that_opts_in_gets_autoscalers(annotation, listed, created):
    model = Model(deployment(), surge_namespaces=listed)
    model.opt(annotation)
    assert model.settle().fault == ("InvalidAnnotation" if annotation == "?" else "")
    assert bool(model.get(EAS)) == created


@pytest.mark.parametrize(("annotation", "kept"), [(None, True), ("maybe", True), ("false", False)])
def test_only_an_explicit_opt_out_deletes_a_generated_autoscaler(surged, annotation, kept):
    surged.opt(annotation)
    surged.settle()
    assert (bool(surged.get(EAS)), surged.count()) == (kept, 2 if kept else 1)
