"""Generated budgets, and the pins that Azure's controller leaves on budgets."""

import pytest

from longwatch.controllers.surge.rules.budgets import CREATE
from longwatch.controllers.surge.rules.objects import FINALIZER
from longwatch.controllers.surge.rules.pins import PIN, PIN_FINALIZER, SNAPSHOT
from longwatch.controllers.surge.rules.settings import SurgeSettings
from tests.controllers.surge.model import EAS, HPA, PDB, Model, merged
from tests.controllers.surge.objects import azures_marks, deployment, hpa, marks


def without_budget(*manifests, **settings):
    model = Model(*manifests, displaced=0, **({"surge_create_budgets": True} | settings))
    model.delete(PDB)
    return model


def generated(*scalers, create=True, **options):
    model = without_budget(deployment(replicas=3, max_unavailable=0, **options), *scalers)
    model.settle()
    model.patch(PDB, {"status": {"observedGeneration": 1, "disruptionsAllowed": 0}})
    model.settings = SurgeSettings(surge_create_budgets=create)
    return model


def least(model):
    return model.get(PDB)["spec"]["minAvailable"]


@pytest.mark.parametrize(
    ("options", "settings", "created"),
    [
        ({"max_unavailable": 0}, {}, True),
        ({"max_unavailable": "0%"}, {}, True),
        ({"max_unavailable": 0}, {"surge_create_budgets": False}, False),
        ({"max_unavailable": "25%"}, {}, False),
        ({"max_unavailable": 1, "annotations": {CREATE: "true"}}, {}, True),
        ({"max_unavailable": 0, "annotations": {CREATE: "false"}}, {}, False),
        ({"max_surge": "Recreate"}, {"zero_surge_override": "1"}, True),
    ],
)
def test_which_deployments_get_a_budget(options, settings, created):
    model = without_budget(deployment(replicas=3, **options), **settings)
    assert not model.settle().notices
    assert (bool(model.get(PDB)), bool(model.get(EAS))) == (created, created)


@pytest.mark.parametrize(
    ("annotation", "by_default", "created"),
    [(None, False, False), (None, True, True), ("false", True, False), ("?", True, False)],
)
def test_the_enabled_by_default_mode_serves_the_namespaces_that_say_nothing(annotation, by_default, created):
    model = without_budget(deployment(max_unavailable=0), surge_enabled_by_default=by_default)
    model.opt(annotation)
    model.settle()
    assert (bool(model.get(PDB)), bool(model.get(EAS))) == (created, created)


@pytest.mark.parametrize(
    ("manifests", "reason"),
    [
        ([deployment(max_surge="Recreate")], "BudgetCouldNotBeFreed"),
        ([deployment(max_unavailable=0), hpa(2, 2)], "BudgetCouldNotBeFreed"),
        ([deployment(annotations={CREATE: "maybe"})], "InvalidAnnotation"),
        (
            [deployment(max_unavailable=0), deployment("canary", labels={"app": "web", "a": "b"})],
            "SharedBudget",
        ),
    ],
)
def test_a_budget_that_would_block_drains_is_not_created_and_the_deployment_is_told_why(manifests, reason):
    model = without_budget(*manifests)
    plan = model.settle()
    assert [(each.about["kind"], each.reason) for each in plan.notices] == [("Deployment", reason)]
    assert (model.get(PDB), plan.gone) == (None, False)


def test_a_users_budget_is_left_alone_whether_it_covers_the_deployment_or_only_has_its_name():
    model = without_budget(deployment(max_unavailable=0))
    model.add_budget("theirs")
    assert (model.settle().notices, model.get(PDB)) == ([], None)
    model.delete(PDB, "theirs")
    model.add_budget("web", app="other")
    before = model.get(PDB)
    assert [each.reason for each in model.settle().notices] == ["BudgetNameTaken"]
    assert model.get(PDB) == before


@pytest.mark.parametrize("create", [True, False])
def test_the_count_follows_the_replicas_and_not_a_surge(create):
    model = generated(create=create)
    model.displace(1)
    model.settle()
    assert (model.count(), least(model)) == (4, 3)
    model.finish()
    for replicas in (5, 2, 0):
        model.patch("Deployment", {"spec": {"replicas": replicas}})
        model.settle()
        assert least(model) == replicas


def test_under_an_autoscaler_the_count_follows_the_floor_and_not_a_surge():
    model = generated(hpa(2))
    assert least(model) == 2
    model.patch(HPA, {"spec": {"minReplicas": 3}})
    model.settle()
    model.displace(1)
    model.settle()
    assert (model.count(HPA), least(model)) == (4, 3)


@pytest.mark.parametrize("create", [True, False])
@pytest.mark.parametrize(
    "upset",
    [
        lambda model: model.opt("false"),
        lambda model: model.add_budget("theirs"),
        lambda model: model.add(hpa(3, 3)),
        lambda model: model.patch("Deployment", {"metadata": {"annotations": {CREATE: "false"}}}),
        lambda model: model.patch(
            "Deployment", {"spec": {"strategy": {"rollingUpdate": {"maxUnavailable": 1}}}}
        ),
    ],
)
@pytest.mark.promise(name="careful-built-ins")
def test_a_generated_budget_that_is_no_longer_wanted_is_deleted_only_under_the_flag(upset, create):
    model = generated(create=create)
    upset(model)
    model.settle()
    assert bool(model.get(PDB)) != create


@pytest.mark.parametrize("annotation", [None, "?"])
def test_only_an_explicit_opt_out_deletes_a_generated_budget(annotation):
    model = generated()
    model.opt(annotation)
    model.settle()
    assert model.get(PDB)


