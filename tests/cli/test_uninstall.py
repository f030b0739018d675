"""`longwatch uninstall`, after each controller has left its traces."""

# ruff: noqa: F811

import asyncio
import os
import pty
import socket
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from temporalio.client import WorkflowExecutionStatus

from longwatch.client.signals import signal_with_start
from longwatch.client.suspensions import record_change, record_id
from longwatch.client.visibility import open_keys
from longwatch.controllers import clusterprofile, cordon, intent
from longwatch.controllers.cloudmap.rules import objects as cloudmap_objects
from longwatch.controllers.clusterprofile.rules import PROFILE
from longwatch.controllers.eviction import EVICTION_AUTOSCALER
from longwatch.controllers.rollout.rules.fleet.node_updates import traces_on
from longwatch.controllers.rollout.rules.fleet.rival import LEASE_NAME
from longwatch.controllers.skyhook.rules import label_for
from longwatch.controllers.surge.rules.objects import FINALIZER as SURGE_FINALIZER
from longwatch.core.wire import RECONCILE, SUSPEND
from longwatch.kube import (
    CONFIG_MAP,
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    LEASE,
    NODE,
    POD_DISRUPTION_BUDGET,
    annotations_of,
    labels_of,
)
from longwatch.records.holds import HELD_BY
from longwatch.records.store import INSTANCE, KEY, Store
from longwatch.testing import eventually
from tests.cli import leaving
from tests.controllers.cloudmap.objects import cloudmap, world  # noqa: F401
from tests.controllers.cordon.objects import create_autoscaler, create_budget, set_cordon
from tests.controllers.rollout.fleet import NOOP, Fleet, hold, package
from tests.controllers.rollout.history import NODEWRIGHT, SKYHOOK
from tests.controllers.skyhook.objects import skyhook
from tests.controllers.surge.cluster import patient_surge, shop  # noqa: F401
from tests.controllers.surge.objects import azures_marks, count_owners, deployment, hpa, marks
from tests.support.procedures import BACK, Procedure
from tests.support.processes import ROOT

THEIRS = "example.com/theirs"
OWN = "--controllers=tests.cli.leaving:controller"


async def stop_long_ago(harness, kube):
    """Stop the instance and date its Lease back, which spares the command its watch. Other tests' go."""
    await harness.stop()
    own = Store(kube, "default", harness.instance).name
    for lease in await kube.list(LEASE, labels=f"{INSTANCE},!{KEY}"):
        name, namespace = lease["metadata"]["name"], lease["metadata"]["namespace"]
        await kube.patch(LEASE, name, namespace, {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})
        if name != own:
            await kube.delete(LEASE, name, namespace)


async def leases_of(harness, kube):
    return await kube.list(LEASE, labels={INSTANCE: Store(kube, "default", harness.instance).name})


async def keys_of(harness, instance=None):
    return [listing.key async for _, listing in open_keys(harness.client, instance or harness.instance)]


def finalizers(obj):
    return obj["metadata"].get("finalizers", [])


def refused(result, *causes):
    assert result.returncode == 1, result
    for cause in causes:
        assert cause in result.stderr, result


def succeeded(result, *lines):
    assert result.returncode == 0, result
    for line in lines:
        assert line in result.stdout, result


async def add_finalized(kube, namespace, name, **metadata):
    metadata |= {"name": name, "namespace": namespace, "finalizers": [THEIRS, leaving.FINALIZER.name]}
    await kube.create(CONFIG_MAP, {"metadata": metadata})


