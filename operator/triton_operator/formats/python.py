"""Triton's Python backend: a model.py that defines TritonPythonModel."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

from triton_operator.errors import invalid_artifact
from triton_operator.formats.base import Candidate, Evidence, FormatManager, require_tensors
from triton_operator.formats.content import Content, require_content
from triton_operator.formats.folders import Layout
from triton_operator.limits import MIB
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository.tree import SourceTree

_CLASS_NAME = b"TritonPythonModel"
_STUB = "triton_python_backend_stub"
_MAX_SOURCE_BYTES = 16 * MIB


def _mentions(path: Path, *words: bytes) -> bool:
    with path.open("rb") as file:
        source = file.read(_MAX_SOURCE_BYTES)
    return any(word in source for word in words)


def refuse_own_stub(tree: SourceTree) -> None:
    if _STUB in tree.files:
        raise invalid_artifact(
            f"The source has its own {_STUB}, and files are published without the executable bit. "
            "Install it in Triton's image, and leave it out with source.exclude."
        )


class PythonStorageManager(FormatManager):
    backend = "python"
    identity: ClassVar[Mapping[str, str]] = {"backend": backend}
    filename = "model.py"
    suffixes = (".py",)
    is_script = True

    @classmethod
    def recognise(cls, candidate: Candidate) -> Evidence:
        script = candidate.top.get(cls.filename)
        if not candidate.backend and script and cls.holds_model(script):
            return Evidence.CODE
        return super().recognise(candidate)

    @classmethod
    def holds_model(cls, path: Path) -> bool:
        return _mentions(path, _CLASS_NAME)

    @classmethod
    def place_files(cls, layout: Layout, tree: SourceTree, config: ModelConfig) -> Layout:
        refuse_own_stub(tree)
        return super().place_files(layout, tree, config)

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        require_content(path, shown, "Python source", Content.UNKNOWN)
        if not _mentions(path, _CLASS_NAME, b"import *"):
            raise invalid_artifact(
                f"{shown} defines no {_CLASS_NAME.decode()}. Define that class for the Python backend, "
                "or if the file defines an nn.Module, upload its state dict beside it as model.pt.",
            )

    def complete(self, config: ModelConfig) -> list[str]:
        sources = self._storage_info.model_version_path.rglob("*.py")
        if not config.input and not any(_mentions(path, b"auto_complete_config") for path in sources):
            require_tensors(config, "the model has no auto_complete_config")
        return []


MANAGER = PythonStorageManager
