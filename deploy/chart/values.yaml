# Required: built-in names, or module:name for your own. `all` means every built-in except rollout and fleet.
# Controllers write to the cluster, so there is no default.
controllers: []
# The task queue, and the prefix of workflow ids. Installations that share a Temporal namespace each need their own.
instance: longwatch
# Limit the instance, and its rights, to these existing namespaces. Empty means the whole cluster.
namespaces: []
# Other flags for the watcher and the worker, including controllers' settings, such as {cooldown: 30s, log-level: debug}.
# The two bind addresses come from probes.port and metrics.port instead.
flags: {}

image:
  # Required: no image is published, so build deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

temporal:
  # Your Temporal service, as host:port, unless addressSecret holds it. With neither, see `embedded`.
  address: ""
  addressSecret: {name: "", key: address}
  namespace: default
  apiKeySecret: {name: "", key: api-key}
  tls:
    # auto is on with an API key or any setting below. Otherwise true or false.
    enabled: auto
    # The name in the server's certificate, if it is not the host of the address.
    serverName: ""
    # For a private certificate authority.
    caSecret: {name: "", key: ca.crt}
    # For mTLS: a Secret with tls.crt and tls.key, as `kubectl create secret tls` and cert-manager make.
    clientSecret: {name: ""}
  # The module:name of your own codec, interceptors or tracing, which must be in the image.
  plugins: []
  # One pod that runs the watcher, the worker and a Temporal server on SQLite. Read docs/run/embedded-temporal.md.
  # The pod takes the values under `worker`, with at most one replica, and none of those under `watcher`.
  embedded:
    # auto is on when no address is set. With false, a missing address is an error.
    enabled: auto
    size: 10Gi
    # By default the cluster's default class. It must be block storage, not NFS.
    storageClass: ""
    # Use this PersistentVolumeClaim instead of creating one.
    existingClaim: ""
    # For all three, in place of worker.resources.
    resources:
      requests: {cpu: 250m, memory: 768Mi}
      limits: {memory: 3Gi}

# Before an upgrade, replay the open workflows against the new image, and stop if any would get stuck.
replayBeforeUpgrade:
  enabled: false
  timeout: 5m

watcher:
  replicas: 2
  # More arguments, after those of `flags`.
  args: []
  env: []
  envFrom: []
  serviceAccount:
    create: true
    # By default <release>-longwatch-watcher, or <release>-watcher if the release's name contains "longwatch".
    # Required if `create` is false.
    name: ""
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default the replicas prefer different nodes.
  topologySpreadConstraints: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    # Not in podSecurityContext, where containerd refuses a group with no user. The user is the image's.
    runAsGroup: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  volumes: []
  volumeMounts: []
  terminationGracePeriodSeconds: 30

worker:
  replicas: 2
  # More arguments, after those of `flags`.
  args: []
  env: []
  envFrom: []
  serviceAccount:
    create: true
    # By default <release>-longwatch-worker, or <release>-worker if the release's name contains "longwatch".
    # Required if `create` is false.
    name: ""
    annotations: {}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # By default the replicas prefer different nodes.
  topologySpreadConstraints: []
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    # Not in podSecurityContext, where containerd refuses a group with no user. The user is the image's.
    runAsGroup: 65532
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  volumes: []
  volumeMounts: []
  # A worker gives the steps under way 20 s to finish, and then needs time to report their results.
  terminationGracePeriodSeconds: 40

rbac:
  # Set to false to grant the rights yourself; `longwatch rbac` prints them.
  create: true
  # The rights of your own controllers. `longwatch rbac --controllers module:name --helm-values` writes this.
  declared: {}

probes:
  port: 8081

metrics:
  enabled: true
  port: 8080
  # Needs the Prometheus Operator.
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}
  # The alerts of files/alerts.yaml. Needs the Prometheus Operator.
  prometheusRule:
    enabled: false
    labels: {}
    # The names of alerts to leave out.
    disabled: []
    # Label matchers for this release's series, such as job="pods", app="longwatch". By default the ServiceMonitor's.
    selector: ""
  # files/dashboard.json in a ConfigMap, for Grafana's sidecar to load.
  dashboard:
    enabled: false
    # By default {grafana_dashboard: "1"}.
    labels: {}

# With this, a drain evicts one watcher and one worker at a time.
podDisruptionBudget:
  enabled: true

# Blocks all incoming traffic except scrapes from these peers. Outgoing traffic stays open.
networkPolicy:
  enabled: false
  metricsFrom: []

nameOverride: ""
fullnameOverride: ""