@pytest.mark.slow
async def test_it_refuses_while_workers_run_and_then_undoes_only_what_is_this_instances(
    api, shop, world, kube, harness, processes, namespace
):
    await shop.apply(deployment())
    await create_budget(kube, namespace)
    await shop.healthy(1)
    await shop.deploy("scaled")
    await shop.create(hpa(target="scaled"))
    await create_autoscaler(kube, namespace, "scaled")
    await shop.deploy("rescaled")
    await shop.create(deployment("bare", max_unavailable=0))
    await eventually(lambda: shop.pods("bare", shop.nodes[0]))
    await world.node(metadata={"finalizers": [THEIRS]}, podSelector={"matchLabels": {"app": "registered"}})
    await world.pod("registered", "10.0.0.1", labels={"app": "registered"})
    profile = {"clusterManager": {"name": "open-cluster-management"}}
    await shop.add_node()
    await set_cordon(kube, shop.nodes[0])
    surge = patient_surge.configured(surge_create_budgets=True)
    await shop.start(surge, cordon, cloudmap, clusterprofile, intent)
    for name in ("web", "rescaled", "bare"):
        await shop.surged_to(2, name=name)
    await shop.surged_to(2, HORIZONTAL_POD_AUTOSCALER)
    await world.holds("10.0.0.1")
    await record_change(harness.client, harness.instance, SUSPEND, "surge", "")
    other = f"{harness.instance}-2"
    await signal_with_start(harness.client, other, surge, shop.key, RECONCILE, None)
    command = ["uninstall", "--controllers=surge,cordon,cloudmap,clusterprofile,intent", "--yes"]
    command += [f"--namespaces={namespace}", "--surge-create-budgets", f"--kubeconfig={api.kubeconfig}"]

    result = await processes.run(*command)
    refused(result, f"instance {harness.instance} is running; stop its workers")
    assert f"surge: Deployment {namespace}/web: scale back from 2 to 1" in result.stdout
    assert not api.writes + api.seen(verb="write", records=True)

    await harness.stop()
    await kube.create(PROFILE, {"metadata": {"name": "east", "namespace": namespace}, "spec": profile})
    await shop.patch(DEPLOYMENT, {"spec": {"replicas": 5}}, "rescaled")
    await shop.create(deployment("azures", 2, annotations=azures_marks(1, 2)))
    await create_autoscaler(kube, namespace, "azures")
    await shop.patch(EVICTION_AUTOSCALER, {"metadata": {"finalizers": [SURGE_FINALIZER]}}, "azures")
    await world.node("app-meshs", metadata={"finalizers": [cloudmap_objects.FINALIZER]})
    # This stops it between the scale-back and the write that gives the count back to Helm.
    api.fail(
        422, verb="patch", resource="deployments", name="web", where=lambda r: b"managedFields" in r.body
    )
    refused(await processes.run(*command, timeout=180), f"cannot patch deployments.apps {shop.key}")
    assert (await shop.get())["spec"]["replicas"] == 1
    assert await leases_of(harness, kube)

    await stop_long_ago(harness, kube)
    conflict = api.fail(409, verb="patch", resource="evictionautoscalers", name="scaled")
    succeeded(
        await processes.run(*command, timeout=180),
        f"VirtualNode {namespace}/web: its instances stay registered in the service web in {namespace}",
        f"ClusterProfiles in {namespace} (1)",
        f"Uninstalled instance {harness.instance}",
    )
    await conflict.reached()
    for name, replicas in (("web", 1), ("bare", 1), ("rescaled", 5)):
        await shop.rests_at(replicas, name=name)
    await shop.rests_at(1, HORIZONTAL_POD_AUTOSCALER)
    assert not marks(await shop.get(name="scaled"))
    assert count_owners(await shop.get()) == [("helm", "Apply", "")]
    assert marks(await shop.get(name="azures")) == azures_marks(1, 2)
    left = {
        each["metadata"]["name"]: finalizers(each) for each in await kube.list(EVICTION_AUTOSCALER, namespace)
    }
    assert left == {"azures": [SURGE_FINALIZER], "scaled": []}
    budgets = [each["metadata"]["name"] for each in await kube.list(POD_DISRUPTION_BUDGET, namespace)]
    assert budgets == ["rescaled", "scaled", "web"]
    assert finalizers(await world.get()) == [THEIRS]
    assert cloudmap_objects.RECORD not in annotations_of(await world.get())
    assert finalizers(await world.get("app-meshs")) == [cloudmap_objects.FINALIZER]
    assert list(await world.instances()) == ["10.0.0.1"]
    assert await kube.delete(PROFILE, "east", namespace)
    assert (await kube.get(NODE, shop.nodes[0]))["spec"]["unschedulable"]
    assert not await leases_of(harness, kube)
    assert (await keys_of(harness), await keys_of(harness, other)) == ([], [shop.key])
    suspensions = await harness.client.get_workflow_handle(record_id(harness.instance)).describe()
    assert suspensions.status == WorkflowExecutionStatus.TERMINATED
    await harness.client.get_workflow_handle(f"{other}/surge/{shop.key}").terminate()

    succeeded(await processes.run(*command), f"Nothing of instance {harness.instance} is left to undo.")


