# A pod on node-1 under a budget and an EvictionAutoScaler. After `kubectl cordon node-1`:
#   kubectl -n cordon-sample get pods -o jsonpath='{.items[*].status.conditions[?(@.type=="DisruptionTarget")]}'
#   kubectl -n cordon-sample get evictionautoscaler web -o jsonpath='{.spec.lastEviction}'
apiVersion: v1
kind: Namespace
metadata:
  name: cordon-sample
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
  namespace: cordon-sample
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      nodeName: node-1
      containers:
        - {name: web, image: nginx}
---
# It blocks no eviction, so nothing is surged. surge.yaml shows the two controllers together.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: web
  namespace: cordon-sample
spec:
  minAvailable: 0
  selector:
    matchLabels: {app: web}
---
apiVersion: eviction-autoscaler.azure.com/v1
kind: EvictionAutoScaler
metadata:
  name: web
  namespace: cordon-sample
spec:
  targetKind: deployment
  targetName: web
