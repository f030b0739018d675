{{- if (.Values.replayBeforeUpgrade).enabled }}
{{- $labels := include "longwatch.halfLabels" (list . "replay") | fromYaml }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "longwatch.fullname" . }}-replay
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade
    # A failed Job stays, because its log names the workflows that would get stuck.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  template:
    metadata:
      {{- /* Without the name label, the metrics Service does not select this pod. */}}
      labels: {{- merge (omit $labels "app.kubernetes.io/name") .Values.worker.podLabels | toYaml | nindent 8 }}
      {{- with .Values.worker.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      restartPolicy: Never
      # A codec may need the worker's cloud identity. The command never talks to the cluster.
      serviceAccountName: {{ include "longwatch.serviceAccount" (list . "worker") | quote }}
      automountServiceAccountToken: false
      {{- include "longwatch.podFields" (list . .Values.worker) | nindent 6 }}
      containers:
        - name: replay
          {{- include "longwatch.containerFields" (list . .Values.worker) | nindent 10 }}
          command: [longwatch, replay]
          args:
            - {{ print "--controllers=" (join "," .Values.controllers) | quote }}
            - {{ print "--instance=" .Values.instance | quote }}
            - {{ print "--timeout=" (.Values.replayBeforeUpgrade.timeout | default "5m") | quote }}
{{- end }}
