{{- if .Values.metrics.enabled }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "longwatch.fullname" . }}-metrics
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "longwatch.labels" . | nindent 4 }}
spec:
  # Each replica has its own metrics, and those of one that is not ready matter most.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "longwatch.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ .Values.metrics.port }}, targetPort: metrics}
{{- end }}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
{{- if not $.Values.metrics.enabled }}{{ fail "metrics.serviceMonitor needs metrics.enabled" }}{{ end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "longwatch.fullname" $ | quote }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- merge (include "longwatch.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "longwatch.selector" $ | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ .interval }}}
{{- end }}
{{- end }}
