"""The controller from end to end, with exactly the rights that it declares."""

import asyncio
from dataclasses import replace
from itertools import pairwise

import pytest
from prometheus_client.parser import text_string_to_metric_families

from longwatch.controllers import rollout
from longwatch.controllers.rollout.activities import picking
from longwatch.controllers.rollout.rules.status import stored as status_rules
from longwatch.testing import eventually
from tests.controllers.rollout.fleet import AGENT_IMAGE, REBOOT, hold, package, skyhook_only
from tests.controllers.rollout.model import status_of_5000_nodes
from tests.controllers.rollout.objects import entry
from tests.deploy.helpers import fetch


@pytest.mark.slow
async def test_two_nodes_are_drained_and_rebooted_one_after_the_other(fleet):
    one, two = await fleet.add_nodes(2)
    await fleet.add_pod("web", one)
    packages = {"kernel": package(interrupt=REBOOT, configMap={"args": "quiet"})}
    demo = await fleet.create(packages=packages, interruptionBudget={"count": 1})
    await fleet.start()
    await demo.completes()
    assert demo.batches() == [[one], [two]]
    assert fleet.pod("web") is None
    for node in (one, two):
        assert demo.stages(node) == ["apply", "config", "interrupt", "post-interrupt"]
        assert (await fleet.nodes.reboots(node), fleet.cordoned(node)) == (1, False)
    await fleet.harness.settled(fleet.controller, "all")
    await demo.delete()
    await demo.goes()
    assert demo.annotation(one, "status") is None
    assert demo.entries(one) == {"kernel|1.0.0": "post-interrupt/complete"}


async def abort_the_first_of_two_nodes(fleet):
    one, two = await fleet.add_nodes(2, hold("apply"))
    demo = await fleet.create(interruptionBudget={"count": 1})
    await fleet.start()
    await demo.starts(one, "apply")
    operation = fleet.harness.client.get_workflow_handle(f"{fleet.harness.instance}~UpdateNode/demo/{one}")
    await operation.signal("abort")
    return demo, one, two, operation


@skyhook_only
@pytest.mark.promise(name="stopped-stays-stopped")
async def test_an_aborted_operation_halts_its_node_until_it_is_retried(fleet):
    demo, one, two, operation = await abort_the_first_of_two_nodes(fleet)
    message = (await demo.reports("OperationFailed"))["message"]
    assert message == f"node {one}: aborted; to go on, run `longwatch retry UpdateNode demo/{one}`"
    await demo.nodes_read("erroring", one)
    await demo.nodes_read("waiting", two)
    await fleet.release()
    await operation.signal("retry")
    await demo.completes()
    assert demo.stages(one) == ["apply", "config"]


@pytest.mark.slow
@skyhook_only
async def test_a_rollout_goes_on_without_an_aborted_node_that_is_ignored(fleet):
    demo, one, two, _ = await abort_the_first_of_two_nodes(fleet)
    await demo.reports("OperationFailed")
    await demo.nodes_read("waiting", two)
    await fleet.label(one, {fleet.form.key("ignore"): "true"})
    await demo.starts(two, "apply")


@skyhook_only
@pytest.mark.slow
async def test_a_running_process_serves_the_gauges_of_nvidias_operator(fleet, processes, ports):
    _, two = await fleet.add_nodes(2)
    await fleet.direct(two, hold("config"))
    demo, port = await fleet.create(interruptionBudget={"count": 1}), ports["metrics"]
    await processes.start(*fleet.command(fleet.stack.kubeconfig), f"--metrics-bind-address=127.0.0.1:{port}")
    await demo.reaches(two, tuning="config/in_progress")

    async def gauges():
        """Those that are not zero, by name and the values of their other labels."""
        _, text = await fetch(port, "/metrics")
        return {
            (
                each.name,
                *(value for label, value in sorted(each.labels.items()) if label != "skyhook_name"),
            ): each.value
            for family in text_string_to_metric_families(text)
            for each in family.samples
            if each.labels.get("skyhook_name") == "demo" and each.value
        }

    async def show(expected):
        assert await gauges() == expected
        return True

    tuning, batch = ("tuning", "1.0.0"), ("__default__", "legacy", "fixed")
    halfway = {
        ("skyhook_status", "in_progress"): 1,
        ("skyhook_node_status_count", "complete"): 1,
        ("skyhook_node_status_count", "in_progress"): 1,
        ("skyhook_node_target_count",): 2,
        ("skyhook_package_stage_count", *tuning, "config"): 2,
        ("skyhook_package_state_count", *tuning, "complete"): 1,
        ("skyhook_package_state_count", *tuning, "in_progress"): 1,
        ("skyhook_rollout_matched_nodes", *batch): 2,
        ("skyhook_rollout_ceiling", *batch): 1,
        ("skyhook_rollout_in_progress", *batch): 1,
        ("skyhook_rollout_completed", *batch): 1,
        ("skyhook_rollout_progress_percent", *batch): 50,
        ("skyhook_rollout_current_batch", *batch): 2,
    }
    await eventually(lambda: show(halfway))
    await demo.delete()
    await eventually(lambda: show({}))


