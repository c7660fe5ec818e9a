# A traced TorchScript or ONNX model needs only its URI and credentials.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: scaler
spec:
  source:
    uri: s3://models/scaler/model.pt
    secretRef: {name: minio}
