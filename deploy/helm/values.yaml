fullnameOverride: ""

image:
  # No image is published: build and push one with `make image`, and name it here.
  repository: triton-model-operator
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

crd:
  # Upgraded with the chart and kept on uninstall. One release in a cluster may install it.
  install: true

# Whose TritonModels to serve. By default, those in the release's namespace.
watch:
  namespaces: []
  allNamespaces: false

rbac:
  create: true
  # Lets holders of the built-in view, edit and admin roles use TritonModels.
  aggregateRoles: true

serviceAccount:
  create: true
  name: ""
  annotations: {} # for example, eks.amazonaws.com/role-arn

volume:
  # A claim of your own. Set accessMode to match it.
  existingClaim: ""
  # ReadWriteOnce keeps the operator, its Jobs and, unless triton.storage is Local, the chart's Triton on one node.
  accessMode: ReadWriteOnce
  size: 20Gi
  storageClass: null # the cluster's default
  # The folder in the volume that Triton uses as its --model-repository.
  repositorySubpath: repository
  # Where SELinux is enforced, only pods of one level can share a volume. "" sets none.
  seLinuxLevel: "s0:c117,c421,c803"

# Defaults for s3:// sources that name no endpoint, region or Secret. The CA is trusted for every store.
s3:
  endpoint: ""
  region: ""
  secretName: "" # in the release's namespace
  ca:
    configMapName: ""
    key: ca.crt

# Where the packages of Python models come from, and the Python that they must suit.
packages:
  # The URL of the only index to use. If it is empty, pip's own settings apply.
  index: ""
  # A Secret in the release's namespace, with the keys PACKAGE_INDEX_USERNAME and PACKAGE_INDEX_PASSWORD.
  secretName: ""
  # The versions in Triton's image.
  tritonPython: "3.12"
  tritonNumpy: "1.26.4"

# What those who can create a TritonModel may ask for.
tenants:
  # If unset, these two are true when one namespace is watched, and false when several are.
  # Whether a resource may use the operator's own credentials: s3.secretName, extraEnv or the service account's role.
  sharedIdentity: null
  # Whether a resource may take over a model that a resource of another namespace left on the volume.
  adoptAcrossNamespaces: null
  # Globs. An empty list allows everything.
  allowedEndpoints: []
  allowedBuckets: []
  # A Secret in the release's namespace whose entries that end in .pub are public keys. If it is set, every source must
  # be signed by one of them.
  trustedKeysSecretName: ""

# Whether a model's code is confined while the operator runs it. With required, a node that lacks Landlock runs no model.
# With auto, such a node runs models with access to the operator's files, and with "off", every node does.
# If more than one namespace is watched, this is always required.
sandbox: required

# What one model may cost. Unset, the operator's defaults hold: see `triton-operator run --help`.
limits:
  # 3 GiB. The operator inspects two models at once, and a Job one: raise the memory limits along with this.
  maxInspectionMemoryBytes: 3221225472
  # Also maxFiles, maxUnpackedBytes, maxConfigBytes, maxTensorElements and maxInspectionSeconds.

log:
  format: json # or text
  level: info

health:
  port: 8080 # /healthz, /readyz and /metrics

# The operator's pod. docs/install.md gives the measurement behind these.
resources:
  requests: {cpu: 100m, memory: 768Mi}
  limits: {memory: 7Gi}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
extraArgs: []
extraEnv: []

