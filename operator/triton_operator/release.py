"""Which release this is."""

from functools import cache
from importlib.metadata import version


@cache
def release() -> str:
    return version("triton-model-operator")


@cache
def releases() -> list[str]:
    """Of everything that a verdict on a model depends on."""
    return [release(), version("torch"), version("onnxruntime")]
