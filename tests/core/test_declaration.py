from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longwatch import Controller, KeyWorkflow, LongwatchPlugin, Right, Settings, Watch
from longwatch.core.fields import field_tree, project
from longwatch.core.keys import workflow_id
from longwatch.core.text import code_span, format_duration, one_line
from longwatch.kube import NODE, POD, parse_duration

seeded = settings(derandomize=True, max_examples=200, deadline=None)
POD_JSON = {
    "metadata": {"labels": {"a.b/c": "1", "d": "2"}},
    "spec": {"paused": False, "selector": {}, "containers": [{"name": "x", "image": "i"}, {"name": "y"}]},
    "status": {"conditions": [{"type": "Ready", "status": "True", "at": 1}, {"type": "Other", "at": 2}]},
}


async def nothing(ctx):
    pass


@pytest.mark.parametrize(
    ("paths", "kept"),
    [
        (["metadata.labels[a.b/c]"], {"metadata": {"labels": {"a.b/c": "1"}}}),
        (["metadata.labels[absent]", "no.such.path", "spec.paused.deeper"], None),
        (["spec.paused", "spec.selector"], {"spec": {"paused": False, "selector": {}}}),
        (["spec.containers.image"], {"spec": {"containers": [{"image": "i"}]}}),
        (
            ["status.conditions[type=Ready].status"],
            {"status": {"conditions": [{"type": "Ready", "status": "True"}]}},
        ),
        (["status.conditions[type=Other]"], {"status": {"conditions": [{"type": "Other", "at": 2}]}}),
        (["metadata.labels.d", "metadata", "metadata.name"], {"metadata": POD_JSON["metadata"]}),
    ],
)
def test_an_object_is_cut_down_to_the_declared_paths(paths, kept):
    assert project(POD_JSON, field_tree(paths)) == kept


@pytest.mark.parametrize(
    ("declare", "says"),
    [
        (lambda: Watch(POD, fields=["spec..x"]), "not a field path"),
        (lambda: Watch(POD, fields=[".spec"]), "not a field path"),
        (lambda: Watch(POD, fields="spec"), "a list of paths"),
        (lambda: Watch(POD, keys=list, owner=NODE), "not both"),
        (lambda: Controller("a", watches=[Watch(POD, only_if="x")], reconcile=nothing), "the setting 'x'"),
        (lambda: Controller("a", watches=[Watch(POD, alternative=NODE)], reconcile=nothing), "of its own"),
        (lambda: Right(POD, "get,list"), "with spaces between"),
        (lambda: Controller("a/b", watches=[Watch(POD)], reconcile=nothing), "lower-case letters"),
        (lambda: Controller("a", watches=[POD], reconcile=nothing), "at least one Watch"),
        (lambda: Controller("a", watches=[Watch(POD)]), "either `reconcile`, or `workflow`"),
        (lambda: Controller("a", watches=[Watch(POD)], reconcile=lambda ctx: None), "async function"),
        (
            lambda: Controller("a", watches=[Watch(POD)], workflow=KeyWorkflow, steps=[nothing] * 2),
            "same name",
        ),
        (
            lambda: LongwatchPlugin([Controller("a", watches=[Watch(POD)], reconcile=nothing)] * 2),
            "its own name",
        ),
    ],
)
def test_a_mistaken_declaration_is_refused_with_its_cause(declare, says):
    with pytest.raises((ValueError, TypeError), match=says):
        declare()


def test_configured_reads_text_keeps_other_settings_and_leaves_the_original_alone():
    class Mine(Settings):
        wait: timedelta = timedelta(seconds=1)
        names: tuple[str, ...] = ()

    original = Controller("a", watches=[Watch(POD)], reconcile=nothing, settings=Mine())
    changed = original.configured(wait="1h30m").configured(names="x, y,")
    assert changed.settings == Mine(wait=timedelta(minutes=90), names=("x", "y"))
    assert original.settings == Mine()
    with pytest.raises(ValueError, match="wiat"):
        original.configured(wiat="1s")


@seeded
@given(st.integers(0, 10**10))
def test_a_formatted_duration_reads_back(milliseconds):
    duration = timedelta(milliseconds=milliseconds)
    assert parse_duration(format_duration(duration)) == duration


@pytest.mark.parametrize("text", ["", "60", "-1s", "1d", "1 s", "infs", "9" * 30 + "h"])
def test_what_is_no_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)


def test_workflow_ids_are_a_stored_format():
    assert workflow_id("longwatch", "skyhook", "all") == "longwatch/skyhook/all"
    assert (
        workflow_id("longwatch", "surge", "n/" + "x" * 253)
        == "longwatch/surge/n/" + "x" * 220 + "%84c8fee45fecbb68"
    )


@seeded
@given(st.text(st.characters(), max_size=40))
def test_users_text_stays_one_printable_line_inside_its_code_span(text):
    assert one_line(text, 10).isprintable()
    assert len(one_line(text, 10)) <= 10
    fence, inside = code_span(f"`{text}").split(" ", 1)
    assert inside.endswith(f" {fence}")
    assert fence not in inside.removesuffix(fence)
