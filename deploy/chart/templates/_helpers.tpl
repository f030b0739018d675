{{- define "longwatch.name" -}}
{{ .Values.nameOverride | default .Chart.Name }}
{{- end }}

{{/* Short enough to leave room for a suffix such as -watcher in 63 characters. */}}
{{- define "longwatch.fullname" -}}
{{- $name := include "longwatch.name" . -}}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) -}}
{{ .Values.fullnameOverride | default $full | trunc 55 | trimSuffix "-" }}
{{- end }}

{{- define "longwatch.selector" -}}
app.kubernetes.io/name: {{ include "longwatch.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "longwatch.labels" -}}
{{ include "longwatch.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/* The next three take (list $ component), where the component is "watcher", "worker", "run" or "replay". */}}
{{- define "longwatch.halfSelector" -}}
{{ include "longwatch.selector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "longwatch.halfLabels" -}}
{{ include "longwatch.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "longwatch.serviceAccount" -}}
{{- $account := (get (first .).Values (last .)).serviceAccount -}}
{{- if $account.create -}}
{{ $account.name | default (printf "%s-%s" (include "longwatch.fullname" (first .)) (last .)) }}
{{- else -}}
{{ required (printf "set %s.serviceAccount.name, since the chart is not to create one" (last .)) $account.name }}
{{- end -}}
{{- end }}

{{- define "longwatch.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository -}}
{{- if .Values.image.digest -}}
{{ $repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}

{{/* A flag's value as text. Helm would print the number 1000000 as 1e+06. */}}
{{- define "longwatch.text" -}}
{{- if kindIs "slice" . -}}
{{- range $index, $item := . }}{{ if $index }},{{ end }}{{ include "longwatch.text" $item }}{{ end -}}
{{- else -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end -}}
{{- end }}

{{/* A duration such as 1h30m in seconds, rounded up. */}}
{{- define "longwatch.seconds" -}}
{{- $units := dict "ms" 1 "s" 1000 "m" 60000 "h" 3600000 -}}
{{- $milliseconds := 999 -}}
{{- range regexFindAll "[0-9]+[a-z]+" . -1 -}}
{{- $milliseconds = mul (regexFind "[0-9]+" . | atoi) (regexFind "[a-z]+" . | get $units) | add $milliseconds -}}
{{- end -}}
{{ div $milliseconds 1000 }}
{{- end }}

{{- define "longwatch.flags" -}}
{{- $controllers := required "set controllers, as in --set 'controllers={cordon,surge}'" (join "," .Values.controllers) -}}
{{- if has "rollout" .Values.controllers -}}
{{- $_ := required "rollout needs flags.rollout-agent-image" (get .Values.flags "rollout-agent-image") -}}
{{- if .Values.namespaces }}{{ fail "rollout cannot run with namespaces, because a drain must see every pod" }}{{ end -}}
{{- end -}}
{{- if has "fleet" .Values.controllers -}}
{{- $_ := required "fleet needs flags.cluster-namespaces" (get .Values.flags "cluster-namespaces") -}}
{{- end -}}
- {{ print "--controllers=" $controllers | quote }}
- {{ print "--instance=" .Values.instance | quote }}
{{- with .Values.namespaces }}
- {{ print "--namespaces=" (join "," .) | quote }}
{{- end }}
- --health-probe-bind-address=:{{ .Values.probes.port }}
{{- if .Values.metrics.enabled }}
- --metrics-bind-address=:{{ .Values.metrics.port }}
{{- end }}
{{- range $name, $value := .Values.flags }}
{{- /* The kubelet would expand $(NAME), and reads $$ as $. */}}
- {{ printf "--%s=%s" $name (include "longwatch.text" $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}

{{- define "longwatch.temporalEnv" -}}
{{- $embedded := include "longwatch.embedded" . -}}
{{- with .Values.temporal -}}
{{- $tls := .tls -}}
- name: TEMPORAL_ADDRESS
{{- if $embedded }}
  value: 127.0.0.1:7233
{{- else if and .address .addressSecret.name }}
{{- fail "set temporal.address or temporal.addressSecret.name, not both" }}
{{- else if .addressSecret.name }}
  valueFrom:
    secretKeyRef: {{ toJson .addressSecret }}
{{- else }}
  value: {{ required "set temporal.address to host:port, or temporal.addressSecret.name" .address | quote }}
{{- end }}
- name: TEMPORAL_NAMESPACE
  value: {{ quote .namespace }}
{{- if .apiKeySecret.name }}
- name: TEMPORAL_API_KEY
  valueFrom:
    secretKeyRef: {{ toJson .apiKeySecret }}
{{- end }}
{{- if kindIs "bool" $tls.enabled }}
- name: TEMPORAL_TLS
  value: {{ quote $tls.enabled }}
{{- end }}
{{- with $tls.serverName }}
- name: TEMPORAL_TLS_SERVER_NAME
  value: {{ quote . }}
{{- end }}
{{- if $tls.caSecret.name }}
- name: TEMPORAL_TLS_SERVER_CA_CERT_PATH
  value: /etc/longwatch/temporal-ca/{{ $tls.caSecret.key }}
{{- end }}
{{- if $tls.clientSecret.name }}
- name: TEMPORAL_TLS_CLIENT_CERT_PATH
  value: /etc/longwatch/temporal-client/tls.crt
- name: TEMPORAL_TLS_CLIENT_KEY_PATH
  value: /etc/longwatch/temporal-client/tls.key
{{- end }}
{{- with .plugins }}
- name: LONGWATCH_TEMPORAL_PLUGIN
  value: {{ join "," . | quote }}
{{- end }}
{{- end }}
{{- end }}
