{{- /* A role and its binding. Takes (list $ purpose namespace); with no namespace they are cluster-wide. */}}
{{- define "operator.grant" }}
{{- $ := first . }}
{{- $purpose := index . 1 }}
{{- $kind := empty (last .) | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" (print (include "operator.globalName" $) ":" $purpose) "labels" (include "operator.labels" $ | fromYaml) }}
{{- with last . }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{- toYaml $metadata | nindent 2 }}
rules:
  {{- if eq $purpose "models" }}
  - {apiGroups: [triton-operator.dev], resources: [tritonmodels], verbs: [get, list, watch, patch]}
  - {apiGroups: [triton-operator.dev], resources: [tritonmodels/status], verbs: [patch]}
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- else if eq $purpose "triton" }}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
  - {apiGroups: [""], resources: [services], resourceNames: [{{ include "operator.tritonService" $ | splitList "/" | last | quote }}], verbs: [get]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  {{- else if eq $purpose "self" }}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  {{- range $key := list (include "operator.key" $ | fromYaml) (include "operator.token" $ | fromYaml) }}
  {{- if $key.generated }}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ quote $key.secret }}], verbs: [get, patch]}
  {{- end }}
  {{- end }}
  {{- else if eq $purpose "jobs" }}
  - {apiGroups: [batch], resources: [jobs], verbs: [create, get, list, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{- toYaml $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote $metadata.name }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "operator.serviceAccount" $ | quote }}
    namespace: {{ quote $.Release.Namespace }}
{{- end }}

{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "operator.serviceAccount" . | quote }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "operator.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}

{{- if .Values.rbac.create }}
{{- range include "operator.namespaces" . | splitList " " }}
{{- include "operator.grant" (list $ "models" .) }}
{{- end }}
{{- include "operator.grant" (list . "self" .Release.Namespace) }}
{{- with include "operator.tritonService" . }}
{{- include "operator.grant" (list $ "triton" (splitList "/" . | first)) }}
{{- end }}
{{- if eq .Values.executor "job" }}
{{- include "operator.grant" (list . "jobs" .Release.Namespace) }}
{{- end }}

{{- if .Values.rbac.aggregateRoles }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "operator.globalName" $ }}:{{ $role }}
  labels:
    {{- include "operator.labels" $ | nindent 4 }}
    # Kubernetes folds view into edit, and edit into admin.
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - {apiGroups: [triton-operator.dev], resources: [tritonmodels], verbs: [{{ $verbs }}]}
{{- end }}
{{- end }}
{{- end }}
