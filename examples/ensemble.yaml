# Preprocessing in Python, then TorchScript. The order does not matter: the ensemble waits for its members.
# Upload models/normalize/ to s3://models/normalize/.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: pipeline
spec:
  config:
    maxBatchSize: 16
    input: [{name: pixels, dataType: TYPE_UINT8, dims: [3]}]
    output: [{name: scores, dataType: TYPE_FP32, dims: [3]}]
    ensembleScheduling:
      step:
        - modelName: normalize
          inputMap: {pixels: pixels}
          outputMap: {normalized: normalized}
        - modelName: score
          inputMap: {x: normalized}
          outputMap: {output: scores}
---
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: score
spec:
  source:
    uri: s3://models/scaler/model.pt
    secretRef: {name: minio}
---
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: normalize
spec:
  source:
    uri: s3://models/normalize/
    secretRef: {name: minio}
