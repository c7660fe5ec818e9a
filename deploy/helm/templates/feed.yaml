{{- if include "operator.local" . }}
apiVersion: v1
kind: Service
metadata: {{- include "operator.metadata" (list . "operator" "-feed") | nindent 2 }}
spec:
  # A starting operator is ready only once its mirrors have checked in.
  publishNotReadyAddresses: true
  selector: {{- include "operator.selector" (list . "operator") | nindent 4 }}
  ports:
    - {name: feed, port: 8090, targetPort: feed}
{{- if (include "operator.token" . | fromYaml).generated }}
---
# The operator fills this in.
apiVersion: v1
kind: Secret
metadata: {{- include "operator.metadata" (list . "operator" "-feed-token") | nindent 2 }}
type: Opaque
{{- end }}
{{- end }}
