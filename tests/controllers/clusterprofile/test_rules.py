import json
from dataclasses import asdict
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.controllers.clusterprofile import rules
from longwatch.controllers.clusterprofile.rules import (
    MANAGER,
    MEMBER_LABEL,
    SET_LABEL,
    NewProfile,
    OldProfile,
    by_name,
)
from longwatch.kube import Selector
from tests.controllers.clusterprofile.hub import (
    HEALTHY,
    MISTYPED,
    PROD,
    THEN,
    binding,
    cluster,
    condition,
    exclusive_set,
    label_set,
    profile,
)
from tests.controllers.label_strategies import LABELS, SELECTORS

NOW = datetime(2030, 1, 1, tzinfo=UTC)
CLUSTERS = [
    cluster("a", PROD | {"env": "prod"}),
    cluster("b", PROD | {"env": "staging"}),
    cluster("c", {MEMBER_LABEL: "dev", "env": "dev"}),
    cluster("bare"),
    cluster("leaving", PROD | {"env": "prod"}, deletionTimestamp=THEN),
]


def expression(operator, *values, key="env"):
    return label_set("s", {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]})


def select(sets, bindings=None):
    bindings = map(binding, by_name(sets)) if bindings is None else bindings
    return rules.select(rules.bound_sets(bindings), sets, CLUSTERS)


def merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    result = target | {key: merged(target.get(key, {}), value) for key, value in patch.items()}
    return {key: value for key, value in result.items() if value is not None}


@pytest.mark.parametrize(
    ("sets", "names"),
    [
        ([exclusive_set("prod")], "a b"),
        ([{"metadata": {"name": "prod"}}], "a b"),
        ([merged(label_set("prod", MISTYPED), {"spec": {"clusterSelector": {"selectorType": ""}}})], "a b"),
        ([merged(exclusive_set("prod"), {"metadata": {"deletionTimestamp": THEN}})], "a b"),
        ([exclusive_set("n" * 64)], ""),
        ([label_set("s", None)], ""),
        ([label_set("s", {})], "a b c bare"),
        ([label_set("s", {"matchLabels": {}, "matchExpressions": []})], "a b c bare"),
        ([label_set("s", {"matchLabels": {"env": "prod"}})], "a"),
        ([expression("In", "prod", "dev")], "a c"),
        ([expression("NotIn", "prod")], "b c bare"),
        ([expression("Exists")], "a b c"),
        ([expression("DoesNotExist")], "bare"),
        ([exclusive_set("prod"), exclusive_set("dev")], "a b c"),
        ([exclusive_set("prod"), expression("In", "prod", "dev"), label_set("all", {})], "a b c bare"),
    ],
)
def test_bound_sets_select_the_union_of_their_living_clusters(sets, names):
    selection = select(sets)
    assert (list(selection.wanted), selection.broken) == (names.split(), [])


@pytest.mark.parametrize(
    "broken",
    [
        expression("in", "prod"),
        expression("In"),
        expression("NotIn"),
        expression("Exists", "prod"),
        expression("DoesNotExist", "prod"),
        expression("In", "no spaces"),
        expression("Exists", key="-"),
        {"metadata": {"name": "s"}, "spec": {"clusterSelector": {"selectorType": "Future"}}},
    ],
)
def test_beside_a_broken_set_the_known_is_created_and_nothing_is_deleted(broken):
    selection = select([broken, exclusive_set("dev")])
    assert [cluster_set for cluster_set, _ in selection.broken] == [broken]
    tasks = rules.tasks(selection, by_name(CLUSTERS), by_name([profile("orphan", uid="1")]), NOW)
    assert tasks == [NewProfile("c", "dev")]


@pytest.mark.parametrize(
    ("other", "names"),
    [
        (binding("dev", "False"), "a b"),
        (binding("dev", "Unknown"), "a b"),
        (binding("dev", None), "a b"),
        (binding("missing"), "a b"),
        ({"metadata": {"name": "dev"}, "status": binding("dev")["status"]}, "a b"),
        (binding("dev", name="another-name"), "a b c"),
        (binding("dev", deletionTimestamp=THEN), "a b c"),
    ],
)
def test_a_binding_counts_if_it_is_bound_and_names_a_set_that_exists(other, names):
    sets = [exclusive_set("prod"), exclusive_set("dev"), label_set("unbound", MISTYPED)]
    selection = select(sets, [binding("prod"), other])
    assert (list(selection.wanted), selection.broken) == (names.split(), [])


@pytest.mark.parametrize(
    ("bound", "deleted"), [(None, ["bare"]), ("Unknown", ["bare"]), ("False", ["a", "bare"])]
)
def test_an_undecided_binding_neither_creates_nor_deletes_its_sets_profiles(bound, deleted):
    bindings, sets = [binding("prod", bound), binding("dev")], [exclusive_set("prod"), exclusive_set("dev")]
    selection = rules.select(rules.bound_sets(bindings), sets, CLUSTERS, rules.undecided_sets(bindings))
    profiles = by_name([profile("a", uid="1"), profile("bare", uid="1")])
    assert rules.tasks(selection, {}, profiles, NOW) == [
        NewProfile("c", "dev"),
        *(OldProfile(name, "1") for name in deleted),
    ]


def test_an_undecided_set_with_an_invalid_selector_might_select_any_cluster():
    assert not rules.select(set(), [label_set("s", MISTYPED)], CLUSTERS, {"s"}).drops("a")


