"""The order of stages and packages, failures, and edits to versions and configuration."""

import pytest

from longwatch.kube import JOB, POD, annotations_of, find_condition, is_condition_true
from longwatch.local.kubelet import PodRule
from tests.controllers.rollout.fleet import NOOP, during, fail, hold, nodewright_only, package, skyhook_only

pytestmark = pytest.mark.slow

DIAMOND = {
    "aa": package(),
    "bb": package(),
    "cc": package(dependsOn={"aa": "1.0.0", "bb": "1.0.0"}),
}
BROKEN = {"packages": {"tuning": package(env=[{"name": "MODE", "value": "broken"}])}}
FAILS_WHILE_BROKEN = fail("apply", env={"MODE": "broken"})
REPAIR = {"env": [{"name": "MODE", "value": "fine"}]}


async def test_independent_packages_overlap_and_a_dependant_waits_for_both(fleet):
    [node] = await fleet.add_nodes(1, hold("apply", "aa"), hold("apply", "bb"))
    demo = await fleet.create(packages=DIAMOND)
    await fleet.start()
    first, second = await demo.starts(node, "apply", "aa"), await demo.starts(node, "apply", "bb")
    await fleet.direct(node, hold("apply", "bb"))
    await demo.reaches(node, aa="config/complete", bb="apply/in_progress")
    await fleet.release()
    await demo.completes()
    assert first.overlaps(second)
    [dependant] = demo.runs(stage="apply", package="cc")
    assert all(demo.runs(stage="config", package=name)[0].ended < dependant.began for name in ("aa", "bb"))


async def test_serial_runs_one_package_at_a_time_in_name_order(fleet):
    await fleet.add_nodes(1, during("apply", seconds=0.2))
    demo = await fleet.create(packages=DIAMOND, serial=True)
    await fleet.start()
    await demo.completes()
    runs = demo.runs()
    assert [(run.package, run.stage) for run in runs] == [
        (p, s) for p in DIAMOND for s in ("apply", "config")
    ]
    assert not any(run.overlaps(other) for run in runs for other in runs if run is not other)


async def test_a_stage_that_always_fails_halts_the_rollout_until_its_env_is_corrected(fleet, form):
    first, second = await fleet.add_nodes(2, FAILS_WHILE_BROKEN)
    demo = await fleet.create(**BROKEN, interruptionBudget={"count": 1})
    await fleet.start()
    await demo.nodes_read("erroring", first)
    await demo.reaches(first, tuning="apply/erroring")
    await fleet.until(lambda: demo.state(first)["tuning|1.0.0"].get("restarts"))
    await fleet.give_it_time()
    [run] = demo.runs()
    assert (demo.status["completeNodes"], demo.status["nodesInProgress"]) == ("0/2", 1)
    erroring = find_condition(fleet.node(first)["status"]["conditions"], form.key("demo/Erroring"))
    assert (erroring["status"], erroring["reason"]) == ("True", "Package(s) Erroring or Unknown")
    if form.runs_as == JOB:
        assert is_condition_true(run.last, "Failed")
        assert len(await fleet.kube.list(POD, fleet.namespace, labels=f"job-name={run.name}")) == 4
        assert annotations_of(run.last)[form.key("state-recorded")] == "true"
        assert run.last["spec"]["ttlSecondsAfterFinished"] == 24 * 3600

    await demo.edit_package(**REPAIR)
    await demo.completes()
    assert (demo.stages(first), demo.stages(second)) == (["apply", "apply", "config"], ["apply", "config"])
    assert "restarts" not in demo.state(first)["tuning|1.0.0"]
    assert demo.most_at_once() == 1


@nodewright_only
async def test_a_job_that_fails_once_never_marks_its_node(fleet):
    [node] = await fleet.add_nodes(1, during("apply", exit_codes=[1, 0]))
    demo = await fleet.create()
    await fleet.start()
    await demo.completes()
    assert demo.stages(node) == ["apply", "config"]
    assert "erroring" not in demo.statuses_seen(node)


@skyhook_only
async def test_a_pod_that_fails_marks_its_node_until_it_succeeds(fleet):
    [node] = await fleet.add_nodes(1, fail("apply"))
    demo = await fleet.create()
    await fleet.start()
    await demo.reads("erroring")
    await fleet.release()
    await demo.completes()
    assert demo.stages(node) == ["apply", "config"]


async def test_an_image_that_cannot_be_pulled_or_a_refused_pod_is_not_the_packages_fault(fleet):
    [unpulled] = await fleet.add_nodes(1, PodRule(pull_fails=True))
    [full] = await fleet.add_nodes(1, PodRule(refuse="OutOfcpu"))
    demo = await fleet.create()
    await fleet.start()
    await demo.starts(unpulled, "apply")
    refused = await demo.starts(full, "apply")
    await fleet.until(lambda: refused.ended < float("inf"))
    await fleet.give_it_time()
    assert demo.entries(unpulled) == demo.entries(full) == {"tuning|1.0.0": "apply/in_progress"}
    await fleet.release()
    await demo.completes()
    assert "erroring" not in demo.statuses_seen(unpulled) + demo.statuses_seen(full)


