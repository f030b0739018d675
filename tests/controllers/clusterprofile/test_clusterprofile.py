"""What wakes the clusterprofile controller, and what it then does."""

import asyncio
import shlex
from pathlib import Path

import pytest

from longwatch.controllers.clusterprofile.rules import (
    BINDING,
    CLUSTER,
    CLUSTER_SET,
    MANAGER_LABEL,
    MEMBER_LABEL,
    NAME_LABEL,
    PROFILE,
    SET_LABEL,
)
from longwatch.kube import EVENT, NAMESPACE
from longwatch.testing import eventually
from tests.controllers.clusterprofile.hub import (
    HEALTHY,
    MISTYPED,
    PROD,
    binding,
    cluster,
    condition,
    exclusive_set,
    label_set,
    profile,
)
from tests.controllers.clusterprofile.waits import (
    clusterprofile,
    holds,
    hub,  # noqa: F401
    profile_when,
    quiet,
)

# ruff: noqa: F811
SAMPLE = Path(__file__).parents[3] / "examples" / "manifests" / "clusterprofile.yaml"


async def test_the_sample_works_with_the_command_in_its_comment(stack, kube, harness, hub):
    await harness.start(clusterprofile)
    await asyncio.to_thread(stack.kubectl, "apply", "-f", str(SAMPLE))
    assert (await harness.reconcile(clusterprofile, "fleet"))["recent"][0]["write_count"] == 0

    [command] = (line for line in SAMPLE.read_text().splitlines() if line.startswith("#   kubectl"))
    await asyncio.to_thread(stack.kubectl, *shlex.split(command)[2:])
    await holds(hub, "east", "west", namespace="fleet")
    east = await hub.profile("east", "fleet")
    assert east["spec"] == {"displayName": "east", "clusterManager": {"name": "open-cluster-management"}}
    assert east["metadata"]["labels"] == {
        "x-k8s.io/cluster-manager": "open-cluster-management",
        "open-cluster-management.io/cluster-name": "east",
        "multicluster.x-k8s.io/clusterset": "prod",
    }
    assert not {"ownerReferences", "finalizers", "annotations"} & east["metadata"].keys()


async def test_profiles_follow_clusters_sets_and_bindings_until_the_workflow_completes(
    kube, harness, hub, namespace
):
    async def after(change, kind, *names):
        """The kind must be among the causes, since an echo of our own writes would see the change too."""
        # Not the count of passes, which begins again if an echo ends the workflow.
        before = (await harness.status(clusterprofile, namespace))["recent"]
        await change
        await holds(hub, *names)

        async def woken():
            recent = (await harness.status(clusterprofile, namespace))["recent"]
            reasons = [cause["reason"] for one in recent if one not in before for cause in one["causes"]]
            return any(reason.startswith(f"{kind.name} ") for reason in reasons)

        await eventually(woken)

    await hub.bind_prod("a", "b")
    await harness.start(clusterprofile)
    await holds(hub, "a", "b")
    await after(hub.add(CLUSTER, cluster("c", PROD, finalizers=["example.com/hold"])), CLUSTER, "a", "b", "c")
    await after(hub.relabel(CLUSTER, "a", {MEMBER_LABEL: "dev"}), CLUSTER, "b", "c")
    await after(kube.delete(CLUSTER, "c"), CLUSTER, "b")
    await after(hub.patch(CLUSTER_SET, "prod", label_set("prod", {})), CLUSTER_SET, "a", "b")
    await after(kube.delete(CLUSTER, "b"), CLUSTER, "a")
    await after(hub.set_status(BINDING, "prod", binding("prod", "False")["status"]), BINDING)
    await after(hub.set_status(BINDING, "prod", binding("prod")["status"]), BINDING, "a")
    await after(kube.delete(CLUSTER_SET, "prod"), CLUSTER_SET)
    await after(kube.delete(BINDING, "prod", namespace), BINDING)
    await harness.client.get_workflow_handle(f"{harness.instance}/clusterprofile/{namespace}").result()


