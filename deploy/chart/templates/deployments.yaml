{{- include "longwatch.checkTemporal" . }}
{{- $embedded := include "longwatch.embedded" . | empty | not }}
{{- range $half := $embedded | ternary (list "run") (list "watcher" "worker") }}
{{- $values := get $.Values $half }}
{{- $name := printf "%s-%s" (include "longwatch.fullname" $) $half }}
{{- if $embedded }}
{{- $values = include "longwatch.embeddedValues" $ | fromYaml }}
{{- $name = include "longwatch.fullname" $ }}
{{- end }}
{{- $this := list $ $half }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "longwatch.halfLabels" $this | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{- include "longwatch.halfSelector" $this | nindent 6 }}
  strategy:
    {{- if $embedded }}
    # Only one pod at a time can have the database.
    type: Recreate
    {{- else }}
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  template:
    metadata:
      {{- /* A rollout keeps a place for the pods that have this label. */}}
      {{- $essential := has "rollout" $.Values.controllers | ternary (dict "rollout.longwatch/essential" "true") dict }}
      labels: {{- merge (include "longwatch.halfLabels" $this | fromYaml) $values.podLabels $essential | toYaml | nindent 8 }}
      annotations: {{- include "longwatch.podAnnotations" $values | nindent 8 }}
    spec:
      serviceAccountName: {{ include "longwatch.serviceAccount" (list $ ($embedded | ternary "worker" $half)) | quote }}
      {{- include "longwatch.podFields" (list $ $values) | nindent 6 }}
      {{- if not (or $embedded $values.topologySpreadConstraints) }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "longwatch.halfSelector" $this | nindent 14 }}
      {{- end }}
      containers:
        - name: {{ $half }}
          {{- include "longwatch.containerFields" (list $ $values) | nindent 10 }}
          command: [longwatch, {{ $half }}]
          args:
            {{- include "longwatch.flags" $ | nindent 12 }}
            {{- with $values.args }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- $shared := and $.Values.metrics.enabled (eq (int $.Values.metrics.port) (int $.Values.probes.port)) }}
          ports:
            {{- if not $shared }}
            - {name: probes, containerPort: {{ $.Values.probes.port }}}
            {{- end }}
            {{- if $.Values.metrics.enabled }}
            - {name: metrics, containerPort: {{ $.Values.metrics.port }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: {{ $.Values.probes.port }}}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $.Values.probes.port }}}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $.Values.probes.port }}}
            periodSeconds: 10
            timeoutSeconds: 5
{{- if $.Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ quote $name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "longwatch.halfLabels" $this | nindent 4 }}
spec:
  maxUnavailable: 1
  {{- if semverCompare ">=1.26-0" $.Capabilities.KubeVersion.Version }}
  # No replica is ready while Temporal is down, and that must not block drains.
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels: {{- include "longwatch.halfSelector" $this | nindent 6 }}
{{- end }}
{{- end }}
