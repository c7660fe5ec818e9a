"""The Python-backend model that clients of a text model call. It has another model run the network."""

import importlib.util
import json
import os
import time
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils  # type: ignore[import-not-found]
from text_model import TextModel, Unavailable  # type: ignore[import-not-found]

_FOLDER = Path(__file__).parent
_WAIT_SECONDS = 60


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        prefix = json.loads(args["model_config"])["parameters"]["NETWORK"]["string_value"]
        self._network = prefix + (_FOLDER / "network-id").read_text(encoding="utf-8")
        settings = json.loads((_FOLDER / "text-model.json").read_bytes())
        self._model = TextModel(settings, _load_tokenizer(), self._run)

    def execute(self, requests: list[Any]) -> list[Any]:
        answers = self._model.answer([(_input(each, "text"), _input(each, "text_pair")) for each in requests])
        return [
            pb_utils.InferenceResponse(error=_error(answer))
            if isinstance(answer, Exception)
            else pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in answer.items()])
            for answer in answers
        ]

    def _run(self, tensors: dict[str, Any]) -> Any:
        response = self._ask(tensors)
        if response.has_error() and not pb_utils.is_model_ready(self._network):
            self._await_network()
            response = self._ask(tensors)
        if response.has_error():
            raise RuntimeError(response.error().message())
        return response.output_tensors()[0].as_numpy().copy()  # its memory goes with the response

    def _ask(self, tensors: dict[str, Any]) -> Any:
        return pb_utils.InferenceRequest(
            model_name=self._network,
            inputs=[pb_utils.Tensor(*tensor) for tensor in tensors.items()],
            requested_output_names=["output"],
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()

    def _await_network(self) -> None:
        """Whoever loaded this model may not know of its network, and a poll loads the two in any order."""
        try:
            pb_utils.load_model(self._network)
        except pb_utils.TritonModelException as error:
            deadline = time.monotonic() + _WAIT_SECONDS * ("polling" in str(error))
            while not pb_utils.is_model_ready(self._network):
                if time.monotonic() > deadline:
                    raise Unavailable(f"the network {self._network} is not loaded: {error}") from None
                time.sleep(0.05)


def _load_tokenizer() -> Any:
    """Takes the library that lies beside this file, even if Triton's image has another version."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    spec = importlib.util.spec_from_file_location("tokenizers", _FOLDER / "tokenizers.abi3.so")
    assert spec
    assert spec.loader
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    return library.Tokenizer.from_file(str(_FOLDER / "tokenizer.json"))


def _input(request: Any, name: str) -> Any:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


def _error(error: Exception) -> Any:
    codes = pb_utils.TritonError
    return codes(str(error), codes.INVALID_ARG if isinstance(error, ValueError) else codes.INTERNAL)
