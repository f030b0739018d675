"""Resets, deletions, uninstalling and reapplying after a reboot."""

import json

import pytest

from longwatch.kube import CONFIG_MAP, NODE, annotations_of, labels_of
from tests.controllers.rollout.fleet import NOOP, REBOOT, fail, hold, nodewright_only, package
from tests.controllers.rollout.history import SKYHOOK
from tests.controllers.rollout.objects import entry, safe

pytestmark = pytest.mark.slow

REMOVABLE = {"enabled": True, "apply": False}


async def test_deleting_a_nodes_state_in_mid_stage_removes_the_stage_and_starts_at_apply(fleet):
    [node] = await fleet.add_nodes(1, hold("config"))
    demo = await fleet.create()
    await fleet.start()
    config = await demo.starts(node, "config")
    await demo.reaches(node, tuning="config/in_progress")
    await demo.set_state(node, None)
    await demo.starts(node, "config", since=config.began)
    assert (config.gone, config.succeeded) == (True, False)
    await fleet.release()
    await demo.completes()
    assert demo.stages(node) == ["apply", "config", "apply", "config"]


async def test_an_entry_that_the_cli_sets_back_runs_from_that_stage_and_keeps_unknown_fields(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create()
    await fleet.start()
    installed = await demo.completes()
    await demo.set_state(node, entry("config", "in_progress", note="mine"))
    await demo.reaches(node, tuning="config/complete")
    await demo.completes()
    assert demo.stages(node, since=installed) == ["config"]
    assert demo.state(node) == entry("config", note="mine")


async def test_deleting_the_object_in_mid_drain_releases_the_node_but_keeps_its_entries(fleet, form):
    [node] = await fleet.add_nodes(1)
    await fleet.add_pod("web", node)
    await fleet.protect("web")
    packages = {"tuning": package(), "kernel": package(interrupt=REBOOT, dependsOn={"tuning": "1.0.0"})}
    demo = await fleet.create(packages=packages)
    await fleet.start()
    await demo.reports("DrainBlocked")
    await demo.delete()
    await demo.goes()

    found = fleet.node(node)
    assert not fleet.cordoned(node)
    assert {key for key in annotations_of(found) if key.endswith("_demo")} == {
        demo.key("nodeState"),
        demo.key("version"),
    }
    assert demo.key("status") not in labels_of(found)
    assert [condition["type"] for condition in found["status"]["conditions"]] == ["Ready"]
    assert demo.entries(node)["tuning|1.0.0"] == "config/complete"

    again = await fleet.create()
    await again.completes()
    assert demo.stages(node) == ["apply", "config"]


async def test_deleting_a_node_in_mid_stage_removes_its_stage_and_frees_its_place(fleet):
    [lost], [other] = await fleet.add_nodes(1, hold("apply")), await fleet.add_nodes(1)
    demo = await fleet.create(interruptionBudget={"count": 1})
    await fleet.start()
    await demo.starts(lost, "apply")
    await fleet.kube.delete(NODE, lost)
    await demo.completes()
    assert (demo.status["completeNodes"], demo.status["nodeStatus"]) == ("1/1", {other: "complete"})
    await fleet.until(lambda: all(run.gone for run in demo.runs(lost)))

    async def forgotten():
        return not await fleet.kube.get(CONFIG_MAP, safe(253, "demo", lost, "metadata"), fleet.namespace)

    await fleet.until(forgotten)


async def test_an_uninstall_with_an_interrupt_runs_both_stages_and_leaves_no_entry(fleet):
    nodes = await fleet.add_nodes(2)
    tuning = package(interrupt=REBOOT, uninstall=REMOVABLE)
    demo = await fleet.create(packages={"tuning": tuning}, interruptionBudget={"count": 1})
    for node in nodes:
        await demo.set_state(node, entry("post-interrupt"))
    await fleet.direct(nodes[0], hold("uninstall"))
    await fleet.start()
    await demo.completes()

    await demo.edit_package(uninstall={"apply": True})
    await demo.starts(nodes[0], "uninstall")
    await demo.reports("UninstallInProgress", "UninstallInProgress")
    await demo.nodes_read("waiting", nodes[1])
    assert fleet.cordoned(nodes[0])
    await fleet.release()
    await demo.completes()
    for node in nodes:
        assert demo.stages(node) == ["uninstall", "uninstall-interrupt"]
        assert (demo.annotation(node, "nodeState"), fleet.cordoned(node)) == ("{}", False)
        assert await fleet.nodes.reboots(node) == 1
    assert demo.most_at_once() == 1
    assert not demo.condition("UninstallInProgress")

    await demo.edit(packages={"tuning": None})
    await demo.completes()
    assert demo.status["packageList"] == ""


@pytest.mark.parametrize(
    ("stage", "before"),
    [("uninstall", ["uninstall"]), ("uninstall-interrupt", ["uninstall", "uninstall-interrupt"])],
)
async def test_cancelling_an_uninstall_installs_the_package_again(fleet, stage, before):
    [node] = await fleet.add_nodes(1, hold(stage))
    demo = await fleet.create(
        packages={"tuning": package(interrupt=NOOP, uninstall=REMOVABLE | {"apply": True})}
    )
    await demo.set_state(node, entry("post-interrupt"))
    await fleet.start()
    held = await demo.starts(node, stage)
    await demo.edit_package(uninstall={"apply": False})
    if stage == "uninstall":
        await demo.starts(node, "apply")
    else:
        await fleet.give_it_time()
        await demo.reports("UninstallInProgress")
    await fleet.release()
    await demo.completes()
    assert held.succeeded == (stage == "uninstall-interrupt")
    assert demo.stages(node) == [*before, "apply", "config", "interrupt", "post-interrupt"]


async def test_a_failing_uninstall_is_reported_and_runs_again_with_corrected_files(fleet):
    [node] = await fleet.add_nodes(1, fail("uninstall"))
    demo = await fleet.create(
        packages={"tuning": package(configMap={"remove.sh": "typo"}, uninstall=REMOVABLE)}
    )
    await fleet.start()
    await demo.completes()
    await demo.edit_package(uninstall={"apply": True})
    await demo.reports("UninstallFailed", "UninstallPodFailing")
    await demo.nodes_read("erroring", node)
    failing = await fleet.now()
    await demo.edit_package(configMap={"remove.sh": "fixed"})
    await demo.starts(node, "uninstall", since=failing)
    assert (await demo.files())["data"] == {"remove.sh": "fixed"}
    await fleet.release()
    await demo.completes()
    assert (demo.entries(node), demo.condition("UninstallFailed")) == ({}, None)


async def test_deletion_while_paused_is_blocked_and_uninstalls_once_resumed(fleet):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create(packages={"tuning": package(uninstall=REMOVABLE), "kept": package()})
    await fleet.start()
    installed = await demo.completes()
    await demo.switch("pause", True)
    await demo.delete()
    await demo.reports("DeletionBlocked", "PausedWithPendingUninstall")
    await fleet.until(lambda: demo.events("DeletionBlocked", "Warning"))
    assert demo.runs(since=installed) == []

    await demo.switch("pause", False)
    await demo.goes()
    assert [(run.package, run.stage) for run in demo.runs(since=installed)] == [("tuning", "uninstall")]
    assert demo.entries(node) == {"kept|1.0.0": "config/complete"}


@pytest.mark.parametrize("reapply", [True, False])
async def test_a_new_boot_id_reruns_the_packages_once_if_asked_to(fleet, reapply):
    [node] = await fleet.add_nodes(1)
    demo = await fleet.create()
    await fleet.start(rollout_reapply_on_reboot=reapply)
    installed = await demo.completes()
    old = demo.status["nodeBootIds"][node]
    await fleet.nodes.reboot(node)
    await fleet.until(lambda: demo.status["nodeBootIds"][node] != old)
    if reapply:
        await demo.starts(node, "config", since=installed)
    await fleet.give_it_time()
    await demo.completes()
    assert demo.stages(node, since=installed) == (["apply", "config"] if reapply else [])


@nodewright_only
async def test_a_node_with_state_only_under_the_old_prefix_is_refused_and_a_migrated_one_reruns_nothing(
    fleet,
):
    migrated, unmigrated = await fleet.add_nodes(2)
    demo = await fleet.create()
    for node in (migrated, unmigrated):
        await fleet.annotate(node, {SKYHOOK.key("nodeState_demo"): json.dumps(entry("config"))})
    await demo.set_state(migrated, entry("config"))
    await fleet.start()
    await demo.nodes_read("complete", migrated)
    await fleet.give_it_time()
    assert (demo.runs(), demo.status["completeNodes"]) == ([], "1/2")
    assert any(unmigrated in c["message"] for c in demo.status["conditions"] if c["status"] == "True")
    await demo.set_state(unmigrated, entry("config"))
    await demo.completes()
    assert demo.runs() == []
