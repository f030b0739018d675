"""Labels, annotations and finalizers that releases have left on users' objects must keep their meaning."""

from longwatch.kube import parse
from longwatch.rules import cloudmap, clusterprofile, skyhook, surge_marks, surge_objects


def test_the_finalizers_and_labels_keep_their_names():
    assert surge_objects.FINALIZER == "eviction-autoscaler.azure.com/surge-revert"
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
