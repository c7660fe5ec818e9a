# ONNX on GPUs, with the operator's own identity. spec.config is merged over the generated config.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: embedder
spec:
  source:
    uri: s3://models/all-MiniLM-L6-v2/onnx/model.onnx
  config:
    maxBatchSize: 64
    dynamicBatching: {maxQueueDelayMicroseconds: 2000}
    instanceGroup:
      - {kind: KIND_GPU, count: 2}
