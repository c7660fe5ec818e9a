# A ready-made model directory with its own config. New content under the prefix is rolled out.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: tokenizer
spec:
  source:
    uri: s3://models/repository/tokenizer/
    secretRef: {name: minio}
    exclude: ["*.md"]
  interval: 1m
  retainVersions: 3
