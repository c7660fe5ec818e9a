{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- merge (include "operator.metadata" (list . "monitoring" "") | fromYaml) (pick .Values.serviceMonitor "labels") | toYaml | nindent 2 }}
spec:
  # The operator's Service, and Triton's if the chart runs it.
  selector:
    matchLabels: {{- include "operator.releaseLabels" . | nindent 6 }}
  endpoints:
    - {port: metrics, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- $ours := printf "namespace=%q,service=%q" .Release.Namespace (print (include "operator.name" .) "-metrics") }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- merge (include "operator.metadata" (list . "monitoring" "") | fromYaml) (pick .Values.prometheusRule "labels") | toYaml | nindent 2 }}
spec:
  groups:
    - name: triton-model-operator
      rules:
        - alert: TritonOperatorDown
          expr: absent(up{ {{- $ours -}} } == 1)
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: The operator is down. Triton keeps serving, but nothing is rolled out or repaired.
        - alert: TritonModelStalled
          expr: triton_operator_models{ {{- $ours -}} ,state="stalled"} > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A model needs a person. `kubectl get tm -A` shows which, and why.
        - alert: TritonModelNotSettling
          expr: triton_operator_models{ {{- $ours -}} ,state="reconciling"} > 0
          for: 2h
          labels: {severity: warning}
          annotations:
            summary: Models have been reconciling for two hours. `kubectl get tm -A` shows what they wait for.
        - alert: TritonModelRolledBack
          expr: increase(triton_operator_rollbacks_total{ {{- $ours -}} }[30m]) > 0
          labels: {severity: info}
          annotations:
            summary: A new version failed on Triton and was withdrawn. The resource's events give the cause.
        - alert: TritonModelSourceUnreachable
          expr: increase(triton_operator_errors_total{ {{- $ours -}} ,reason="SourceUnreachable"}[15m]) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: S3 cannot be reached. Deployed models keep serving, but cannot be updated or repaired.
        - alert: TritonModelVolumeFilling
          expr: triton_operator_volume_free_bytes{ {{- $ours -}} } / triton_operator_volume_size_bytes{ {{- $ours -}} } < 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The model volume is over 90% full. Grow it, or lower retainVersions.
{{- end }}
