# Required: built-in names, `all`, or module:name for your own. They write to the cluster, so there is no default.
controllers: []
# The task queue, and the prefix of workflow ids. Installations that share a Temporal namespace each need their own.
instance: longwatch
# Limit the instance, and its rights, to these existing namespaces. Empty means the whole cluster.
namespaces: []
# Any other flag of the watcher and the worker, the controllers' own included, such as {cooldown: 30s, log-level: debug}.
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
  # Required, as host:port, unless addressSecret holds it.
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
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  volumes: []
  volumeMounts: []
  # A worker gives the steps under way 20 s to finish, and then has to report on them.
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

# A drain then takes one replica of each half at a time.
podDisruptionBudget:
  enabled: true

# Lets nothing in but scrapes from these peers. Outgoing traffic stays open.
networkPolicy:
  enabled: false
  metricsFrom: []

nameOverride: ""
fullnameOverride: ""
