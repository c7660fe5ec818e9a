"""What the model.py of a text model and that of an image model need of Triton's Python backend."""

from __future__ import annotations

import fcntl
import json
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils  # type: ignore[import-not-found]

from .turns import Job, RequestCancelled, Turns

_WAIT_SECONDS = 60


class Dispatcher:
    """Answers a batch of small requests at once, and passes each large request to a background thread."""

    def __init__(self, model: Any, read: Callable[[Any], Any]) -> None:
        """`model` is a TextModel or an ImageModel. `read` makes its request of Triton's, or raises a ValueError."""
        self._model, self._read, self._turns = model, read, Turns()

    def execute(self, requests: list[Any]) -> list[Any]:
        """Returns a response for each request, or None for a request that is answered later."""
        small, responses = {}, [None] * len(requests)
        for index, request in enumerate(requests):
            try:
                inputs = self._read(request)
            except ValueError as error:  # if it were raised, Triton would fail the whole batch
                responses[index] = _response_of(error)
                continue
            if request.is_cancelled():  # Triton looks only at the requests that it has not yet put in a batch
                responses[index] = _response_of(RequestCancelled())
            elif self._model.is_large(inputs):
                sender = request.get_response_sender()
                steps = self._model.answer_in_turns(inputs)
                self._turns.add(Job(steps, sender.is_cancelled, partial(_send, sender)))
            else:
                small[index] = inputs
        for index, answer in zip(small, self._model.answer(list(small.values())), strict=True):
            responses[index] = _response_of(answer)
        return responses

    def finish(self) -> None:
        """Waits until every large request has been answered."""
        self._turns.finish()


class Network:
    """Calls the other model in Triton that runs a version's network."""

    def __init__(self, args: dict[str, str], version: Path) -> None:
        """`args` are those of TritonPythonModel.initialize."""
        prefix = _parameters(args)["NETWORK"]
        self._name = prefix + (version / "network-id").read_text(encoding="utf-8")
        self._folder = Path(args["model_repository"]).parent / self._name
        self._lock = _keep_network(self._folder)

    def run(self, tensors: dict[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        """Gives the named outputs. Raises ConnectionError if the network is not loaded."""
        response = self._ask(tensors, outputs)
        if response.has_error() and not pb_utils.is_model_ready(self._name):
            self._await_network()
            response = self._ask(tensors, outputs)
        if response.has_error():
            raise RuntimeError(response.error().message())
        # A tensor's memory goes with the response.
        return {tensor.name(): tensor.as_numpy().copy() for tensor in response.output_tensors()}

    def _ask(self, tensors: dict[str, Any], outputs: Sequence[str]) -> Any:
        return pb_utils.InferenceRequest(
            model_name=self._name,
            inputs=[pb_utils.Tensor(*tensor) for tensor in tensors.items()],
            requested_output_names=list(outputs),
            preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()

    def _await_network(self) -> None:
        """Loads the network, or waits for a poll to load it. Whoever loaded this model may not know of the network.

        A load that is sure to fail is never asked for. The Python backend frees the error of a failed load while
        this process reads it, which can kill the whole server.
        """
        absent = f"the network {self._name} is not loaded"
        if not _loads_on_command():
            deadline = time.monotonic() + _WAIT_SECONDS
            while not pb_utils.is_model_ready(self._name):
                if time.monotonic() > deadline:
                    raise ConnectionError(absent)
                time.sleep(0.05)
        elif not (self._folder / "config.pbtxt").exists():
            raise ConnectionError(f"{absent}: its folder is missing")
        else:
            try:
                pb_utils.load_model(self._name)
            except pb_utils.TritonModelException as error:
                raise ConnectionError(f"{absent}: {error}") from None


def _loads_on_command() -> bool:
    """Says whether Triton is in explicit mode, which only its command line tells a model."""
    command = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    return bool(re.search(rb"--model-control-mode[=\0]explicit", command, re.IGNORECASE))


def _keep_network(folder: Path) -> Any:
    """Takes the lock that keeps the operator from removing the network. It lasts as long as this process."""
    for path in folder.glob("*/network.lock"):
        file = path.open("rb")
        fcntl.flock(file, fcntl.LOCK_SH)
        return file
    return None  # the operator puts a lost network back, and meanwhile each request says what is missing


def _parameters(args: dict[str, str]) -> dict[str, str]:
    stated = json.loads(args["model_config"])["parameters"]
    return {name: value["string_value"] for name, value in stated.items()}


def whole_number(args: dict[str, str], parameter: str) -> int | None:
    """Reads a parameter of the model's config, or gives None if the config lacks it."""
    stated = _parameters(args).get(parameter)
    if stated is not None and not stated.isdecimal():
        raise ValueError(f"the parameter {parameter} is {stated!r}, and must be a whole number")
    return None if stated is None else int(stated)


def input_of(request: Any, name: str) -> Any:
    tensor = pb_utils.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()


def _response_of(answer: Any) -> Any:
    """Makes a response of arrays by name, or of an exception. A ValueError is the client's fault."""
    if not isinstance(answer, Exception):
        return pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in answer.items()])
    codes = pb_utils.TritonError
    kinds = {ValueError: codes.INVALID_ARG, RequestCancelled: codes.CANCELLED}
    code = next((code for kind, code in kinds.items() if isinstance(answer, kind)), codes.INTERNAL)
    return pb_utils.InferenceResponse(error=codes(str(answer), code))


def _send(sender: Any, answer: Any) -> None:
    """Answers a request for which `execute` returns None."""
    sender.send(_response_of(answer), flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
