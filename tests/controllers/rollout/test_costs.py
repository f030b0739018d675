"""What the controller does not read, so that a stage costs the same in any fleet."""

import asyncio

import pytest

from longwatch.controllers.rollout.rules.fleet import lulls
from longwatch.workflows.key import launcher
from tests.controllers.rollout.fleet import hold, nodewright_only, skyhook_only

pytestmark = pytest.mark.slow


async def start_behind_a_proxy(fleet):
    proxy = await fleet.proxy()
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    return proxy


def lists_of_the_fleet(proxy):
    return proxy.seen(
        verb="list", resource="nodes", where=lambda r: r.query.keys() == {"limit"} and r.query["limit"] != "1"
    )


async def passes(fleet):
    return (await fleet.harness.status(fleet.controller, "all"))["passes"]


async def a_pass_after(fleet, before):
    async def has_passed():
        return await passes(fleet) > before

    await fleet.until(has_passed)


@skyhook_only
async def test_with_no_object_a_change_to_a_node_lists_nothing_and_anothers_annotation_wakes_nothing(fleet):
    [node] = await fleet.add_nodes(1)
    proxy = await start_behind_a_proxy(fleet)
    await fleet.until(lambda: lists_of_the_fleet(proxy))
    await fleet.give_it_time()
    before, lists = await passes(fleet), len(lists_of_the_fleet(proxy))
    await fleet.annotate(node, {"example.com/seen": "now"})
    await asyncio.sleep(1.5)
    assert await passes(fleet) == before

    await fleet.label(node, {"team": "a"})
    await a_pass_after(fleet, before)
    assert len(lists_of_the_fleet(proxy)) == lists
    await (await fleet.create()).completes()


@nodewright_only
async def test_in_mid_batch_neither_the_fleet_nor_the_status_is_read_and_a_pause_still_works(
    fleet, monkeypatch
):
    monkeypatch.setattr(lulls, "_SHORTEST", 60)
    first, *_ = await fleet.add_nodes(11, hold("apply"), hold("config"))
    demo = await fleet.create(interruptionBudget={"count": 1})
    proxy = await start_behind_a_proxy(fleet)
    await demo.starts(first, "apply")
    await fleet.give_it_time()
    lists, reads = len(lists_of_the_fleet(proxy)), len(proxy.seen(verb="read", resource="nodewrights"))

    before = await passes(fleet)
    await fleet.direct(first, hold("config"))
    await demo.starts(first, "config")
    await a_pass_after(fleet, before)
    assert len(lists_of_the_fleet(proxy)) == lists
    later = proxy.seen(verb="read", resource="nodewrights")[reads:]
    assert later
    assert all("PartialObjectMetadata" in request.headers["Accept"] for request in later)

    await demo.switch("pause", True)
    await fleet.until(lambda: demo.status["status"] == "paused", 20)
    await fleet.direct(first)
    await demo.switch("pause", False)
    await fleet.until(lambda: demo.runs(fleet.names[1]), 30)


@skyhook_only
async def test_a_batch_that_one_pass_cannot_start_does_not_wait_out_a_lull(fleet, monkeypatch):
    monkeypatch.setattr(lulls, "_SHORTEST", 3600)
    monkeypatch.setattr(lulls, "_LONGEST", 3600)
    monkeypatch.setattr(launcher, "_COMMANDS_PER_PASS", 2)
    nodes = await fleet.add_nodes(11, hold("apply"))
    demo = await fleet.create(interruptionBudget={"count": 5})
    await fleet.harness.start(fleet.controller)
    await fleet.until(lambda: sum(bool(demo.runs(node)) for node in nodes) == 5)
