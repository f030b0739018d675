# Updates the kernel of every node, one node at a time, and then tunes it. Watch it with:
#
#   kubectl get nodewright kernel-update --watch
#   longwatch operations
#
# The images are made up. The local stack runs no containers, so there every stage succeeds.
apiVersion: v1
kind: Namespace
metadata:
  # The default of --rollout-namespace. The stages run here as privileged pods.
  name: nodewright
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: nodewright.nvidia.com/v1alpha1
kind: NodeWright
metadata:
  name: kernel-update
spec:
  interruptionBudget:
    count: 1
  # A node is not drained until its pods with this label have ended by themselves.
  podNonInterruptLabels:
    matchLabels:
      workload: training
  packages:
    kernel:
      image: registry.example.com/packages/kernel
      version: 6.8.1
      interrupt:
        type: reboot
    tuning:
      image: registry.example.com/packages/tuning
      version: 1.2.0
      dependsOn:
        kernel: 6.8.1
      configMap:
        sysctl.conf: |
          vm.swappiness = 1
      configInterrupts:
        sysctl.conf:
          type: service
          services: [systemd-sysctl]
