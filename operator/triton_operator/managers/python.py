"""Triton's Python backend: a model.py that defines TritonPythonModel."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from triton_operator.errors import invalid_artifact
from triton_operator.limits import MIB
from triton_operator.managers.content import Content, require_content
from triton_operator.managers.format_manager import FormatManager, require_tensors
from triton_operator.modelconfig import ModelConfig

CLASS_NAME = b"TritonPythonModel"
_MAX_SOURCE_BYTES = 16 * MIB


def mentions(path: Path, *words: bytes) -> bool:
    with path.open("rb") as file:
        source = file.read(_MAX_SOURCE_BYTES)
    return any(word in source for word in words)


class PythonStorageManager(FormatManager):
    backend = "python"
    identity: ClassVar[Mapping[str, str]] = {"backend": backend}
    filename = "model.py"
    suffixes = (".py",)

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        require_content(path, shown, "Python source", Content.UNKNOWN)
        if not mentions(path, CLASS_NAME, b"import *"):
            raise invalid_artifact(
                f"{shown} defines no {CLASS_NAME.decode()}. Define that class for the Python backend, "
                "or if the file defines an nn.Module, upload its state dict beside it as model.pt.",
            )

    def complete(self, config: ModelConfig) -> list[str]:
        sources = self._storage_info.model_version_path.rglob("*.py")
        if not config.input and not any(mentions(path, b"auto_complete_config") for path in sources):
            require_tensors(config, "the model has no auto_complete_config")
        return []
