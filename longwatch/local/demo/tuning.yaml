apiVersion: skyhook.nvidia.com/v1alpha1
kind: Skyhook
metadata: {name: tuning}
spec:
  nodeSelectors: {matchLabels: {accelerator: gpu}}