def test_without_the_flag_an_unwanted_budget_is_loosened_and_never_tightened():
    model = generated(create=False)
    for replicas, expected in ((5, 3), (2, 2)):
        model.patch(
            "Deployment", {"metadata": {"annotations": {CREATE: "0"}}, "spec": {"replicas": replicas}}
        )
        model.settle()
        assert least(model) == expected


def test_a_user_takes_a_budget_over_by_removing_its_annotation_and_can_give_it_back():
    model = generated()
    owners = model.get(PDB)["metadata"]["ownerReferences"]
    model.patch(PDB, {"metadata": {"annotations": {"ownedBy": None}}})
    model.patch("Deployment", {"spec": {"replicas": 7}})
    model.opt("false")
    model.settle()
    assert (least(model), model.get(PDB)["metadata"].get("ownerReferences")) == (3, None)
    model.opt("true")
    model.patch(PDB, {"metadata": {"annotations": {"ownedBy": "EvictionAutoScaler"}}})
    model.settle()
    assert (least(model), model.get(PDB)["metadata"]["ownerReferences"]) == (7, owners)


def test_a_budget_of_a_replaced_deployment_and_a_users_own_owner_reference_are_left_alone():
    model = generated()
    model.add(deployment(replicas=9, max_unavailable=0))
    before = model.get(PDB)
    model.settle()
    assert model.get(PDB) == before
    model.patch(PDB, {"metadata": {"annotations": None}})
    model.settle()
    assert model.get(PDB)["metadata"]["ownerReferences"]


def test_the_whole_selector_is_copied_and_azures_partial_copy_is_completed():
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web"]}]}
    web = merged(deployment(max_unavailable=0), {"spec": {"selector": {"matchLabels": None} | selector}})
    model = without_budget(web, deployment("other"))
    model.settle()
    assert model.get(PDB)["spec"]["selector"] == selector
    model.patch(PDB, {"spec": {"selector": {"matchExpressions": None}}})
    model.settle()
    assert model.get(PDB)["spec"]["selector"] == selector


def pinned(snapshot='{"minAvailable":"80%"}', pin="4", surged=False):
    web = (
        deployment(replicas=7, max_surge=2, annotations=azures_marks(5, 7))
        if surged
        else deployment(replicas=5)
    )
    model = Model(web, displaced=2 * surged)
    model.patch(
        PDB, {"metadata": {"annotations": {SNAPSHOT: snapshot, PIN: pin}}, "spec": {"minAvailable": 4}}
    )
    model.add_autoscaler({"minReplicas": 5, "deploymentGeneration": 1, "pdbFloorPinned": True})
    model.patch(EAS, {"metadata": {"finalizers": [FINALIZER, "example.com/theirs", PIN_FINALIZER]}})
    return model


def limits(model):
    return {key: value for key, value in model.get(PDB)["spec"].items() if key != "selector"}


@pytest.mark.parametrize("writes_before_a_crash", range(7))
@pytest.mark.parametrize(
    "ending", [Model.finish, lambda model: model.opt("false"), lambda model: model.delete(EAS)]
)
def test_a_pin_lasts_as_long_as_azures_surge_and_then_nothing_of_it_is_left(ending, writes_before_a_crash):
    model = pinned('{"maxUnavailable":1}', surged=True)
    model.settle()
    assert (model.count(), limits(model)) == (7, {"minAvailable": 4})
    if ending is Model.finish:
        model.displace(0)
        model.settle()
        model.now += 60
    else:
        ending(model)
    for _ in zip(range(writes_before_a_crash), model.writes(model.plan()), strict=False):
        restored = limits(model) == {"maxUnavailable": 1}
        assert restored or PIN_FINALIZER in model.get(EAS)["metadata"]["finalizers"]
        assert not restored or model.count() == 5
    model.settle()
    assert (model.count(), marks(model.get()), limits(model)) == (5, {}, {"maxUnavailable": 1})
    assert not model.get(PDB)["metadata"]["annotations"]
    assert model.get(EAS)["metadata"]["finalizers"] == ["example.com/theirs"]
    assert "pdbFloorPinned" not in model.status or model.get(EAS)["metadata"]["deletionTimestamp"]


@pytest.mark.parametrize(
    ("snapshot", "pin", "least_after", "left", "warned"),
    [
        ('{"minAvailable":"80%"}', "4", "80%", set(), False),
        ('{"minAvailable":"80%"}', "3", 4, set(), False),
        ('{"minAvailable":"80%"}', None, 4, set(), False),
        ('{"minAvailable":"80%"}', "four", 4, set(), False),
        (None, "4", 4, set(), True),
        *(
            (text, "4", 4, {SNAPSHOT, PIN}, True)
            for text in ("{", "{}", "[]", '{"selector":1}', '{"minAvailable":"180%"}', '{"minAvailable":-1}')
        ),
    ],
)
@pytest.mark.promise(name="careful-built-ins")
def test_the_finalizer_goes_whatever_state_the_pin_is_in(snapshot, pin, least_after, left, warned):
    model = pinned(snapshot, pin)
    model.patch(EAS, {"metadata": {"finalizers": [PIN_FINALIZER]}})
    model.delete(EAS)
    plan = model.plan()
    list(model.writes(plan))
    assert [each.reason for each in plan.notices if "minAvailable: 4" in each.message] == [
        "BudgetNotRestored"
    ] * warned
    assert (model.get(EAS), least(model)) == (None, least_after)
    assert set(model.get(PDB)["metadata"]["annotations"]) == left


def test_a_pin_without_an_autoscaler_and_a_finalizer_without_a_budget_both_go():
    model = pinned()
    del model.objects[EAS, "web"]
    model.opt(None)
    model.settle()
    assert least(model) == "80%"
    model = pinned()
    model.delete(PDB)
    model.settle()
    assert model.get(EAS)["metadata"]["finalizers"] == ["example.com/theirs"]
