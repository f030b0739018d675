"""The requests that the skyhook controller sends, and what happens between and to them."""

from functools import partialmethod

import pytest

from longwatch.activities.context import StepContext
from longwatch.controllers.skyhook.rules import PREFIX, SKYHOOK, label_for
from longwatch.kube import NODE
from tests.controllers.skyhook.objects import (
    GPU,
    GPUS,
    fleet,  # noqa: F401
    skyhook,
)

# ruff: noqa: F811


@pytest.fixture
async def one_pass(api, harness, fleet):
    """Runs a pass and returns the status. There is no watcher, so nothing else runs one."""
    await fleet.add_skyhook("tuning", GPUS)
    await harness.start(skyhook, watcher=False, kubeconfig=api.kubeconfig)

    async def run():
        api.requests.clear()
        return await harness.reconcile(skyhook, "all")

    return run


@pytest.mark.promise(name="no-needless-work")
async def test_it_writes_only_its_labels_once_per_node_and_a_settled_pass_is_two_reads(api, fleet, one_pass):
    await fleet.add_skyhook("drivers", GPUS)
    for name in ("a", "b"):
        await fleet.add_node(name, GPU | {"skyhook.nvidia.com/status_tuning": "complete"})
    await one_pass()
    assert [write.resource for write in api.writes] == ["nodes", "nodes", "events", "events"]
    for write in api.seen(verb="patch"):
        labels = {f"{PREFIX}drivers": "selected", f"{PREFIX}tuning": "selected"}
        assert write.json == {"metadata": {"labels": labels, "uid": write.json["metadata"]["uid"]}}

    await one_pass()
    # One read is of the nodes, and one of each kind of Skyhook.
    assert sorted(read.resource for read in api.reads) == ["nodes", "nodewrights", "skyhooks"]
    assert api.writes == []


async def test_batches_add_up_to_one_event_and_a_refused_node_stops_no_other(
    api, fleet, one_pass, monkeypatch
):
    monkeypatch.setattr(StepContext, "batch", partialmethod(StepContext.batch, limit=2))
    for name in "abcde":
        await fleet.add_node(name, GPU)
    api.fail(403, verb="patch", name="a", times=None)
    assert (await one_pass())["recent"][0]["outcome"] == "failed"
    await fleet.shows("tuning", dict.fromkeys("bcde", "selected"))
    assert len(api.seen(verb="list", resource="nodes")) >= 3
    assert await fleet.notes("tuning") == ["nodes: 5 selected, 0 ignored; labels: 4 set, 0 removed"]

    api.heal()
    await fleet.shows("tuning", dict.fromkeys("abcde", "selected"))


@pytest.mark.parametrize("lists_that_work", [0, 1])
async def test_no_label_is_removed_while_the_skyhooks_cannot_be_listed(api, fleet, one_pass, lists_that_work):
    await fleet.add_node("a", {label_for("tuning"): "selected"})
    api.fail(403, verb="list", resource="skyhooks", skip=lists_that_work, times=None)
    assert (await one_pass())["recent"][0]["outcome"] == "failed"
    assert api.writes == []


@pytest.mark.promise(name="fresh-writes")
async def test_a_skyhook_that_returns_after_the_plan_keeps_its_labels(api, kube, fleet, one_pass):
    await fleet.add_node("a", GPU)
    await one_pass()
    await kube.delete(SKYHOOK, "tuning")
    api.call(lambda _: fleet.add_skyhook("tuning", GPUS), resource="skyhooks", skip=1)
    await one_pass()
    assert (len(api.seen(resource="skyhooks")), api.writes) == (2, [])


async def test_a_node_replaced_just_before_the_write_is_not_labelled(api, kube, fleet, one_pass):
    async def replace(_):
        await kube.delete(NODE, "a")
        await fleet.add_node("a")

    await fleet.add_node("a", GPU)
    replaced = api.call(replace, verb="patch", resource="nodes")
    assert (await one_pass())["recent"][0]["outcome"] == "done"
    assert replaced.hits
    await fleet.shows("tuning", {})
