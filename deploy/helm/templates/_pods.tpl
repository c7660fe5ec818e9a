{{/* The devices that Triton asks for, such as nvidia.com/gpu. Space-separated. */}}
{{- define "operator.tritonDevices" -}}
{{- range $name, $count := (.Values.triton.resources).limits -}}
{{- if and (contains "/" $name) (int $count) }}{{ $name }} {{ end -}}
{{- end -}}
{{- end }}

{{/* The placement and the security context of a pod. Takes (list $ component values), with that component's section of the values. */}}
{{- define "operator.pod" -}}
{{- $ := first . -}}
{{- $component := index . 1 -}}
{{- $own := last . -}}
{{- $triton := $.Values.triton -}}
{{- $affinity := deepCopy $own.affinity -}}
{{- $nodeSelector := $own.nodeSelector -}}
{{- $tolerations := $own.tolerations -}}
{{- $local := include "operator.local" $ -}}
{{- if and (eq $.Values.volume.accessMode "ReadWriteOnce") (ne $component "gateway") (not (and $local (eq $component "triton"))) -}}
  {{- /* Each pod joins the release's others, so that after a restart it returns to the node that holds the volume. */ -}}
  {{- $peers := include "operator.releaseLabels" $ -}}
  {{- if $triton.enabled -}}
    {{- /* The operator waits for Triton to pick the node: left to itself, it could pick one with no GPU. */ -}}
    {{- if and (eq $component "operator") (not $local) (ne (toString $triton.replicas) "0") -}}
      {{- $peers = include "operator.selector" (list $ "triton") -}}
    {{- end -}}
    {{- $nodeSelector = merge dict $nodeSelector (empty $local | ternary $triton.nodeSelector dict) $.Values.nodeSelector -}}
    {{- /* Triton's tolerations are added with local volumes too, because during a switch its old pods still hold the volume on their node. */ -}}
    {{- $tolerations = concat $tolerations $triton.tolerations (and $local (eq $component "prepare") | default false | ternary $.Values.tolerations list) -}}
    {{- /* Clusters give this toleration only to the pods that ask for the device. */ -}}
    {{- range include "operator.tritonDevices" $ | splitList " " | compact -}}
      {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoSchedule") -}}
    {{- end -}}
  {{- else if eq $component "prepare" -}}
    {{- $tolerations = concat $tolerations $.Values.tolerations -}}
  {{- end -}}
  {{- $tolerations = uniq $tolerations -}}
  {{- /* The scheduler looks for one pod that matches every required term, so ours cannot be added to the user's. */ -}}
  {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
  {{- if not (dig "podAffinity" $required list $affinity) -}}
    {{- $mounts := list (dict "key" "triton-operator.dev/pool" "operator" "DoesNotExist") -}}
    {{- $mounts = append $mounts (dict "key" "app.kubernetes.io/component" "operator" "NotIn" "values" (list "gateway")) -}}
    {{- $together := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" (dict "matchLabels" (fromYaml $peers) "matchExpressions" $mounts) -}}
    {{- $affinity = mergeOverwrite $affinity (dict "podAffinity" (dict $required (list $together))) -}}
  {{- else if or $triton.enabled (ne $component "operator") -}}
    {{- fail (printf "the %s pod has a required podAffinity, but a ReadWriteOnce volume already ties it to the release's other pods; make it a preferred one, or use a ReadWriteMany volume" $component) -}}
  {{- end -}}
{{- end -}}
{{- /* Service links would add variables such as TRITON_OPERATOR_HEALTH_PORT=tcp://..., which read as flags. */ -}}
enableServiceLinks: false
securityContext: {{- include "operator.podSecurityContext" $ | nindent 2 }}
{{- $optional := dict "affinity" $affinity "nodeSelector" $nodeSelector "tolerations" $tolerations "runtimeClassName" $own.runtimeClassName "priorityClassName" $.Values.priorityClassName "imagePullSecrets" $.Values.imagePullSecrets }}
{{- range $field, $value := $optional }}
{{- if $value }}
{{ toYaml (dict $field $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "operator.volumes" -}}
- name: models
  persistentVolumeClaim:
    claimName: {{ include "operator.claim" . | quote }}
- name: tmp
  emptyDir: {}
{{- end }}

{{/* The volumes of the operator and of its Jobs. pip runs in either, and may need the CA. */}}
{{- define "operator.volumesWithCa" -}}
{{ include "operator.volumes" . }}
{{- with .Values.s3.ca.configMapName }}
- name: ca
  configMap:
    name: {{ quote . }}
    items:
      - {key: {{ quote $.Values.s3.ca.key }}, path: ca.crt}
{{- end }}
{{- end }}

{{- define "operator.mounts" -}}
- {name: models, mountPath: /models}
- {name: tmp, mountPath: /tmp}
{{- if .Values.s3.ca.configMapName }}
- {name: ca, mountPath: /etc/triton-operator/ca, readOnly: true}
{{- end }}
{{- end }}

{{/* The command that runs a script of files/ in Triton's container. Takes the script's name. In an image without Python, the probe passes. */}}
{{- define "operator.probeScript" -}}
- sh
- -c
- command -v python3 >/dev/null || exit 0; exec python3 -I -S "$@"
- sh
- /etc/triton-operator/{{ . }}
{{- end }}

{{/* The Secrets that hold the operator's own credentials, as NAMESPACE/NAME. Space-separated. */}}
{{- define "operator.ownSecrets" -}}
{{- $names := list .Values.s3.secretName (.Values.packages).secretName (include "operator.key" . | fromYaml).secret (include "operator.token" . | fromYaml).secret ((.Values.gateway).apiKey).existingSecret -}}
{{- range .Values.extraEnv }}{{ $names = append $names ((.valueFrom).secretKeyRef).name }}{{ end -}}
{{- range compact $names | uniq }}{{ $.Release.Namespace }}/{{ . }} {{ end -}}
{{- end }}

{{- define "operator.args" -}}
{{- $flags := dict
  "volume" "/models"
  "repository-subpath" .Values.volume.repositorySubpath
  "namespace" (include "operator.namespaces" . | splitList " ")
  "triton-service" (include "operator.tritonService" .)
  "load-timeout" .Values.triton.loadTimeout
  "health-port" .Values.health.port
  "log-format" .Values.log.format
  "log-level" .Values.log.level
  "sandbox" (include "operator.sandbox" .)
  "s3-endpoint" .Values.s3.endpoint
  "s3-region" .Values.s3.region
  "s3-secret-dir" (and .Values.s3.secretName "/etc/triton-operator/s3")
  "s3-ca-file" (and .Values.s3.ca.configMapName "/etc/triton-operator/ca/ca.crt")
  "package-index" (.Values.packages).index
  "triton-python" (.Values.packages).tritonPython
  "triton-numpy" (.Values.packages).tritonNumpy
  "allowed-endpoint" .Values.tenants.allowedEndpoints
  "allowed-bucket" .Values.tenants.allowedBuckets
  "trusted-keys" (and .Values.tenants.trustedKeysSecretName "/etc/triton-operator/trusted-keys")
  "own-secret" (include "operator.ownSecrets" . | splitList " ")
  "executor" .Values.executor
-}}
{{- $key := include "operator.key" . | fromYaml }}
{{- if $key.generated }}
{{- $_ := set $flags "triton-key-secret" (print .Release.Namespace "/" $key.secret) }}
{{- end }}
{{- with include "operator.token" . | fromYaml }}
{{- $_ := set $flags "mirror-port" 8090 }}
{{- if .generated }}
{{- $_ := set $flags "mirror-token-secret" (print $.Release.Namespace "/" .secret) }}
{{- else }}
{{- $_ := set $flags "mirror-token-file" "/etc/triton-operator/feed/token" }}
{{- end }}
{{- $pools := list }}
{{- $takeEveryModel := list }}
{{- range $name, $pool := include "operator.pools" $ | fromYaml }}
{{- $pools = append $pools (printf "%s=http://%s-%s.%s.svc:8000" $name (include "operator.name" $) $pool.component $.Release.Namespace) }}
{{- if $pool.takesEveryModel }}{{ $takeEveryModel = append $takeEveryModel $name }}{{ end }}
{{- end }}
{{- $_ := set $flags "pool" $pools }}
{{- $_ := set $flags "every-model-pool" $takeEveryModel }}
{{- end }}
{{- if eq .Values.executor "job" }}
{{- $_ := set $flags "job-template" "/etc/triton-operator/job/job.yaml" }}
{{- $_ := set $flags "max-jobs" .Values.job.maxConcurrent }}
{{- end }}
{{- /* Helm reads numbers as floats, and would print large ones with an exponent. */}}
{{- range $name, $limit := .Values.limits }}
{{- $_ := set $flags (kebabcase $name) (int64 $limit) }}
{{- end -}}
- run
{{- range $flag, $values := $flags }}
{{- range kindIs "slice" $values | ternary $values (list $values) | compact }}
- {{ printf "--%s=%v" $flag . | quote }}
{{- end }}
{{- end }}
{{- /* If a permission is unset, the operator decides it by the number of namespaces that it watches. */}}
{{- range $permission := list "sharedIdentity" "adoptAcrossNamespaces" }}
{{- $granted := get $.Values.tenants $permission }}
{{- if kindIs "bool" $granted }}
- --{{ if not $granted }}no-{{ end }}{{ kebabcase $permission }}
{{- end }}
{{- end }}
{{- range .Values.extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}

{{/* The template of a Job. The operator fills in the name, the command and the credentials. */}}
{{- define "operator.job" -}}
apiVersion: batch/v1
kind: Job
{{- /* ArgoCD 2 manages every object that has the instance label, and would prune a running Job. */}}
{{- $metadata := include "operator.metadata" (list . "prepare" "-prepare") | fromYaml }}
{{- $_ := unset $metadata.labels "app.kubernetes.io/instance" }}
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  activeDeadlineSeconds: {{ int64 .Values.job.activeDeadlineSeconds }}
  template:
    metadata:
      labels: {{- merge (include "operator.selector" (list . "prepare") | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
    spec:
      {{- include "operator.pod" (list . "prepare" .Values.job) | nindent 6 }}
      restartPolicy: Never
      {{- /* The service account may carry a cloud role. The pod gets no token for the Kubernetes API. */}}
      serviceAccountName: {{ include "operator.serviceAccount" . | quote }}
      automountServiceAccountToken: false
      containers:
        - name: prepare
          image: {{ .Values.job.image | default (include "operator.image" .) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with .Values.extraEnv }}
          env: {{- toYaml . | nindent 12 }}
          {{- end }}
          resources: {{- toYaml .Values.job.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts: {{- include "operator.mounts" . | nindent 12 }}
      volumes: {{- include "operator.volumesWithCa" . | nindent 8 }}
{{- end }}
