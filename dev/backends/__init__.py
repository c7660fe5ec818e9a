"""Backends for the local Triton: stand-in loaders for PyTorch and ONNX, and a small custom one."""
