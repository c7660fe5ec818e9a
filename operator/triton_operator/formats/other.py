"""The format `other`: a model for any backend that Triton has installed. The operator does not check its files.

If the config names no backend, the operator writes in the backend that Triton would choose. Triton may take it from
the model's name, which is different in a trial.
"""

import os
from collections.abc import Collection

from triton_operator.formats.base import Evidence, FormatManager, SourceVersion
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid

_BY_FILE = {
    "model.savedmodel": {"platform": "tensorflow_savedmodel"},
    "model.graphdef": {"platform": "tensorflow_graphdef"},
    "model.xml": {"backend": "openvino"},
}
# Each of these files marks one of the other formats, whatever lies beside it.
_CLAIMED = {"model.plan", "model.onnx", "model.pt", "model.pt2", "model.py"}


def implied_by_file(config: ModelConfig, entries: Collection[str]) -> dict[str, str]:
    """Returns the backend or platform that Triton infers from the names in a version's folder, as config fields."""
    names = [config.default_model_filename] if config.default_model_filename else entries
    return next((fields for name, fields in _BY_FILE.items() if name in names), {})


def implied_by_name(config: ModelConfig, model: str) -> dict[str, str]:
    """Returns the config fields that Triton infers from a model's name, such as the backend dali from pre.dali."""
    backend = "" if config.default_model_filename else model.partition(".")[2]
    return {"backend": backend, "default_model_filename": f"model.{backend}"} if backend else {}


class OtherStorageManager(FormatManager):
    """Manages a model whose config chooses a backend that the operator has no format for."""

    @classmethod
    def recognise(cls, source: SourceVersion) -> Evidence:
        config, entries = source.config, {path.partition("/")[0] for path in source.files}
        named = implied_by_name(config, source.name).get("default_model_filename") in entries
        implied = _CLAIMED.isdisjoint(entries) and (named or implied_by_file(config, entries))
        return Evidence.ANY_BACKEND if source.backend or implied else Evidence.NONE

    def complete(self, config: ModelConfig) -> list[str]:
        if config.backend or config.platform:
            return []
        info = self._storage_info
        by_file = implied_by_file(config, os.listdir(info.model_version_path))
        if not (fields := by_file or implied_by_name(config, info.model_name)):
            raise invalid(
                "The format other needs a backend. Name it in spec.config.backend, or in config.pbtxt."
            )
        config.MergeFrom(ModelConfig(**fields))
        backend = config.backend or config.platform
        return [
            f"The backend is {backend}, as Triton takes it from the model's {'files' if by_file else 'name'}."
        ]


MANAGER = OtherStorageManager
