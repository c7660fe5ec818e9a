# A public model on the Hugging Face Hub. The branch is watched; add @COMMIT after the name to pin it.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: minilm
spec:
  source:
    uri: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
