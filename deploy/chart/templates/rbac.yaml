{{- $builtIn := (.Files.Get "files/rights.yaml" | fromYaml).rbac.declared }}
{{- $chosen := list }}
{{- range .Values.controllers }}
{{- if eq . "all" }}
{{- /* `all` never grows, so that an upgrade starts nothing new. */}}
{{- range list "cloudmap" "clusterprofile" "cordon" "intent" "skyhook" "surge" }}
{{- $chosen = append $chosen (get $builtIn .) }}
{{- end }}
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
{{- /* The embedded mode has one pod, whose account is the worker's and gets the roles of both. */}}
{{- $holder := include "longwatch.embedded" $ | empty | ternary $half "worker" }}
{{- $account := (get $.Values $half).serviceAccount }}
{{- if and $account.create (eq $holder $half) }}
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
{{- /* Every process reads the uid of kube-system, which identifies its cluster. */}}
{{- $wide := list (dict "apiGroups" (list "") "resources" (list "namespaces") "verbs" (list "get") "resourceNames" (list "kube-system")) }}
{{- $roles := dict }}
{{- if eq $half "worker" }}
{{- /* Leases record suspensions and operations. */}}
{{- $state := include "longwatch.text" (get $.Values.flags "state-namespace" | default $.Release.Namespace) }}
{{- $_ := set $roles $state (list (dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "create" "delete" "get" "list" "patch"))) }}
{{- /* Profiles and their Secrets give the way to other clusters. */}}
{{- $profiles := dict "apiGroups" (list "multicluster.x-k8s.io") "resources" (list "clusterprofiles") "verbs" (list "get") }}
{{- $secrets := dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "get") }}
{{- range get $.Values.flags "cluster-namespaces" | include "longwatch.text" | nospace | splitList "," | compact }}
{{- $_ := set $roles . (concat (get $roles . | default list) (list $secrets $profiles)) }}
{{- end }}
{{- end }}
{{- range $chosen }}
{{- $rights := get . $half | default dict }}
{{- if $.Values.namespaces }}
{{- $wide = concat $wide ($rights.cluster | default list) }}
{{- range $rights.ownNamespaces }}
{{- $wide = append $wide (merge (dict "resourceNames" $.Values.namespaces) .) }}
{{- end }}
{{- range $namespace := empty $rights.namespaced | ternary list $.Values.namespaces }}
{{- $_ := set $roles $namespace (concat (get $roles $namespace | default list) $rights.namespaced) }}
{{- end }}
{{- else }}
{{- $wide = concat $wide ($rights.cluster | default list) ($rights.allNamespaces | default list) ($rights.namespaced | default list) }}
{{- end }}
{{- range $rights.inOneNamespace }}
{{- $namespace := include "longwatch.text" (get $.Values.flags (.flag | default "") | default .namespace) }}
{{- $_ := set $roles $namespace (concat (get $roles $namespace | default list) .rules) }}
{{- end }}
{{- end }}

{{- /* The name includes the namespace, because several namespaces may have a release of this name. */}}
{{- $name := printf "%s-%s-%s" (include "longwatch.fullname" $) $half $.Release.Namespace }}
{{- /* The namespace "" stands for the ClusterRole. */}}
{{- range $namespace, $rules := set $roles "" $wide }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include "longwatch.halfLabels" $this | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules: {{- $rules | uniq | toYaml | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "longwatch.serviceAccount" (list $ $holder) | quote }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}
{{- end }}
{{- end }}
