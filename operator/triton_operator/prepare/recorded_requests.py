"""Hands the requests that a conversion recorded to the trial, in batches that the model's config allows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from triton_operator.inspection.exchanges import Exchange, Packed, read_exchanges, write_exchanges


def copy_in_batches(source: Path, target: Path, max_batch_size: int) -> None:
    """Copies a file of exchanges, and splits each request that has more rows than Triton would take."""
    recorded = read_exchanges(source)
    requests = tuple(part for each in recorded.requests for part in _batches(each, max_batch_size))
    write_exchanges(target, replace(recorded, requests=requests))


def _batches(exchange: Exchange, most: int) -> Iterator[Exchange]:
    rows = exchange.inputs[0].shape[0]
    if not 0 < most < rows:
        yield exchange
        return
    for first in range(0, rows, most):
        inputs, outputs = (
            tuple(_rows(each, first, min(first + most, rows)) for each in tensors)
            for tensors in (exchange.inputs, exchange.outputs)
        )
        yield replace(exchange, inputs=inputs, outputs=outputs)


def _rows(tensor: Packed, first: int, end: int) -> Packed:
    width = math.prod(tensor.shape[1:])
    values = list(tensor.values())[first * width : end * width]
    return Packed.of(tensor.name, tensor.data_type, (end - first, *tensor.shape[1:]), values)