@pytest.fixture
async def rollouts(request, stack, kube, nodes, harness, namespace):
    async with Fleet(stack, kube, nodes, harness, namespace, getattr(request, "param", SKYHOOK)) as made:
        # The command looks at every node, and so also at any that another test has left halfway.
        for node in await kube.list(NODE):
            if any(traces_on(node)):
                await kube.delete(NODE, node["metadata"]["name"])
        yield made


async def halfway(rollouts):
    """A rollout that is done on one node and has another cordoned, with skyhook's labels on both."""
    (done,) = await rollouts.add_nodes(1)
    (held,) = await rollouts.add_nodes(1, hold("interrupt"))
    await rollouts.set_spec(done, unschedulable=True)
    demo = await rollouts.create(packages={"tuning": package(interrupt=NOOP)})
    await rollouts.harness.start(rollouts.controller, skyhook)
    await demo.nodes_read("complete", done)
    await demo.starts(held, "interrupt")
    await rollouts.until(lambda: all(label_for("demo") in labels_of(rollouts.node(n)) for n in (done, held)))
    return demo, done, held


ROLLOUT = ("uninstall", "--controllers=rollout,skyhook", "--yes", "--skip-temporal")


@pytest.mark.slow
@pytest.mark.parametrize("rollouts", [SKYHOOK, NODEWRIGHT], ids=lambda form: form.name, indirect=True)
async def test_it_refuses_while_a_node_is_halfway_and_releases_the_nodes_once_it_is_done(
    rollouts, kube, harness, processes
):
    demo, done, held = await halfway(rollouts)
    await stop_long_ago(harness, kube)
    result = await processes.run(*ROLLOUT, "--abandon-operations")
    refused(
        result, f"rollout: these nodes are halfway through a rollout: {held} ({rollouts.form.name} demo);"
    )
    assert label_for("demo") in labels_of(await kube.get(NODE, done))

    await rollouts.release()
    await harness.start(rollouts.controller, skyhook)
    await demo.completes()

    async def only_the_instances_lease_is_left():
        return len(await leases_of(harness, kube)) == 1

    await eventually(only_the_instances_lease_is_left, 60)
    await stop_long_ago(harness, kube)
    succeeded(await processes.run(*ROLLOUT), f"{rollouts.form.name} demo: its packages stay installed")
    assert not finalizers(await kube.get(rollouts.form.kind, "demo"))
    for name in (done, held):
        node = await kube.get(NODE, name)
        left = [
            *labels_of(node),
            *annotations_of(node),
            *(each["type"] for each in node["status"]["conditions"]),
        ]
        ours = {key.partition("/")[2] for key in left if "nvidia.com/" in key or "skyhook.longwatch/" in key}
        assert ours == {"nodeState_demo", "version_demo", "bootstrapped", "bootstrappedAt"}
        assert not [key for key in left if key.startswith(("rollout.longwatch/", "operation.longwatch/"))]
        assert node["spec"].get("unschedulable", False) == (name == done)


@pytest.mark.slow
async def test_after_a_switch_back_it_leaves_the_operators_marks_and_takes_off_its_own(
    rollouts, kube, harness, processes, namespace
):
    demo, _, held = await halfway(rollouts)
    await stop_long_ago(harness, kube)
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    spec = {"holderIdentity": "operator", "renewTime": now, "leaseDurationSeconds": 600}
    await kube.create(LEASE, {"metadata": {"name": LEASE_NAME, "namespace": namespace}, "spec": spec})
    rollouts.cleanup.push_async_callback(kube.delete, LEASE, LEASE_NAME, namespace)
    await rollouts.annotate(held, {demo.key("status"): "complete"})
    assert annotations_of(rollouts.node(held))[HELD_BY] == "rollout"

    succeeded(await processes.run(*ROLLOUT, "--abandon-operations"), f"Node {held}: put it back in service")
    node = await kube.get(NODE, held)
    assert not {HELD_BY, "rollout.longwatch/out_demo", "karpenter.sh/do-not-disrupt"} & {
        *annotations_of(node)
    }
    assert "node.kubernetes.io/exclude-from-external-load-balancers" not in labels_of(node)
    assert annotations_of(node)[demo.key("status")] == "complete"
    assert finalizers(await kube.get(SKYHOOK.kind, "demo")) == ["skyhook.nvidia.com/skyhook"]


