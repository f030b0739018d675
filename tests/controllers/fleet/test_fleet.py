"""Waves over real API servers. The tests of this module share their members' stacks."""

import asyncio
import json
import math
from datetime import UTC, datetime

import pytest
import yaml

from longwatch import controllers
from longwatch.controllers.fleet import FLEET_ROLLOUT
from longwatch.controllers.fleet.rules.member import OWNER
from longwatch.controllers.fleet.workflow import UpdateCluster
from longwatch.kube import NODE, find_condition, is_condition_true, set_condition
from longwatch.testing import eventually
from tests.controllers.fleet.hub import PATIENCE, wave
from tests.controllers.rollout.fleet import fail, hold
from tests.controllers.rollout.history import NODEWRIGHT
from tests.support.proxy import Proxy
from tests.support.temporal_data import wipe

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.promise(name="careful-fleets")]


async def test_a_person_previews_follows_and_approves_a_run(hub, processes, tmp_path):
    hub.form = NODEWRIGHT
    await hub.add("a", "staging")
    await hub.add("b", "prod")
    await hub.register("spare", "lab", hub.added["a"].stack.kubeconfig)
    waves = wave("staging", soak="2s"), wave("prod", approval=True)
    (file := tmp_path / "fleet.yaml").write_text(yaml.safe_dump(hub.manifest(*waves)))

    preview = await processes.run("fleet", "preview", "-f", file)
    assert preview.returncode == 0, preview.stderr
    assert preview.stdout.count("NodeWright kernel (new): 1 node selected") == 2
    assert "In no wave, and left alone: spare" in preview.stdout
    assert not await hub.object_on("a")

    await hub.create(*waves)
    early = await processes.run("fleet", "approve", hub.key)
    assert "has not seen this generation" in early.stderr
    await hub.start()
    watch = asyncio.create_task(processes.run("fleet", "status", hub.key, "--watch", timeout=300))
    assert (await hub.reaches("awaiting-approval", a="done", b="pending"))["leftAlone"] == ["spare"]
    await hub.give_it_time()
    assert not await hub.object_on("b")

    wrong = await processes.run("fleet", "approve", "kernel", "staging", "-n", hub.namespace)
    assert "the wave that waits for approval is prod" in wrong.stderr
    approved = await processes.run("fleet", "approve", "kernel", "-n", hub.namespace)
    assert approved.stdout == f"Approved wave prod of {hub.key}: b\n"
    status = await hub.reaches("complete")
    assert find_condition(status["conditions"], "Ready")["status"] == "True"
    assert await hub.reboots() == {"a": [1], "b": [1]}
    watched = await watch
    assert watched.returncode == 0, watched.stderr
    assert "[1/2] awaiting-approval" in watched.stdout
    shown = json.loads((await processes.run("fleet", "status", hub.key, "-o", "json")).stdout)
    assert (shown["complete"], [each["state"] for each in shown["waves"]]) == (2, ["complete"] * 2)

    # An edit begins again, and the approval no longer counts.
    await hub.edit(template=hub.template("2.0.0"))
    await hub.reaches("awaiting-approval", a="done", b="pending")
    assert await hub.reboots() == {"a": [2], "b": [1]}
    assert (await hub.object_on("b"))["spec"]["packages"]["kernel"]["version"] == "1.0.0"


async def test_a_bad_update_stops_in_staging_and_an_edit_repairs_it(hub, processes):
    await hub.add("a", "staging", fail("apply"))
    await hub.add("b", "prod")
    async with Proxy(hub.added["b"].stack.kubeconfig) as production:
        await hub.register("b", "prod", production.kubeconfig)
        await hub.start()
        await hub.create(wave("staging"), wave("prod"))
        status = await hub.reaches("halted", says=f"node {hub.nodes['a'][0]} has failed", a="failed")
        assert f"longwatch retry UpdateCluster {hub.item('a')}" in status["message"]
        watched = await processes.run("fleet", "status", hub.key, "--watch")
        assert (watched.returncode, "is halted" in watched.stderr) == (1, True)
        assert (await hub.harness.status(controllers.fleet, hub.key))["state"] == "stalled"
        assert not production.requests

        await hub.direct("a")
        await hub.give_it_time()
        await hub.reaches("halted", a="failed", b="pending")
        await hub.edit(template=hub.template("1.0.1"))
        await hub.reaches("complete")
        assert (await hub.object_on("b"))["spec"]["packages"]["kernel"]["version"] == "1.0.1"


