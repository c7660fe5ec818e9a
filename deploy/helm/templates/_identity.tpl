{{/*
Not empty where OpenShift is to choose the pods' user and group.
A release that already runs there as the chart's user owns its files as that user, and so keeps it.
*/}}
{{- define "operator.openshift" -}}
{{- $wanted := dig "openshift" "auto" .Values.AsMap | toString -}}
{{- if eq $wanted "true" -}}
yes
{{- else if and (eq $wanted "auto") (.Capabilities.APIVersions.Has "security.openshift.io/v1") -}}
{{- $installed := lookup "apps/v1" "Deployment" .Release.Namespace (include "operator.name" .) -}}
{{- if not (and (dig "spec" "template" "spec" "securityContext" "runAsUser" 0 $installed | int | eq 65532) (dig "status" "replicas" 0 $installed)) -}}
yes
{{- end -}}
{{- end -}}
{{- end }}

{{/* On OpenShift, the chart's own IDs and SELinux level are left out. Any others are the user's choice. */}}
{{- define "operator.podSecurityContext" -}}
{{- $context := deepCopy (.Values.podSecurityContext | default dict) -}}
{{- $level := dig "seLinuxLevel" "s0:c117,c421,c803" .Values.volume -}}
{{- if include "operator.openshift" . -}}
  {{- range list "runAsUser" "runAsGroup" "fsGroup" -}}
    {{- if eq (get $context . | int) 65532 }}{{ $_ := unset $context . }}{{ end -}}
  {{- end -}}
{{- else if and $level (not (.Capabilities.APIVersions.Has "security.openshift.io/v1")) -}}
  {{- $context = merge $context (dict "seLinuxOptions" (dict "level" $level)) -}}
{{- end -}}
{{ toYaml $context }}
{{- end }}

{{- define "operator.tritonSecurityContext" -}}
{{- $user := int .Values.triton.runAsUser -}}
{{- $chosen := and $user (not (and (eq $user 1000) (include "operator.openshift" .))) -}}
{{ merge (empty $chosen | ternary dict (dict "runAsUser" $user)) .Values.securityContext | toYaml }}
{{- end }}
