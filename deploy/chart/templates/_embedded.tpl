{{/*
"true" if the release runs its own Temporal, and otherwise empty. `helm upgrade --reuse-values` leaves out
values that an earlier chart lacked, so temporal.embedded may be missing.
*/}}
{{- define "longwatch.embedded" -}}
{{- $temporal := .Values.temporal -}}
{{- $enabled := dig "embedded" "enabled" "auto" $temporal -}}
{{- if kindIs "bool" $enabled -}}
{{- if $enabled }}true{{ end -}}
{{- else if not (or $temporal.address $temporal.addressSecret.name) -}}
true
{{- end -}}
{{- end }}

{{- define "longwatch.claim" -}}
{{ dig "embedded" "existingClaim" "" .Values.temporal | default (printf "%s-data" (include "longwatch.fullname" .)) }}
{{- end }}

{{/* The worker's values, with what the single pod of the embedded mode needs. */}}
{{- define "longwatch.embeddedValues" -}}
{{- $values := deepCopy .Values.worker -}}
{{- $_ := set $values "replicas" (min 1 $values.replicas) -}}
{{- $_ = set $values "resources" (dig "embedded" "resources" $values.resources .Values.temporal) -}}
{{- /* Without a group, the image's user could not write to a new volume. */ -}}
{{- $_ = set $values "podSecurityContext" (mergeOverwrite (dict "fsGroup" 65532) ($values.podSecurityContext | default dict)) -}}
{{- $volume := dict "name" "temporal-data" "persistentVolumeClaim" (dict "claimName" (include "longwatch.claim" .)) -}}
{{- $_ = set $values "volumes" (append $values.volumes $volume) -}}
{{- $_ = set $values "volumeMounts" (append $values.volumeMounts (dict "name" "temporal-data" "mountPath" "/var/lib/longwatch")) -}}
{{- $_ = set $values "args" (prepend $values.args "--embedded-temporal=/var/lib/longwatch/temporal") -}}
{{- toYaml $values -}}
{{- end }}

{{/* Stops a release that would get the embedded Temporal by mistake. */}}
{{- define "longwatch.checkTemporal" -}}
{{- $temporal := .Values.temporal -}}
{{- $name := include "longwatch.fullname" . -}}
{{- $embedded := include "longwatch.embedded" . -}}
{{- $otherName := $embedded | empty | ternary $name (print $name "-worker") -}}
{{- $other := lookup "apps/v1" "Deployment" .Release.Namespace $otherName -}}
{{- if $other -}}
{{- $labels := $other.metadata.labels | default dict -}}
{{- $component := $embedded | empty | ternary "run" "worker" -}}
{{- if or (ne (get $labels "app.kubernetes.io/instance") .Release.Name) (ne (get $labels "app.kubernetes.io/component") $component) -}}
{{- $other = dict -}}
{{- end -}}
{{- end -}}

{{- if $embedded -}}
{{- $tls := $temporal.tls -}}
{{- $implied := not (kindIs "bool" (dig "embedded" "enabled" "auto" $temporal)) -}}
{{- $setAddress := "set temporal.address to host:port, or temporal.addressSecret.name" -}}
{{- if or $temporal.address $temporal.addressSecret.name -}}
{{- fail "set temporal.embedded.enabled or a Temporal address, not both" -}}
{{- end -}}
{{- if or $temporal.apiKeySecret.name $tls.serverName $tls.caSecret.name $tls.clientSecret.name (eq (toString $tls.enabled) "true") -}}
{{- fail (print $setAddress "; the embedded Temporal takes no API key and no TLS") -}}
{{- end -}}
{{- range concat .Values.watcher.env .Values.worker.env -}}
{{- if eq .name "TEMPORAL_ADDRESS" }}{{ fail (print $setAddress ", and not TEMPORAL_ADDRESS in env") }}{{ end -}}
{{- end -}}
{{- if and $implied (ne $temporal.namespace "default") -}}
{{- fail (print $setAddress "; to use temporal.namespace in the embedded Temporal, set temporal.embedded.enabled=true") -}}
{{- end -}}
{{- if and $implied $other -}}
{{- fail (print $setAddress "; this release uses a Temporal service. To leave its workflows behind, set temporal.embedded.enabled=true") -}}
{{- end -}}
{{- if (.Values.replayBeforeUpgrade).enabled -}}
{{- fail "replayBeforeUpgrade needs a Temporal service, because a Job cannot reach the embedded Temporal" -}}
{{- end -}}
{{- end -}}
{{- end }}
