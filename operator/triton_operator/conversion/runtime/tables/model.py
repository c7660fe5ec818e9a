"""The Python-backend model that clients of a tabular model call.

This file is published at the top of the version, and the other files of this package in runtime/ beside it.
"""

from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils  # type: ignore[import-not-found]
from runtime.table_model import TableModel  # type: ignore[import-not-found]


class TritonPythonModel:
    """Serves the tabular model in this folder."""

    def initialize(self, args: dict[str, str]) -> None:
        self._model = TableModel(Path(__file__).parent)

    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = [{each.name(): each.as_numpy() for each in request.inputs()} for request in requests]
        return [_response(answer) for answer in self._model.answer(tensors)]


def _response(answer: Any) -> Any:
    if isinstance(answer, ValueError):
        error = pb_utils.TritonError(str(answer), pb_utils.TritonError.INVALID_ARG)
        return pb_utils.InferenceResponse(error=error)
    return pb_utils.InferenceResponse([pb_utils.Tensor(*output) for output in answer.items()])