async def test_a_node_that_goes_down_in_the_soak_stops_the_run_until_a_retry(hub):
    a = await hub.add("a", "staging")
    await hub.add("b", "prod")
    await hub.start()
    await hub.create(wave("staging", soak="1h"), wave("prod"))
    await hub.harness.operation(UpdateCluster, hub.item("a"), "running", step="Soak", timeout=PATIENCE)
    [node] = hub.nodes["a"]
    await a.kube.patch(
        NODE, node, None, {"metadata": {"annotations": {"local.longwatch/notice-seconds": "0"}}}
    )
    await a.nodes.set_reboot_seconds(node, math.inf)
    await a.nodes.reboot(node)
    await hub.reaches("halted", says=f"node {node} is not Ready", a="failed", b="pending")

    await a.nodes.set_reboot_seconds(node, 0)

    async def is_back():
        return is_condition_true(await a.kube.get(NODE, node), "Ready")

    await eventually(is_back)
    await hub.harness.retry(UpdateCluster, hub.item("a"))
    await hub.harness.operation(UpdateCluster, hub.item("a"), "running", step="Soak", timeout=PATIENCE)
    assert not await hub.object_on("b")
    await hub.harness.skip_timer(UpdateCluster, hub.item("a"), "Soak")
    await hub.reaches("complete")
    assert await hub.reboots() == {"a": [2], "b": [1]}


async def test_anothers_object_is_left_as_it_is_and_its_cluster_can_be_left_out(hub):
    a = await hub.add("a", "prod", rollout=False)
    await hub.add("b", "prod")
    theirs = await a.kube.create(hub.form.kind, hub.template("0.9.0"))
    await hub.start()
    await hub.create(wave("prod"))
    await hub.reaches("halted", says=f"/{hub.key} hands it over", a="failed", b="pending")
    await hub.edit(exclude=["a"])
    assert (await hub.reaches("complete", b="done"))["leftAlone"] == ["a"]
    assert await hub.object_on("a") == theirs


async def test_an_object_that_appears_just_before_our_write_is_not_taken_over(hub):
    a = await hub.add("a", "prod", rollout=False)
    async with Proxy(a.stack.kubeconfig) as proxy:
        await hub.register("a", "prod", proxy.kubeconfig)
        held = proxy.hold(verb="write")
        await hub.start()
        await hub.create(wave("prod"))
        await held.reached()
        theirs = await a.kube.create(hub.form.kind, hub.template("0.9.0"))
        held.release()
        await hub.reaches("halted", says="was made by someone else")
        assert await hub.object_on("a") == theirs


async def test_a_stale_status_is_not_done_and_only_a_retry_undoes_an_edit_on_the_member(hub):
    a = await hub.add("a", "staging")
    await hub.start()
    await hub.create(wave("staging"))
    await hub.reaches("complete")
    await a.harness.stop()
    await hub.edit(template=hub.template("2.0.0"))
    await hub.reaches("running", says="`rollout` or NVIDIA's operator to see it", a="running")
    assert (await hub.object_on("a"))["status"]["status"] == "complete"

    narrower = {"nodeSelectors": {"matchLabels": {"only": "one"}}}
    await a.kube.patch(hub.form.kind, "kernel", None, {"spec": hub.template("1.0.0")["spec"] | narrower})
    await hub.reaches("halted", says="was edited on the cluster")
    assert (await hub.object_on("a"))["spec"]["packages"]["kernel"]["version"] == "1.0.0"

    await hub.harness.retry(UpdateCluster, hub.item("a"))
    await hub.harness.operation(UpdateCluster, hub.item("a"), "running", step="Roll out")
    spec = (await hub.object_on("a"))["spec"]
    assert spec["packages"]["kernel"]["version"] == "2.0.0"
    assert spec["nodeSelectors"] == hub.template()["spec"]["nodeSelectors"]


async def test_a_template_that_the_member_refuses_fails_its_cluster(hub):
    await hub.add("a", "staging", rollout=False)
    await hub.create(wave("staging"))
    await hub.edit(template=hub.template(6.8))
    await hub.start()
    await hub.reaches("halted", says="expected string", a="failed")
    assert not await hub.object_on("a")


async def test_nvidias_rewrite_of_the_spec_is_no_edit(hub):
    """Their operator adds its finalizer with an update, which also gives each package its name."""
    a = await hub.add("a", "staging", rollout=False)
    await hub.start()
    await hub.create(wave("staging"))
    obj = await eventually(lambda: hub.object_on("a"), PATIENCE)
    obj["metadata"]["finalizers"] = ["skyhook.nvidia.com/skyhook"]
    obj["spec"]["packages"]["kernel"]["name"] = "kernel"
    assert (await a.kube.replace(hub.form.kind, obj))["metadata"]["generation"] == 2
    status = {"status": "complete", "observedGeneration": 2, "completeNodes": "1/1"}
    await a.kube.patch(hub.form.kind, "kernel", None, {"status": status}, subresource="status")
    await hub.reaches("complete")

    # For an edit that needs no work, it renews only its conditions.
    await hub.edit(template={"spec": {"interruptionBudget": {"count": 1}}})
    await hub.reaches("running", says="operator to see it")
    generation = (await hub.object_on("a"))["metadata"]["generation"]
    ready = set_condition(
        [], "Ready", True, "Done", "1/1", now=datetime.now(UTC), observed_generation=generation
    )
    await a.kube.patch(hub.form.kind, "kernel", None, {"status": {"conditions": ready}}, subresource="status")
    await hub.harness.skip_timer(UpdateCluster, hub.item("a"), "Confirm that there is nothing to do")
    await hub.reaches("complete")


