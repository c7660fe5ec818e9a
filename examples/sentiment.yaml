# A transformers checkpoint needs only its URI. Clients send text, and get a label.
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: sentiment
spec:
  source:
    uri: hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english
  # Optional: an update that fails one of these is refused.
  tests:
    - {name: praise, text: A wonderful film., label: POSITIVE}
