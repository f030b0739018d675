"""Labels, annotations and finalizers that releases have left on users' objects must keep their meaning."""

from datetime import UTC, datetime, timedelta

import pytest

from longwatch.controllers.cloudmap.rules import objects as cloudmap
from longwatch.controllers.cloudmap.rules.instances import OWNER
from longwatch.controllers.clusterprofile import rules as clusterprofile
from longwatch.controllers.rollout.rules.fleet import config
from longwatch.controllers.rollout.rules.fleet import plan as fleet
from longwatch.controllers.rollout.rules.node import gates, holdups, soak
from longwatch.controllers.rollout.rules.spec import kinds, options
from longwatch.controllers.rollout.rules.spec.kinds import NODEWRIGHT, SKYHOOK, NodeKeys, safe_name
from longwatch.controllers.skyhook import rules as skyhook
from longwatch.controllers.surge.rules import budgets, ownership, pins
from longwatch.controllers.surge.rules import marks as surge_marks
from longwatch.controllers.surge.rules import objects as surge_objects
from longwatch.kube import parse


def test_the_finalizers_and_labels_keep_their_names():
    assert surge_objects.FINALIZER == "eviction-autoscaler.azure.com/surge-revert"
    assert OWNER == "cloudmap.longwatch/owner"
    assert cloudmap.FINALIZER == "finalizers.appmesh.k8s.aws/aws-cloudmap-resources"
    assert (skyhook.PREFIX, skyhook.SELECTED, skyhook.IGNORED) == (
        "skyhook.longwatch/",
        "selected",
        "ignored",
    )
    assert (clusterprofile.MANAGER_LABEL, clusterprofile.MANAGER) == (
        "x-k8s.io/cluster-manager",
        "open-cluster-management",
    )


def test_a_surge_recorded_by_0_1_0_is_read_whole():
    long_name = "sha_09ecb6ebc8bcefc733f6f2ec44f791ab"
    metadata = {
        "labels": {"holder.surge.longwatch/web": "1-2-3", f"holder.surge.longwatch/{long_name}": "1-2-3"},
        "annotations": {
            "evictionSurgeReplicas": "3",
            "eviction-autoscaler.azure.com/original-min-replicas": "1",
            "surge.longwatch/held-by": f"{long_name},web",
        },
    }
    scaler = {"kind": "HorizontalPodAutoscaler", "metadata": metadata, "spec": {"minReplicas": 3}}
    workload = surge_marks.Workload(None, (scaler,))
    assert workload.surge == surge_marks.Surge(original=1, start=2, count=3, holders={"web", long_name})
    assert workload.held_by("x" * 100)


def test_registrations_recorded_by_0_1_0_are_read_whole():
    stored = '{"uid": "u", "registrations": [{"namespace": "n", "service": "s", "mesh": "m", "node": "v"}]}'
    metadata = {"name": "web", "uid": "u", "annotations": {"cloudmap.longwatch/registrations": stored}}
    node = parse(cloudmap.VirtualNode, {"metadata": metadata})
    assert cloudmap.read_record(node) == [
        cloudmap.Registration(namespace="n", service="s", mesh="m", node="v")
    ]
    assert cloudmap.mesh_name(None, None, [], "cluster-uid") == "longwatch-cluster-uid"


def test_what_surge_has_stored_since_0_2_0_keeps_its_names():
    assert (pins.SNAPSHOT, pins.PIN, pins.PIN_FINALIZER, budgets.CREATE) == (
        "eviction-autoscaler.azure.com/original-pdb-spec",
        "eviction-autoscaler.azure.com/pinned-floor",
        "eviction-autoscaler.azure.com/pdb-floor",
        "eviction-autoscaler.azure.com/pdb-create",
    )
    assert budgets.is_ours({"metadata": {"annotations": {"ownedBy": "EvictionAutoScaler"}}})


def test_the_owners_of_a_count_noted_by_0_2_0_get_it_back():
    count = {"f:spec": {"f:replicas": {}}}
    noted = '[{"manager":"helm","operation":"Apply","apiVersion":"apps/v1"}]'
    metadata = {
        "annotations": {"surge.longwatch/count-owners": noted},
        "managedFields": [{"manager": "longwatch-surge", "operation": "Update", "fieldsV1": count}],
    }
    patch = ownership.hand_back({"kind": "Deployment", "metadata": metadata})["metadata"]
    assert [(entry["manager"], entry["fieldsV1"]) for entry in patch["managedFields"]] == [("helm", count)]
    assert patch["annotations"] == {"surge.longwatch/count-owners": None}


