{{/*
The key to Triton's repository API, as YAML: secret, field, header and generated. Empty if there is none.
Without the chart's roles, the operator could not fill in a generated one, and no Triton would start.
*/}}
{{- define "operator.key" -}}
{{- $key := .Values.triton.repositoryKey | default dict -}}
{{- if not (dig "enabled" true $key) -}}
{{- else if $key.existingSecret -}}
{{ toYaml (dict "secret" $key.existingSecret "field" ($key.secretKey | default "key") "header" ($key.header | default "triton-operator-key" | lower)) }}
{{- else if and .Values.triton.enabled .Values.rbac.create -}}
{{ toYaml (dict "secret" (print (include "operator.name" .) "-triton-key") "field" "key" "header" "triton-operator-key" "generated" true) }}
{{- end -}}
{{- end }}

{{/* Takes what operator.key gives. */}}
{{- define "operator.keyVariable" -}}
- name: REPOSITORY_KEY
  valueFrom:
    secretKeyRef: {name: {{ quote .secret }}, key: {{ quote .field }}}
{{- end }}
