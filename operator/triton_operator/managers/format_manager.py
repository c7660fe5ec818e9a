"""What the managers of the operator's formats have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from triton_operator.errors import invalid_artifact
from triton_operator.inspection.findings import MAX_BATCH_SIZE
from triton_operator.managers.base import TritonModelStorageManager
from triton_operator.managers.sections import lines
from triton_operator.managers.storage_info import ModelStorageInfo
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid

if TYPE_CHECKING:
    from torch import Tensor, nn


class FormatManager(TritonModelStorageManager):
    backend: ClassVar[str] = ""
    """Empty where the config chooses it."""
    identity: ClassVar[Mapping[str, str]] = {}
    """The fields by which Triton recognises the format."""
    filename: ClassVar[str] = ""
    """The main file's usual name. Empty if the format has none."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    runs_here: ClassVar[bool] = False
    batches_by_itself: ClassVar[bool] = False
    """The backend adds dynamic batching to any max_batch_size above 1."""

    def __init__(
        self,
        storage_info: ModelStorageInfo,
        do_dynamic_batching: bool = True,
        *,
        artifacts: Sequence[str] = (),
    ) -> None:
        super().__init__(storage_info, do_dynamic_batching)
        self._artifacts = list(artifacts)

    @classmethod
    def main_file(cls, config: ModelConfig) -> str:
        name: str = config.default_model_filename or cls.filename
        if {"", ".", ".."} & set(name.split("/")) and name:
            raise invalid(f"default_model_filename {name!r} is not a path inside the version's folder.")
        return name

    @classmethod
    def required_files(cls, config: ModelConfig) -> list[str]:
        """In a version's folder, the main file first."""
        return [cls.main_file(config)] if cls.filename else []

    @classmethod
    def check_files(cls, files: Mapping[str, str], config: ModelConfig, where: str) -> None:
        """`files` are those of one version, by their paths in it. `where` names it in messages."""
        for name in cls.required_files(config):
            if name not in files and f"{name}/{cls.filename}" not in files:
                raise invalid_artifact(
                    f"{where} has no {name}, which the {cls.backend} backend needs. It has: "
                    f"{', '.join(sorted(files)[:8]) or 'nothing'}. Add it, or name the model's file in "
                    "spec.config.defaultModelFilename.",
                )
            if name in files:
                cls._check_file(Path(files[name]), name, f"{name} in {where[0].lower()}{where[1:]}")

    @classmethod
    def _check_file(cls, path: Path, name: str, shown: str) -> None:
        """Refuses what can be seen to be the wrong file without loading it."""

    def complete(self, config: ModelConfig) -> list[str]:
        """Adds to a merged config what the files dictate, checks what the backend needs, and gives notes."""
        return []

    def _get_model_artifacts(self) -> list[str]:
        return self._artifacts or self.required_files(ModelConfig())

    def _generate_triton_config_model_info(self) -> list[str]:
        size = MAX_BATCH_SIZE if self._may_batch() else 0
        info = lines(name=self._storage_info.model_name, **self.identity, max_batch_size=size)
        # Protobuf leaves a zero out, and a reader should see that batching is off.
        return [*info, "max_batch_size: 0"] if self._findings and not size else info

    def _generate_extra(self) -> list[str]:
        return []

    def _save_model(self, model: nn.Module, example_inputs: dict[str, Tensor]) -> None:
        raise TypeError(f"{type(self).__name__} deploys existing files; use TorchScriptStorageManager")


def require_tensors(config: ModelConfig, why: str) -> None:
    if not config.input or not config.output:
        raise invalid(
            f"The config lists no inputs or no outputs, and {why}. "
            "List them in spec.config, or in a config.pbtxt beside the model."
        )
