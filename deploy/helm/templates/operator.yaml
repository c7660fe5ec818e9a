{{- $jobs := eq .Values.executor "job" }}
{{- $token := include "operator.token" . | fromYaml }}
{{- $annotations := deepCopy .Values.podAnnotations }}
{{- if $jobs }}
{{- $_ := set $annotations "checksum/job-template" (include "operator.job" . | sha256sum) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "operator.metadata" (list . "operator" "") | nindent 2 }}
spec:
  # One writer: a second operator would only wait for the volume's lock.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "operator.selector" (list . "operator") | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "operator.selector" (list . "operator") | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with $annotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "operator.pod" (list . "operator" .Values) | nindent 6 }}
      serviceAccountName: {{ include "operator.serviceAccount" . | quote }}
      containers:
        - name: operator
          image: {{ include "operator.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [triton-operator]
          args: {{- include "operator.args" . | nindent 12 }}
          env:
            - name: TRITON_OPERATOR_HEALTH_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- if $token }}
            - name: TRITON_OPERATOR_MIRROR_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- end }}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: TRITON_OPERATOR_OWN_POD, value: "{{ .Release.Namespace }}/$(POD_NAME)"}
            {{- $key := include "operator.key" . | fromYaml }}
            {{- if and $key (not $key.generated) }}
            {{- include "operator.keyVariable" $key | nindent 12 }}
            - {name: TRITON_OPERATOR_TRITON_HEADER, value: "{{ $key.header }}=$(REPOSITORY_KEY)"}
            {{- end }}
            {{- with (.Values.packages).secretName }}
            {{- if not $.Values.packages.index }}{{ fail "packages.secretName needs packages.index" }}{{ end }}
            - name: TRITON_OPERATOR_PACKAGE_INDEX_USERNAME
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: PACKAGE_INDEX_USERNAME}
            - name: TRITON_OPERATOR_PACKAGE_INDEX_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ quote . }}, key: PACKAGE_INDEX_PASSWORD}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.health.port }}}
            {{- if $token }}
            - {name: feed, containerPort: 8090}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            {{- include "operator.mounts" . | nindent 12 }}
            {{- if .Values.s3.secretName }}
            - {name: s3, mountPath: /etc/triton-operator/s3, readOnly: true}
            {{- end }}
            {{- if .Values.tenants.trustedKeysSecretName }}
            - {name: trusted-keys, mountPath: /etc/triton-operator/trusted-keys, readOnly: true}
            {{- end }}
            {{- if and $token (not $token.generated) }}
            - {name: token, mountPath: /etc/triton-operator/feed, readOnly: true}
            {{- end }}
            {{- if $jobs }}
            - {name: job, mountPath: /etc/triton-operator/job, readOnly: true}
            {{- end }}
      volumes:
        {{- include "operator.volumesWithCa" . | nindent 8 }}
        {{- with .Values.tenants.trustedKeysSecretName }}
        - name: trusted-keys
          secret:
            secretName: {{ quote . }}
            # If the Secret is deleted, the folder is emptied and no key is trusted.
            optional: true
        {{- end }}
        {{- with .Values.s3.secretName }}
        - name: s3
          secret:
            secretName: {{ quote . }}
        {{- end }}
        {{- if and $token (not $token.generated) }}
        {{- include "operator.tokenVolume" $token | nindent 8 }}
        {{- end }}
        {{- if $jobs }}
        - name: job
          configMap:
            name: {{ include "operator.name" . }}-job
        {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "operator.metadata" (list . "operator" "-metrics") | nindent 2 }}
spec:
  selector: {{- include "operator.selector" (list . "operator") | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: metrics}
{{- if $jobs }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "operator.metadata" (list . "operator" "-job") | nindent 2 }}
data:
  job.yaml: | {{- include "operator.job" . | nindent 4 }}
{{- end }}
