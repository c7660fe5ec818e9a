"""Serves an MLflow model on Triton's Python backend, by way of a process that has only the model's own packages.

The backend has already imported its numpy, and most models were logged with another. The operator publishes this
file behind package_loader.py, which sets PACKAGES_FOLDER.
"""

import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils  # type: ignore[import-not-found]

_FOLDER = Path(__file__).parent


class TritonPythonModel:
    """Passes each request to the model's process."""

    def initialize(self, args: "dict[str, str]") -> None:
        self._start()

    def execute(self, requests: "list[Any]") -> "list[Any]":
        return [self._answer(request) for request in requests]

    def finalize(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        program = _FOLDER / "triton_operator_pyfunc_process.py"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", program, globals()["PACKAGES_FOLDER"], str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        outcome, detail = self._receive()
        if outcome != "loaded":
            self.finalize()
            raise RuntimeError(f"mlflow.pyfunc cannot load the model: {detail}")

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            return "failed", f"the model's process ended with status {self._process.wait()}"

    def _answer(self, request: Any) -> Any:
        try:
            if self._process.poll() is not None:
                self._start()
            self._connection.send({each.name(): _packed(each.as_numpy()) for each in request.inputs()})
            outcome, detail = self._receive()
        except (OSError, RuntimeError) as error:
            outcome, detail = "failed", str(error)
        if outcome == "answered":
            return pb_utils.InferenceResponse([pb_utils.Tensor(name, _array(*each)) for name, each in detail])
        codes = pb_utils.TritonError
        return pb_utils.InferenceResponse(
            error=codes(detail, codes.INVALID_ARG if outcome == "invalid" else codes.INTERNAL)
        )


def _packed(array: Any) -> "tuple[str, tuple[int, ...], Any]":
    """Writes an array in Python's own types, since one numpy may not read another's pickles."""
    return array.dtype.str, array.shape, array.ravel().tolist() if array.dtype == object else array.tobytes()


def _array(kind: str, shape: "tuple[int, ...]", data: Any) -> Any:
    flat = np.array(data, object) if isinstance(data, list) else np.frombuffer(data, kind).copy()
    return flat.reshape(shape)
