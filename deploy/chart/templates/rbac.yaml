{{- $builtIn := (.Files.Get "files/rights.yaml" | fromYaml).rbac.declared }}
{{- $chosen := list }}
{{- range .Values.controllers }}
{{- if eq . "all" }}
{{- range $builtIn }}{{ $chosen = append $chosen . }}{{ end }}
{{- else if hasKey $.Values.rbac.declared . }}
{{- $chosen = append $chosen (get $.Values.rbac.declared .) }}
{{- else if hasKey $builtIn . }}
{{- $chosen = append $chosen (get $builtIn .) }}
{{- else if not (contains ":" .) }}
{{- fail (printf "unknown controller %q; choose %s, all or your own module:name" . (keys $builtIn | sortAlpha | join ", ")) }}
{{- else if $.Values.rbac.create }}
{{- fail (printf "the rights of %s are not known; pass the output of `longwatch rbac --controllers %s --helm-values` with -f" . .) }}
{{- end }}
{{- end }}

{{- range $half := list "watcher" "worker" }}
{{- $this := list $ $half }}
{{- $account := (get $.Values $half).serviceAccount }}
{{- if $account.create }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "longwatch.serviceAccount" $this | quote }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- include "longwatch.halfLabels" $this | nindent 4 }}
  {{- with $account.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if $.Values.rbac.create }}
{{- /* Work carries the uid of kube-system as the identity of its cluster. */}}
{{- $wide := list (dict "apiGroups" (list "") "resources" (list "namespaces") "verbs" (list "get") "resourceNames" (list "kube-system")) }}
{{- $within := list }}
{{- range $chosen }}
{{- $rights := get . $half | default dict }}
{{- if $.Values.namespaces }}
{{- $wide = concat $wide ($rights.cluster | default list) }}
{{- range $rights.ownNamespaces }}
{{- $wide = append $wide (merge (dict "resourceNames" $.Values.namespaces) .) }}
{{- end }}
{{- $within = concat $within ($rights.namespaced | default list) }}
{{- else }}
{{- $wide = concat $wide ($rights.cluster | default list) ($rights.allNamespaces | default list) ($rights.namespaced | default list) }}
{{- end }}
{{- end }}

{{- /* With the namespace, since releases of one name may live in several. */}}
{{- $name := printf "%s-%s-%s" (include "longwatch.fullname" $) $half $.Release.Namespace }}
{{- /* The ClusterRole, as the namespace "", and then the Roles. */}}
{{- range $namespace := concat (list "") (empty $within | ternary list $.Values.namespaces) }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include "longwatch.halfLabels" $this | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- empty $namespace | ternary $wide $within | uniq | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "longwatch.serviceAccount" $this | quote }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- end }}
{{- end }}