def test_only_the_missing_is_created_and_only_our_unwanted_is_deleted_once():
    profiles = [
        rules.manifest("ns", NewProfile("a", "prod")),
        profile("unwanted", uid="1"),
        profile("deleted-already", uid="2", deletionTimestamp=THEN),
        profile("theirs", "rival", uid="3", labels={rules.MANAGER_LABEL: MANAGER}),
    ]
    tasks = rules.tasks(select([exclusive_set("prod")]), by_name(CLUSTERS), by_name(profiles), NOW)
    assert tasks == [NewProfile("b", "prod"), OldProfile("unwanted", "1")]


@pytest.mark.parametrize(("labels", "value"), [({MEMBER_LABEL: "dev"}, "dev"), ({}, "")])
def test_the_set_label_is_the_clusters_own_or_empty(labels, value):
    present = rules.manifest("ns", NewProfile("a", "prod"))
    assert rules.identity_patch(present, cluster("a", labels)) == {"metadata": {"labels": {SET_LABEL: value}}}


@pytest.mark.parametrize(("status", "since"), [("True", THEN), ("False", "2030-01-01T00:00:00Z")])
def test_a_transition_time_moves_only_with_the_status(status, since):
    present = {"status": {"conditions": [condition("Joined", reason="Old", message="old")]}}
    source = cluster("a", status={"conditions": [condition("ManagedClusterJoined", status, "New")]})
    joined = condition("Joined", status, "New") | {"lastTransitionTime": since}
    assert rules.status_patch(present, source, NOW) == {"status": {"conditions": [joined]}}


def test_an_empty_list_or_version_equals_an_absent_one():
    empty = {"version": {"kubernetes": ""}, "conditions": []}
    assert rules.status_patch({"status": empty | {"properties": []}}, cluster("a"), NOW) == {}
    assert rules.status_patch({}, cluster("a", status=empty | {"clusterClaims": []}), NOW) == {}


@pytest.mark.parametrize("length", [4, 63, 64, 253])
def test_a_batch_of_the_longest_tasks_stays_under_temporals_warning_size(length):
    names = [f"{number:0{length}}" for number in range(5000)]
    for tasks in ([NewProfile(n, "s" * 63) for n in names], [OldProfile(n, "u" * 36) for n in names]):
        batch = tasks[: rules.batch_limit(tasks)]
        assert len(json.dumps(asdict(rules.plan_of(5000, batch)))) < 512 * 1024
        assert len(batch) >= (2000 if length <= 63 else 1000)


NAMES = st.sampled_from("abcd")
STATUSES = st.fixed_dictionaries({}, optional={part: st.just(value) for part, value in HEALTHY.items()})
HUBS = st.tuples(
    st.dictionaries(st.sampled_from("st"), SELECTORS | st.just(MISTYPED)),
    st.dictionaries(NAMES, st.tuples(LABELS, STATUSES)),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(HUBS, min_size=2, max_size=3), st.sets(NAMES, max_size=2))
def test_one_plan_settles_a_namespace_whatever_it_held_before(history, taken):
    theirs = {name: profile(name, "rival") for name in taken}
    profiles = dict(theirs)
    for selectors, described in history:
        clusters = {name: cluster(name, *parts) for name, parts in described.items()}
        sets = [label_set(name, selector) for name, selector in selectors.items()]
        selection, before = rules.select(set(selectors), sets, clusters.values()), set(profiles)
        for task in sorted(rules.tasks(selection, clusters, profiles, NOW), key=rules.turn):
            if isinstance(task, NewProfile):
                profiles[task.name] = merged(rules.manifest("ns", task), {"metadata": {"uid": "1"}})
            elif isinstance(task, OldProfile):
                del profiles[task.name]
            else:
                present, source = profiles[task], clusters[task]
                patch = rules.status_patch(present, source, NOW) | rules.identity_patch(present, source)
                profiles[task] = merged(present, patch)

        valid = [Selector.parse(selector) for selector in selectors.values() if selector != MISTYPED]
        wanted = {name for name, (labels, _) in described.items() if any(s.matches(labels) for s in valid)}
        assert set(profiles) == wanted | (before if MISTYPED in selectors.values() else taken)
        assert {name: profiles[name] for name in taken} == theirs
        for name in wanted - taken:
            copied = profiles[name].get("status", {}).get("properties")
            assert copied == clusters[name]["status"].get("clusterClaims")
        assert rules.tasks(selection, clusters, profiles, NOW) == []


def test_a_large_first_filling_is_begun_from_cached_lists_and_deletes_nothing():
    new = [rules.NewProfile(f"cluster-{number}", "") for number in range(3000)]
    plan = rules.provisional_plan(3000, [*new, "cluster-0", rules.OldProfile("old", "uid")])
    assert plan == rules.ProfilePlan(wanted=3000, create=new[:2500], provisional=True)
    assert rules.provisional_plan(3001, new) is None
    assert rules.provisional_plan(499, new[:499]) is None


def test_cached_lists_are_otherwise_acted_on_only_for_one_batch_of_updates():
    assert rules.provisional_plan(2, ["a"]) == rules.ProfilePlan(wanted=2, update=["a"], provisional=True)
    for found in ([], ["a", rules.NewProfile("b", "")], ["a", rules.OldProfile("b", "uid")], ["a"] * 2501):
        assert rules.provisional_plan(2, found) is None