async def test_a_cluster_that_joins_an_earlier_wave_goes_before_later_ones_go_on(hub):
    await hub.add("a", "staging")
    await hub.add("b", "prod", hold("apply"))
    await hub.add("c", "lab", hold("apply"))
    await hub.register("d", "prod", hub.added["a"].stack.kubeconfig)
    await hub.start()
    await hub.create(wave("staging"), wave("prod"))
    await hub.reaches("running", a="done", b="running", d="pending")
    await hub.label("c", {"env": "staging"})
    await hub.reaches("running", b="running", c="running")
    await hub.direct("b")
    await hub.reaches("running", b="done", c="running", d="pending")
    await hub.give_it_time()
    await hub.reaches("running", d="pending")
    await hub.direct("c")
    await hub.reaches("complete")


async def test_an_abort_stands_through_an_edit_and_a_deletion_leaves_the_objects(hub):
    await hub.add("a", "staging", hold("config"))
    await hub.add("b", "prod")
    await hub.start()
    await hub.create(wave("staging"), wave("prod"))
    await eventually(lambda: hub.object_on("a"), PATIENCE)
    await hub.harness.abort(UpdateCluster, hub.item("a"), reason="not today")
    await hub.edit(template=hub.template("2.0.0"))
    await hub.reaches("halted", says="not today", a="failed")
    assert (await hub.object_on("a"))["metadata"]["generation"] == 1
    await hub.harness.retry(UpdateCluster, hub.item("a"))
    await hub.reaches("running", says="Roll out", a="running")

    await hub.kube.delete(FLEET_ROLLOUT, "kernel", hub.namespace)
    await hub.direct("a")

    async def has_finished():
        return (await hub.object_on("a"))["status"]["status"] == "complete"

    await eventually(has_finished, PATIENCE)
    await asyncio.sleep(3)
    assert OWNER in (await hub.object_on("a"))["metadata"]["annotations"]
    assert not await hub.object_on("b")


async def test_mistakes_hold_the_run_and_are_named(hub):
    await hub.add("b", "prod", rollout=False)
    await hub.harness.start(controllers.fleet, namespaces=[hub.namespace])
    await hub.create(wave("stagign"), wave("prod"))
    await hub.reaches("invalid", says=f"add the namespace {hub.namespace} to --cluster-namespaces")
    await hub.harness.stop()
    await hub.start()
    await hub.harness.reconcile(controllers.fleet, hub.key)
    await hub.reaches("waiting", says="Wave stagign selects no cluster")
    await hub.edit(waves=[wave("prod", aproval=True)])
    await hub.reaches("invalid", says="unknown field 'aproval'")
    await hub.edit(waves=[wave("prod"), {"name": "rest", "selector": {}}])
    await hub.reaches("invalid", says="cluster b is in two waves, prod and rest")
    await hub.give_it_time()
    assert (await hub.harness.status(controllers.fleet, hub.key))["state"] == "stalled"
    assert not await hub.object_on("b")


async def test_three_waves_outlive_kills_a_wipe_and_a_member_that_is_out_of_reach(hub, stack, processes):
    layout = {"a": "canary", "b": "staging", "c": "prod", "d": "prod"}
    for name, env in layout.items():
        await hub.add(name, env, hold("post-interrupt"), nodes=2)
    # A third cluster of the last wave, which must wait for a place.
    await hub.register("e", "prod", hub.added["a"].stack.kubeconfig)
    command = (
        "run",
        "--controllers=fleet",
        f"--namespaces={hub.namespace}",
        f"--cluster-namespaces={hub.namespace}",
    )

    async def restart(worker):
        await worker.kill()
        return await processes.start(*command)

    async def only_these_have_begun(*names):
        await eventually(lambda: hub.object_on(names[-1]), PATIENCE)
        await hub.give_it_time()
        assert tuple([name for name in layout if await hub.object_on(name)]) == names

    async with Proxy(hub.added["c"].stack.kubeconfig) as way_to_c:
        await hub.register("c", "prod", way_to_c.kubeconfig)
        worker = await processes.start(*command)
        await hub.create(wave("canary", soak="3s"), wave("staging"), wave("prod", maxConcurrent=2))
        await eventually(lambda: hub.object_on("a"), PATIENCE)
        worker = await restart(worker)
        await only_these_have_begun("a")

        await hub.direct("a")
        await only_these_have_begun("a", "b")
        await wipe(stack)
        await hub.direct("b")
        await hub.reaches("running", b="done", c="running", d="running", e="pending")
        await eventually(lambda: hub.object_on("c"), PATIENCE)

        way_to_c.cut(times=None)
        await restart(worker)
        await hub.direct("c")
        await hub.reaches("running", says=f"cluster {hub.namespace}/c: cannot", c="running", e="pending")
        await hub.direct("d")
        await hub.reaches("running", c="running", d="done", e="done")
        way_to_c.heal()
        await hub.reaches("complete")
    assert await hub.reboots() == {name: [1, 1] for name in layout}
