# A release pinned by digest and number, so that every cluster serves the same bytes as version 12.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: detector
spec:
  source:
    uri: s3://models/detector/detector-12.tar.gz
    sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
    secretRef: {name: minio}
  version: 12
  deletionPolicy: Retain
