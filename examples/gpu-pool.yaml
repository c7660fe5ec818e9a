# Served only by the replicas of the chart's pool `gpu`. See docs/local-volumes.md.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: ranker
spec:
  source:
    uri: s3://models/ranker/model.onnx
    secretRef: {name: minio}
  pools: [gpu]