@pytest.mark.slow
async def test_an_operation_under_way_and_then_a_live_watcher_keep_the_records(
    fleet, kube, harness, processes, namespace
):
    await add_finalized(kube, namespace, "a-host")
    await fleet.want(["a-host"], {"value": "holding"})
    await fleet.open(["a-host"])
    await harness.start(leaving.controller, namespaces=[namespace])
    await harness.operation(Procedure, "a-host", "running", step=BACK)
    await stop_long_ago(harness, kube)
    command = ["uninstall", OWN, f"--namespaces={namespace}", "--yes"]

    result = await processes.run(*command)
    refused(result, "Procedure a-host is under way")
    assert (
        f"release ConfigMap {namespace}/a-host; a new installation could repeat its once step"
        in result.stdout
    )

    await harness.start(leaving.controller, namespaces=[namespace], worker=False)
    command.append("--abandon-operations")
    waiting = asyncio.create_task(processes.run(*command, timeout=120))

    async def was_terminated():
        return (await fleet.handle("a-host").describe()).status == WorkflowExecutionStatus.TERMINATED

    await eventually(was_terminated, 60)
    await fleet.want([], key="b")
    refused(await waiting, "so a watcher still runs")
    assert await fleet.leases() == {"a-host": "running"}

    await harness.stop()
    succeeded(await processes.run(*command, "--skip-temporal"))
    host = await kube.get(CONFIG_MAP, "a-host", namespace)
    assert (finalizers(host), annotations_of(host)) == ([THEIRS], {})
    assert not await leases_of(harness, kube)


@pytest.mark.slow
async def test_it_asks_on_a_terminal_and_does_only_what_it_listed(kube, processes, namespace, harness):
    await stop_long_ago(harness, kube)
    await add_finalized(kube, namespace, "one", annotations={"title": "\x1b[2Jthe\nshop"})
    command = ["uninstall", OWN, f"--namespaces={namespace}"]

    async def answer(text, meanwhile=None):
        keyboard, terminal = pty.openpty()
        pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "longwatch", *command, env=processes.env, cwd=ROOT, **pipes
        )
        try:
            asked = await process.stdout.readuntil(b"[y/N]")
            if meanwhile:
                await meanwhile
            os.write(keyboard, text)
            return (asked + await process.stdout.read()).decode(), await process.wait()
        finally:
            os.close(keyboard)
            os.close(terminal)

    with open(os.devnull) as nothing:  # noqa: ASYNC230
        options = {"env": processes.env, "cwd": ROOT, "capture_output": True, "text": True, "stdin": nothing}
        result = await asyncio.to_thread(
            subprocess.run, [sys.executable, "-m", "longwatch", *command], **options
        )
    refused(result, "nothing was changed: there is no terminal to ask on, so give --yes")
    assert result.stdout == f"To undo:\n  fleet: ConfigMap {namespace}/one: free  [2Jthe shop\n"
    said, code = await answer(b"\n")
    assert (code, "nothing was changed" in said) == (1, True)
    said, code = await answer(b"y\n", add_finalized(kube, namespace, "two"))
    assert (code, f"more to undo than was listed, such as: ConfigMap {namespace}/two" in said) == (1, True)
    assert leaving.FINALIZER.is_on(await kube.get(CONFIG_MAP, "one", namespace))
    assert (await answer(b"y\n"))[1] == 0
    for name in ("one", "two"):
        assert finalizers(await kube.get(CONFIG_MAP, name, namespace)) == [THEIRS]


