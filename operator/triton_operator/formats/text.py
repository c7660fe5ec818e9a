"""A text model, as a conversion makes it: Python that tokenises and decodes, and an ONNX network that it calls."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from triton_operator.api import text_models
from triton_operator.api.spec import ModelTask
from triton_operator.formats.base import Evidence, SourceVersion
from triton_operator.formats.converted import ConvertedManager, require_batch_axis
from triton_operator.managers.sections import lines
from triton_operator.modelconfig import ModelConfig
from triton_operator.repository import network_folders

if TYPE_CHECKING:
    from torch import Tensor, nn

SETTINGS, TOKENISER = "text-model.json", "tokenizer.json"
GATHERED_TEXTS = 128
"""The most texts of separate requests that Triton gathers, from those that arrived while the model was busy."""


@dataclass(frozen=True)
class _Settings:
    """What a text model's config depends on."""

    takes_pairs: bool
    outputs: dict[str, int | None]
    """The size of each output. An output of text has none."""
    labels: Sequence[str]
    description: dict[str, str] = field(default_factory=dict)
    """The parameters from which a client learns what the model does."""
    counts_tokens: bool = True
    gathered_texts: int = GATHERED_TEXTS
    queue_microseconds: int = 0


class TextStorageManager(ConvertedManager):
    """Writes the config of a text model from the settings that its conversion left in the version."""

    converted_files = (SETTINGS, TOKENISER, network_folders.NETWORK_CONFIG, network_folders.NETWORK)
    not_converted = (
        "The format text is what a checkpoint is converted to: "
        "point source.uri at one, or remove spec.format."
    )

    @classmethod
    def recognise(cls, source: SourceVersion) -> Evidence:
        return Evidence.CERTAIN if {SETTINGS, network_folders.NETWORK} <= source.top.keys() else Evidence.NONE

    def complete(self, config: ModelConfig) -> list[str]:
        require_batch_axis(config, "A text model")
        for name, value in self._settings.description.items():
            config.parameters[name].string_value = value
        return network_folders.adapt(config)

    def labels(self) -> Collection[str] | None:
        if "entities" in self._settings.outputs:  # an entity's label is its tag without a prefix such as B-
            return {tag.split("-", 1)[-1] for tag in self._settings.labels}
        return self._settings.labels or None

    def _may_batch(self) -> bool:
        return True  # the conversion proved that rows do not affect each other

    def _generate_triton_config_model_input(self, example_inputs: dict[str, Tensor]) -> list[str]:
        optional = ["text_pair"] if self._settings.takes_pairs else []
        optional += [text_models.PROMPT_NAME] if text_models.PROMPTS in self._settings.description else []
        return lines(input=[_text("text"), *(_text(name) | {"optional": True} for name in optional)])

    def _generate_triton_config_model_output(
        self, model: nn.Module, example_inputs: dict[str, Tensor], named_inputs: bool = False
    ) -> list[str]:
        outputs = [
            {"name": name, "data_type": "TYPE_FP32", "dims": [size]} if size else _text(name)
            for name, size in self._settings.outputs.items()
        ]
        if self._settings.counts_tokens:
            outputs.append({"name": text_models.TOKEN_COUNT, "data_type": "TYPE_INT32", "dims": [1]})
        return lines(output=outputs)

    def _generate_triton_config_dynamic_batching(self) -> list[str]:
        stated = self._choices and self._choices.max_batch_size
        batching = {
            "preferred_batch_size": [] if stated else [self._settings.gathered_texts],
            "max_queue_delay_microseconds": self._settings.queue_microseconds,
        }
        return lines(dynamic_batching=batching) if self.do_dynamic_batching else []

    @cached_property
    def _settings(self) -> _Settings:
        stored = json.loads(Path(self._storage_info.model_version_path, SETTINGS).read_bytes())
        return _read(stored) if "prompts" in stored else _read_format_2(stored)


def _read(stored: dict[str, Any]) -> _Settings:
    description = {text_models.TASK: stored["task"]}
    if stored["task"] == ModelTask.EMBEDDING:
        names = sorted(filter(None, stored["prompts"]))
        description[text_models.PROMPTS] = json.dumps(names, ensure_ascii=False)
    if "activation" in stored:
        description[text_models.ACTIVATION] = stored["activation"]
    return _Settings(stored["takes_pairs"], stored["outputs"], stored.get("labels", ()), description)


def _read_format_2(stored: dict[str, Any]) -> _Settings:
    """Reads a text model that format 2 stored. Its serving code has no named prompts and counts no tokens."""
    task, size = stored["task"], stored["size"]
    outputs: dict[str, dict[str, int | None]] = {
        "Embedding": {"embedding": size},
        "TextClassification": {"label": None, "scores": size, "logits": size},
        "TokenClassification": {"entities": None},
    }
    return _Settings(
        task == "TextClassification",
        outputs[task],
        stored.get("labels", ()),
        counts_tokens=False,
        gathered_texts=32,
        queue_microseconds=2000,
    )


def _text(name: str) -> dict[str, Any]:
    return {"name": name, "data_type": "TYPE_STRING", "dims": [1]}


MANAGER = TextStorageManager
