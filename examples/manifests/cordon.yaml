# A pod on node-1 under a budget and an EvictionAutoScaler. After `kubectl cordon node-1`:
#   kubectl -n cordon-sample get pod web -o jsonpath='{.status.conditions[?(@.type=="DisruptionTarget")]}'
#   kubectl -n cordon-sample get evictionautoscaler web -o jsonpath='{.spec.lastEviction}'
apiVersion: v1
kind: Namespace
metadata:
  name: cordon-sample
---
apiVersion: v1
kind: Pod
metadata:
  name: web
  namespace: cordon-sample
  labels: {app: web}
spec:
  nodeName: node-1
  containers:
    - {name: web, image: nginx}
---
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
# A bare pod has no Deployment to surge. surge.yaml shows the two controllers together.
apiVersion: eviction-autoscaler.azure.com/v1
kind: EvictionAutoScaler
metadata:
  name: web
  namespace: cordon-sample
spec:
  targetKind: deployment
  targetName: web
