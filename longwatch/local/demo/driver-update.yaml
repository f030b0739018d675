# It has no budget and no option.
apiVersion: nodewright.nvidia.com/v1alpha1
kind: NodeWright
metadata: {name: driver-update}
spec:
  packages:
    driver:
      image: registry.example.com/packages/driver
      version: 2.0.0
      interrupt: {type: reboot}