async def test_it_refuses_to_run_without_an_agent_image_or_a_view_of_every_pod(harness, namespace):
    settings = rollout.settings.model_copy(update={"rollout_namespace": namespace})
    for image, namespaces, says in (
        ("", [], "--rollout-agent-image"),
        (AGENT_IMAGE, [namespace], "--namespaces"),
    ):
        controller = replace(rollout, settings=settings.model_copy(update={"rollout_agent_image": image}))
        await harness.start(controller, watcher=False, namespaces=namespaces)
        last = (await harness.reconcile(controller, "all"))["recent"][0]
        assert (last["outcome"], last["write_count"], says in last["message"]) == ("stalled", 0, True)
        await harness.stop()


@skyhook_only
@pytest.mark.slow
@pytest.mark.promise(name="careful-rollouts")
async def test_a_config_change_that_is_cut_short_is_finished_before_any_node_runs_it(fleet):
    one, two = await fleet.add_nodes(2)
    demo, proxy = await fleet.create(packages={"tuning": package(configMap={"a": "1"})}), await fleet.proxy()
    for node in (one, two):
        await demo.set_state(node, entry("config"))
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    await demo.completes()
    refusal = proxy.fail(500, verb="write", path=f"/nodes/{two}", times=None)
    await demo.edit_package(configMap={"a": "2"})
    await refusal.reached(2, timeout=60)
    await demo.reaches(one, tuning="config/in_progress")
    assert demo.runs() == []
    proxy.heal()
    await demo.completes()
    assert demo.stages(one) == demo.stages(two) == ["config"]
    assert not [key for key in (await demo.files())["metadata"]["annotations"] if "longwatch" in key]


@pytest.mark.slow
@skyhook_only
@pytest.mark.promise(name="honest-status")
async def test_the_api_server_stores_the_largest_status_of_5000_nodes(fleet, form):
    # With names this long, nodeStatus and nodeBootIds only just fit.
    status = status_of_5000_nodes(90)
    assert len(status["nodeStatus"]) == len(status["nodeBootIds"]) == 5000
    await fleet.create()
    stored = await fleet.kube.patch(form.kind, "demo", None, {"status": status}, subresource="status")
    assert stored["status"] == status


@pytest.fixture
def small_managed_fields(monkeypatch):
    """Makes the record of any write to the status count as large."""
    monkeypatch.setattr(status_rules, "_LARGEST_MANAGED_FIELDS", 0)


async def managers(fleet):
    found = await fleet.kube.get(fleet.form.kind, "demo")
    return {(each["manager"], each.get("subresource")) for each in found["metadata"]["managedFields"]}


@skyhook_only
@pytest.mark.usefixtures("small_managed_fields")
async def test_a_large_record_of_status_updates_is_dropped_from_managed_fields_and_others_stay(fleet):
    await fleet.add_nodes(1)
    demo = await fleet.create()
    [creator] = await managers(fleet)
    await fleet.start()
    await demo.completes()
    await fleet.harness.settled(fleet.controller, "all")
    assert await managers(fleet) == {creator, ("longwatch-rollout", None)}
    assert (await fleet.kube.get(fleet.form.kind, "demo"))["metadata"]["generation"] == 1


@skyhook_only
@pytest.mark.usefixtures("small_managed_fields")
async def test_a_rollout_goes_on_if_it_may_not_trim_managed_fields(fleet):
    await fleet.add_nodes(1)
    demo, proxy = await fleet.create(), await fleet.proxy()
    refusal = proxy.fail(403, verb="patch", where=lambda each: b"managedFields" in each.body, times=None)
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    await demo.completes()
    status = await fleet.harness.settled(fleet.controller, "all")
    assert refusal.hits
    assert not status["failures"]
    assert ("longwatch-rollout", "status") in await managers(fleet)


@skyhook_only
async def test_a_pass_that_runs_out_of_time_leaves_the_other_nodes_to_the_next_ones(fleet, monkeypatch):
    monkeypatch.setattr(picking, "_MOST_MARKING_SECONDS", 0.2)
    monkeypatch.setattr(picking, "_MARKS_AT_ONCE", 1)
    nodes = await fleet.add_nodes(3)
    demo = await fleet.create(annotations={fleet.form.key("pause"): "true"})
    proxy = await fleet.proxy()
    proxy.call(lambda _: asyncio.sleep(0.2), verb="patch", path="/nodes/", times=None)
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    await fleet.until(lambda: all(demo.annotation(node, "status") == "paused" for node in nodes))
    verbs = [each.verb for each in proxy.seen(path="/nodes") if each.verb in ("list", "patch")]
    assert ("patch", "patch") not in pairwise(verbs)