@pytest.mark.promise(name="careful-built-ins")
async def test_a_binding_that_loses_its_bound_condition_keeps_its_profiles_and_gains_none(
    kube, harness, hub, namespace
):
    await hub.bind_prod("a", "leaves")
    await harness.start(clusterprofile, watcher=False)
    await harness.settled(clusterprofile, namespace)
    await hub.add(CLUSTER, cluster("new", PROD))
    await hub.relabel(CLUSTER, "leaves", {MEMBER_LABEL: "dev"})
    for conditions in (None, [condition("Bound", "Unknown")]):
        await hub.set_status(BINDING, "prod", {"conditions": conditions})
        status = await harness.settled(clusterprofile, namespace)
        assert await hub.names() == ["a"]
        assert (status["state"], status["faults"][0]["reason"]) == ("stalled", "BindingUndecided")

    await hub.set_status(BINDING, "prod", binding("prod")["status"])
    assert (await harness.settled(clusterprofile, namespace))["state"] == "idle"
    assert await hub.names() == ["a", "new"]


async def test_status_reaches_every_namespace_and_spares_other_writers_fields(kube, harness, hub, namespace):
    other = f"{namespace}-other"
    await kube.create(NAMESPACE, {"metadata": {"name": other}})
    await hub.bind_prod("a", status=HEALTHY)
    await hub.add(BINDING, binding("prod", namespace=other))
    theirs = {
        "conditions": [condition("Theirs")],
        "accessProviders": [{"name": "token", "cluster": {"server": "https://a.example"}}],
    }
    await hub.add(PROFILE, profile("a", labels={"team": "x"}) | {"status": theirs})
    await harness.start(clusterprofile)

    for each in (namespace, other):
        status = (await profile_when(hub, "a", lambda p: "version" in p["status"], each))["status"]
        assert (status["version"], status["properties"]) == (HEALTHY["version"], HEALTHY["clusterClaims"])
        assert [(c["type"], c["status"], c["reason"], c["message"]) for c in status["conditions"][-2:]] == [
            ("ControlPlaneHealthy", "True", "Available", "lease is fresh"),
            ("Joined", "True", "Joined", ""),
        ]

    await quiet(harness, other)
    await hub.set_status(CLUSTER, "a", dict.fromkeys(HEALTHY))
    found = await profile_when(hub, "a", lambda p: "properties" not in p["status"])
    assert found["status"] == theirs | {"version": {}}
    assert found["metadata"]["labels"]["team"] == "x"
    await profile_when(hub, "a", lambda p: p["status"] == {"version": {}}, other)
    await harness.settled(clusterprofile, namespace)


@pytest.mark.slow
async def test_an_edited_profile_is_restored_from_the_cluster_of_its_own_name(harness, hub, namespace):
    await hub.bind_prod("a", status=HEALTHY)
    await hub.add(CLUSTER, cluster("b", status={"version": {"kubernetes": "v9"}}))
    await harness.start(clusterprofile)
    right = await profile_when(hub, "a", bool)

    def is_right(found):
        labels = found["metadata"]["labels"] == right["metadata"]["labels"]
        return labels and (found["spec"], found["status"]) == (right["spec"], right["status"])

    for edit in (
        lambda: hub.relabel(PROFILE, "a", {NAME_LABEL: "b", MANAGER_LABEL: None, SET_LABEL: "other"}),
        lambda: hub.patch(PROFILE, "a", {"spec": {"displayName": "b"}}),
        lambda: hub.set_status(PROFILE, "a", {"version": {"kubernetes": "v0"}}),
    ):
        await quiet(harness, namespace)
        await edit()
        await profile_when(hub, "a", is_right)


@pytest.mark.promise(name="fresh-writes")
async def test_a_mistyped_operator_deletes_nothing_and_holds_nothing_else_up(kube, harness, hub, namespace):
    await hub.bind_prod("a", "b")
    await hub.add(CLUSTER, cluster("c", {"env": "prod"}))
    await hub.add(CLUSTER_SET, label_set("env", {"matchLabels": {"env": "prod"}}))
    await hub.add(CLUSTER_SET, label_set("unbound", MISTYPED))
    await hub.add(BINDING, binding("env"))
    await harness.start(clusterprofile)
    await holds(hub, "a", "b", "c")
    assert (await harness.settled(clusterprofile, namespace))["faults"] == []

    await hub.patch(CLUSTER_SET, "env", label_set("env", MISTYPED))
    await hub.relabel(CLUSTER, "b", {MEMBER_LABEL: None})
    await hub.add(CLUSTER, cluster("d", PROD))
    await holds(hub, "a", "b", "c", "d")
    status = await harness.settled(clusterprofile, namespace)
    assert [(f["object"], f["reason"]) for f in status["faults"]] == [
        ("ManagedClusterSet env", "InvalidSelector")
    ]
    assert "operator 'in'" in status["error"]
    uid = (await kube.get(CLUSTER_SET, "env"))["metadata"]["uid"]
    [event] = await kube.list(EVENT, fields={"regarding.uid": uid})
    assert (event["type"], event.get("series")) == ("Warning", None)

    await quiet(harness, namespace)
    await hub.set_status(CLUSTER, "c", HEALTHY)
    await profile_when(hub, "c", bool)
    await hub.patch(CLUSTER_SET, "env", label_set("env", {"matchExpressions": None}))
    await hub.relabel(CLUSTER, "c", {"env": None})
    await holds(hub, "a", "d")


