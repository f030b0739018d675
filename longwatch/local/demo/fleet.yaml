apiVersion: v1
kind: Namespace
metadata: {name: fleet}
---
apiVersion: cluster.open-cluster-management.io/v1
kind: ManagedCluster
metadata: {name: east, labels: {accelerator: gpu}}
spec: {hubAcceptsClient: true}
---
apiVersion: cluster.open-cluster-management.io/v1
kind: ManagedCluster
metadata: {name: west}
spec: {hubAcceptsClient: true}
---
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSet
metadata: {name: gpu}
spec:
  clusterSelector: {selectorType: LabelSelector, labelSelector: {matchLabels: {accelerator: gpu}}}
---
apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSetBinding
metadata: {name: gpu, namespace: fleet}
spec: {clusterSet: gpu}
