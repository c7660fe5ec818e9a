"""TensorRT: one engine, which only the GPU that it was built for can load."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from triton_operator.formats.base import FormatManager
from triton_operator.formats.content import Content, require_content
from triton_operator.modelconfig import ModelConfig


class TensorRTStorageManager(FormatManager):
    """Manages an engine for the TensorRT backend."""

    backend = "tensorrt"
    identity: ClassVar[Mapping[str, str]] = {"platform": "tensorrt_plan"}
    filename = "model.plan"
    suffixes = (".plan", ".engine", ".trt")
    content = Content.TENSORRT
    completes_config = True

    @classmethod
    def required_files(cls, config: ModelConfig) -> list[str]:
        """Lists the engine, or one for each compute capability if the config names them."""
        return sorted(set(config.cc_model_filenames.values())) or super().required_files(config)

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        require_content(path, shown, "a TensorRT engine", Content.TENSORRT, Content.UNKNOWN)


MANAGER = TensorRTStorageManager
