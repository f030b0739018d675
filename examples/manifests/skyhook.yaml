# A Skyhook that selects two of the three nodes of `longwatch dev`. See the result with:
#
#   kubectl get nodes -L skyhook.longwatch/tuning
#
# Longwatch only matches nodes. It installs no packages, so this Skyhook names none.
apiVersion: skyhook.nvidia.com/v1alpha1
kind: Skyhook
metadata:
  name: tuning
spec:
  nodeSelectors:
    matchExpressions:
      - key: kubernetes.io/hostname
        operator: In
        values: [node-1, node-2]
