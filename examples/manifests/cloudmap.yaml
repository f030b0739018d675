# Two pods that the cloudmap controller registers as the service `catalog`.
# `longwatch dev` provides the Cloud Map namespace longwatch.local. On AWS, name one of your own.
apiVersion: v1
kind: Namespace
metadata:
  name: cloudmap-sample
---
apiVersion: appmesh.k8s.aws/v1beta2
kind: VirtualNode
metadata:
  name: catalog
  namespace: cloudmap-sample
spec:
  podSelector:
    matchLabels: {app: catalog}
  listeners:
    - portMapping: {port: 8080, protocol: http}
  serviceDiscovery:
    awsCloudMap:
      namespaceName: longwatch.local
      serviceName: catalog
      attributes:
        - {key: stage, value: sample}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: catalog
  namespace: cloudmap-sample
spec:
  replicas: 2
  selector:
    matchLabels: {app: catalog}
  template:
    metadata:
      labels: {app: catalog}
    spec:
      # Optional: a pod is not Ready until Cloud Map has listed it for 20 s.
      readinessGates:
        - conditionType: conditions.appmesh.k8s.aws/aws-cloudmap-healthy
      containers:
        - name: app
          image: nginx
