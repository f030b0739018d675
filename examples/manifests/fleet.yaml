# Updates the kernel in staging, and after an approval in production. Try it under
# `longwatch dev --controllers fleet --clusters 3`, which makes the namespace and the profiles:
#
#   longwatch fleet status kernel -n fleet --watch
#   longwatch fleet approve kernel -n fleet
apiVersion: fleet.longwatch/v1alpha1
kind: FleetRollout
metadata:
  name: kernel
  namespace: fleet
spec:
  template:
    apiVersion: nodewright.nvidia.com/v1alpha1
    kind: NodeWright
    metadata:
      name: kernel
    spec:
      packages:
        kernel:
          image: registry.example.com/packages/kernel
          version: 6.8.1
          interrupt:
            type: reboot
  waves:
    - name: staging
      selector: {matchLabels: {env: staging}}
      soak: 5s
    - name: production
      selector: {matchLabels: {env: prod}}
      maxConcurrent: 2
      approval: true
