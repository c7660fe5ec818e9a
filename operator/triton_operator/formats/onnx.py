"""ONNX: model.onnx, and any external data beside it."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from triton_operator.formats.base import Evidence, FormatManager, SourceVersion
from triton_operator.formats.content import Content, require_content


class OnnxStorageManager(FormatManager):
    """Manages a model for the ONNX Runtime backend."""

    backend = "onnxruntime"
    identity: ClassVar[Mapping[str, str]] = {"platform": "onnxruntime_onnx"}
    filename = "model.onnx"
    suffixes = (".onnx",)
    content = Content.ONNX
    inspector = "onnx"
    library = "onnxruntime"
    completes_config = True

    @classmethod
    def recognise(cls, source: SourceVersion) -> Evidence:
        if not source.backend and f"{cls.filename}/{cls.filename}" in source.files:
            return Evidence.FOLDER_NAME
        return super().recognise(source)

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        require_content(path, shown, "an ONNX model", Content.ONNX, Content.UNKNOWN)


MANAGER = OnnxStorageManager
