{{- if .Values.triton.enabled }}
{{- /* Also with local volumes: the pods from before a switch mount it. */}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "operator.metadata" (list . "triton" "-triton") | nindent 2 }}
data:
  ready.py: | {{- .Files.Get "files/ready.py" | trim | nindent 4 }}
{{- end }}
