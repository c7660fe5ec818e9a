"""Has one replica answer a list of texts, in as many calls as the model's batch size needs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2  # type: ignore[import-untyped]

from triton_operator.api.text_models import COUNT_TOKENS, TOKEN_COUNT
from triton_operator.gateway.errors import Rejection
from triton_operator.gateway.models import ServedModel
from triton_operator.gateway.pools import Connection, Failed
from triton_operator.limits import MIB

_CALL_BYTES = 4 * MIB


@dataclass(frozen=True)
class Question:
    """What a route wants of a model: the texts of each input, all equally many, and the FP32 outputs to read."""

    inputs: Mapping[str, Sequence[bytes]]
    outputs: Sequence[str]


@dataclass(frozen=True)
class Answer:
    """What a model answered to a Question, with a row for each text."""

    outputs: Mapping[str, NDArray[np.float32]]
    tokens: list[int] | None
    """For each row, the tokens that the model read. None unless the model counted them in every row."""


async def answer(connection: Connection, model: ServedModel, question: Question) -> Answer:
    """Asks for every row. Raises Failed if the model is replaced meanwhile, so that no answer mixes two versions."""
    parts: dict[str, list[bytes]] = {}
    version, count = None, 0
    for rows in _batches(question, model.max_batch_size):
        try:
            reply = await connection.infer(_request(model, question, rows))
        except Rejection as error:
            counted = f" (counting from item {rows.start} of the list)" if rows.start else ""
            raise Rejection(400, f"The model refused the request: {error.message}{counted}.") from None
        if version not in (None, reply.model_version):
            raise Failed("the model was replaced during the request")
        version, count = reply.model_version, rows.stop
        for tensor, raw in zip(reply.outputs, reply.raw_output_contents, strict=True):
            parts.setdefault(tensor.name, []).append(raw)
    outputs = {
        name: np.frombuffer(b"".join(parts[name]), "<f4").reshape(count, -1) for name in question.outputs
    }
    for name, values in outputs.items():
        if model.size not in (-1, values.shape[1]) or not np.isfinite(values).all():
            raise Rejection(500, f"The model's {name} is not {model.size} finite numbers for each text.")
    tokens = np.frombuffer(b"".join(parts.get(TOKEN_COUNT, ())), "<i4").tolist()
    return Answer(outputs, tokens if len(tokens) == count else None)


def _batches(question: Question, most_rows: int) -> Iterator[range]:
    """Splits the rows by number and by size. A rerank repeats its query in each row, so its rows can be large."""
    sizes = [sum(map(len, row)) for row in zip(*question.inputs.values(), strict=True)]
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and (index - start == most_rows or total + size > _CALL_BYTES):
            yield range(start, index)
            start, total = index, 0
        total += size
    yield range(start, len(sizes))


def _request(model: ServedModel, question: Question, rows: range) -> Any:
    request = service_pb2.ModelInferRequest(model_name=model.name)
    for name, texts in question.inputs.items():
        tensor = request.inputs.add(name=name, datatype="BYTES", shape=(len(rows), 1))
        tensor.contents.bytes_contents.extend(texts[rows.start : rows.stop])
    for name in question.outputs:
        request.outputs.add(name=name)
    if model.counts_tokens:
        request.parameters[COUNT_TOKENS].bool_param = True
        request.outputs.add(name=TOKEN_COUNT)
    return request
