# Three clusters, two sets, and a namespace that is bound to both.
#
# On a real hub, Open Cluster Management marks a binding as Bound. The local stack has no hub, so after
# applying this file, do it yourself:
#
#   kubectl -n fleet patch managedclustersetbinding prod gpu --subresource=status --type=merge -p '{"status":{"conditions":[{"type":"Bound","status":"True","reason":"ClusterSetBound","message":"","lastTransitionTime":"2026-01-01T00:00:00Z"}]}}'
#
# `kubectl -n fleet get clusterprofiles` then lists east and west, and not lab.
apiVersion: v1
kind: Namespace
metadata:
  name: fleet
---
apiVersion: cluster.open-cluster-management.io/v1
kind: ManagedCluster
metadata:
  name: east
  labels:
    cluster.open-cluster-management.io/clusterset: prod
spec:
  hubAcceptsClient: true
---
apiVersion: cluster.open-cluster-management.io/v1
kind: ManagedCluster
metadata:
  name: west
  labels:
    accelerator: gpu
spec:
  hubAcceptsClient: true
---
apiVersion: cluster.open-cluster-management.io/v1
kind: ManagedCluster
metadata:
  name: lab
spec:
  hubAcceptsClient: true
---
# Selects the clusters whose clusterset label is this set's name.
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSet
metadata:
  name: prod
spec:
  clusterSelector:
    selectorType: ExclusiveClusterSetLabel
---
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSet
metadata:
  name: gpu
spec:
  clusterSelector:
    selectorType: LabelSelector
    labelSelector:
      matchLabels:
        accelerator: gpu
---
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSetBinding
metadata:
  name: prod
  namespace: fleet
spec:
  clusterSet: prod
---
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSetBinding
metadata:
  name: gpu
  namespace: fleet
spec:
  clusterSet: gpu
