# One replica that its budget will not let go. With `longwatch dev` running:
#   kubectl apply -f examples/manifests/surge.yaml
#   kubectl -n surge-example rollout status deployment/web
#   kubectl drain $(kubectl -n surge-example get pods -o jsonpath='{.items[0].spec.nodeName}')
apiVersion: v1
kind: Namespace
metadata:
  name: surge-example
  annotations:
    eviction-autoscaler.azure.com/enable: "true"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: surge-example}
spec:
  replicas: 1
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - {name: web, image: nginx}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web, namespace: surge-example}
spec:
  minAvailable: 1
  selector:
    matchLabels: {app: web}
