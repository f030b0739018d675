apiVersion: v1
kind: Namespace
metadata: {name: nodewright}
---
apiVersion: nodewright.nvidia.com/v1alpha1
kind: NodeWright
metadata:
  name: kernel-update
  annotations:
    rollout.longwatch/approval: first-batch
    rollout.longwatch/soak: 3s
spec:
  interruptionBudget: {count: 1}
  packages:
    kernel:
      image: registry.example.com/packages/kernel
      version: 6.8.1
      interrupt: {type: reboot}