# Leaves the user, the group and the SELinux level for OpenShift to choose: auto, true or false.
openshift: auto
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Otherwise every pod start changes every file's ctime, and Triton reloads every model.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# Where models are downloaded and inspected: local (the operator's pod) or job (a Job each).
executor: local
job:
  maxConcurrent: 4
  image: "" # the operator's; any other must have the same version of triton-operator
  activeDeadlineSeconds: 7200
  resources:
    requests: {cpu: "1", memory: 768Mi}
    limits: {memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""

triton:
  # Runs a Triton on the volume, wired to the operator.
  enabled: false
  # Or the Service of your own Triton, as NAME or NAMESPACE/NAME.
  # With neither, models are put on the volume and nothing checks that they load.
  existingService: ""
  loadTimeout: 10m
  # Only the holder of this key may load, unload or list models. The operator generates one for the chart's Triton.
  repositoryKey:
    enabled: true
    # Or a Secret of your own, in the release's namespace, and the header that carries its value.
    existingSecret: ""
    secretKey: key
    header: triton-operator-key

  # The rest applies to the chart's own Triton.
  runAsUser: 1000
  # Shared: each pod mounts the operator's volume. Local: each has its own, which a sidecar keeps up to date.
  storage: Shared
  # These three apply with Local.
  localVolume:
    claim: false # an emptyDir, or a claim for each pod, which goes with the pod
    size: 20Gi # the claim's size, or the emptyDir's limit
    storageClass: null
  mirror:
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 1Gi}
    # The token that the sidecars show the operator is generated, unless you name a Secret of your own.
    existingSecret: ""
    secretKey: key
  # Further groups of replicas, by name, for the models that name them in spec.pools. Each has its own Service.
  # A pool may set localVolume, takesEveryModel and any value below, and takes the rest from here.
  pools: {} # for example, gpu: {replicas: 2, resources: {limits: {nvidia.com/gpu: 1}}}

  image: nvcr.io/nvidia/tritonserver:26.10-py3
  replicas: 1
  # A HorizontalPodAutoscaler, in place of `replicas`. With no metrics, it follows Triton's CPU.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    metrics: []
    behavior: {}
  # Unset, a new pod starts before an old one stops, except with a GPU and a shared ReadWriteOnce volume.
  strategy: {}
  # A pod takes no traffic while it lacks a model that the others serve.
  waitForModels: true
  # These two apply with ReadWriteMany or Local. By default, replicas prefer different nodes.
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  topologySpreadConstraints: []
  ipv6: false # set it where a pod's first address is IPv6
  # Request the memory that your models need, or Triton is the first pod to be evicted.
  resources: {} # for a GPU, limits: {nvidia.com/gpu: 1}
  sharedMemory: 1Gi # /dev/shm, which Python models use
  startupSeconds: 1800 # Triton listens only after it has loaded every model
  extraArgs: []
  extraEnv: []
  # On a shared ReadWriteOnce volume, the operator and its Jobs follow this nodeSelector and these tolerations.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  runtimeClassName: ""
  podAnnotations: {}
  service:
    type: ClusterIP
    annotations: {}

# OpenAI's embedding API and Cohere's rerank API, for the text models of every pool.
gateway:
  enabled: false
  replicas: 2 # null leaves the number to an autoscaler of your own
  # A Secret in the release's namespace, with the keys that clients may show, one a line. Unset, none is asked for.
  apiKey:
    existingSecret: ""
    secretKey: key
  # For each pod. A larger request gets 413, and one more request 429.
  maxBodySize: 4Mi
  maxInFlight: 256
  # gRPC addresses, as HOST:PORT. By default, port 8001 of each pool's Service or of triton.existingService.
  tritonUrls: []
  # A body takes about three times its size while it is in flight: raise the memory limit along with the two above.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 4Gi}
  podDisruptionBudget:
    enabled: true
    maxUnavailable: 1
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  service:
    type: ClusterIP
    annotations: {}

networkPolicy:
  enabled: false
  # Lists of NetworkPolicy peers. An empty one admits nobody.
  metricsFrom: [{namespaceSelector: {}}]
  tritonFrom: [{podSelector: {}}]
  gatewayFrom: [{podSelector: {}}]
  # Egress rules for the operator, its Jobs and the gateway: DNS, the API server, the stores and any triton.existingService.
  # Empty leaves egress open.
  egress: []

# These two need the Prometheus Operator's CRDs.
serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # A model raises an alert if it fails more than this share of its requests, or takes longer than this on average.
  failureRatio: 0.05
  latencySeconds: 1
# A ConfigMap with a dashboard. Grafana's sidecar finds it by these labels.
grafanaDashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
