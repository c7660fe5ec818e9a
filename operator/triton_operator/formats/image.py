"""An image model, as a conversion makes it: Python that decodes and preprocesses, and an ONNX network that it calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, Field

from triton_operator.formats.base import Evidence, SourceVersion
from triton_operator.formats.converted import ConvertedManager
from triton_operator.managers.sections import lines
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid
from triton_operator.repository import network_folders

if TYPE_CHECKING:
    from torch import Tensor, nn

SETTINGS = "image-model.json"
_Size = Annotated[int, Field(gt=0, lt=2**31)]


class _Settings(BaseModel):
    """What the sandbox wrote of the model's tensors. It is checked, because a pickle may have written anything."""

    shape: list[_Size]
    """Of one image's pixels."""
    outputs: dict[str, _Size | None]
    """The size of each output. An output of text has none."""
    labels: list[str]


class ImageStorageManager(ConvertedManager):
    """Writes the config of an image model from the settings that its conversion left in the version."""

    converted_files = (SETTINGS, network_folders.NETWORK_CONFIG, network_folders.NETWORK)
    not_converted = (
        "The format image is what a checkpoint with a usual image processor is converted to: "
        "point source.uri at such a checkpoint, or remove spec.format."
    )
    takes_packages = True  # a Pillow for another Python than the operator's

    @classmethod
    def recognise(cls, source: SourceVersion) -> Evidence:
        return Evidence.CERTAIN if {SETTINGS, network_folders.NETWORK} <= source.top.keys() else Evidence.NONE

    def complete(self, config: ModelConfig) -> list[str]:
        if config.HasField("sequence_batching"):
            raise invalid("An image model has no sequences. Remove sequenceBatching from spec.config.")
        return network_folders.adapt(config)

    def labels(self) -> Sequence[str] | None:
        return self._settings.labels or None

    def _may_batch(self) -> bool:
        # The conversion proved that rows do not affect each other.
        return not (self._choices and self._choices.max_batch_size == 0)

    def _generate_triton_config_model_input(self, example_inputs: dict[str, Tensor]) -> list[str]:
        # A client that knows the model as an ONNX file may read its shape off the first input.
        inputs = [self._entry("pixel_values", self._settings.shape), self._entry("image", None)]
        return lines(input=[each | {"optional": True} for each in inputs])

    def _generate_triton_config_model_output(
        self, model: nn.Module, example_inputs: dict[str, Tensor], named_inputs: bool = False
    ) -> list[str]:
        sizes = self._settings.outputs
        return lines(output=[self._entry(name, [size] if size else None) for name, size in sizes.items()])

    def _entry(self, name: str, shape: list[int] | None) -> dict[str, Any]:
        """Describes a tensor whose rows are numbers of this shape, or else one string each."""
        rows = [] if self._has_batch_axis() else [-1]
        return {
            "name": name,
            "data_type": "TYPE_FP32" if shape else "TYPE_STRING",
            "dims": rows + (shape or [1]),
        }

    @cached_property
    def _settings(self) -> _Settings:
        return self._read_settings(SETTINGS, _Settings)


MANAGER = ImageStorageManager
