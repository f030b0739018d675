"""Priorities, pausing, disabling, ignored and tainted nodes, and the runtime-required taint."""

from itertools import groupby

import pytest

from longwatch.kube import JOB, annotations_of
from tests.controllers.rollout.fleet import hold, nodewright_only, package
from tests.controllers.rollout.history import SKYHOOK

pytestmark = pytest.mark.slow


def in_order(fleet, name, priority, **spec):
    return fleet.create(name, packages={name: package()}, priority=priority, **spec)


def runtime_taint(form):
    return {"key": form.group, "value": "runtime-required", "effect": "NoSchedule"}


def tainted(node, form):
    return runtime_taint(form) in node["spec"].get("taints", ())


async def test_a_node_starts_the_second_object_when_it_has_finished_the_first(fleet):
    [quick], [slow] = await fleet.add_nodes(1), await fleet.add_nodes(1, hold("config", "zeta"))
    first, second = await in_order(fleet, "zeta", 1), await in_order(fleet, "alpha", 2)
    await fleet.start()
    await second.nodes_read("complete", quick)
    await second.nodes_read("waiting", slow)
    assert second.runs(slow) == []
    await fleet.release()
    await second.completes()
    assert all(first.runs(node)[-1].ended < second.runs(node)[0].began for node in (quick, slow))


async def test_under_sequencing_all_every_node_waits_for_the_first_object(fleet):
    [quick], [slow] = await fleet.add_nodes(1), await fleet.add_nodes(1, hold("config", "zeta"))
    first, second = await in_order(fleet, "zeta", 1, sequencing="all"), await in_order(fleet, "alpha", 2)
    await fleet.start()
    await first.nodes_read("complete", quick)
    await second.nodes_read("waiting", quick, slow)
    await second.reads("waiting")
    await fleet.give_it_time()
    await fleet.release()
    await second.completes()
    assert max(run.ended for run in first.runs()) < second.runs()[0].began


async def test_a_paused_object_holds_back_later_ones_and_a_disabled_one_does_not(fleet, form):
    [node] = await fleet.add_nodes(1)
    first = await in_order(fleet, "zeta", 1, annotations={form.key("pause"): "true"})
    second = await in_order(fleet, "alpha", 2)
    await fleet.start()
    await first.reads("paused")
    await first.nodes_read("paused", node)
    await second.nodes_read("waiting", node)
    await fleet.give_it_time()
    assert (second.runs(), first.condition("Ready")["reason"]) == ([], "Paused")

    await first.switch("disable", True)
    await first.switch("pause", False)
    await second.completes()
    await first.reads("disabled")
    assert first.runs() == []


async def test_pausing_suspends_a_job_or_lets_a_pod_finish_and_resuming_completes(fleet, form):
    [node] = await fleet.add_nodes(1, hold("apply"))
    demo = await fleet.create()
    await fleet.start()
    apply = await demo.starts(node, "apply")
    await demo.switch("pause", True)
    await demo.nodes_read("paused", node)
    if form.runs_as == JOB:
        await fleet.until(lambda: apply.last["spec"]["suspend"] and not apply.last["status"].get("active"))
    await fleet.release()
    if form.runs_as != JOB:
        await fleet.until(lambda: apply.succeeded)
    await fleet.give_it_time()
    assert (demo.stages(node), demo.status["status"]) == (["apply"], "paused")

    await demo.switch("pause", False)
    await demo.completes()
    assert demo.stages(node) == ["apply", "config"]


async def test_ignored_and_tainted_nodes_read_blocked_while_the_others_finish(fleet, form):
    [ignored] = await fleet.add_nodes(1, labels={form.key("ignore"): "true"})
    special, plain = await fleet.add_nodes(2)
    await fleet.set_spec(special, taints=[{"key": "example.com/gpu", "effect": "NoSchedule"}])
    demo = await fleet.create(interruptionBudget={"count": 1})
    await fleet.start()
    await demo.nodes_read("complete", plain)
    await demo.nodes_read("blocked", ignored, special)
    await demo.reads("blocked")
    for name in ("NodesIgnored", "TaintNotTolerable"):
        await demo.reports(name, name)
        await demo.reports(form.key(name), name)
    assert {run.node for run in demo.runs()} == {plain}

    await demo.edit(additionalTolerations=[{"key": "example.com/gpu", "operator": "Exists"}])
    await demo.nodes_read("complete", special)
    await fleet.label(ignored, {form.key("ignore"): None})
    await demo.completes()
    assert (
        demo.condition("NodesIgnored")["status"] == demo.condition("TaintNotTolerable")["status"] == "False"
    )


async def test_a_new_node_is_tainted_once_and_freed_whatever_other_nodes_do(fleet, form):
    [slow] = await fleet.add_nodes(1, hold("apply"))
    await in_order(fleet, "zeta", 1, runtimeRequired=True, autoTaintNewNodes=True)
    second = await in_order(fleet, "alpha", 2, runtimeRequired=True)
    await fleet.start()
    [new] = await fleet.add_nodes(1, hold("config", "alpha"))
    await second.starts(new, "config")
    assert tainted(fleet.node(new), form)
    await fleet.direct(new)
    await fleet.until(lambda: not tainted(fleet.node(new), form))
    await fleet.give_it_time()

    assert tainted(fleet.node(slow), form)
    assert [state for state, _ in groupby(tainted(each, form) for each in fleet.versions(new))] == [
        False,
        True,
        False,
    ]
    touched = next(
        each for each in fleet.versions(new) if any(form.group in key for key in annotations_of(each))
    )
    assert tainted(touched, form)
    assert annotations_of(touched)[form.key(f"autoTaint_{form.group}")] == "true"


@nodewright_only
async def test_the_write_that_removes_the_taint_can_cordon_the_node_for_a_person_to_free(fleet, form):
    [node] = await fleet.add_nodes(1)
    await fleet.set_spec(node, taints=[runtime_taint(form), runtime_taint(SKYHOOK)])
    demo = await fleet.create(runtimeRequired=True, runtimeRequiredCordonAfter=True)
    await fleet.start()
    await demo.completes()
    await fleet.until(lambda: not fleet.node(node)["spec"].get("taints"))
    freed = next(each for each in fleet.versions(node)[::-1] if each["spec"].get("taints"))
    after = fleet.versions(node)[fleet.versions(node).index(freed) + 1]
    assert after["spec"]["unschedulable"]
    assert form.key("runtimeRequiredCordon") in annotations_of(after)

    await fleet.set_spec(node, unschedulable=False)
    await fleet.until(lambda: form.key("runtimeRequiredCordon") not in annotations_of(fleet.node(node)))
    assert not fleet.cordoned(node)
