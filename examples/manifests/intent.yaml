# An Intent for the intent controller. `longwatch describe intent default/checkout` shows its record.
# The target and the KPIProfiles need not exist, since Longwatch reads them only with --intent-observe.
apiVersion: ido.intel.com/v1alpha1
kind: Intent
metadata:
  name: checkout
  namespace: default
spec:
  targetRef:
    kind: Deployment
    name: checkout
  priority: 0.5
  objectives:
    - name: fast
      measuredBy: default/p95latency
      value: 40
      tolerance: 0.1
    - name: available
      measuredBy: default/availability
      value: 0.999
