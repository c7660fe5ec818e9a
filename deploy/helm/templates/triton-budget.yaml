{{- $budget := .Values.triton.podDisruptionBudget | default dict }}
{{- /* With ReadWriteOnce, no replica can start elsewhere until the last has left, so a budget would block a drain. */}}
{{- if and .Values.triton.enabled (dig "enabled" true $budget) (eq .Values.volume.accessMode "ReadWriteMany") }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "operator.metadata" (list . "triton" "-triton") | nindent 2 }}
spec:
  # Unlike minAvailable, this lets a lone replica go.
  maxUnavailable: {{ $budget.maxUnavailable | default 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "operator.selector" (list . "triton") | nindent 6 }}
{{- end }}
