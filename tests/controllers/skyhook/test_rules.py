import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch.controllers.skyhook.rules import (
    IGNORE,
    MOST_TALLIED,
    PREFIX,
    Changes,
    Count,
    Matcher,
    Tally,
    label_for,
    published,
    tallies,
)
from longwatch.kube import Selector
from tests.controllers.label_strategies import LABELS, SELECTORS
from tests.controllers.skyhook.objects import GPU, GPUS, MISTYPED, skyhook_object

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def matcher(**selectors):
    return Matcher(skyhook_object(name, selector, uid=name) for name, selector in selectors.items())


def patched(labels, patch):
    return {key: value for key, value in (labels | patch).items() if value is not None}


def test_label_names_are_a_stored_format():
    assert label_for("tuning") == "skyhook.longwatch/tuning"
    assert label_for("a" * 63) == "skyhook.longwatch/" + "a" * 63
    assert label_for("a" * 64) == "skyhook.longwatch/" + "a" * 46 + "_ffe054fe7ae0cb6d"


@quick
@given(st.sets(st.text("ab.-", max_size=190).map(lambda middle: f"{'a' * 60}{middle}z"), min_size=2))
def test_every_name_has_a_legal_label_of_its_own(names):
    labels = {label_for(name): "selected" for name in names}
    assert len(labels) == len(names)
    assert Selector.parse({"matchLabels": labels}).matches(labels)


@pytest.mark.parametrize("spec", [{}, {"spec": {}}, {"spec": {"nodeSelectors": {}}}])
def test_an_absent_or_empty_selector_selects_every_node(spec):
    assert Matcher([{"metadata": {"name": "all"}} | spec]).patch({}) == {f"{PREFIX}all": "selected"}


@pytest.mark.parametrize(
    ("labels", "value"),
    [({IGNORE: "true"}, "ignored"), ({IGNORE: "false"}, "selected"), ({IGNORE: "True"}, "selected")],
)
def test_only_the_exact_ignore_label_ignores_a_node(labels, value):
    assert matcher(s=GPUS).patch(GPU | labels) == {f"{PREFIX}s": value}
    assert matcher(s=GPUS).patch(labels) == {}


@pytest.mark.parametrize("annotation", ["pause", "disable"])
def test_a_paused_or_disabled_skyhook_still_selects(annotation):
    skyhook = skyhook_object("s", GPUS, annotations={f"skyhook.nvidia.com/{annotation}": "true"})
    assert Matcher([skyhook]).patch(GPU) == {f"{PREFIX}s": "selected"}


@pytest.mark.parametrize("selector", [GPUS, MISTYPED])
def test_a_skyhook_that_is_being_deleted_has_left(selector):
    leaving = Matcher([skyhook_object("s", selector, deletionTimestamp="2030-01-01T00:00:00Z")])
    assert leaving.patch(GPU | {f"{PREFIX}s": "selected"}) == {f"{PREFIX}s": None}


@pytest.mark.parametrize(("operator", "selects"), [("Exists", False), ("DoesNotExist", True)])
@pytest.mark.parametrize("labels", [{}, {f"{PREFIX}s": "selected"}])
def test_a_selector_that_names_our_label_never_sees_it(operator, selects, labels):
    patch = matcher(s={"matchExpressions": [{"key": f"{PREFIX}s", "operator": operator}]}).patch(labels)
    assert bool(patched(labels, patch)) is selects


def test_a_node_concerns_us_if_it_is_selected_was_selected_or_might_be():
    assert matcher(s=GPUS).concerns(GPU)
    assert matcher().concerns({f"{PREFIX}s": "selected"})
    assert matcher(s=MISTYPED).concerns({})
    assert not matcher(s=GPUS).concerns({"rack": "7", IGNORE: "true"})


@quick
@given(
    st.dictionaries(st.sampled_from("xyz"), SELECTORS | st.just(MISTYPED)),
    st.lists(LABELS, max_size=5),
    st.dictionaries(st.sampled_from([PREFIX + name for name in "wxyz"]), st.sampled_from(["selected", ""])),
)
def test_one_patch_settles_a_node_on_what_each_selector_says_alone(selectors, nodes, ours):
    all_of_them = matcher(**selectors)
    valid = {name: Selector.parse(each) for name, each in selectors.items() if each != MISTYPED}
    held = {key: value for key, value in ours.items() if selectors.get(key[-1]) == MISTYPED}
    for labels in nodes:
        after = patched(labels | ours, all_of_them.patch(labels | ours))
        selected = {PREFIX + name: "selected" for name, each in valid.items() if each.matches(labels)}
        assert (published(after), after) == (selected | held, labels | selected | held)
        assert all_of_them.patch(after) == {}
    assert all_of_them.counts(nodes) == [
        Count(name, name, sum(map(valid[name].matches, nodes))) for name in sorted(valid)
    ]


def test_a_new_workflow_announces_changes_but_not_what_it_found_settled():
    counts = [Count("settled", "1", 3), Count("changed", "2", 3)]
    assert tallies(None, counts, Changes(labelled={"changed": 1})) == {
        "settled": Tally(3, uid="1"),
        "changed": Tally(3, labelled=1, announced=False, uid="2"),
    }


def test_a_new_skyhook_is_announced_even_if_it_selects_nothing():
    assert tallies({}, [Count("s", "1")], Changes()) == {"s": Tally(announced=False, uid="1")}


def test_a_skyhook_that_took_anothers_name_inherits_nothing_of_its_tally():
    before = {"s": Tally(3, labelled=3, announced=False, uid="old"), "t": Tally(3, uid="old")}
    after = tallies(before, [Count("s", "new", 3), Count("t", "new", 3)], Changes())
    assert after == dict.fromkeys("st", Tally(3, announced=False, uid="new"))


def test_the_tallies_of_any_number_of_skyhooks_fit_in_the_details():
    many = matcher(**{f"{number:0253}": {} for number in range(2 * MOST_TALLIED)})
    largest = asdict(Tally(99_999, 99_999, 99_999, 99_999, announced=False, uid="0" * 36))
    assert len(json.dumps({count.name: largest for count in many.counts([{}])})) < 60 * 1024
    assert len(many.patch({})) == 2 * MOST_TALLIED
