apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: scaler
  namespace: default
  generation: 2
  annotations: {}
  finalizers: []
spec:
  source:
    uri: s3://format-1/v2/
    secretRef:
      name: s3
    include: []
    exclude: []
  retainVersions: 2
  exampleInputs: []
  tests: []
  skipChecks: []
  allowBreakingChanges: false
  interval: 5m
  suspend: false
  deletionPolicy: Delete
status:
  observedGeneration: 2
  deployed: true
  modelName: scaler
  format: python
  version: 2
  versions:
  - 1
  - 2
  digest: sha256:9188de82450c150183ede5d47c607fe8f74d450758d1cf30161b4d72c8835974
  sizeBytes: 479
  signature:
    inputs:
    - name: x
      dataType: FP32
      shape:
      - -1
      - 3
    outputs:
    - name: output
      dataType: FP32
      shape:
      - -1
      - 3
    maxBatchSize: 8
  notes:
  - 'Not run before publishing: only Triton can run the format python. Any spec.tests
    run on Triton.'
  conditions:
  - type: Ready
    status: 'True'
    reason: Succeeded
    message: Version 2 is deployed.
    observedGeneration: 2
    lastTransitionTime: '2026-12-25T12:22:02Z'
  - type: Deployed
    status: 'True'
    reason: ArtifactsPresent
    message: Version 2 is complete on the volume.
    observedGeneration: 2
    lastTransitionTime: '2026-12-25T12:22:02Z'
  - type: SourceAvailable
    status: 'True'
    reason: Listed
    message: The source was found.
    observedGeneration: 2
    lastTransitionTime: '2026-12-25T12:22:02Z'
---
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: pipeline
  namespace: default
  generation: 1
  annotations: {}
  finalizers: []
spec:
  retainVersions: 2
  exampleInputs: []
  config:
    maxBatchSize: 8
    input:
    - dataType: TYPE_FP32
      dims:
      - 3
      name: x
    output:
    - dataType: TYPE_FP32
      dims:
      - 3
      name: output
    ensembleScheduling:
      step:
      - modelName: scaler
        modelVersion: -1
        inputMap:
          x: x
        outputMap:
          output: output
  tests: []
  skipChecks: []
  allowBreakingChanges: false
  interval: 5m
  suspend: false
  deletionPolicy: Delete
status:
  observedGeneration: 1
  deployed: true
  modelName: pipeline
  format: ensemble
  version: 1
  versions:
  - 1
  digest: sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a
  sizeBytes: 0
  signature:
    inputs:
    - name: x
      dataType: FP32
      shape:
      - -1
      - 3
    outputs:
    - name: output
      dataType: FP32
      shape:
      - -1
      - 3
    maxBatchSize: 8
  notes:
  - 'Not run before publishing: only Triton can run the format ensemble. Any spec.tests
    run on Triton.'
  conditions:
  - type: Ready
    status: 'True'
    reason: Succeeded
    message: Version 1 is deployed.
    observedGeneration: 1
    lastTransitionTime: '2026-12-25T12:22:02Z'
  - type: Deployed
    status: 'True'
    reason: ArtifactsPresent
    message: Version 1 is complete on the volume.
    observedGeneration: 1
    lastTransitionTime: '2026-12-25T12:22:02Z'
---
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: adopted
  namespace: default
  generation: 1
  annotations:
    triton-operator.dev/adopt: 'true'
  finalizers: []
spec:
  source:
    uri: s3://format-1/v2/
    secretRef:
      name: s3
    include: []
    exclude: []
  retainVersions: 2
  exampleInputs: []
  config:
    parameters:
      offset:
        stringValue: '0'
  tests:
  - name: ones
    inputs:
    - name: x
      dataType: FP32
      shape:
      - 1
      - 3
      data:
      - 1
      - 1
      - 1
    outputs:
    - name: output
      dataType: FP32
      shape:
      - 1
      - 3
      data:
      - 2
      - 2
      - 2
    tolerance: 0.0001
  skipChecks: []
  allowBreakingChanges: false
  interval: 5m
  suspend: false
  deletionPolicy: Delete
status:
  observedGeneration: 1
  deployed: true
  modelName: adopted
  format: python
  version: 8
  versions:
  - 7
  - 8
  digest: sha256:9188de82450c150183ede5d47c607fe8f74d450758d1cf30161b4d72c8835974
  sizeBytes: 479
  signature:
    inputs:
    - name: x
      dataType: FP32
      shape:
      - -1
      - 3
    outputs:
    - name: output
      dataType: FP32
      shape:
      - -1
      - 3
    maxBatchSize: 8
  notes:
  - 'Not run before publishing: only Triton can run the format python. Any spec.tests
    run on Triton.'
  conditions:
  - type: Ready
    status: 'True'
    reason: Succeeded
    message: Version 8 is deployed.
    observedGeneration: 1
    lastTransitionTime: '2026-12-25T12:22:02Z'
  - type: Deployed
    status: 'True'
    reason: ArtifactsPresent
    message: Version 8 is complete on the volume.
    observedGeneration: 1
    lastTransitionTime: '2026-12-25T12:22:02Z'
  - type: SourceAvailable
    status: 'True'
    reason: Listed
    message: The source was found.
    observedGeneration: 1
    lastTransitionTime: '2026-12-25T12:22:02Z'
