apiVersion: v2
name: triton-model-operator
description: A Kubernetes operator that gets models from buckets, hubs and registries into NVIDIA Triton
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.29.0-0" # the CRD's CEL rules
keywords: [triton, inference, s3, operator]
