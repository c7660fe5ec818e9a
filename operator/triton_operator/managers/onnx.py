"""ONNX: model.onnx, and any external data beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from triton_operator.managers.content import Content, require_content
from triton_operator.managers.format_manager import FormatManager


class OnnxStorageManager(FormatManager):
    backend = "onnxruntime"
    identity: ClassVar[Mapping[str, str]] = {"platform": "onnxruntime_onnx"}
    filename = "model.onnx"
    suffixes = (".onnx",)
    runs_here = True
    batches_by_itself = True

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        require_content(path, shown, "an ONNX model", Content.ONNX, Content.UNKNOWN)
