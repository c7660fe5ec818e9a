"""The TritonModel resource. The CRD is generated from these models."""
