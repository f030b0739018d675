apiVersion: ido.intel.com/v1alpha1
kind: Intent
metadata: {name: checkout, namespace: default}
spec:
  targetRef: {kind: Deployment, name: checkout}
  objectives: [{name: fast, measuredBy: default/p95latency, value: 40}]
