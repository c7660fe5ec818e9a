{{- $name := include "operator.name" . }}
{{- $pools := include "operator.pools" . | fromYaml }}
{{- /* The labels by which rules and panels select this release's series. Prometheus adds them when it scrapes. */}}
{{- $ours := printf "namespace=%q,service=%q" .Release.Namespace (print $name "-metrics") }}
{{- $services := list }}
{{- range $pools }}{{ $services = append $services (print $name "-" .component) }}{{ end }}
{{- $triton := printf "namespace=%q,service=~%q" .Release.Namespace ($services | join "|" | default ".*") }}
{{- $both := printf "namespace=%q,service=~%q" .Release.Namespace (append $services (print $name "-metrics") | join "|") }}
{{- /* Only the name of a trial or a network starts with a dot. */}}
{{- $served := print $triton `,model!~"[.].*"` }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- merge (include "operator.metadata" (list . "monitoring" "") | fromYaml) (pick .Values.serviceMonitor "labels") | toYaml | nindent 2 }}
spec:
  # The operator's Service, and Triton's if the chart runs it.
  selector:
    matchLabels: {{- include "operator.releaseLabels" . | nindent 6 }}
  endpoints:
    - port: metrics
      path: /metrics
      interval: {{ quote .Values.serviceMonitor.interval }}
      metricRelabelings:
        # Triton counts a text or an image model's request as a success even if its network fails it. So a network's
        # failures count as its model's.
        - {sourceLabels: [__name__, model], regex: "nv_inference_request_failure;([.]net-.*)", targetLabel: network}
        - {sourceLabels: [network], regex: "[.]net-(.*)-[^-]*", targetLabel: model}
        # No client uses a trial's or a network's name.
        - {action: drop, sourceLabels: [model], regex: "[.](trial|net)-.*"}
    {{- if include "operator.local" . }}
    - {targetPort: mirror, path: /metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
    {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
{{- $failures := printf `sum by (namespace, model) (rate(nv_inference_request_failure{%s,reason!="CANCELED"}[5m]))` $served }}
{{- $successes := printf `sum by (namespace, model) (rate(nv_inference_request_success{%s}[5m]))` $served }}
{{- $model := "{{ $labels.model }}" }}
{{- $resource := "{{ $labels.resource }}" }}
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
          expr: triton_operator_model_state{ {{- $ours -}} ,state="stalled"}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The TritonModel {{ $resource }} needs a person. Its condition Stalled says why.
        - alert: TritonModelNotSettling
          expr: triton_operator_model_state{ {{- $ours -}} ,state="reconciling"}
          for: 2h
          labels: {severity: warning}
          annotations:
            summary: The TritonModel {{ $resource }} has been reconciling for two hours. Its condition Ready says why.
        - alert: TritonModelRolledBack
          expr: time() - triton_operator_model_rollback_timestamp_seconds{ {{- $ours -}} } < 1800
          labels: {severity: info}
          annotations:
            summary: A new version of {{ $resource }} failed on Triton and was withdrawn. Its Events give the cause.
        - alert: TritonModelSourceUnreachable
          expr: triton_operator_model_problem{ {{- $ours -}} ,reason=~"SourceUnreachable|SourceRateLimited"}
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: The source of {{ $resource }} cannot be reached, or limits its requests. The model keeps serving, but cannot be updated or repaired.
        - alert: TritonModelRequestsFailing
          expr: {{ $failures }} / ({{ $failures }} + {{ $successes }}) > {{ required "set prometheusRule.failureRatio, or upgrade with --reset-then-reuse-values" .Values.prometheusRule.failureRatio }}
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: The model {{ $model }} fails {{ "{{ $value | humanizePercentage }}" }} of its requests.
        - alert: TritonModelSlow
          expr: sum by (namespace, model) (rate(nv_inference_request_duration_us{ {{- $served -}} }[5m])) / 1e6 / ({{ $successes }} > 0) > {{ required "set prometheusRule.latencySeconds, or upgrade with --reset-then-reuse-values" .Values.prometheusRule.latencySeconds }}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: A request to the model {{ $model }} takes {{ "{{ $value | humanizeDuration }}" }} on average.
        - alert: TritonModelVolumeFilling
          expr: triton_operator_volume_free_bytes{ {{- $ours -}} } / triton_operator_volume_size_bytes{ {{- $ours -}} } < 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The model volume is over 90% full. Grow it, or lower retainVersions.
{{- end }}
{{- if (.Values.grafanaDashboard).enabled }}
{{- $chosen := `,model=~"$model"` }}
{{- $text := .Files.Get "files/dashboard.yaml" | replace "OPERATOR" $ours | replace "TRITON" $triton | replace "REQUESTS" (print $served $chosen) | replace "LOADS" (print $both $chosen) }}
{{- $dashboard := fromYaml $text }}
{{- $_ := set $dashboard "title" (printf "Triton models (%s/%s)" .Release.Namespace $name) }}
{{- $_ := set $dashboard "uid" (include "operator.globalName" . | sha1sum) }}
{{- range $index, $panel := $dashboard.panels }}
  {{- $_ := set $panel "id" (add1 $index) }}
  {{- $_ := set $panel "datasource" (dict "type" "prometheus" "uid" "${datasource}") }}
  {{- $_ := set $panel "gridPos" (dict "w" 12 "h" 8 "x" (mul 12 (mod $index 2)) "y" (mul 8 (div $index 2))) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- merge (include "operator.metadata" (list . "monitoring" "-dashboard") | fromYaml) (pick .Values.grafanaDashboard "labels") | toYaml | nindent 2 }}
data:
  {{ .Release.Namespace }}-{{ $name }}.json: {{ toJson $dashboard | quote }}
{{- end }}
