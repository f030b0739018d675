{{- $metrics := .Values.metrics }}
{{- /* With --reuse-values, a release of an older chart has neither of these values. */}}
{{- $rule := $metrics.prometheusRule | default dict }}
{{- $dashboard := $metrics.dashboard | default dict }}
{{- if $rule.enabled }}
{{- if not (or $rule.selector $metrics.serviceMonitor.enabled) }}
{{- fail "metrics.prometheusRule needs metrics.serviceMonitor.enabled, or a selector for series that you scrape yourself" }}
{{- end }}
{{- /* The Prometheus Operator names a ServiceMonitor's job after the Service. */}}
{{- $selector := $rule.selector | default (printf "job=\"%s-metrics\", namespace=%q" (include "longwatch.fullname" .) .Release.Namespace) }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $disabled := $rule.disabled | default list }}
{{- $alerts := list }}
{{- range $group.rules }}
{{- if has .alert $disabled }}
{{- $disabled = without $disabled .alert }}
{{- else }}
{{- $alerts = append $alerts (set . "expr" (replace "job=\"longwatch-metrics\"" $selector .expr)) }}
{{- end }}
{{- end }}
{{- with $disabled }}{{ fail (printf "metrics.prometheusRule.disabled names %q, which is not an alert in files/alerts.yaml" (first .)) }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "longwatch.fullname" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "longwatch.labels" . | fromYaml) ($rule.labels | default dict) | toYaml | nindent 4 }}
spec:
  groups: {{- list (set $group "rules" $alerts) | toYaml | nindent 4 }}
{{- end }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-dashboard" (include "longwatch.fullname" .) | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- merge (include "longwatch.labels" . | fromYaml) ($dashboard.labels | default (dict "grafana_dashboard" "1")) | toYaml | nindent 4 }}
data:
  longwatch.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
