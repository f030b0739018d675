{{/* What the Deployments and the replay Job share. Both take (list $ values), with the watcher's or the worker's values. */}}
{{- define "longwatch.podFields" -}}
{{- $root := first . }}
{{- $values := last . }}
{{- $tls := $root.Values.temporal.tls -}}
# A Service named temporal or longwatch would otherwise set TEMPORAL_* or LONGWATCH_* variables.
enableServiceLinks: false
terminationGracePeriodSeconds: {{ $values.terminationGracePeriodSeconds }}
securityContext: {{- toYaml $values.podSecurityContext | nindent 2 }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
{{- with get $values $field }}
{{ $field }}: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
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
  {{- with $values.volumes }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "longwatch.containerFields" -}}
{{- $root := first . }}
{{- $values := last . }}
{{- $tls := $root.Values.temporal.tls -}}
image: {{ include "longwatch.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
env:
  {{- include "longwatch.temporalEnv" $root | nindent 2 }}
  {{- if include "longwatch.embedded" $root }}
  # So that commands which are run with `kubectl exec` find the instance.
  - {name: LONGWATCH_INSTANCE, value: {{ quote $root.Values.instance }}}
  {{- end }}
  {{- with $values.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- with $values.envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
resources: {{- toYaml $values.resources | nindent 2 }}
securityContext: {{- toYaml $values.securityContext | nindent 2 }}
# A wrong setting ends the process with one line of output, which `kubectl describe pod` then shows.
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: tmp, mountPath: /tmp}
  {{- if $tls.caSecret.name }}
  - {name: temporal-ca, mountPath: /etc/longwatch/temporal-ca, readOnly: true}
  {{- end }}
  {{- if $tls.clientSecret.name }}
  - {name: temporal-client, mountPath: /etc/longwatch/temporal-client, readOnly: true}
  {{- end }}
  {{- with $values.volumeMounts }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{/* Takes the watcher's or the worker's values. The cluster autoscaler would keep a node for the sake of /tmp. */}}
{{- define "longwatch.podAnnotations" -}}
{{- $own := dict "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes" "tmp" -}}
{{ mergeOverwrite $own (.podAnnotations | default dict) | toYaml }}
{{- end }}
