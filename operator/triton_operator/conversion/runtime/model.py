"""The Python-backend model that clients of a text model call. Another model in Triton runs its network.

This file is published at the top of the version, and the other files of this package in runtime/ beside it.
"""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from runtime import backend  # type: ignore[import-not-found]
from runtime.text_model import CPU, GPU, TextModel, TextRequest  # type: ignore[import-not-found]

_FOLDER = Path(__file__).parent


class TritonPythonModel:
    """Serves the text model in this folder."""

    def initialize(self, args: dict[str, str]) -> None:
        network = backend.Network(args, _FOLDER)
        settings = json.loads((_FOLDER / "text-model.json").read_bytes())
        if (most := backend.whole_number(args, "MAX_TOKENS")) is not None:
            settings["max_tokens"] = most
        # The network has the same instance groups.
        device = GPU if args["model_instance_kind"] == "GPU" else CPU
        model = TextModel(
            settings, _load_tokenizer(), lambda tensors: network.run(tensors, ["output"])["output"], device
        )
        self._dispatcher = backend.Dispatcher(model, _read)

    def execute(self, requests: list[Any]) -> Any:
        return self._dispatcher.execute(requests)

    def finalize(self) -> None:
        self._dispatcher.finish()


def _load_tokenizer() -> Any:
    """Takes the library that lies beside this file, even if Triton's image has another version."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    spec = importlib.util.spec_from_file_location("tokenizers", _FOLDER / "tokenizers.abi3.so")
    assert spec
    assert spec.loader
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    return library.Tokenizer.from_file(str(_FOLDER / "tokenizer.json"))


def _read(request: Any) -> Any:
    inputs = [backend.input_of(request, name) for name in ("text", "text_pair", "prompt_name")]
    if not inputs[0].size:
        raise ValueError("a request needs at least one text")
    try:
        parameters = json.loads(request.parameters())
    except UnicodeDecodeError:
        raise ValueError("the request's parameters are not UTF-8") from None
    return TextRequest(*inputs, parameters.get("count_tokens") is True)
