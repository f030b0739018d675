"""The kinds that the soak edits and reads, defined here to be independent of the product's rules."""

from longwatch.kube import (
    DEPLOYMENT,
    HORIZONTAL_POD_AUTOSCALER,
    NAMESPACE,
    NODE,
    POD,
    POD_DISRUPTION_BUDGET,
    Kind,
)

_HUB = "cluster.open-cluster-management.io"
AUTOSCALER = Kind("eviction-autoscaler.azure.com/v1", "EvictionAutoScaler", "evictionautoscalers")
BINDING = Kind(f"{_HUB}/v1beta2", "ManagedClusterSetBinding", "managedclustersetbindings")
CLUSTER = Kind(f"{_HUB}/v1", "ManagedCluster", "managedclusters", namespaced=False)
CLUSTER_SET = Kind(f"{_HUB}/v1beta2", "ManagedClusterSet", "managedclustersets", namespaced=False)
INTENT = Kind("ido.intel.com/v1alpha1", "Intent", "intents")
PROFILE = Kind("multicluster.x-k8s.io/v1alpha1", "ClusterProfile", "clusterprofiles")
SKYHOOK = Kind("skyhook.nvidia.com/v1alpha1", "Skyhook", "skyhooks", namespaced=False)
VIRTUAL_NODE = Kind("appmesh.k8s.aws/v1beta2", "VirtualNode", "virtualnodes")

ALL = (
    *(AUTOSCALER, BINDING, CLUSTER, CLUSTER_SET, INTENT, PROFILE, SKYHOOK, VIRTUAL_NODE),
    *(POD_DISRUPTION_BUDGET, HORIZONTAL_POD_AUTOSCALER, DEPLOYMENT, POD, NODE, NAMESPACE),
)
