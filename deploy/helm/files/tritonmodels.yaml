apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tritonmodels.triton-operator.dev
spec:
  group: triton-operator.dev
  scope: Namespaced
  names:
    kind: TritonModel
    plural: tritonmodels
    singular: tritonmodel
    shortNames:
    - tm
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Version
      type: integer
      jsonPath: .status.version
    - name: Candidate
      type: string
      jsonPath: .status.candidate.id
    - name: Format
      type: string
      jsonPath: .status.format
    - name: Deployed
      type: boolean
      jsonPath: .status.deployed
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Source
      type: string
      jsonPath: .spec.source.uri
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        type: object
        description: A model that NVIDIA Triton should serve.
        required:
        - spec
        properties:
          spec:
            properties:
              source:
                properties:
                  uri:
                    description: 'One file, an archive or a folder: s3://BUCKET/KEY, hf://ORG/NAME[@REVISION][/PATH],
                      https://HOST/PATH, oci://REGISTRY/NAME:TAG, gs://BUCKET/KEY or az://ACCOUNT/CONTAINER/KEY.
                      Or a model in MLflow''s registry: models:/NAME@ALIAS or models:/NAME/VERSION. Never percent-decoded,
                      except as the URL of a web server. The commands sync and render also take a local path.'
                    maxLength: 8192
                    type: string
                    x-kubernetes-validations:
                    - message: is a local path, which only sync and render take; give a URI such as s3://BUCKET/KEY
                      rule: '!self.matches(r''^(file://[^\x00]+|[^:\x00]+|[./~][^\x00]*)$'')'
                    - message: must be of one of the forms s3://BUCKET/KEY, hf://ORG/NAME[@REVISION][/PATH], https://HOST/PATH,
                        oci://REGISTRY/NAME:TAG, gs://BUCKET/KEY, az://ACCOUNT/CONTAINER/KEY, models:/NAME@ALIAS,
                        models:/NAME/VERSION
                      rule: self.matches(r'^(file://[^\x00]+|[^:\x00]+|[./~][^\x00]*)$|^(s3://[A-Za-z0-9._-]+(/[\s\S]*)?|hf://[A-Za-z0-9._-]+/[A-Za-z0-9._-]+([@:][^/]+)?(/[\s\S]*)?|https?://[^/?#@\s]+([/?#][^\r\n]*)?|oci://[A-Za-z0-9._-]+(:[0-9]+)?/[a-z0-9._/-]+(:[A-Za-z0-9._-]+)?(@sha256:[0-9a-f]{64})?|gs://[A-Za-z0-9._-]+(/[\s\S]*)?|a[zs]://[a-z0-9]+/[a-z0-9$-]+(/[\s\S]*)?|models:/[^/:\r\n]+@[^/@\s]+|models:/[^/:\r\n]+/[0-9]{1,10})$')
                  secretRef:
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        minLength: 1
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        type: string
                        description: Picks a JSON entry of a KServe or ModelMesh storage-config Secret, one of several
                          Google service accounts, or one public key.
                    required:
                    - name
                    type: object
                    description: A Secret in this namespace with the credentials. Without a Secret, the operator's
                      identity is used if the administrator shares it.
                  endpoint:
                    maxLength: 2048
                    type: string
                    description: The store's or MLflow's address. Defaults to the endpoint in the Secret, and then
                      to the operator's.
                  region:
                    maxLength: 64
                    type: string
                    description: An S3 bucket's region. Defaults to the region in the Secret, and then to the operator's
                      region.
                  versionId:
                    type: string
                    description: Pins a single object to one of its versions in S3 or Azure, or generations in GCS.
                  requesterPays:
                    type: boolean
                    description: Accepts the charges of an S3 bucket whose readers pay.
                  sha256:
                    pattern: ^[0-9a-fA-F]{64}$
                    type: string
                    description: The SHA-256 that a single object or archive must have.
                  digest:
                    maxLength: 128
                    type: string
                    description: The digest that the pulled files must have, in whatever store they lie. Copy it
                      from status.sourceDigest.
                    x-kubernetes-validations:
                    - message: 'digest must be blake3: and 64 hexadecimal digits, as in status.sourceDigest'
                      rule: self.matches(r'^\s*(?:blake3:)?([0-9a-fA-F]{64})\s*$')
                  verify:
                    properties:
                      secretRef:
                        properties:
                          name:
                            description: The Secret's name.
                            maxLength: 253
                            minLength: 1
                            pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                            type: string
                          key:
                            type: string
                            description: Picks a JSON entry of a KServe or ModelMesh storage-config Secret, one
                              of several Google service accounts, or one public key.
                        required:
                        - name
                        type: object
                        description: A Secret in this namespace whose entries that end in .pub are the trusted public
                          keys. With key, only that entry is.
                    required:
                    - secretRef
                    type: object
                    description: Requires that the source has a valid OpenSSF model.sig at its top, or beside it
                      if it is a single file.
                  include:
                    description: Globs over paths below a prefix. If given, only matching files are pulled.
                    items:
                      type: string
                    type: array
                  exclude:
                    description: Globs over paths below a prefix. Matching files are not pulled.
                    items:
                      type: string
                    type: array
                required:
                - uri
                type: object
                description: Where the model's files are. Only an ensemble may have none.
              modelName:
                maxLength: 240
                pattern: ^[A-Za-z0-9_][A-Za-z0-9._-]*$
                type: string
                description: The name in Triton. Defaults to metadata.name. Immutable.
              version:
                maximum: 1000000000000000
                minimum: 1
                type: integer
                description: Publishes under this number and retires higher ones. Unset, new content gets the next
                  number.
              versioning:
                enum:
                - Auto
                - Source
                type: string
                description: Auto gives new content the next number, unless the source names its own numbered folder.
                  Source keeps the source's numbered folders as they are, like Triton's own s3://. The default is
                  Auto.
              retainVersions:
                description: How many versions stay in the repository and are served, and how many revisions can
                  be restored. The default is 2.
                maximum: 100
                minimum: 1
                type: integer
              pools:
                items:
                  pattern: ^[a-z0-9]([-a-z0-9]{0,18}[a-z0-9])?$
                  type: string
                maxItems: 32
                type: array
                description: The pools of replicas that serve the model. If unset, the default pool serves it, as
                  does each pool with takesEveryModel.
              format:
                enum:
                - torchscript
                - pytorch
                - onnx
                - python
                - pyfunc
                - text
                - image
                - table
                - torch_aoti
                - tensorrt
                - custom
                - ensemble
                - other
                type: string
                description: The model's format. Detected from its files if unset.
              task:
                enum:
                - Embedding
                - TextClassification
                - TokenClassification
                - ImageClassification
                - ImageEmbedding
                - TabularClassification
                - TabularRegression
                - Tensors
                type: string
                description: What a transformers checkpoint or a tabular model is served for. Detected from its
                  files if unset. Tensors serves the model's own inputs and outputs.
              prompts:
                description: For an embedding model, texts by name that add to or replace the checkpoint's prompts.
                  A request chooses one with prompt_name, and it is put before the text.
                maxProperties: 32
                type: object
                x-kubernetes-validations:
                - message: each prompt needs a name
                  rule: '!('''' in self)'
                additionalProperties:
                  maxLength: 4096
                  type: string
              precision:
                description: What a converted checkpoint or torch program computes in. FP16 is faster on a GPU.
                  Inputs and outputs keep their types. The default is FP32.
                enum:
                - FP32
                - FP16
                type: string
              acceptStockClass:
                description: Serves a checkpoint that names code or settings of its own with transformers' class
                  of the same name, which may answer otherwise. The checkpoint's code is never run.
                type: boolean
              requirements:
                description: The packages that a Python or pyfunc model imports, such as scipy==1.14.1. Their wheels
                  come from the administrator's index.
                items:
                  maxLength: 1000
                  type: string
                maxItems: 256
                type: array
              requirementsFile:
                maxLength: 1024
                type: string
                description: The path of a requirements file in the source. For a package that both name, spec.requirements
                  holds.
              exampleInputs:
                description: Inputs to run the model on, where the file does not reveal them. Named as forward's
                  arguments, or in their order.
                items:
                  description: A named tensor.
                  properties:
                    name:
                      description: The tensor's name.
                      maxLength: 253
                      minLength: 1
                      type: string
                    dataType:
                      description: Triton's data type, with or without the TYPE_ prefix. BYTES is another name for
                        STRING.
                      enum:
                      - BOOL
                      - UINT8
                      - UINT16
                      - UINT32
                      - UINT64
                      - INT8
                      - INT16
                      - INT32
                      - INT64
                      - FP16
                      - FP32
                      - FP64
                      - BF16
                      - STRING
                      - BYTES
                      - TYPE_BOOL
                      - TYPE_UINT8
                      - TYPE_UINT16
                      - TYPE_UINT32
                      - TYPE_UINT64
                      - TYPE_INT8
                      - TYPE_INT16
                      - TYPE_INT32
                      - TYPE_INT64
                      - TYPE_FP16
                      - TYPE_FP32
                      - TYPE_FP64
                      - TYPE_BF16
                      - TYPE_STRING
                      - TYPE_BYTES
                      type: string
                    shape:
                      description: The whole shape, batch axis included.
                      items:
                        minimum: 0
                        type: integer
                      maxItems: 32
                      type: array
                    data:
                      items:
                        x-kubernetes-preserve-unknown-fields: true
                      type: array
                      description: The values, flat, in row-major order.
                  required:
                  - name
                  - dataType
                  - shape
                  type: object
                maxItems: 64
                type: array
              dynamicBatching:
                type: boolean
                description: Whether Triton batches across requests. If unset, batching is on for the models in
                  which inspection finds the rows independent.
              config:
                type: object
                properties:
                  name:
                    type: string
                  platform:
                    type: string
                  backend:
                    type: string
                  runtime:
                    type: string
                  versionPolicy:
                    type: object
                    properties:
                      latest:
                        type: object
                        properties:
                          numVersions:
                            type: integer
                            minimum: 0
                            maximum: 4294967295
                      all:
                        type: object
                      specific:
                        type: object
                        properties:
                          versions:
                            type: array
                            items:
                              x-kubernetes-int-or-string: true
                              pattern: ^-?[0-9]+$
                  maxBatchSize:
                    type: integer
                    minimum: -2147483648
                    maximum: 2147483647
                  input:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                        dataType:
                          type: string
                          enum:
                          - BYTES
                          - BOOL
                          - UINT8
                          - UINT16
                          - UINT32
                          - UINT64
                          - INT8
                          - INT16
                          - INT32
                          - INT64
                          - FP16
                          - FP32
                          - FP64
                          - STRING
                          - BF16
                          - TYPE_BYTES
                          - TYPE_INVALID
                          - TYPE_BOOL
                          - TYPE_UINT8
                          - TYPE_UINT16
                          - TYPE_UINT32
                          - TYPE_UINT64
                          - TYPE_INT8
                          - TYPE_INT16
                          - TYPE_INT32
                          - TYPE_INT64
                          - TYPE_FP16
                          - TYPE_FP32
                          - TYPE_FP64
                          - TYPE_STRING
                          - TYPE_BF16
                        format:
                          type: string
                          enum:
                          - FORMAT_NONE
                          - FORMAT_NHWC
                          - FORMAT_NCHW
                        dims:
                          type: array
                          items:
                            x-kubernetes-int-or-string: true
                            pattern: ^-?[0-9]+$
                        reshape:
                          type: object
                          properties:
                            shape:
                              type: array
                              items:
                                x-kubernetes-int-or-string: true
                                pattern: ^-?[0-9]+$
                        isShapeTensor:
                          type: boolean
                        allowRaggedBatch:
                          type: boolean
                        optional:
                          type: boolean
                        isNonLinearFormatIo:
                          type: boolean
                      required:
                      - name
                  output:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                        dataType:
                          type: string
                          enum:
                          - BYTES
                          - BOOL
                          - UINT8
                          - UINT16
                          - UINT32
                          - UINT64
                          - INT8
                          - INT16
                          - INT32
                          - INT64
                          - FP16
                          - FP32
                          - FP64
                          - STRING
                          - BF16
                          - TYPE_BYTES
                          - TYPE_INVALID
                          - TYPE_BOOL
                          - TYPE_UINT8
                          - TYPE_UINT16
                          - TYPE_UINT32
                          - TYPE_UINT64
                          - TYPE_INT8
                          - TYPE_INT16
                          - TYPE_INT32
                          - TYPE_INT64
                          - TYPE_FP16
                          - TYPE_FP32
                          - TYPE_FP64
                          - TYPE_STRING
                          - TYPE_BF16
                        dims:
                          type: array
                          items:
                            x-kubernetes-int-or-string: true
                            pattern: ^-?[0-9]+$
                        reshape:
                          type: object
                          properties:
                            shape:
                              type: array
                              items:
                                x-kubernetes-int-or-string: true
                                pattern: ^-?[0-9]+$
                        labelFilename:
                          type: string
                        isShapeTensor:
                          type: boolean
                        isNonLinearFormatIo:
                          type: boolean
                      required:
                      - name
                  batchInput:
                    type: array
                    items:
                      type: object
                      properties:
                        kind:
                          type: string
                          enum:
                          - BATCH_ELEMENT_COUNT
                          - BATCH_ACCUMULATED_ELEMENT_COUNT
                          - BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO
                          - BATCH_MAX_ELEMENT_COUNT_AS_SHAPE
                          - BATCH_ITEM_SHAPE
                          - BATCH_ITEM_SHAPE_FLATTEN
                        targetName:
                          type: array
                          items:
                            type: string
                        dataType:
                          type: string
                          enum:
                          - BYTES
                          - BOOL
                          - UINT8
                          - UINT16
                          - UINT32
                          - UINT64
                          - INT8
                          - INT16
                          - INT32
                          - INT64
                          - FP16
                          - FP32
                          - FP64
                          - STRING
                          - BF16
                          - TYPE_BYTES
                          - TYPE_INVALID
                          - TYPE_BOOL
                          - TYPE_UINT8
                          - TYPE_UINT16
                          - TYPE_UINT32
                          - TYPE_UINT64
                          - TYPE_INT8
                          - TYPE_INT16
                          - TYPE_INT32
                          - TYPE_INT64
                          - TYPE_FP16
                          - TYPE_FP32
                          - TYPE_FP64
                          - TYPE_STRING
                          - TYPE_BF16
                        sourceInput:
                          type: array
                          items:
                            type: string
                  batchOutput:
                    type: array
                    items:
                      type: object
                      properties:
                        targetName:
                          type: array
                          items:
                            type: string
                        kind:
                          type: string
                          enum:
                          - BATCH_SCATTER_WITH_INPUT_SHAPE
                        sourceInput:
                          type: array
                          items:
                            type: string
                  optimization:
                    type: object
                    properties:
                      graph:
                        type: object
                        properties:
                          level:
                            type: integer
                            minimum: -2147483648
                            maximum: 2147483647
                      priority:
                        type: string
                        enum:
                        - PRIORITY_DEFAULT
                        - PRIORITY_MAX
                        - PRIORITY_MIN
                      cuda:
                        type: object
                        properties:
                          graphs:
                            type: boolean
                          busyWaitEvents:
                            type: boolean
                          graphSpec:
                            type: array
                            items:
                              type: object
                              properties:
                                batchSize:
                                  type: integer
                                  minimum: -2147483648
                                  maximum: 2147483647
                                input:
                                  type: object
                                  additionalProperties:
                                    type: object
                                    properties:
                                      dim:
                                        type: array
                                        items:
                                          x-kubernetes-int-or-string: true
                                          pattern: ^-?[0-9]+$
                                graphLowerBound:
                                  type: object
                                  properties:
                                    batchSize:
                                      type: integer
                                      minimum: -2147483648
                                      maximum: 2147483647
                                    input:
                                      type: object
                                      additionalProperties:
                                        type: object
                                        properties:
                                          dim:
                                            type: array
                                            items:
                                              x-kubernetes-int-or-string: true
                                              pattern: ^-?[0-9]+$
                          outputCopyStream:
                            type: boolean
                      executionAccelerators:
                        type: object
                        properties:
                          gpuExecutionAccelerator:
                            type: array
                            items:
                              type: object
                              properties:
                                name:
                                  type: string
                                parameters:
                                  type: object
                                  additionalProperties:
                                    type: string
                          cpuExecutionAccelerator:
                            type: array
                            items:
                              type: object
                              properties:
                                name:
                                  type: string
                                parameters:
                                  type: object
                                  additionalProperties:
                                    type: string
                      inputPinnedMemory:
                        type: object
                        properties:
                          enable:
                            type: boolean
                      outputPinnedMemory:
                        type: object
                        properties:
                          enable:
                            type: boolean
                      gatherKernelBufferThreshold:
                        type: integer
                        minimum: 0
                        maximum: 4294967295
                      eagerBatching:
                        type: boolean
                  dynamicBatching:
                    type: object
                    properties:
                      preferredBatchSize:
                        type: array
                        items:
                          type: integer
                          minimum: -2147483648
                          maximum: 2147483647
                      maxQueueDelayMicroseconds:
                        x-kubernetes-int-or-string: true
                        pattern: ^-?[0-9]+$
                      preserveOrdering:
                        type: boolean
                      priorityLevels:
                        x-kubernetes-int-or-string: true
                        pattern: ^-?[0-9]+$
                      defaultPriorityLevel:
                        x-kubernetes-int-or-string: true
                        pattern: ^-?[0-9]+$
                      defaultQueuePolicy:
                        type: object
                        properties:
                          timeoutAction:
                            type: string
                            enum:
                            - REJECT
                            - DELAY
                          defaultTimeoutMicroseconds:
                            x-kubernetes-int-or-string: true
                            pattern: ^-?[0-9]+$
                          allowTimeoutOverride:
                            type: boolean
                          maxQueueSize:
                            type: integer
                            minimum: 0
                            maximum: 4294967295
                      priorityQueuePolicy:
                        type: object
                        additionalProperties:
                          type: object
                          properties:
                            timeoutAction:
                              type: string
                              enum:
                              - REJECT
                              - DELAY
                            defaultTimeoutMicroseconds:
                              x-kubernetes-int-or-string: true
                              pattern: ^-?[0-9]+$
                            allowTimeoutOverride:
                              type: boolean
                            maxQueueSize:
                              type: integer
                              minimum: 0
                              maximum: 4294967295
                  sequenceBatching:
                    type: object
                    properties:
                      direct:
                        type: object
                        properties:
                          maxQueueDelayMicroseconds:
                            x-kubernetes-int-or-string: true
                            pattern: ^-?[0-9]+$
                          minimumSlotUtilization:
                            type: number
                      oldest:
                        type: object
                        properties:
                          maxCandidateSequences:
                            type: integer
                            minimum: -2147483648
                            maximum: 2147483647
                          preferredBatchSize:
                            type: array
                            items:
                              type: integer
                              minimum: -2147483648
                              maximum: 2147483647
                          maxQueueDelayMicroseconds:
                            x-kubernetes-int-or-string: true
                            pattern: ^-?[0-9]+$
                          preserveOrdering:
                            type: boolean
                      maxSequenceIdleMicroseconds:
                        x-kubernetes-int-or-string: true
                        pattern: ^-?[0-9]+$
                      controlInput:
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              type: string
                            control:
                              type: array
                              items:
                                type: object
                                properties:
                                  kind:
                                    type: string
                                    enum:
                                    - CONTROL_SEQUENCE_START
                                    - CONTROL_SEQUENCE_READY
                                    - CONTROL_SEQUENCE_END
                                    - CONTROL_SEQUENCE_CORRID
                                  int32FalseTrue:
                                    type: array
                                    items:
                                      type: integer
                                      minimum: -2147483648
                                      maximum: 2147483647
                                  fp32FalseTrue:
                                    type: array
                                    items:
                                      type: number
                                  boolFalseTrue:
                                    type: array
                                    items:
                                      type: boolean
                                  dataType:
                                    type: string
                                    enum:
                                    - BYTES
                                    - BOOL
                                    - UINT8
                                    - UINT16
                                    - UINT32
                                    - UINT64
                                    - INT8
                                    - INT16
                                    - INT32
                                    - INT64
                                    - FP16
                                    - FP32
                                    - FP64
                                    - STRING
                                    - BF16
                                    - TYPE_BYTES
                                    - TYPE_INVALID
                                    - TYPE_BOOL
                                    - TYPE_UINT8
                                    - TYPE_UINT16
                                    - TYPE_UINT32
                                    - TYPE_UINT64
                                    - TYPE_INT8
                                    - TYPE_INT16
                                    - TYPE_INT32
                                    - TYPE_INT64
                                    - TYPE_FP16
                                    - TYPE_FP32
                                    - TYPE_FP64
                                    - TYPE_STRING
                                    - TYPE_BF16
                      state:
                        type: array
                        items:
                          type: object
                          properties:
                            inputName:
                              type: string
                            outputName:
                              type: string
                            dataType:
                              type: string
                              enum:
                              - BYTES
                              - BOOL
                              - UINT8
                              - UINT16
                              - UINT32
                              - UINT64
                              - INT8
                              - INT16
                              - INT32
                              - INT64
                              - FP16
                              - FP32
                              - FP64
                              - STRING
                              - BF16
                              - TYPE_BYTES
                              - TYPE_INVALID
                              - TYPE_BOOL
                              - TYPE_UINT8
                              - TYPE_UINT16
                              - TYPE_UINT32
                              - TYPE_UINT64
                              - TYPE_INT8
                              - TYPE_INT16
                              - TYPE_INT32
                              - TYPE_INT64
                              - TYPE_FP16
                              - TYPE_FP32
                              - TYPE_FP64
                              - TYPE_STRING
                              - TYPE_BF16
                            dims:
                              type: array
                              items:
                                x-kubernetes-int-or-string: true
                                pattern: ^-?[0-9]+$
                            initialState:
                              type: array
                              items:
                                type: object
                                properties:
                                  dataType:
                                    type: string
                                    enum:
                                    - BYTES
                                    - BOOL
                                    - UINT8
                                    - UINT16
                                    - UINT32
                                    - UINT64
                                    - INT8
                                    - INT16
                                    - INT32
                                    - INT64
                                    - FP16
                                    - FP32
                                    - FP64
                                    - STRING
                                    - BF16
                                    - TYPE_BYTES
                                    - TYPE_INVALID
                                    - TYPE_BOOL
                                    - TYPE_UINT8
                                    - TYPE_UINT16
                                    - TYPE_UINT32
                                    - TYPE_UINT64
                                    - TYPE_INT8
                                    - TYPE_INT16
                                    - TYPE_INT32
                                    - TYPE_INT64
                                    - TYPE_FP16
                                    - TYPE_FP32
                                    - TYPE_FP64
                                    - TYPE_STRING
                                    - TYPE_BF16
                                  dims:
                                    type: array
                                    items:
                                      x-kubernetes-int-or-string: true
                                      pattern: ^-?[0-9]+$
                                  zeroData:
                                    type: boolean
                                  dataFile:
                                    type: string
                                  name:
                                    type: string
                            useSameBufferForInputOutput:
                              type: boolean
                            useGrowableMemory:
                              type: boolean
                      iterativeSequence:
                        type: boolean
                  ensembleScheduling:
                    type: object
                    properties:
                      step:
                        type: array
                        items:
                          type: object
                          properties:
                            modelName:
                              type: string
                            modelVersion:
                              x-kubernetes-int-or-string: true
                              pattern: ^-?[0-9]+$
                            inputMap:
                              type: object
                              additionalProperties:
                                type: string
                            outputMap:
                              type: object
                              additionalProperties:
                                type: string
                            modelNamespace:
                              type: string
                      maxInflightRequests:
                        type: integer
                        minimum: 0
                        maximum: 4294967295
                  instanceGroup:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                        kind:
                          type: string
                          enum:
                          - KIND_AUTO
                          - KIND_GPU
                          - KIND_CPU
                          - KIND_MODEL
                        count:
                          type: integer
                          minimum: -2147483648
                          maximum: 2147483647
                        rateLimiter:
                          type: object
                          properties:
                            resources:
                              type: array
                              items:
                                type: object
                                properties:
                                  name:
                                    type: string
                                  global:
                                    type: boolean
                                  count:
                                    type: integer
                                    minimum: 0
                                    maximum: 4294967295
                            priority:
                              type: integer
                              minimum: 0
                              maximum: 4294967295
                        gpus:
                          type: array
                          items:
                            type: integer
                            minimum: -2147483648
                            maximum: 2147483647
                        secondaryDevices:
                          type: array
                          items:
                            type: object
                            properties:
                              kind:
                                type: string
                                enum:
                                - KIND_NVDLA
                              deviceId:
                                x-kubernetes-int-or-string: true
                                pattern: ^-?[0-9]+$
                        profile:
                          type: array
                          items:
                            type: string
                        passive:
                          type: boolean
                        hostPolicy:
                          type: string
                  defaultModelFilename:
                    type: string
                  ccModelFilenames:
                    type: object
                    additionalProperties:
                      type: string
                  metricTags:
                    type: object
                    additionalProperties:
                      type: string
                  parameters:
                    type: object
                    additionalProperties:
                      type: object
                      properties:
                        stringValue:
                          type: string
                  modelWarmup:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                        batchSize:
                          type: integer
                          minimum: 0
                          maximum: 4294967295
                        inputs:
                          type: object
                          additionalProperties:
                            type: object
                            properties:
                              dataType:
                                type: string
                                enum:
                                - BYTES
                                - BOOL
                                - UINT8
                                - UINT16
                                - UINT32
                                - UINT64
                                - INT8
                                - INT16
                                - INT32
                                - INT64
                                - FP16
                                - FP32
                                - FP64
                                - STRING
                                - BF16
                                - TYPE_BYTES
                                - TYPE_INVALID
                                - TYPE_BOOL
                                - TYPE_UINT8
                                - TYPE_UINT16
                                - TYPE_UINT32
                                - TYPE_UINT64
                                - TYPE_INT8
                                - TYPE_INT16
                                - TYPE_INT32
                                - TYPE_INT64
                                - TYPE_FP16
                                - TYPE_FP32
                                - TYPE_FP64
                                - TYPE_STRING
                                - TYPE_BF16
                              dims:
                                type: array
                                items:
                                  x-kubernetes-int-or-string: true
                                  pattern: ^-?[0-9]+$
                              zeroData:
                                type: boolean
                              randomData:
                                type: boolean
                              inputDataFile:
                                type: string
                        count:
                          type: integer
                          minimum: 0
                          maximum: 4294967295
                  modelOperations:
                    type: object
                    properties:
                      opLibraryFilename:
                        type: array
                        items:
                          type: string
                  modelTransactionPolicy:
                    type: object
                    properties:
                      decoupled:
                        type: boolean
                  modelRepositoryAgents:
                    type: object
                    properties:
                      agents:
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              type: string
                            parameters:
                              type: object
                              additionalProperties:
                                type: string
                  responseCache:
                    type: object
                    properties:
                      enable:
                        type: boolean
                  modelMetrics:
                    type: object
                    properties:
                      metricControl:
                        type: array
                        items:
                          type: object
                          properties:
                            metricIdentifier:
                              type: object
                              properties:
                                family:
                                  type: string
                            histogramOptions:
                              type: object
                              properties:
                                buckets:
                                  type: array
                                  items:
                                    type: number
                description: Triton's ModelConfig in camelCase, merged over the generated or bundled config.
              tests:
                description: Requests with expected answers. A change that fails one is refused.
                items:
                  description: A request and the answer that it must get.
                  properties:
                    name:
                      description: Names the test in messages.
                      maxLength: 253
                      minLength: 1
                      type: string
                    inputs:
                      description: The request. Every input needs data.
                      items:
                        description: A named tensor.
                        properties:
                          name:
                            description: The tensor's name.
                            maxLength: 253
                            minLength: 1
                            type: string
                          dataType:
                            description: Triton's data type, with or without the TYPE_ prefix. BYTES is another
                              name for STRING.
                            enum:
                            - BOOL
                            - UINT8
                            - UINT16
                            - UINT32
                            - UINT64
                            - INT8
                            - INT16
                            - INT32
                            - INT64
                            - FP16
                            - FP32
                            - FP64
                            - BF16
                            - STRING
                            - BYTES
                            - TYPE_BOOL
                            - TYPE_UINT8
                            - TYPE_UINT16
                            - TYPE_UINT32
                            - TYPE_UINT64
                            - TYPE_INT8
                            - TYPE_INT16
                            - TYPE_INT32
                            - TYPE_INT64
                            - TYPE_FP16
                            - TYPE_FP32
                            - TYPE_FP64
                            - TYPE_BF16
                            - TYPE_STRING
                            - TYPE_BYTES
                            type: string
                          shape:
                            description: The whole shape, batch axis included.
                            items:
                              minimum: 0
                              type: integer
                            maxItems: 32
                            type: array
                          data:
                            items:
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                            description: The values, flat, in row-major order.
                        required:
                        - name
                        - dataType
                        - shape
                        type: object
                      maxItems: 64
                      type: array
                    outputs:
                      description: Expected outputs; others are ignored. Without data, only the type and shape are
                        compared.
                      items:
                        description: A named tensor.
                        properties:
                          name:
                            description: The tensor's name.
                            maxLength: 253
                            minLength: 1
                            type: string
                          dataType:
                            description: Triton's data type, with or without the TYPE_ prefix. BYTES is another
                              name for STRING.
                            enum:
                            - BOOL
                            - UINT8
                            - UINT16
                            - UINT32
                            - UINT64
                            - INT8
                            - INT16
                            - INT32
                            - INT64
                            - FP16
                            - FP32
                            - FP64
                            - BF16
                            - STRING
                            - BYTES
                            - TYPE_BOOL
                            - TYPE_UINT8
                            - TYPE_UINT16
                            - TYPE_UINT32
                            - TYPE_UINT64
                            - TYPE_INT8
                            - TYPE_INT16
                            - TYPE_INT32
                            - TYPE_INT64
                            - TYPE_FP16
                            - TYPE_FP32
                            - TYPE_FP64
                            - TYPE_BF16
                            - TYPE_STRING
                            - TYPE_BYTES
                            type: string
                          shape:
                            description: The whole shape, batch axis included.
                            items:
                              minimum: 0
                              type: integer
                            maxItems: 32
                            type: array
                          data:
                            items:
                              x-kubernetes-preserve-unknown-fields: true
                            type: array
                            description: The values, flat, in row-major order.
                        required:
                        - name
                        - dataType
                        - shape
                        type: object
                      maxItems: 64
                      type: array
                    text:
                      type: string
                      description: A text model's input, in place of inputs.
                    textPair:
                      type: string
                      description: A text model's second input, such as the passage for a query.
                    image:
                      maxLength: 8192
                      minLength: 1
                      type: string
                      description: 'An image model''s input, in place of inputs: a JPEG, PNG or WebP file, named
                        as file is.'
                    row:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      description: 'A tabular model''s input, in place of inputs: a value for each column. A column
                        that is left out has a gap.'
                    label:
                      x-kubernetes-int-or-string: true
                      description: The label that is expected.
                    value:
                      type: number
                      description: The value that is expected of a regression.
                    entities:
                      items:
                        properties:
                          word:
                            description: The part of the text that the entity covers.
                            type: string
                          label:
                            description: The entity's label, without B- or I-.
                            type: string
                        required:
                        - word
                        - label
                        type: object
                      type: array
                      description: All the entities that are expected, in order.
                    file:
                      maxLength: 8192
                      minLength: 1
                      type: string
                      description: 'An .npz of inputs and expected outputs by name, in place of both: a path in
                        the source, or a URI in the source''s store that is read with the source''s credentials.'
                    tolerance:
                      minimum: 0
                      type: number
                      description: A floating-point value may differ by this much, or by this fraction of the expected
                        value if that is more. If unset, it is 0.0001, and on a GPU or in FP16 a value may also
                        differ by 2% of the output's largest.
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: a test needs either file, or both inputs and outputs, or text, an image or a row and
                      what it is to get
                    rule: has(self.file) != (has(self.text) || has(self.image) || has(self.row) || has(self.inputs)
                      && size(self.inputs) > 0) && has(self.file) != (has(self.label) || has(self.value) || has(self.entities)
                      || has(self.outputs) && size(self.outputs) > 0)
                maxItems: 64
                type: array
              evaluation:
                properties:
                  data:
                    description: 'A .parquet, .csv, .jsonl or .npz file whose columns are named after the model''s
                      inputs: a URI in any store, or a path in the source.'
                    maxLength: 8192
                    minLength: 1
                    type: string
                  secretRef:
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        minLength: 1
                        pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                        type: string
                      key:
                        type: string
                        description: Picks a JSON entry of a KServe or ModelMesh storage-config Secret, one of several
                          Google service accounts, or one public key.
                    required:
                    - name
                    type: object
                    description: A Secret with the credentials for the data. Without it, data in the source's store
                      is read as the source is, and other data with the operator's identity if the administrator
                      shares it.
                  target:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The column of right answers. Agreement and Latency need none.
                  output:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: The output to evaluate, where the model has several that would fit.
                  agreeBy:
                    enum:
                    - Label
                    - Cosine
                    - Tolerance
                    type: string
                    description: 'What Agreement is: the share of equal labels, the mean cosine, or the share of
                      rows within the tolerance. Chosen by the output if unset.'
                  tolerance:
                    default: 0.001
                    description: 'For Agreement by Tolerance: a value may differ by this much, or by this fraction
                      of the served version''s value if that is more.'
                    minimum: 0
                    type: number
                  require:
                    description: The bounds. A change that misses any of them is refused.
                    items:
                      description: A metric, and the bounds that a change must meet on it.
                      properties:
                        metric:
                          enum:
                          - Accuracy
                          - F1
                          - AUC
                          - MAE
                          - RMSE
                          - Agreement
                          - Latency
                          type: string
                          description: F1 is the macro average. Agreement is with the served version. Latency is
                            the median for one row, in milliseconds.
                        min:
                          type: number
                          description: The lowest value that passes. It also holds for a first version.
                        max:
                          type: number
                          description: The highest value that passes. It also holds for a first version.
                        maxDrop:
                          minimum: 0
                          type: number
                          description: How much worse than the served version's the value may be. With nothing served,
                            this passes.
                        maxRatio:
                          minimum: 0
                          type: number
                          description: The most times the served version's MAE, RMSE or Latency that passes. With
                            nothing served, this passes.
                      required:
                      - metric
                      type: object
                      x-kubernetes-validations:
                      - message: Agreement is already measured against the served version; give it min
                        rule: self.metric != 'Agreement' || !has(self.maxDrop) && !has(self.maxRatio)
                      - message: maxRatio applies only to MAE, RMSE and Latency; use maxDrop
                        rule: self.metric in ['MAE', 'RMSE', 'Latency', 'Agreement'] || !has(self.maxRatio)
                      - message: a requirement needs min, max, maxDrop or maxRatio
                        rule: has(self.min) || has(self.max) || has(self.maxDrop) || has(self.maxRatio)
                    maxItems: 16
                    minItems: 1
                    type: array
                required:
                - data
                - require
                type: object
                x-kubernetes-validations:
                - message: target is required for every metric but Agreement and Latency
                  rule: has(self.target) || self.require.all(r, r.metric in ['Agreement', 'Latency'])
                description: Data on which a change and the served version are measured in the trial. A change that
                  misses a bound is refused.
              approval:
                description: With Manual, a change that has passed every check waits as status.candidate until spec.approved
                  names it. The default is Automatic.
                enum:
                - Automatic
                - Manual
                type: string
              approved:
                maxLength: 64
                type: string
                description: The status.candidate.id of the change to publish. It releases no other change.
              skipChecks:
                description: 'Checks to leave out: Determinism, Batching (trust the config), Run (never execute
                  the model in the operator), Config (do not validate it), Finite (NaN or infinity is a legitimate
                  answer), Trial (do not load it under another name first).'
                items:
                  enum:
                  - Determinism
                  - Batching
                  - Run
                  - Config
                  - Finite
                  - Trial
                  type: string
                type: array
              rollbackTo:
                minimum: 1
                type: integer
                description: A revision from status.history. While set, its files and config are served from the
                  volume, whatever the source holds.
              allowBreakingChanges:
                description: 'Allows a change that existing clients would not survive: other tensors, or a converted
                  model''s labels or preprocessing.'
                type: boolean
              interval:
                description: How often the source and the volume are checked, such as 30s or 1h. The default is
                  5m.
                maxLength: 32
                pattern: ^(([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                type: string
                x-kubernetes-validations:
                - message: interval must be at least 1s
                  rule: duration(self) >= duration('1s')
              progressDeadline:
                description: How long failures may be retried before the model is reported as Stalled. The retries
                  go on. The default is 10m.
                maxLength: 32
                pattern: ^(([0-9]+(?:\.[0-9]+)?)(ms|s|m|h))+$
                type: string
              suspend:
                description: Stops reconciling. Deletion still proceeds.
                type: boolean
              deletionPolicy:
                description: Whether deleting the resource removes the model, or leaves its files unowned. The default
                  is Delete.
                enum:
                - Delete
                - Retain
                type: string
            type: object
            x-kubernetes-validations:
            - message: source is required, except for an ensemble defined by config.ensembleScheduling
              rule: has(self.source) || (has(self.config) && has(self.config.ensembleScheduling))
            - message: modelName is immutable
              rule: has(self.modelName) == has(oldSelf.modelName) && (!has(self.modelName) || self.modelName ==
                oldSelf.modelName)
            description: The model to serve.
          status:
            properties:
              observedGeneration:
                default: -1
                description: The generation that this status is about; -1 before the first pass.
                type: integer
              deployed:
                type: boolean
                description: Whether the version's folder, its config and every artifact exist on the volume.
              modelName:
                type: string
                description: The name in Triton.
              format:
                enum:
                - torchscript
                - pytorch
                - onnx
                - python
                - pyfunc
                - text
                - image
                - table
                - torch_aoti
                - tensorrt
                - custom
                - ensemble
                - other
                type: string
                description: The format of the published version.
              version:
                type: integer
                description: The published version, which unversioned requests reach.
              versions:
                items:
                  type: integer
                type: array
                description: Every version in the repository.
              digest:
                type: string
                description: Identifies the published version's content.
              revisionDigest:
                type: string
                description: Identifies the config and the files of all versions. After a wipe, only such a copy
                  is taken from a mirror.
              sourceRevision:
                type: string
                description: The commit, digest, version or ETag that the published version was pulled from. For
                  models:/, the version in the registry.
              sourceDigest:
                type: string
                description: Identifies the source's files that the published version was made from. As source.digest,
                  it pins them.
              signedBy:
                properties:
                  key:
                    description: The name that the public key had in its Secret or folder.
                    type: string
                  fingerprint:
                    description: The SHA-256 of the public key, in PEM as openssl writes it.
                    type: string
                required:
                - key
                - fingerprint
                type: object
                description: The key that signed the published version's source. The condition Verified says whether
                  it is still trusted.
              sizeBytes:
                type: integer
                description: The size of the published version and the files beside it.
              signature:
                properties:
                  inputs:
                    description: The tensors of a request.
                    items:
                      properties:
                        name:
                          description: The name that clients use.
                          type: string
                        dataType:
                          description: 'The data type, as a request spells it: BYTES for text.'
                          type: string
                        shape:
                          description: The whole shape; -1 is any size.
                          items:
                            type: integer
                          type: array
                        optional:
                          type: boolean
                          description: True for an input that a request may leave out.
                      required:
                      - name
                      - dataType
                      - shape
                      type: object
                    type: array
                  outputs:
                    description: The tensors of an answer.
                    items:
                      properties:
                        name:
                          description: The name that clients use.
                          type: string
                        dataType:
                          description: 'The data type, as a request spells it: BYTES for text.'
                          type: string
                        shape:
                          description: The whole shape; -1 is any size.
                          items:
                            type: integer
                          type: array
                        optional:
                          type: boolean
                          description: True for an input that a request may leave out.
                      required:
                      - name
                      - dataType
                      - shape
                      type: object
                    type: array
                  maxBatchSize:
                    description: The most rows in a request; 0 if Triton does not batch.
                    type: integer
                required:
                - inputs
                - outputs
                - maxBatchSize
                type: object
                description: The tensors in the published config.
              conversion:
                properties:
                  task:
                    enum:
                    - Embedding
                    - TextClassification
                    - TokenClassification
                    - ImageClassification
                    - ImageEmbedding
                    - TabularClassification
                    - TabularRegression
                    - Tensors
                    type: string
                    description: What the model is served for.
                  largestDifference:
                    description: The largest difference that was found between the answers of the original and of
                      the converted model.
                    type: number
                  precision:
                    type: string
                    description: Present if the model was converted to compute in FP16.
                    enum:
                    - FP16
                  preprocessing:
                    type: string
                    description: What a client must do to an image that it sends as pixel_values.
                required:
                - task
                - largestDifference
                type: object
                description: Present if the published version was converted from what the source holds.
              packages:
                items:
                  type: string
                type: array
                description: The packages of the published version, each as NAME==VERSION.
              evaluation:
                properties:
                  version:
                    description: The number of the evaluated version, or the number that it would have had.
                    type: integer
                  servedVersion:
                    type: integer
                    description: The version that it was compared with.
                  rows:
                    type: integer
                    description: The number of rows in the data.
                  passed:
                    description: Whether every bound was met.
                    type: boolean
                  message:
                    type: string
                    description: Why the metrics could not be computed.
                  metrics:
                    items:
                      properties:
                        metric:
                          enum:
                          - Accuracy
                          - F1
                          - AUC
                          - MAE
                          - RMSE
                          - Agreement
                          - Latency
                          type: string
                          description: What was measured.
                        ensemble:
                          type: string
                          description: The ensemble that was measured with the change as its member. Absent for
                            the model's own metrics.
                        value:
                          type: number
                          description: The value for the evaluated version. Absent for Agreement if nothing was
                            served.
                        served:
                          type: number
                          description: The value for the version that was served at the time.
                        missed:
                          type: string
                          description: The bounds that the value misses. Absent if it meets them all.
                      required:
                      - metric
                      type: object
                    type: array
                    description: Each required metric.
                required:
                - version
                - passed
                type: object
                description: 'The last evaluation: of a change, or of the published version after an edit of spec.evaluation
                  or its data.'
              candidate:
                properties:
                  id:
                    description: The value for spec.approved. It depends only on the model's files and the spec.
                    type: string
                  version:
                    description: The version that an approval would publish.
                    type: integer
                  modelName:
                    type: string
                    description: The name under which the replicas serve the candidate meanwhile. Absent if it had
                      no trial.
                  url:
                    type: string
                    description: Where to send requests to the candidate. Absent unless Triton's Service is known.
                required:
                - id
                - version
                type: object
                description: The change that has passed every check, and waits for spec.approved.
              notes:
                items:
                  type: string
                type: array
                description: What inspection and the trial concluded, and why.
              url:
                type: string
                description: Where clients send requests. Absent unless Triton's Service is known.
              exampleRequest:
                type: string
                description: A curl command that asks the model. Outside the cluster, set TRITON_URL first. Absent
                  if the inputs are unknown.
              history:
                items:
                  properties:
                    revision:
                      description: The number of this change. spec.rollbackTo takes this number.
                      type: integer
                    version:
                      type: integer
                      description: The version that the change published.
                    digest:
                      type: string
                      description: Identifies the content, if the change got as far as being checked.
                    source:
                      properties:
                        uri:
                          description: The source's URI at the time.
                          type: string
                        revision:
                          type: string
                          description: 'What the source held: a commit, a manifest''s digest, an object''s version
                            or ETag, or a digest of a prefix''s listing.'
                      required:
                      - uri
                      type: object
                      description: Where the content came from.
                    time:
                      type: string
                      description: When the change ended.
                      format: date-time
                    result:
                      description: How the change ended. Restored means that spec.rollbackTo brought it back.
                      enum:
                      - Published
                      - Restored
                      - Refused
                      type: string
                    reason:
                      type: string
                      description: Why the change was refused, in one word.
                    restorable:
                      description: Whether spec.rollbackTo can bring this revision back.
                      type: boolean
                    id:
                      type: string
                      description: 'Identifies the files and the spec, as status.candidate.id does. Present only
                        with spec.evaluation or approval: Manual.'
                    metrics:
                      items:
                        properties:
                          metric:
                            enum:
                            - Accuracy
                            - F1
                            - AUC
                            - MAE
                            - RMSE
                            - Agreement
                            - Latency
                            type: string
                            description: What was measured.
                          ensemble:
                            type: string
                            description: The ensemble that was measured with the change as its member. Absent for
                              the model's own metrics.
                          value:
                            type: number
                            description: The value for the evaluated version. Absent for Agreement if nothing was
                              served.
                          served:
                            type: number
                            description: The value for the version that was served at the time.
                          missed:
                            type: string
                            description: The bounds that the value misses. Absent if it meets them all.
                        required:
                        - metric
                        type: object
                      type: array
                      description: What the change's evaluation measured.
                  required:
                  - revision
                  - result
                  - restorable
                  type: object
                type: array
                description: The last ten changes, newest first, and any older change that can still be restored.
              servers:
                properties:
                  loaded:
                    description: Replicas that serve the version.
                    type: integer
                  total:
                    description: Known replicas.
                    type: integer
                  waiting:
                    type: integer
                    description: Known replicas whose pods take no traffic. They do not count against Ready.
                  devices:
                    items:
                      type: string
                    type: array
                    description: 'Where those replicas that serve the version run it: CPU, GPU, or ChosenByModel
                      for KIND_MODEL. An ensemble has its members'' devices.'
                  message:
                    type: string
                    description: Why a pod takes no traffic, and any kill for memory or death of the model's process
                      in the last hour.
                required:
                - loaded
                - total
                type: object
                description: How many Triton replicas serve the version. Absent if no Triton is configured.
              progress:
                properties:
                  bytesDone:
                    description: Bytes downloaded so far.
                    type: integer
                  bytesTotal:
                    description: Bytes in the source.
                    type: integer
                required:
                - bytesDone
                - bytesTotal
                type: object
                description: How far the download has got. Present only while the model is being pulled.
              retryingSince:
                type: string
                description: When the failures that are being retried began. spec.progressDeadline counts from here.
                format: date-time
              lastHandledReconcileAt:
                type: string
                description: The last value of the requestedAt annotation that was acted on.
              conditions:
                description: The state of the model.
                items:
                  properties:
                    type:
                      description: AwaitingApproval, Deployed, Loaded, Ready, Reconciling, Stalled, SourceAvailable
                        or Verified.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: Why, in one word.
                      type: string
                    message:
                      description: What went wrong, why, and how to fix it; or what is being done. Absent where
                        the reason says it all.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that this condition is about. A true Deployed, Loaded or SourceAvailable
                        has none if it is the status's own.
                    lastTransitionTime:
                      type: string
                      description: When its status last changed.
                      format: date-time
                  required:
                  - type
                  - status
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
            type: object
            description: What is on the volume and in Triton.
            default:
              observedGeneration: -1
