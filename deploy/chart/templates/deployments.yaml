{{- $tls := .Values.temporal.tls }}
{{- range $half := list "watcher" "worker" }}
{{- $values := get $.Values $half }}
{{- $this := list $ $half }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "longwatch.fullname" $ }}-{{ $half }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "longwatch.halfLabels" $this | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels: {{- include "longwatch.halfSelector" $this | nindent 6 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {{- merge (include "longwatch.halfLabels" $this | fromYaml) $values.podLabels | toYaml | nindent 8 }}
      {{- with $values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "longwatch.serviceAccount" $this | quote }}
      # A Service named temporal or longwatch would otherwise set TEMPORAL_* or LONGWATCH_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ $values.terminationGracePeriodSeconds }}
      securityContext: {{- toYaml $values.podSecurityContext | nindent 8 }}
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $values $field }}
      {{ $field }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if not $values.topologySpreadConstraints }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "longwatch.halfSelector" $this | nindent 14 }}
      {{- end }}
      containers:
        - name: {{ $half }}
          image: {{ include "longwatch.image" $ | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [longwatch, {{ $half }}]
          args:
            {{- include "longwatch.flags" $ | nindent 12 }}
            {{- with $values.args }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            {{- include "longwatch.temporalEnv" $.Values.temporal | nindent 12 }}
            {{- with $values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- with $values.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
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
          resources: {{- toYaml $values.resources | nindent 12 }}
          securityContext: {{- toYaml $values.securityContext | nindent 12 }}
          # A mistake in the settings ends in one line, which `kubectl describe pod` then shows.
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $tls.caSecret.name }}
            - {name: temporal-ca, mountPath: /etc/longwatch/temporal-ca, readOnly: true}
            {{- end }}
            {{- if $tls.clientSecret.name }}
            - {name: temporal-client, mountPath: /etc/longwatch/temporal-client, readOnly: true}
            {{- end }}
            {{- with $values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if $tls.caSecret.name }}
        - name: temporal-ca
          secret:
            secretName: {{ quote $tls.caSecret.name }}
            # Only this key: an authority's Secret may hold its private key too.
            items: [{key: {{ quote $tls.caSecret.key }}, path: {{ quote $tls.caSecret.key }}}]
        {{- end }}
        {{- if $tls.clientSecret.name }}
        - name: temporal-client
          secret: {secretName: {{ quote $tls.clientSecret.name }}}
        {{- end }}
        {{- with $values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
{{- if $.Values.podDisruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "longwatch.fullname" $ }}-{{ $half }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "longwatch.halfLabels" $this | nindent 4 }}
spec:
  maxUnavailable: 1
  # While Temporal is down no replica is ready, and that must not block drains.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "longwatch.halfSelector" $this | nindent 6 }}
{{- end }}
{{- end }}