@pytest.mark.slow
async def test_flags_that_name_another_installation_change_nothing(api, kube, harness, processes, namespace):
    await harness.start(cordon, namespaces=[namespace])
    await eventually(lambda: leases_of(harness, kube))
    right = ["uninstall", "--controllers=cordon", f"--namespaces={namespace}", "--yes"]
    right.append(f"--kubeconfig={api.kubeconfig}")
    refused(await processes.run(*right, "--instance=misspelt"), "another instance, whose Lease is default/")
    await stop_long_ago(harness, kube)
    store = Store(kube, "default", harness.instance)
    record, version = await store.read_instance()
    await store.write_instance(replace(record, temporal="another", address="temporal.example:7233"), version)
    same = f"ran the controllers cordon with --namespaces {namespace}; give the same"
    for flags, cause in (
        (["--controllers=cordon,surge"], same),
        ([f"--namespaces={namespace},default"], same),
        ([f"--state-namespace={namespace}"], "give --state-namespace default"),
        ([], "ran on another Temporal, at temporal.example:7233"),
    ):
        refused(await processes.run(*right, *flags), cause)
    assert not api.writes + api.seen(verb="write", records=True)


@pytest.mark.slow
async def test_a_misspelt_name_does_not_undo_a_stopped_instances_work(kube, harness, processes, namespace):
    await add_finalized(kube, namespace, "one")
    await harness.start(leaving.controller, namespaces=[namespace])
    [lease] = await eventually(lambda: leases_of(harness, kube))
    await stop_long_ago(harness, kube)
    result = await processes.run(
        "uninstall", OWN, f"--namespaces={namespace}", "--yes", "--instance=misspelt"
    )
    refused(result, f"check --instance against the Lease default/{lease['metadata']['name']}")
    assert leaving.FINALIZER.is_on(await kube.get(CONFIG_MAP, "one", namespace))


@pytest.mark.slow
async def test_a_worker_that_has_no_lease_here_is_found_in_temporal(kube, harness, processes, namespace, api):
    await stop_long_ago(harness, kube)
    api.fail(403, resource="leases", records=True, times=None)
    await harness.start(leaving.controller, namespaces=[namespace], kubeconfig=api.kubeconfig)
    await record_change(harness.client, harness.instance, SUSPEND, "another", "")
    await harness.reconcile(leaving.controller, f"{namespace}/a")
    result = await processes.run("uninstall", OWN, f"--namespaces={namespace}", "--yes")
    refused(result, "has no Lease in this cluster, but its worker")


@pytest.mark.slow
async def test_a_missing_crd_has_nothing_to_undo_and_a_forbidden_list_is_an_error(
    api, kube, harness, processes, namespace
):
    await stop_long_ago(harness, kube)
    command = [
        "uninstall",
        "--controllers=all",
        f"--kubeconfig={api.kubeconfig}",
        f"--namespaces={namespace}",
    ]
    for resource in ("virtualnodes", "evictionautoscalers", "scaledobjects", "clusterprofiles"):
        api.fail(404, body=b"404 page not found", resource=resource, times=None)
    api.fail(403, resource="poddisruptionbudgets")
    refused(await processes.run(*command, "--yes"), "cannot list poddisruptionbudgets.policy", "HTTP 403")
    assert not api.writes + api.seen(verb="write", records=True)
    command[1] = "--controllers=cloudmap,clusterprofile,surge"
    api.fail(403, resource="leases", times=None)
    succeeded(await processes.run(*command), "is left to undo")
    refused(await processes.run(*command[:-1]), "cannot list leases.coordination.k8s.io")


async def test_a_temporal_that_is_gone_is_an_error_that_names_the_flag(processes):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {"TEMPORAL_ADDRESS": f"127.0.0.1:{closed.getsockname()[1]}"}
        refused(await processes.run("uninstall", "--controllers=cordon", env=env), "give --skip-temporal")


def test_leftovers_that_are_not_yielded_are_refused():
    async def undo_at_once(kube, settings): ...

    with pytest.raises(ValueError, match="`leftovers` must be an async function that yields"):
        replace(cordon, leftovers=undo_at_once)
