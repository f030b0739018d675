"""Whatever holds a node up is named, in a condition, an Event and `rollout status`."""

from datetime import timedelta

import pytest

from longwatch.activities import operation_step
from longwatch.controllers.rollout.rules.node import drain, runs
from longwatch.kube import NAMESPACE, POD, POD_DISRUPTION_BUDGET
from longwatch.records import store
from tests.controllers.rollout.fleet import NOOP, hold, nodewright_only, package, skyhook_only

pytestmark = pytest.mark.slow

TUNING = {"tuning": package(interrupt=NOOP)}


async def is_named(demo, processes, condition, *words):
    def has_the_words():
        message = (demo.condition(condition) or {}).get("message", "")
        assert all(word in message for word in words), message
        return True

    async def has_an_event():
        return any(words[-1] in event["note"] for event in await demo.events(condition, "Warning"))

    await demo.fleet.until(has_the_words)
    await demo.fleet.until(has_an_event)
    assert words[-1] in (await processes.run("rollout", "status", "demo", "-o", "json")).stdout


async def enforce(fleet, level):
    labels = {"pod-security.kubernetes.io/enforce": level}
    await fleet.kube.patch(NAMESPACE, fleet.namespace, None, {"metadata": {"labels": labels}})


@skyhook_only
@pytest.mark.usefixtures("_no_rechecks")
async def test_an_eviction_is_sent_although_its_budget_will_refuse_it(fleet):
    [node] = await fleet.add_nodes(1)
    await fleet.add_pod("broker", node)
    await fleet.protect("broker")
    demo, proxy = await fleet.create(packages=TUNING), await fleet.proxy()
    await fleet.harness.start(fleet.controller, kubeconfig=proxy.kubeconfig)
    await demo.reports("DrainBlocked", "PodDisruptionBudget")
    await fleet.give_it_time()
    assert [each.status for each in proxy.seen(resource="pods/eviction")] == [429]
    await fleet.kube.delete(POD_DISRUPTION_BUDGET, "broker", fleet.apps)
    await demo.completes()


@nodewright_only
async def test_a_pod_that_never_ends_is_named(fleet, processes, monkeypatch):
    monkeypatch.setattr(drain, "_TIME_TO_END", timedelta())
    monkeypatch.setattr(operation_step, "RECHECK_INTERVAL", 1)
    [node] = await fleet.add_nodes(1, reboot_seconds=float("inf"))
    await fleet.add_pod("hung", node)
    await fleet.nodes.reboot(node)
    demo = await fleet.create(packages=TUNING, drainConfig={"gracePeriod": "1s"})
    await fleet.start()
    await is_named(demo, processes, "DrainBlocked", "hung has not ended")
    await fleet.kube.delete(POD, "hung", fleet.apps, grace_period=0)
    await demo.starts(node, "apply")


async def test_a_namespace_that_refuses_privileged_pods_is_found_before_the_cordon(fleet, processes):
    [node] = await fleet.add_nodes(1)
    await enforce(fleet, "baseline")
    demo = await fleet.create(packages=TUNING)
    await fleet.start()
    await is_named(demo, processes, "StageRefused", node, "violates PodSecurity")
    assert not any(each["spec"].get("unschedulable") for each in fleet.versions(node))
    await enforce(fleet, "privileged")
    await demo.completes()


async def test_a_pod_that_cannot_be_created_in_mid_rollout_is_named(fleet, processes, monkeypatch):
    monkeypatch.setattr(runs, "_TIME_TO_START", timedelta(seconds=2))
    monkeypatch.setattr(operation_step, "RECHECK_INTERVAL", 1)
    [node] = await fleet.add_nodes(1, hold("apply"))
    demo = await fleet.create()
    await fleet.start()
    await fleet.until(lambda: fleet.kube.list(POD, fleet.namespace))
    await enforce(fleet, "baseline")
    await fleet.release()
    condition = "StageNotStarted" if fleet.form.name == "NodeWright" else "StageNotCreated"
    await is_named(demo, processes, condition, node, "config of tuning", "violates PodSecurity")


@nodewright_only
async def test_a_stage_that_times_out_is_named_with_its_exit_code_and_last_lines(fleet, processes):
    await fleet.add_nodes(1, hold("apply").model_copy(update={"log": "waiting for the lock"}))
    demo = await fleet.create(packages={"tuning": package(stageTimeout="6s")})
    await fleet.start(rollout_job_backoff_limit=0)
    await is_named(demo, processes, "StageFailed", "apply of tuning timed out", "143", "waiting for the lock")


@skyhook_only
async def test_status_says_when_no_controller_is_at_work(fleet, processes):
    async def warning():
        return "No controller is at work" in (await processes.run("rollout", "status", "demo")).stdout

    [node] = await fleet.add_nodes(1, hold("apply"))
    demo = await fleet.create()
    await fleet.start()
    await demo.starts(node, "apply")
    assert not await warning()
    await fleet.harness.stop()
    await fleet.until(warning, store._LONGEST_SILENCE.total_seconds() + 20)
