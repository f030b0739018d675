import pytest

from longwatch.kube import annotations_of, by_name, is_condition_true, is_terminating, key_of, labels_of

POD = {
    "metadata": {
        "name": "web",
        "namespace": "shop",
        "labels": {"app": "web"},
        "annotations": {"note": ""},
        "deletionTimestamp": "2030-01-01T00:00:00Z",
    },
    "status": {"conditions": [{"type": "Ready", "status": "True"}, {"type": "Synced", "status": "Unknown"}]},
}


def test_metadata_is_read_as_it_stands():
    assert (key_of(POD), labels_of(POD), annotations_of(POD)) == ("shop/web", {"app": "web"}, {"note": ""})
    assert is_terminating(POD)
    assert by_name([POD]) == {"web": POD}


@pytest.mark.parametrize("nulls", [False, True])
def test_what_is_absent_or_null_reads_as_empty(nulls):
    fields = dict.fromkeys(POD["metadata"] if nulls else ())
    node = {"metadata": fields | {"name": "node-1"}} | ({"status": None} if nulls else {})
    assert (key_of(node), labels_of(node), annotations_of(node)) == ("node-1", {}, {})
    assert not is_terminating(node)
    assert not is_condition_true(node, "Ready")


def test_only_a_condition_that_says_true_is_true():
    assert [is_condition_true(POD, type) for type in ("Ready", "Synced", "Absent")] == [True, False, False]
