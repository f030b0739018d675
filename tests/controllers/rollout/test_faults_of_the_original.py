"""Faults of NVIDIA's operator that no scenario already rules out.

The scenarios cover the others: a good reboot counted as a failure, a drain that ends too early, a refused
eviction, the cordons of people and of other objects, a config edit that waits unexplained, edits that bypass
the budget, a batch beyond the ceiling, bad input that stops everything, and inexact percentages.
"""

import pytest

from longwatch.kube import CONFIG_MAP, annotations_of, labels_of
from tests.controllers.rollout.fleet import NOOP, REBOOT, fail, hold, package
from tests.controllers.rollout.objects import entry, safe

pytestmark = pytest.mark.slow


async def test_a_node_that_is_ignored_after_it_was_picked_frees_its_place(fleet, form):
    [ignored], [other] = await fleet.add_nodes(1, hold("apply")), await fleet.add_nodes(1)
    demo = await fleet.create(packages={"tuning": package(interrupt=NOOP)}, interruptionBudget={"count": 1})
    await fleet.start()
    apply = await demo.starts(ignored, "apply")
    await fleet.label(ignored, {form.key("ignore"): "true"})
    await demo.nodes_read("complete", other)
    await demo.nodes_read("blocked", ignored)
    assert (apply.gone, fleet.cordoned(ignored)) == (False, True)

    await fleet.release()
    await fleet.until(lambda: apply.succeeded)
    await fleet.give_it_time()
    assert demo.stages(ignored) == ["apply"]
    await fleet.label(ignored, {form.key("ignore"): None})
    await demo.completes()
    assert demo.stages(ignored) == ["apply", "config", "interrupt", "post-interrupt"]


async def test_batches_are_still_scored_after_finished_nodes_leave(fleet):
    nodes = await fleet.add_nodes(5)
    await fleet.direct(nodes[2], hold("apply"))
    default = {"budget": {"percent": 100}, "strategy": {"fixed": {"initialBatch": 1}}}
    policy = await fleet.create_policy(default=default, resetBatchStateOnCompletion=False)
    options = {"resetBatchStateOnCompletion": False}
    demo = await fleet.create(deploymentPolicy=policy, deploymentPolicyOptions=options)
    await fleet.start()
    await demo.starts(nodes[2], "apply")
    for node in nodes[:2]:
        await fleet.label(node, {"fleet": None})
    await fleet.until(lambda: demo.status["completeNodes"] == "0/3")
    await fleet.release()
    await demo.completes()
    await fleet.until(lambda: demo.batch_state().get("completedNodes") == 3)
    assert (demo.batch_state()["currentBatch"], demo.batch_state()["lastBatchSize"]) == (6, 1)


