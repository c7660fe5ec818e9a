"""Answers images, or pixels that a client has prepared, with a network that takes pixels."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MOST_HELD = 32
"""The pixels of at most this many images are held at once. A request with more rows is large."""
# The images in one run of the network. A CPU slows down once a run's tensors outgrow its caches.
CPU_RUN, GPU_RUN = 4, MOST_HELD

Array = Any
Outputs = dict[str, Array]


@dataclass(frozen=True)
class Request:
    """A request's tensors, of which a valid request has exactly one."""

    image: Array | None
    pixel_values: Array | None

    @property
    def rows(self) -> int:
        return max((len(each) for each in (self.image, self.pixel_values) if each is not None), default=0)


class ImageModel:
    """Decodes the images of requests, and gathers their pixels into runs of the network."""

    def __init__(
        self, decode: Callable[[bytes, str], Array], network: Callable[[Array], Outputs], run_rows: int
    ) -> None:
        """`decode` takes a file and the name that an error is to give it."""
        self._decode, self._network, self._run_rows = decode, network, run_rows
        # Images are decoded one at a time, since that may take far more memory than their tensors do.
        self._decoding = threading.Lock()

    def answer(self, requests: Sequence[Request]) -> list[Outputs | Exception]:
        """Answers requests that are not large in shared runs. Each gets its outputs, or its own error."""
        answers: dict[int, Outputs | Exception] = {}
        for group in _groups(requests):
            decoded = {}
            for index in group:
                try:
                    decoded[index] = self._pixels(requests[index], 0, MOST_HELD)
                except Exception as error:
                    answers[index] = error.with_traceback(None)
            try:
                answers |= self._shared_runs(decoded) if decoded else {}
            except Exception as error:
                answers |= dict.fromkeys(decoded, error.with_traceback(None))
        return [answers[index] for index in range(len(requests))]

    def is_large(self, request: Request) -> bool:
        return request.rows > MOST_HELD

    def answer_in_turns(self, request: Request) -> Generator[None, None, Outputs]:
        """Answers a large request, and yields after each run of the network."""
        parts = []
        for start in range(0, request.rows, self._run_rows):
            parts.append(self._network(self._pixels(request, start, start + self._run_rows)))
            yield
        return _joined(parts)

    def _shared_runs(self, decoded: dict[int, Array]) -> dict[int, Outputs]:
        pixels, size = np.concatenate(list(decoded.values())), self._run_rows
        outputs = _joined(
            [self._network(pixels[start : start + size]) for start in range(0, len(pixels), size)]
        )
        ends = np.cumsum([len(each) for each in decoded.values()])
        return {
            index: {name: array[end - len(rows) : end] for name, array in outputs.items()}
            for (index, rows), end in zip(decoded.items(), ends, strict=True)
        }

    def _pixels(self, request: Request, start: int, end: int) -> Array:
        if (request.image is None) == (request.pixel_values is None) or not request.rows:
            raise ValueError("a request needs either image or pixel_values, with at least one row")
        if request.image is None:
            assert request.pixel_values is not None
            if np.isnan(request.pixel_values[start:end]).any():  # which a pooling may hide behind a label
                raise ValueError("pixel_values must not hold NaN")
            return request.pixel_values[start:end]
        rows = []
        for index, data in enumerate(request.image.ravel()[start:end], start):
            with self._decoding:
                rows.append(self._decode(data, f"image {index}"))
        return np.stack(rows)


def _groups(requests: Sequence[Request]) -> Iterator[list[int]]:
    """Yields the indexes of consecutive requests that have at most MOST_HELD rows together."""
    group: list[int] = []
    for index, request in enumerate(requests):
        if sum(requests[each].rows for each in group) + request.rows > MOST_HELD:
            yield group
            group = []
        group.append(index)
    yield group


def _joined(parts: Sequence[Outputs]) -> Outputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
