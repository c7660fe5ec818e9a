{{- if (include "operator.key" . | fromYaml).generated }}
# The operator fills this in. Neither Helm nor ArgoCD touches data that the chart does not state.
apiVersion: v1
kind: Secret
metadata: {{- include "operator.metadata" (list . "triton" "-triton-key") | nindent 2 }}
type: Opaque
{{- end }}