async def test_a_skipped_package_is_promoted_from_the_stored_state(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create(packages={"aa": package(interrupt=REBOOT), "bb": package(interrupt=REBOOT)})
    await demo.set_state(node, entry("post-interrupt", name="aa") | entry("interrupt", "skipped", name="bb"))
    await fleet.start()
    await demo.completes()
    assert [(run.package, run.stage) for run in demo.runs()] == [("bb", "post-interrupt")]


async def test_a_reboot_is_not_marked_as_handled_before_the_nodes_reset_is_stored(fleet):
    [node] = await fleet.add_nodes(1)
    fleet.settings["rollout_reapply_on_reboot"] = True
    demo, proxy = await fleet.create(), await fleet.proxy()
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    installed = await demo.completes()
    await fleet.give_it_time()
    old = demo.status["nodeBootIds"][node]

    def resets(request):
        return b"nodeState_demo" in request.body

    refusal = proxy.fail(500, verb="write", path="/nodes/", where=resets, times=None)
    await fleet.nodes.reboot(node)
    await refusal.reached(2, timeout=60)
    await fleet.now()
    assert demo.status["nodeBootIds"][node] == old
    proxy.heal()
    await demo.starts(node, "config", since=installed)
    await demo.completes()
    assert demo.stages(node, since=installed) == ["apply", "config"]


async def test_a_deselected_node_is_released(fleet):
    [node] = await fleet.add_nodes(1, hold("config"))
    demo = await fleet.create(packages={"tuning": package(interrupt=NOOP)})
    await fleet.start()
    config = await demo.starts(node, "config")
    await fleet.label(node, {"fleet": None})

    async def released():
        found = fleet.node(node)
        assert config.gone
        assert not fleet.cordoned(node)
        assert (
            not {demo.key("status"), demo.key("cordon")} & (annotations_of(found) | labels_of(found)).keys()
        )
        assert [condition["type"] for condition in found["status"]["conditions"]] == ["Ready"]
        assert not await fleet.kube.get(CONFIG_MAP, safe(253, "demo", node, "metadata"), fleet.namespace)
        return True

    await fleet.until(released)
    await demo.completes()
    assert not any(
        demo.status.get(field) for field in ("nodeStatus", "nodeState", "nodePriority", "nodeBootIds")
    )


@pytest.mark.parametrize("threshold", [None, 2])
async def test_a_failed_node_halts_its_compartment_unless_the_policy_has_a_failure_threshold(
    fleet, threshold
):
    nodes = await fleet.add_nodes(5, fail("apply"))
    fixed = {"failureThreshold": threshold} if threshold else {}
    policy = await fleet.create_policy(default={"budget": {"percent": 100}, "strategy": {"fixed": fixed}})
    demo = await fleet.create(deploymentPolicy=policy)
    await fleet.start()
    tried = nodes[: threshold or 1]
    await demo.nodes_read("erroring", *tried)
    await fleet.give_it_time()
    assert [run.node for run in demo.runs()] == tried
    assert demo.batch_state().get("shouldStop", False) == bool(threshold)


async def test_a_lost_post_interrupt_stage_resumes_there(fleet, form):
    [node] = await fleet.add_nodes(1, hold("post-interrupt"))
    demo = await fleet.create(packages={"kernel": package(interrupt=REBOOT)})
    await fleet.start()
    lost = await demo.starts(node, "post-interrupt")
    await fleet.kube.delete(form.runs_as, lost.name, fleet.namespace)
    await demo.starts(node, "post-interrupt", since=lost.began)
    await fleet.release()
    await demo.completes()
    assert demo.stages(node) == ["apply", "config", "interrupt", "post-interrupt", "post-interrupt"]


@pytest.mark.promise(name="careful-rollouts")
async def test_an_interrupt_that_is_made_again_after_an_edit_keeps_its_resource_id(fleet, form):
    [node] = await fleet.add_nodes(1, hold("interrupt"))
    demo = await fleet.create(packages={"kernel": package(interrupt=REBOOT)})
    await fleet.start()
    lost = await demo.starts(node, "interrupt")
    await demo.edit(priority=7)
    await fleet.kube.delete(form.runs_as, lost.name, fleet.namespace)
    again = await demo.starts(node, "interrupt", since=lost.began)
    # The agent's marker on the host is keyed by this, so another value would reboot the node twice.
    assert again.variable("SKYHOOK_RESOURCE_ID") == lost.variable("SKYHOOK_RESOURCE_ID")


async def test_a_first_config_map_and_a_removed_key_both_count_as_changes(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create()
    await fleet.start()
    installed = await demo.completes()
    await demo.edit_package(configMap={"a.conf": "1", "b.conf": "2"})
    configured = await demo.completes()
    assert demo.stages(node, since=installed) == ["config"]
    assert sorted(demo.status["configUpdates"]["tuning"]) == ["a.conf", "b.conf"]

    await demo.edit_package(configMap={"b.conf": None})
    await demo.completes()
    assert demo.stages(node, since=configured) == ["config"]
    assert (demo.status["configUpdates"], (await demo.files())["data"]) == (
        {"tuning": ["b.conf"]},
        {"a.conf": "1"},
    )
