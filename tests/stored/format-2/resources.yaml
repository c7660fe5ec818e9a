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
    uri: s3://format-2/v2/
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
  - Published without a trial, because no Triton is configured.
  history:
  - revision: 2
    version: 2
    digest: sha256:9188de82450c150183ede5d47c607fe8f74d450758d1cf30161b4d72c8835974
    source:
      uri: s3://format-2/v2/
      revision: d05767a471efbf25827bf3119a07eb31273322855559ff80ca7d3a42154b5cb1
    time: '2026-12-26T08:36:28Z'
    result: Published
    restorable: true
  - revision: 1
    version: 1
    digest: sha256:596b5eb5e3a101bdb521a6eefc48d47143fd9d29fcd0789e8bc6322c09c18b5f
    source:
      uri: s3://format-2/v1/
      revision: 505b7d59f26e4e9891c0d9b90809d98542e4f875e626ad6a8a5a6f5d49e12146
    time: '2026-12-26T08:36:28Z'
    result: Published
    restorable: true
  conditions:
  - type: Ready
    status: 'True'
    reason: Succeeded
    message: Version 2 is deployed.
    observedGeneration: 2
    lastTransitionTime: '2026-12-26T08:36:28Z'
  - type: Deployed
    status: 'True'
    reason: ArtifactsPresent
    message: Version 2 is complete on the volume.
    observedGeneration: 2
    lastTransitionTime: '2026-12-26T08:36:28Z'
  - type: SourceAvailable
    status: 'True'
    reason: Listed
    message: The source was found.
    observedGeneration: 2
    lastTransitionTime: '2026-12-26T08:36:28Z'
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
  - Published without a trial, because no Triton is configured.
  history:
  - revision: 1
    version: 1
    digest: sha256:44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a
    time: '2026-12-26T08:36:28Z'
    result: Published
    restorable: true
  conditions:
  - type: Ready
    status: 'True'
    reason: Succeeded
    message: Version 1 is deployed.
    observedGeneration: 1
    lastTransitionTime: '2026-12-26T08:36:28Z'
  - type: Deployed
    status: 'True'
    reason: ArtifactsPresent
    message: Version 1 is complete on the volume.
    observedGeneration: 1
    lastTransitionTime: '2026-12-26T08:36:28Z'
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
    uri: s3://format-2/v2/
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
  - Published without a trial, because no Triton is configured.
  history:
  - revision: 1
    version: 8
    digest: sha256:9188de82450c150183ede5d47c607fe8f74d450758d1cf30161b4d72c8835974
    source:
      uri: s3://format-2/v2/
      revision: d05767a471efbf25827bf3119a07eb31273322855559ff80ca7d3a42154b5cb1
    time: '2026-12-26T08:36:28Z'
    result: Published
    restorable: true
  conditions:
  - type: Ready
    status: 'True'
    reason: Succeeded
    message: Version 8 is deployed.
    observedGeneration: 1
    lastTransitionTime: '2026-12-26T08:36:28Z'
  - type: Deployed
    status: 'True'
    reason: ArtifactsPresent
    message: Version 8 is complete on the volume.
    observedGeneration: 1
    lastTransitionTime: '2026-12-26T08:36:28Z'
  - type: SourceAvailable
    status: 'True'
    reason: Listed
    message: The source was found.
    observedGeneration: 1
    lastTransitionTime: '2026-12-26T08:36:28Z'
---
apiVersion: triton-operator.dev/v1alpha1
kind: TritonModel
metadata:
  name: restored
  namespace: default
  generation: 4
  annotations: {}
  finalizers: []
spec:
  source:
    uri: s3://format-2/v2/
    secretRef:
      name: s3
    include: []
    exclude: []
  version: 1
  retainVersions: 2
  exampleInputs: []
  tests: []
  skipChecks: []
  rollbackTo: 1
  allowBreakingChanges: false
  interval: 5m
  suspend: false
  deletionPolicy: Delete
status:
  observedGeneration: 4
  deployed: true
  modelName: restored
  format: python
  version: 1
  versions:
  - 1
  digest: sha256:596b5eb5e3a101bdb521a6eefc48d47143fd9d29fcd0789e8bc6322c09c18b5f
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
  - Published without a trial, because no Triton is configured.
  history:
  - revision: 4
    version: 1
    digest: sha256:596b5eb5e3a101bdb521a6eefc48d47143fd9d29fcd0789e8bc6322c09c18b5f
    source:
      uri: s3://format-2/v1/
      revision: 505b7d59f26e4e9891c0d9b90809d98542e4f875e626ad6a8a5a6f5d49e12146
    time: '2026-12-26T08:36:28Z'
    result: Restored
    restorable: true
  - revision: 3
    digest: sha256:9188de82450c150183ede5d47c607fe8f74d450758d1cf30161b4d72c8835974
    source:
      uri: s3://format-2/v2/
      revision: d05767a471efbf25827bf3119a07eb31273322855559ff80ca7d3a42154b5cb1
    time: '2026-12-26T08:36:28Z'
    result: Refused
    reason: BreakingChange
    restorable: false
  - revision: 2
    version: 1
    digest: sha256:9188de82450c150183ede5d47c607fe8f74d450758d1cf30161b4d72c8835974
    source:
      uri: s3://format-2/v2/
      revision: d05767a471efbf25827bf3119a07eb31273322855559ff80ca7d3a42154b5cb1
    time: '2026-12-26T08:36:28Z'
    result: Published
    restorable: true
  - revision: 1
    version: 1
    digest: sha256:596b5eb5e3a101bdb521a6eefc48d47143fd9d29fcd0789e8bc6322c09c18b5f
    source:
      uri: s3://format-2/v1/
      revision: 505b7d59f26e4e9891c0d9b90809d98542e4f875e626ad6a8a5a6f5d49e12146
    time: '2026-12-26T08:36:28Z'
    result: Published
    restorable: true
  conditions:
  - type: Ready
    status: 'True'
    reason: Succeeded
    message: Version 1 is deployed. It is revision 1, until spec.rollbackTo is removed.
    observedGeneration: 4
    lastTransitionTime: '2026-12-26T08:36:28Z'
  - type: Deployed
    status: 'True'
    reason: ArtifactsPresent
    message: Version 1 is complete on the volume.
    observedGeneration: 4
    lastTransitionTime: '2026-12-26T08:36:28Z'
