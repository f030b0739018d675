apiVersion: v1
kind: Namespace
metadata: {name: mesh}
---
apiVersion: appmesh.k8s.aws/v1beta2
kind: VirtualNode
metadata: {name: catalog, namespace: mesh}
spec:
  podSelector: {matchLabels: {app: catalog}}
  listeners: [{portMapping: {port: 8080, protocol: http}}]
  serviceDiscovery: {awsCloudMap: {namespaceName: longwatch.local, serviceName: catalog}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: catalog, namespace: mesh}
spec:
  selector: {matchLabels: {app: catalog}}
  template:
    metadata: {labels: {app: catalog}}
    spec: {containers: [{name: catalog, image: nginx}]}
