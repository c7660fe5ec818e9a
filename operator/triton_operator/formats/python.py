"""Triton's Python backend: a model.py that defines TritonPythonModel."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import ClassVar

from triton_operator.errors import invalid_artifact
from triton_operator.formats.base import Evidence, FormatManager, SourceVersion, require_tensors
from triton_operator.formats.content import Content, require_content
from triton_operator.limits import MIB
from triton_operator.modelconfig import ModelConfig

SERVED = Path(__file__).parent / "served"
"""The scripts that the operator publishes for Triton to run."""

_CLASS_NAME = b"TritonPythonModel"
_WHOLE_CLASS = (
    b"class TritonPythonModel:",
    b"class TritonPythonModel():",
    b"class TritonPythonModel(object):",
)
_MAX_SOURCE_BYTES = 16 * MIB


def original_of(script: str) -> str:
    """Returns the name under which a script is published when the loader of its packages takes its own."""
    return str(PurePosixPath(script).with_suffix(".original.py"))


def _mentions(path: Path, *words: bytes) -> bool:
    with path.open("rb") as file:
        source = file.read(_MAX_SOURCE_BYTES)
    return any(word in source for word in words)


class PythonStorageManager(FormatManager):
    """Manages a user's own model for the Python backend."""

    backend = "python"
    identity: ClassVar[Mapping[str, str]] = {"backend": backend}
    filename = "model.py"
    suffixes = (".py",)
    is_script = True
    takes_packages = True

    @classmethod
    def recognise(cls, source: SourceVersion) -> Evidence:
        script = source.top.get(cls.filename)
        if not source.backend and script and cls.holds_model(script):
            return Evidence.CODE
        return super().recognise(source)

    @classmethod
    def holds_model(cls, path: Path) -> bool:
        return _mentions(path, _CLASS_NAME)

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        require_content(path, shown, "Python source", Content.UNKNOWN)
        if not _mentions(path, _CLASS_NAME, b"import *"):
            raise invalid_artifact(
                f"{shown} defines no {_CLASS_NAME.decode()}. Define that class for the Python backend, "
                "or if the file defines an nn.Module, upload its state dict beside it as model.pt.",
            )

    def complete(self, config: ModelConfig) -> list[str]:
        if not (config.input or config.output) and self.lists_every_tensor(config):
            require_tensors(config, "the model has no auto_complete_config")
        return []

    def lists_every_tensor(self, config: ModelConfig) -> bool:
        folder = self._storage_info.model_version_path
        if any(_mentions(path, b"auto_complete_config") for path in folder.rglob("*.py")):
            return False
        # A class that is imported or inherited may get that method from an installed package.
        scripts = (folder / name for main in [self.main_file(config)] for name in (main, original_of(main)))
        return any(script.is_file() and _mentions(script, *_WHOLE_CLASS) for script in scripts)


MANAGER = PythonStorageManager
