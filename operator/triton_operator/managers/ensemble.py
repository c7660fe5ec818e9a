"""An ensemble: a config that wires other models together, and an empty version folder."""

from collections.abc import Mapping
from typing import ClassVar

from triton_operator.managers.format_manager import FormatManager


class EnsembleStorageManager(FormatManager):
    backend = "ensemble"
    identity: ClassVar[Mapping[str, str]] = {"platform": "ensemble"}

    def _generate_triton_config_inference_mode(self) -> list[str]:
        return []
