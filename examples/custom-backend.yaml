# A backend written against tritonbackend.h. The prefix holds libtriton_scale.so.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: scale
spec:
  source:
    uri: s3://models/scale/
    secretRef: {name: minio}
  format: custom
  config:
    backend: scale
    input: [{name: INPUT, dataType: TYPE_FP32, dims: [-1]}]
    output: [{name: OUTPUT, dataType: TYPE_FP32, dims: [-1]}]
