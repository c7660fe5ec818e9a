"""A tabular model, as a conversion makes it: steps and their arrays, and the Python that runs them with numpy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field

from triton_operator.formats.base import Evidence, SourceVersion
from triton_operator.formats.converted import PROOF, ConvertedManager, require_batch_axis
from triton_operator.managers.sections import lines
from triton_operator.modelconfig import ModelConfig

if TYPE_CHECKING:
    from torch import Tensor, nn

SETTINGS = "table-model.json"


class _Tensor(BaseModel):
    """An input or an output, with `size` values in each row."""

    name: str
    data_type: Literal["BOOL", "BYTES", "FP32", "FP64"]
    size: int = Field(gt=0, lt=2**31)
    optional: bool = False

    def entry(self) -> dict[str, Any]:
        data_type = f"TYPE_{self.data_type.replace('BYTES', 'STRING')}"
        entry = {"name": self.name, "data_type": data_type, "dims": [self.size]}
        return entry | ({"optional": True} if self.optional else {})


class _Settings(BaseModel):
    """What the sandbox wrote of the model's tensors. It is checked, because a pickle may have written anything."""

    inputs: list[_Tensor]
    outputs: list[_Tensor]
    labels: list[str]


class TableStorageManager(ConvertedManager):
    """Writes the config of a tabular model from the settings that its conversion left in the version."""

    converted_files = (SETTINGS,)
    not_converted = (
        "The format table is what a model of XGBoost, LightGBM or scikit-learn is converted to: "
        "point source.uri at such a model, or remove spec.format."
    )

    @classmethod
    def recognise(cls, source: SourceVersion) -> Evidence:
        return Evidence.CERTAIN if {SETTINGS, PROOF, cls.filename} <= source.top.keys() else Evidence.NONE

    def complete(self, config: ModelConfig) -> list[str]:
        require_batch_axis(config, "A tabular model")
        return []

    def labels(self) -> Sequence[str] | None:
        return self._settings.labels or None

    def _may_batch(self) -> bool:
        return True  # no step lets one row affect another

    def _generate_triton_config_model_input(self, example_inputs: dict[str, Tensor]) -> list[str]:
        return lines(input=[each.entry() for each in self._settings.inputs])

    def _generate_triton_config_model_output(
        self, model: nn.Module, example_inputs: dict[str, Tensor], named_inputs: bool = False
    ) -> list[str]:
        return lines(output=[each.entry() for each in self._settings.outputs])

    def _generate_triton_config_inference_mode(self) -> list[str]:
        return lines(instance_group=[{"count": 1, "kind": "KIND_CPU"}])

    @cached_property
    def _settings(self) -> _Settings:
        return self._read_settings(SETTINGS, _Settings)


MANAGER = TableStorageManager