@nodewright_only
async def test_a_service_restart_that_keeps_failing_ends_at_its_allowance(fleet, form):
    [node] = await fleet.add_nodes(1, fail("interrupt"))
    demo = await fleet.create(
        packages={"tuning": package(interrupt={"type": "service", "services": ["cron"]})}
    )
    await fleet.start(rollout_job_backoff_limit=1)
    await demo.nodes_read("erroring", node)
    [interrupt] = demo.runs(stage="interrupt")
    assert annotations_of(interrupt.first)[form.key("restart-allowance")] == "1"
    assert (demo.entries(node), fleet.cordoned(node)) == ({"tuning|1.0.0": "interrupt/erroring"}, True)


async def test_a_version_rise_upgrades_within_the_budget_and_a_fall_applies(fleet):
    nodes = await fleet.add_nodes(2)
    tuning = package("1.9.0", configMap={"a.conf": "1"})
    demo = await fleet.create(packages={"tuning": tuning}, interruptionBudget={"count": 1})
    await fleet.start()
    installed = await demo.completes()

    await demo.edit_package(version="1.10.0")
    upgraded = await demo.completes()
    assert demo.batches(since=installed) == [[node] for node in nodes]
    assert await demo.files(version="1.10.0")
    assert not await demo.files(version="1.9.0")
    for node in nodes:
        assert demo.stages(node, since=installed) == ["upgrade", "config"]
        assert demo.entries(node) == {"tuning|1.10.0": "config/complete"}

    await demo.edit_package(version="1.2.0")
    await demo.completes()
    for node in nodes:
        assert demo.stages(node, since=upgraded) == ["apply", "config"]
        assert demo.entries(node) == {"tuning|1.10.0": "config/complete", "tuning|1.2.0": "config/complete"}
    assert demo.most_at_once() == 1


async def test_a_changed_key_runs_config_and_interrupts_only_if_a_pattern_matches(fleet):
    nodes = await fleet.add_nodes(2)
    tuning = package(configMap={"kernel.conf": "1", "motd": "1"}, configInterrupts={"*.conf": NOOP})
    demo = await fleet.create(packages={"tuning": tuning}, interruptionBudget={"count": 1})
    await fleet.start()
    installed = await demo.completes()
    await fleet.add_pod("web", nodes[0])

    await demo.edit_package(configMap={"motd": "2"})
    harmless = await demo.completes()
    assert [demo.stages(node, since=installed) for node in nodes] == [["config"]] * 2
    assert demo.status["configUpdates"] == {"tuning": ["motd"]}
    assert fleet.pod("web")

    await demo.edit_package(configMap={"kernel.conf": "2"})
    await demo.completes()
    assert [demo.stages(n, since=harmless) for n in nodes] == [["config", "interrupt", "post-interrupt"]] * 2
    assert demo.status["configUpdates"] == {"tuning": ["kernel.conf"]}
    assert (await demo.files())["data"] == {"kernel.conf": "2", "motd": "2"}
    assert fleet.history.deleted[POD, "web"] < demo.runs(nodes[0], since=harmless)[0].began
    assert demo.batches(since=harmless) == [[node] for node in nodes]
    assert demo.most_at_once() == 1


async def test_a_config_edit_in_mid_rollout_waits_for_the_slowest_node_and_says_so(fleet):
    [quick], [slow] = await fleet.add_nodes(1), await fleet.add_nodes(1, hold("config"))
    demo = await fleet.create(packages={"tuning": package(configMap={"motd": "1"})})
    await fleet.start()
    await demo.reaches(quick, tuning="config/complete")
    await demo.starts(slow, "config")
    before = {condition["type"] for condition in demo.status["conditions"] if condition["status"] == "True"}

    await demo.edit_package(configMap={"motd": "2"})
    await fleet.give_it_time()
    assert (await demo.files())["data"] == {"motd": "1"}
    assert demo.stages(quick) == ["apply", "config"]
    new = [c for c in demo.status["conditions"] if c["status"] == "True" and c["type"] not in before]
    assert any("tuning" in condition["message"] for condition in new), "no condition explains the wait"

    await fleet.release()
    await demo.completes()
    assert (await demo.files())["data"] == {"motd": "2"}
    assert demo.stages(quick) == demo.stages(slow) == ["apply", "config", "config"]


async def test_a_config_edit_does_not_wait_for_a_node_that_is_failing_at_config(fleet):
    [node] = await fleet.add_nodes(1, fail("config"))
    demo = await fleet.create(packages={"tuning": package(configMap={"motd": "typo"})})
    await fleet.start()
    await demo.nodes_read("erroring", node)
    failing = await fleet.now()
    await demo.edit_package(configMap={"motd": "fixed"})
    await demo.starts(node, "config", since=failing)
    assert (await demo.files())["data"] == {"motd": "fixed"}
    await fleet.direct(node)
    await demo.completes()
    assert demo.stages(node).count("apply") == 1


async def test_a_new_image_replaces_a_running_stage_but_repeats_nothing_that_is_done(fleet):
    [done], [running] = await fleet.add_nodes(1), await fleet.add_nodes(1, hold("apply"))
    demo = await fleet.create()
    await fleet.start()
    await demo.nodes_read("complete", done)
    old = await demo.starts(running, "apply")
    await demo.edit_package(image="example.invalid/mirror")
    new = await demo.starts(running, "apply", since=old.began)
    assert new.pod["initContainers"][0]["image"] == "example.invalid/mirror:1.0.0"
    await fleet.release()
    await demo.completes()
    assert demo.stages(done) == ["apply", "config"]
