"""NodeWrights beside Skyhooks, and clusters that have only one of the two CRDs, or neither."""

import asyncio

import pytest

from longwatch.controllers.skyhook.rules import IGNORE, NODEWRIGHT, NODEWRIGHT_IGNORE, SKYHOOK, label_for
from longwatch.testing import eventually
from tests.controllers.served import serving
from tests.controllers.skyhook.objects import (
    GPU,
    GPUS,
    fleet,  # noqa: F401
    skyhook,
)

# ruff: noqa: F811


async def test_each_kind_has_its_own_ignore_label_and_a_nodewright_replaces_its_namesake(
    kube, harness, fleet
):
    await fleet.add_node("old", GPU | {IGNORE: "true"})
    await fleet.add_node("new", GPU | {NODEWRIGHT_IGNORE: "true"})
    await fleet.add_skyhook("tuning", GPUS)
    await harness.start(skyhook)
    await fleet.shows("tuning", {"old": "ignored", "new": "selected"})

    await fleet.add_skyhook("tuning", {"matchLabels": {"pool": "a"}}, NODEWRIGHT)
    await fleet.shows("tuning", {})
    for node in ("old", "new"):
        await fleet.relabel(node, {"pool": "a"})
    await fleet.shows("tuning", {"old": "selected", "new": "ignored"})

    async def announced():
        notes = await fleet.notes("tuning", NODEWRIGHT)
        return any(note.startswith("nodes: 1 selected, 1 ignored") for note in notes)

    await eventually(announced)
    await kube.delete(NODEWRIGHT, "tuning")
    await fleet.shows("tuning", {"old": "ignored", "new": "selected"})


@pytest.mark.parametrize(("present", "absent"), [(SKYHOOK, NODEWRIGHT), (NODEWRIGHT, SKYHOOK)])
async def test_either_crd_is_enough(kube, harness, fleet, present, absent):
    async with serving(kube, absent):
        await fleet.add_skyhook("tuning", GPUS, present)
        await harness.start(skyhook)
        await harness.settled(skyhook, "all")
        await fleet.add_node("a", GPU)
        await fleet.shows("tuning", {"a": "selected"})
        await harness.stop()


async def test_with_neither_crd_it_is_idle_and_even_a_manual_pass_removes_no_label(kube, harness, fleet):
    await fleet.add_node("a", {label_for("tuning"): "selected"})
    async with serving(kube, SKYHOOK), serving(kube, NODEWRIGHT):
        await harness.start(skyhook)
        await asyncio.sleep(0.6)
        assert await harness.status(skyhook, "all") is None
        assert "neither Skyhooks nor NodeWrights" in (await harness.reconcile(skyhook, "all"))["error"]
        await harness.stop()
    await fleet.shows("tuning", {"a": "selected"})
