{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "longwatch.fullname" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "longwatch.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "longwatch.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with no peers would let everyone in. */}}
  {{- if and .Values.metrics.enabled .Values.networkPolicy.metricsFrom }}
  ingress:
    - from: {{- toYaml .Values.networkPolicy.metricsFrom | nindent 8 }}
      ports: [{port: {{ .Values.metrics.port }}}]
  {{- end }}
{{- end }}
