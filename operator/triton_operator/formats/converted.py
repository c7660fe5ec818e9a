"""What the formats that a conversion makes have in common: text, image and tabular models."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, TypeVar

from pydantic import BaseModel, ValidationError

from triton_operator.errors import invalid_artifact
from triton_operator.formats.base import FormatManager
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid

PROOF = "proof.json"
"""The file of a version with the library's answers to some requests, which the trial requires of Triton."""
RUNTIME = "runtime"
"""The folder of a version with the modules that its model.py imports."""
T = TypeVar("T", bound=BaseModel)


class ConvertedManager(FormatManager):
    """Manages a model that the operator's own model.py serves on the Python backend."""

    backend = "python"
    identity: ClassVar[Mapping[str, str]] = {"backend": backend}
    filename = "model.py"
    recorded_requests = PROOF
    converted_files: ClassVar[tuple[str, ...]]
    """The files that each version needs, beside model.py and PROOF."""
    not_converted: ClassVar[str]
    """The advice for a source that lacks one of those files."""

    @classmethod
    def check_files(cls, files: Mapping[str, str], config: ModelConfig, where: str) -> None:
        if missing := {cls.filename, PROOF, *cls.converted_files} - files.keys():
            raise invalid_artifact(f"{where} has no {min(missing)}. {cls.not_converted}")

    def _max_rows(self) -> int:
        return (self._choices and self._choices.max_batch_size) or super()._max_rows()

    def _read_settings(self, name: str, kind: type[T]) -> T:
        """Reads and checks a file that the conversion left in the version."""
        try:
            return kind.model_validate_json(Path(self._storage_info.model_version_path, name).read_bytes())
        except ValidationError:
            raise invalid_artifact(
                f"{name} is not as a conversion writes it. Save the model again."
            ) from None


def require_batch_axis(config: ModelConfig, model: str) -> None:
    """Refuses a config whose requests are not batches of independent rows. `model` is the message's subject."""
    if not config.max_batch_size or config.HasField("sequence_batching"):
        raise invalid(
            f"{model} needs a max_batch_size above 0, and has no sequences. "
            "To keep requests apart, set spec.dynamicBatching to false."
        )
