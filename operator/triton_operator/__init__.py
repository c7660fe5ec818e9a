"""Gets models from S3 into NVIDIA Triton."""
