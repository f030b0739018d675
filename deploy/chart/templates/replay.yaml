{{- if (.Values.replayBeforeUpgrade).enabled }}
{{- $labels := include "longwatch.halfLabels" (list . "replay") | fromYaml }}
{{- $name := printf "%s-replay" (include "longwatch.fullname" .) }}
{{- $timeout := .Values.replayBeforeUpgrade.timeout | default "5m" }}
{{- $account := include "longwatch.serviceAccount" (list . "worker") }}
{{- /* A codec or a volume may need the worker's cloud identity, which is bound to the name of its account. */}}
{{- if and .Values.worker.serviceAccount.create (not .Values.temporal.plugins) (not .Values.worker.volumes) }}
{{- $account = $name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations:
    # Argo CD runs the hook before the first sync too, when the worker's account does not exist yet.
    helm.sh/hook: pre-upgrade
    helm.sh/hook-weight: "-1"
    # Not on success, since Argo CD does not promise to keep an account until the Job has ended.
    helm.sh/hook-delete-policy: before-hook-creation
---
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ quote $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations:
    helm.sh/hook: pre-upgrade
    # A failed Job stays, because its log names the workflows that would get stuck.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 0
  # The command's own timeout cannot end a pod that never starts. It gets five minutes to start.
  activeDeadlineSeconds: {{ include "longwatch.seconds" $timeout | add 300 }}
  template:
    metadata:
      {{- /* Without the name label, the metrics Service does not select this pod. */}}
      labels: {{- merge (omit $labels "app.kubernetes.io/name") .Values.worker.podLabels | toYaml | nindent 8 }}
      annotations: {{- include "longwatch.podAnnotations" .Values.worker | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ quote $account }}
      # The command never talks to the cluster.
      automountServiceAccountToken: false
      {{- include "longwatch.podFields" (list . .Values.worker) | nindent 6 }}
      containers:
        - name: replay
          {{- include "longwatch.containerFields" (list . .Values.worker) | nindent 10 }}
          command: [longwatch, replay]
          args:
            - {{ print "--controllers=" (join "," .Values.controllers) | quote }}
            - {{ print "--instance=" .Values.instance | quote }}
            - {{ print "--timeout=" $timeout | quote }}
{{- end }}
