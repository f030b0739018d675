import pydantic
import pytest

from longwatch.kube import Model, Resource, Unreadable, parse


class Spec(Model):
    min_ready: int = 1


class Widget(Resource):
    spec: Spec = Spec()


def test_null_is_absent_and_unknown_fields_are_ignored():
    metadata = {"name": "a", "labels": None, "creationTimestamp": None, "ownerReferences": [{"uid": "u"}]}
    widget = parse(Widget, {"metadata": metadata, "spec": {"minReady": None, "new": 1}})
    assert (widget.metadata.labels, widget.metadata.owner_references[0].uid, widget.spec.min_ready) == (
        {},
        "u",
        1,
    )


def test_a_model_takes_both_spellings_and_is_frozen():
    assert parse(Spec, {"minReady": 0}) == Spec(min_ready=0)
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        Spec().min_ready = 2


def test_a_misfit_names_the_object_and_the_field_as_kubernetes_spells_it():
    with pytest.raises(Unreadable, match=r"cannot read Widget shop/a: spec\.minReady: .*integer"):
        parse(
            Widget,
            {"kind": "Widget", "metadata": {"name": "a", "namespace": "shop"}, "spec": {"minReady": "x"}},
        )
    with pytest.raises(Unreadable, match="cannot read Widget: metadata: Field required"):
        parse(Widget, {})
