"""PyTorch: a model.py that defines a module, and its state dict."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import ClassVar

from triton_operator.managers.content import Content, require_content
from triton_operator.managers.format_manager import FormatManager, require_tensors
from triton_operator.modelconfig import ModelConfig

RUNTIME = "model.py"


class PyTorchStorageManager(FormatManager):
    backend = "pytorch"
    identity: ClassVar[Mapping[str, str]] = {"backend": backend, "runtime": RUNTIME}
    filename = "model.py"
    suffixes = (".py",)
    runs_here = True

    @classmethod
    def required_files(cls, config: ModelConfig) -> list[str]:
        # Without the weights, Triton silently serves random ones.
        source = cls.main_file(config)
        return [source, str(PurePosixPath(source).with_suffix(".pt"))]

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        if name.endswith(".pt"):
            require_content(path, shown, "a state dict", Content.STATE_DICT)

    def complete(self, config: ModelConfig) -> list[str]:
        require_tensors(config, "the PyTorch backend does not complete them")
        config.runtime = RUNTIME
        # Left to itself, Triton may fill in model.pt, and the runtime would load that as TorchScript.
        config.default_model_filename = self.main_file(config)
        return [
            "Once Triton has loaded this model, it runs later TorchScript models on the same Python runtime."
        ]