@pytest.mark.parametrize(("form", "name"), [(SKYHOOK, "skyhook"), (NODEWRIGHT, "nodewright")])
def test_what_a_rollout_leaves_on_objects_keeps_its_names(form, name):
    keys, nvidias = NodeKeys(form, "os"), f"{name}.nvidia.com/"
    assert form.finalizer.name == nvidias + name
    assert {key: value for key, value in vars(keys).items() if key not in ("form", "name")} == {
        "state": f"{nvidias}nodeState_os",
        "status": f"{nvidias}status_os",
        "version": f"{nvidias}version_os",
        "cordon": f"{nvidias}cordon_os",
        "drain_start": f"{nvidias}drainStart_os",
        "drain_blocked": f"{nvidias}drainBlocked_os",
        "not_ready": f"{nvidias}os/NotReady",
        "erroring": f"{nvidias}os/Erroring",
        "interrupt": "rollout.longwatch/interrupt_os",
        "blocked": "rollout.longwatch/blocked_os",
        "soak": "rollout.longwatch/soak_os",
        "awaits": "awaited-by.operation.longwatch/rollout_os",
        **{
            name: f"rollout.longwatch/{name}_os"
            for name in ("admission", "out", "reboot", "rebooted", "detaching")
        },
    }
    assert (config.CHANGED_KEYS, fleet.UNINSTALLABLE, options.APPROVED) == (
        "rollout.longwatch/changed-keys",
        "rollout.longwatch/uninstallable",
        "rollout.longwatch/approved",
    )
    assert (kinds.VANISHED, kinds.OWN_POD) == ("rollout.longwatch/vanished", "rollout.longwatch/essential")
    assert (gates.AWAITING_APPROVAL, gates.OUTSIDE_WINDOW) == ("AwaitingApproval", "OutsideWindow")
    assert safe_name(63, "os", "kernel", "1.0.0") == "os-kernel-1-0-0-27127eb2"


def test_the_options_of_a_rollout_written_for_0_2_0_are_read_whole():
    annotations = {
        "rollout.longwatch/approval": "every-batch",
        "rollout.longwatch/approved": "0a1b2c3d/2/5",
        "rollout.longwatch/soak": "1h30m",
        "rollout.longwatch/soak-conditions": "GPUHealthy, KernelDeadlock=False",
        "rollout.longwatch/soak-daemonsets": "kube-system/cilium",
        "rollout.longwatch/window": "Sat,Sun 02:00-06:00 Europe/Berlin",
        "rollout.longwatch/uninstallable": "kernel|1.0.0",
    }
    read, mistakes = options.read_options({"metadata": {"annotations": annotations}})
    assert mistakes == []
    assert (read.approval, read.approved, read.soak) == ("every-batch", "0a1b2c3d/2/5", timedelta(minutes=90))
    assert read.soak_conditions == (("GPUHealthy", "True"), ("KernelDeadlock", "False"))
    assert read.soak_daemonsets == (("kube-system", "cilium"),)
    assert [read.window.is_open(datetime(2026, 1, day, 2, tzinfo=UTC)) for day in (2, 3)] == [False, True]


def test_a_soak_and_a_blocked_node_recorded_by_0_2_0_are_read_whole():
    annotations = {
        "rollout.longwatch/soak_os": '{"generation":2,"phase":"failed","since":"2026-01-03T02:00:00Z",'
        '"transitions":{"condition Ready":"2026-01-03T01:00:00Z"},"problem":"condition Ready is False"}',
        "rollout.longwatch/blocked_os": '{"PodDisruptionBudget":"pod shop/web is held"}',
    }
    keys = NodeKeys(NODEWRIGHT, "os")
    assert soak.read_record(annotations, keys, 2) == soak.SoakRecord(
        generation=2,
        phase="failed",
        since=datetime(2026, 1, 3, 2, tzinfo=UTC),
        transitions={"condition Ready": "2026-01-03T01:00:00Z"},
        problem="condition Ready is False",
    )
    assert holdups.read_holdups(annotations, keys) == {"PodDisruptionBudget": "pod shop/web is held"}
