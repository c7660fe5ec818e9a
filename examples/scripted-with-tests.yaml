# A scripted model holds no shapes, so it needs examples. The tests must pass before it is published.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: classifier
spec:
  source:
    uri: s3://models/classifier/model.pt
    secretRef: {name: minio}
  exampleInputs:
    - {name: features, dataType: FP32, shape: [2, 4]}
  tests:
    - name: known-flower
      inputs:
        - {name: features, dataType: FP32, shape: [1, 4], data: [5.1, 3.5, 1.4, 0.2]}
      outputs:
        - {name: output, dataType: FP32, shape: [1, 3], data: [0.98, 0.02, 0]}
      tolerance: 0.01
    - name: held-out-flowers
      file: s3://models/classifier/held-out.npz
