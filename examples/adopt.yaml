# Takes over a directory that is already on the volume. Its files are moved aside, never deleted.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: legacy-ranker
  annotations:
    triton-operator.dev/adopt: "true"
spec:
  modelName: Legacy_Ranker
  source:
    uri: s3://models/ranker/
    secretRef: {name: minio}
