{{- $embedded := .Values.temporal.embedded | default dict }}
{{- if and (include "longwatch.embedded" .) (not $embedded.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "longwatch.claim" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "longwatch.labels" . | nindent 4 }}
  annotations:
    # It holds the progress of every operation, so only a person deletes it.
    helm.sh/resource-policy: keep
    # Argo CD would otherwise prune it once the release has a Temporal address.
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [ReadWriteOnce]
  {{- with $embedded.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ required "set temporal.embedded.size" $embedded.size | quote }}}
{{- end }}
