{{- /* Not in crds/, which Helm never upgrades: the API server would drop new fields. */}}
{{- if .Values.crd.install }}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- .Files.Get "files/tritonmodels.yaml" | fromYaml | merge (dict "metadata" (dict "annotations" $keep)) | toYaml }}
{{- end }}
