{{- if not .Values.volume.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "operator.metadata" (list . "volume" "-models") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
spec:
  accessModes: [{{ .Values.volume.accessMode }}]
  {{- if kindIs "string" .Values.volume.storageClass }}
  storageClassName: {{ quote .Values.volume.storageClass }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.volume.size }}
{{- end }}
