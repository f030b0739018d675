"""Preview, approval, soak, windows and status on real servers, through restarts and the loss of history."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from longwatch import controllers
from longwatch.controllers.rollout.operation import UpdateNode
from longwatch.kube import DEPLOYMENT, NAMESPACE, NODE, POD, annotations_of, is_condition_true
from tests.cli.obedient import NO_TEMPORAL, error_line, read_only
from tests.controllers.rollout.fleet import REBOOT, fail, hold, nodewright_only, package, skyhook_only
from tests.support.kinds import DAEMON_SET

pytestmark = pytest.mark.slow


def options(**values):
    return {f"rollout.longwatch/{name.replace('_', '-')}": value for name, value in values.items()}


async def set_options(fleet, **values):
    await fleet.patch(fleet.form.kind, "demo", {"metadata": {"annotations": options(**values)}})


async def restart_without_history(fleet):
    await fleet.lose_history()
    await fleet.start()
    await fleet.give_it_time()


async def status(processes):
    return json.loads((await processes.run("rollout", "status", "demo", "-o", "json")).stdout)


@skyhook_only
@pytest.mark.promise(name="careful-rollouts")
async def test_a_previewed_rollout_takes_those_batches_one_approval_at_a_time(
    api, fleet, processes, tmp_path
):
    # In one zone, the node with the protected pod would go last.
    one, two = await fleet.add_nodes(2, labels={"topology.kubernetes.io/zone": "a"})
    three, four, tainted = await fleet.add_nodes(3, labels={"topology.kubernetes.io/zone": "b"})
    await fleet.set_spec(tainted, taints=[{"key": "gpu", "effect": "NoSchedule"}])
    await fleet.add_pod("web", one)
    await fleet.add_pod("training", two)
    await fleet.protect("web")
    spec = {
        "nodeSelectors": fleet.selector,
        "interruptionBudget": {"count": 2},
        "podNonInterruptLabels": {"matchLabels": {"app": "training"}},
        "packages": {"kernel": package(interrupt=REBOOT)},
    }
    metadata = {"name": "demo", "annotations": options(approval="every-batch")}
    kubeconfig = await read_only(fleet.stack, api)

    async def preview():
        manifest = {"apiVersion": fleet.form.kind.api_version, "kind": fleet.form.name, "metadata": metadata}
        (tmp_path / "demo.yaml").write_text(yaml.safe_dump(manifest | {"spec": spec}))
        arguments = ("-f", tmp_path / "demo.yaml", "-o", "json", "--kubeconfig", kubeconfig)
        result = await processes.run("rollout", "preview", *arguments, env=NO_TEMPORAL)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)[0]

    new = await preview()
    assert [(each["node"], each["reason"]) for each in new["blockers"]] == [
        (one, "PodDisruptionBudget"),
        (two, "NonInterruptPodsRunning"),
        (tainted, "TaintNotTolerable"),
    ]
    assert new["nodes"][one] == {"stages": {"kernel": "apply"}, "drains": True, "interrupt": "reboot"}
    demo = await fleet.create(annotations=metadata["annotations"], **spec)
    await fleet.start()
    await asyncio.gather(demo.reports("DrainBlocked"), demo.reports("Blocked"))
    found, early = await asyncio.gather(status(processes), processes.run("rollout", "approve", "demo"))
    assert "not waiting for approval; it is running" in error_line(early)
    assert (found["nodes"][0]["stage"], found["nodes"][0]["waiting_for"]) == (
        "drain",
        new["blockers"][0]["message"],
    )
    assert found["nodes"][0]["url"].endswith(f"~UpdateNode%2Fdemo%2F{one}")
    for pod in ("web", "training"):
        await fleet.kube.delete(POD, pod, fleet.apps)
    await demo.reports("AwaitingApproval")
    await restart_without_history(fleet)
    assert demo.batches() == [new["batches"][0]["nodes"]] == [[one, two]]
    assert new["batches"][1]["nodes"] == [three, four]

    spec |= {
        "interruptionBudget": {"count": 1},
        "additionalTolerations": [{"key": "gpu", "operator": "Exists"}],
    }
    edited = await preview()
    await demo.edit(**spec)
    watch = processes.spawn("rollout", "status", "demo", "--watch")
    await fleet.until(lambda: "[2/5] awaiting-approval" in watch.log_file.read_text())
    for batch in edited["batches"]:
        [node] = batch["nodes"]
        await fleet.until(lambda: node in (demo.condition("AwaitingApproval") or {}).get("message", ""))  # noqa: B023
        assert (batch["needs_approval"], demo.stages(node)) == (True, [])
        assert f"Next: {node}" in (await processes.run("rollout", "approve", "demo")).stdout
    await demo.completes()
    assert demo.batches()[1:] == [batch["nodes"] for batch in edited["batches"]]
    await fleet.until(lambda: watch.child.poll() is not None)
    assert watch.child.poll() == 0


@skyhook_only
@pytest.mark.promise(name="careful-rollouts")
async def test_a_soak_holds_the_place_and_a_failure_while_no_worker_ran_halts_the_rollout(fleet):
    one, two = await fleet.add_nodes(2)
    labels = {"app": "agent"}
    template = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    spec = {"selector": {"matchLabels": labels}, "template": template}
    made = await fleet.kube.create(
        DAEMON_SET, {"metadata": {"name": "agent", "namespace": fleet.apps}, "spec": spec}
    )
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "agent", "uid": made["metadata"]["uid"]}
    annotations = options(soak="1h", soak_conditions="Stuck=False", soak_daemonsets=f"{fleet.apps}/agent")
    demo = await fleet.create(annotations=annotations, interruptionBudget={"count": 1})
    key = "rollout.longwatch/soak_demo"

    def record():
        return json.loads(annotations_of(fleet.node(one)).get(key, "{}"))

    async def set_stuck(node, status, year):
        condition = {"type": "Stuck", "status": status, "lastTransitionTime": f"{year}-01-01T00:00:00Z"}
        patch = {"status": {"conditions": [condition]}}
        await fleet.patch(NODE, node, patch, type="strategic", subresource="status")

    await fleet.start()
    await fleet.until(lambda: "Stuck is missing, the pod of DaemonSet" in record().get("problem", ""))
    for node in (one, two):
        await set_stuck(node, "False", 2020)
        await fleet.add_pod(f"agent-{node}", node, metadata={"ownerReferences": [owner]})
    await fleet.harness.operation(UpdateNode, f"demo/{one}", "running", step="Soak", timeout=60)
    began = record()
    await restart_without_history(fleet)
    await fleet.harness.operation(UpdateNode, f"demo/{one}", "running", step="Soak", timeout=60)
    assert (record(), demo.stages(two)) == (began, [])

    await fleet.harness.stop()
    await set_stuck(one, "True", 2021)
    await set_stuck(one, "False", 2022)
    await fleet.start()
    assert f"{one}: condition Stuck was unhealthy" in (await demo.reports("SoakFailed"))["message"]
    await set_options(fleet, soak="2s")
    await restart_without_history(fleet)
    assert (demo.statuses_seen(one)[-2:], demo.stages(two)) == (["in_progress", "erroring"], [])

    again = datetime.now(UTC)
    await fleet.annotate(one, {key: None})
    await demo.completes()
    picked = next(
        v
        for v in fleet.history.versions[fleet.form.kind, "demo"]
        if two in v.get("status", {}).get("nodePriority", ())
    )
    assert datetime.fromisoformat(picked["status"]["nodePriority"][two]) > again + timedelta(seconds=1)
    assert (record(), demo.condition("SoakFailed"), demo.stages(one)) == ({}, None, ["apply", "config"])


@skyhook_only
@pytest.mark.promise(name="careful-rollouts")
async def test_no_node_is_cordoned_outside_the_window_and_a_mistyped_one_starts_nothing(fleet):
    closed = f"{datetime.now(UTC) + timedelta(days=3):%a} 02:00-06:00 Europe/Berlin"
    always = "daily 00:00-24:00 Europe/Berlin"
    one, two = await fleet.add_nodes(2, hold("config"))
    packages = {"base": package(), "kernel": package(interrupt=REBOOT, dependsOn={"base": "1.0.0"})}
    annotations = options(window="Sat 02:00-06:00")
    demo = await fleet.create(annotations=annotations, packages=packages, interruptionBudget={"count": 1})
    await fleet.start()
    assert "rollout.longwatch/window cannot be" in (await demo.reports("OptionInvalid"))["message"]
    await set_options(fleet, window=closed)
    assert "02:00 Europe/Berlin" in (await demo.reports("OutsideWindow"))["message"]
    assert demo.runs() == []

    # The window closes after the node was picked, and before it needs its cordon.
    await set_options(fleet, window=always)
    await demo.starts(one, "config", "base")
    await set_options(fleet, window=closed)
    await fleet.direct(one, hold("config", "kernel"))
    await demo.reaches(one, base="config/complete")
    await restart_without_history(fleet)
    await fleet.harness.operation(UpdateNode, f"demo/{one}", "running", step="Wait for the gates")
    assert not any(version["spec"].get("unschedulable") for version in fleet.versions(one))

    await set_options(fleet, window=always)
    await demo.starts(one, "config", "kernel")
    await set_options(fleet, window=closed)
    await fleet.release()
    await demo.reports("OutsideWindow")
    assert (await fleet.nodes.reboots(one), fleet.cordoned(one), demo.stages(two)) == (1, False, [])


@nodewright_only
@pytest.mark.promise(name="honest-status")
async def test_status_shows_a_failed_stages_log_and_watch_exits_with_1(fleet, processes):
    one, _ = await fleet.add_nodes(2, fail("config", log="checking\nno space left \x1b[2J"))
    await fleet.create(interruptionBudget={"count": 1})
    await fleet.start(rollout_job_backoff_limit=0)
    halted, unknown = await asyncio.gather(
        processes.run("rollout", "status", "demo", "--watch", timeout=120),
        processes.run("rollout", "status", "deno"),
    )
    assert error_line(halted) == f"longwatch: demo is halted: {one} has failed."
    assert [one, "erroring", "config", "of", "tuning"] in [
        line.split()[:5] for line in halted.stdout.splitlines()
    ]
    assert "tuning-config):\n  checking\n  no space left  [2J\n" in halted.stdout
    assert "no NodeWright or Skyhook named 'deno'; the cluster has demo" in error_line(unknown)


@skyhook_only
@pytest.mark.promise(name="careful-rollouts")
async def test_with_surge_a_rollout_passes_a_single_replica_with_no_downtime(fleet):
    await fleet.add_nodes(2)
    opt_in = {"metadata": {"annotations": {"eviction-autoscaler.azure.com/enable": "true"}}}
    await fleet.kube.patch(NAMESPACE, fleet.apps, None, opt_in)
    labels = {"app": "web"}
    pod = {"containers": [{"name": "web", "image": "web"}], "nodeSelector": fleet.selector["matchLabels"]}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    await fleet.kube.create(DEPLOYMENT, {"metadata": {"name": "web", "namespace": fleet.apps}, "spec": spec})
    await fleet.protect("web")
    demo = await fleet.create(packages={"kernel": package(interrupt=REBOOT)}, interruptionBudget={"count": 1})
    helpers = [each.configured(cooldown="10m") for each in (controllers.cordon, controllers.surge)]
    await fleet.harness.start(fleet.controller, *helpers)
    await demo.completes()
    versions = [
        v for (kind, name), each in fleet.history.versions.items() for v in each if name[:4] == "web-"
    ]
    serving, counts = set(), []
    for version in sorted(versions, key=lambda each: int(each["metadata"]["resourceVersion"])):
        serves = is_condition_true(version, "Ready") and "deletionTimestamp" not in version["metadata"]
        (serving.add if serves else serving.discard)(version["metadata"]["name"])
        counts.append(len(serving))
    assert (min(counts[counts.index(1) :]), max(counts) > 1) == (1, True)
    assert [await fleet.nodes.reboots(node) for node in fleet.names] == [1, 1]
    await fleet.kube.delete(DEPLOYMENT, "web", fleet.apps)
