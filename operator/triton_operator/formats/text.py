"""A text model, as a conversion makes it: Python that tokenises and decodes, and an ONNX network that it calls."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from triton_operator.api.spec import ModelTask
from triton_operator.errors import invalid_artifact
from triton_operator.formats.base import Candidate, Evidence, FormatManager
from triton_operator.managers.sections import lines
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid
from triton_operator.repository import network_folders

if TYPE_CHECKING:
    from torch import Tensor, nn

SETTINGS, TOKENISER, PROOF = "text-model.json", "tokenizer.json", "proof.json"
_GATHERED_TEXTS, _GATHERING_MICROSECONDS = 32, 2000


class TextStorageManager(FormatManager):
    backend = "python"
    identity: ClassVar[Mapping[str, str]] = {"backend": backend}
    filename = "model.py"
    recorded_requests = PROOF

    @classmethod
    def recognise(cls, candidate: Candidate) -> Evidence:
        return (
            Evidence.CERTAIN if {SETTINGS, network_folders.NETWORK} <= candidate.top.keys() else Evidence.NONE
        )

    @classmethod
    def check_files(cls, files: Mapping[str, str], config: ModelConfig, where: str) -> None:
        needed = {
            cls.filename,
            SETTINGS,
            TOKENISER,
            PROOF,
            network_folders.NETWORK_CONFIG,
            network_folders.NETWORK,
        }
        if missing := needed - files.keys():
            raise invalid_artifact(
                f"{where} has no {min(missing)}. The format text is what a checkpoint is converted to: "
                "point source.uri at one, or remove spec.format."
            )

    def complete(self, config: ModelConfig) -> list[str]:
        if not config.max_batch_size or config.HasField("sequence_batching"):
            raise invalid(
                "A text model needs a max_batch_size above 0, and has no sequences. "
                "To keep requests apart, set spec.dynamicBatching to false."
            )
        network_folders.name_in(config)
        return []

    def _may_batch(self) -> bool:
        return True  # the conversion has proven that

    def _max_rows(self) -> int:
        return (self._choices and self._choices.max_batch_size) or super()._max_rows()

    def _generate_triton_config_model_input(self, example_inputs: dict[str, Tensor]) -> list[str]:
        pair = self._settings()["task"] == ModelTask.TEXT_CLASSIFICATION
        return lines(input=[_text("text"), *([_text("text_pair") | {"optional": True}] if pair else ())])

    def _generate_triton_config_model_output(
        self, model: nn.Module, example_inputs: dict[str, Tensor], named_inputs: bool = False
    ) -> list[str]:
        settings = self._settings()
        numbers = {"data_type": "TYPE_FP32", "dims": [settings["size"]]}
        outputs = {
            ModelTask.EMBEDDING: [{"name": "embedding", **numbers}],
            ModelTask.TEXT_CLASSIFICATION: [
                _text("label"),
                {"name": "scores", **numbers},
                {"name": "logits", **numbers},
            ],
            ModelTask.TOKEN_CLASSIFICATION: [_text("entities")],
        }
        return lines(output=outputs[settings["task"]])

    def _generate_triton_config_dynamic_batching(self) -> list[str]:
        stated = self._choices and self._choices.max_batch_size
        batching = {
            "preferred_batch_size": [] if stated else [_GATHERED_TEXTS],
            "max_queue_delay_microseconds": _GATHERING_MICROSECONDS,
        }
        return lines(dynamic_batching=batching) if self.do_dynamic_batching else []

    def _settings(self) -> Any:
        return json.loads(Path(self._storage_info.model_version_path, SETTINGS).read_bytes())


def _text(name: str) -> dict[str, Any]:
    return {"name": name, "data_type": "TYPE_STRING", "dims": [1]}


MANAGER = TextStorageManager