async def test_another_managers_profile_is_never_touched_and_is_reported_once(kube, harness, hub, namespace):
    ours = {MANAGER_LABEL: "open-cluster-management"}
    await hub.add(PROFILE, profile("a", "rival", labels=ours), profile("stray", "rival", labels=ours))
    await hub.add(PROFILE, profile("unlabelled-orphan"))
    theirs = [await hub.profile(name) for name in ("a", "stray")]
    await hub.bind_prod("a", "b", status=HEALTHY)
    await harness.start(clusterprofile)
    await holds(hub, "a", "b", "stray")

    status = await harness.settled(clusterprofile, namespace)
    assert [(f["object"], f["reason"]) for f in status["faults"]] == [
        (f"ClusterProfile {namespace}/a", "NameTaken")
    ]
    assert [(e["type"], e.get("series")) for e in await kube.list(EVENT, namespace)] == [("Warning", None)]
    assert [await hub.profile(name) for name in ("a", "stray")] == theirs

    await quiet(harness, namespace)
    await kube.delete(PROFILE, "a", namespace)
    await profile_when(hub, "a", lambda p: p["spec"]["clusterManager"]["name"] == "open-cluster-management")


async def test_an_incomplete_claim_and_a_very_long_name_block_nothing(harness, hub, namespace):
    name, claims = "n" * 200, [{"name": "no-value"}, {"name": "region", "value": "east"}]
    await hub.bind_prod(name, status=HEALTHY | {"clusterClaims": claims})
    await harness.start(clusterprofile)
    found = await profile_when(hub, name, bool)
    assert (found["status"]["properties"], found["status"]["version"]) == (claims[1:], HEALTHY["version"])
    status = await harness.settled(clusterprofile, namespace)
    assert [fault["reason"] for fault in status["faults"]] == ["IncompleteClaim"]


async def test_missing_terminating_and_empty_namespaces_are_left_alone(kube, harness, hub, namespace):
    await hub.add(CLUSTER, cluster("a", PROD))
    await hub.add(CLUSTER_SET, exclusive_set("prod"))
    await hub.add(BINDING, binding("prod", finalizers=["example.com/hold"]))
    await kube.delete(NAMESPACE, namespace)
    await harness.start(clusterprofile, watcher=False)
    for key in (namespace, "no-such-namespace", "kube-public"):
        last = (await harness.reconcile(clusterprofile, key))["recent"][0]
        assert (last["outcome"], last["write_count"]) == ("gone", 0)


async def test_only_the_namespaces_that_a_change_concerns_are_woken(kube, harness, hub, namespace):
    await hub.bind_prod("a", status=HEALTHY)
    await harness.start(clusterprofile)
    await profile_when(hub, "a", bool)
    passes = await quiet(harness, namespace)

    await hub.add(CLUSTER, cluster("unselected", status=HEALTHY))
    await hub.add(CLUSTER_SET, label_set("unbound", {}))
    await hub.add(PROFILE, profile("stray", "rival"), profile("a", "rival", namespace="default"))
    await hub.set_status(CLUSTER, "a", {"conditions": [*HEALTHY["conditions"], condition("ClockSynced")]})
    await hub.set_status(CLUSTER_SET, "prod", {"conditions": [condition("ClusterSetEmpty", "False")]})
    await asyncio.sleep(0.6)
    assert (await harness.status(clusterprofile, namespace))["passes"] == passes
    assert await harness.status(clusterprofile, "default") is None

    await kube.delete(PROFILE, "a", namespace)
    await holds(hub, "a", "stray")


async def test_a_limited_instance_clears_orphans_at_start_in_its_own_namespaces_only(harness, hub, namespace):
    await hub.add(PROFILE, profile("orphan"), profile("orphan", namespace="default"))
    await harness.start(clusterprofile, namespaces=[namespace])
    await holds(hub)
    await hub.bind_prod("a")
    await holds(hub, "a")
    assert await hub.names("default") == ["orphan"]
