# A TensorRT engine cannot run on the operator's CPU. Triton completes its config.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: resnet
spec:
  source:
    uri: s3://models/resnet/model.plan
    secretRef: {name: minio}
