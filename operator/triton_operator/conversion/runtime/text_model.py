"""Answers texts with a network that takes tokens.

Texts are sorted by size and taken in *portions*. Each portion is tokenised in one call, while the network runs on the
portion before it. A portion's rows of similar length are then padded together, and make one *run* of the network.

A later release proves a published version again by running that version's own copy of this file. So TextModel's
constructor and its `answer` are a stored format.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .decoders import DECODERS
from .tokens import Array, Text, Tokeniser, TokenRow

RunNetwork = Callable[[dict[str, Array]], Array]
Outputs = dict[str, Array]
_Tokenised = list[list[TokenRow] | ValueError]


@dataclass(frozen=True)
class Device:
    """The sizes of runs that suit a kind of processor."""

    run_tokens: int
    """The most tokens of a portion, and of a run with its padding, unless it has a single row."""
    spare_tokens: int
    """A further run costs about as much as this many tokens of padding."""


CPU, GPU = Device(2048, 16), Device(8192, 1024)


class TextRequest(NamedTuple):
    """A request's inputs, each of shape [B, 1]."""

    text: Array
    text_pair: Array | None = None
    prompt_name: Array | None = None
    count_tokens: bool = False


class TextModel:
    """Tokenises requests, pads rows of similar length into runs of the network, and decodes the results."""

    def __init__(
        self, settings: dict[str, Any], tokenizer: Any, network: RunNetwork, device: Device = CPU
    ) -> None:
        self._settings, self._network, self._device = settings, network, device
        self._tokeniser, self._decode = Tokeniser(tokenizer, settings), DECODERS[settings["decoder"]]
        self._ahead = ThreadPoolExecutor(1)  # its thread starts only once there is a second portion

    def answer(self, requests: Sequence[Sequence[Any]]) -> list[Outputs | Exception]:
        """Answers requests in shared runs, each with its outputs or its error. A request may be a plain tuple."""
        answers = _Answers([TextRequest(*each) for each in requests])
        try:
            for _ in self._steps(answers):
                pass
        except Exception as error:
            # Only a run of its own shows whether a request is to blame, and none is if the network is not loaded.
            retries = len(requests) > 1 and not isinstance(error, ConnectionError)
            for number in set(range(len(requests))) - answers.done.keys():
                answers.done[number] = (
                    self.answer([requests[number]])[0] if retries else error.with_traceback(None)
                )
        return [answers.done[number] for number in range(len(requests))]

    def is_large(self, request: TextRequest) -> bool:
        """Says whether a request is more work than other requests should have to wait for."""
        return sum(self._costs(request)) > self._device.run_tokens

    def answer_in_turns(self, request: TextRequest) -> Generator[None, None, Outputs | Exception]:
        """Answers a large request, and yields between runs of the network. Few texts are held as tokens."""
        answers = _Answers([request])
        for _ in self._steps(answers):
            if answers.done:
                break
            yield
        return answers.done[0]

    def _steps(self, answers: _Answers) -> Iterator[None]:
        """Fills the answers in, and yields after each run of the network."""
        for texts, tokenised in self._tokenised(answers.requests):
            for text, rows in zip(texts, tokenised, strict=True):
                if isinstance(rows, ValueError):
                    answers.done.setdefault(text.request, rows)
            if len(answers.done) == len(answers.requests):
                return
            sound: list[Any] = [
                each for each in zip(texts, tokenised, strict=True) if each[0].request not in answers.done
            ]
            yield from self._runs(sound, answers)

    def _tokenised(self, requests: Sequence[TextRequest]) -> Iterator[tuple[list[Text], _Tokenised]]:
        """Yields each portion with its rows, and meanwhile tokenises the next portion in another thread."""
        portions, ahead = list(self._portions(requests)), None
        for index, portion in enumerate(portions):
            tokenised = ahead.result() if ahead else self._tokeniser.tokenise(portion)
            if index + 1 < len(portions):
                ahead = self._ahead.submit(self._tokeniser.tokenise, portions[index + 1])
            yield portion, tokenised

    def _portions(self, requests: Sequence[TextRequest]) -> Iterator[list[Text]]:
        texts = [text for number, request in enumerate(requests) for text in _texts_of(request, number)]
        costs = [cost for request in requests for cost in self._costs(request)]
        portion: list[Text] = []
        for index in sorted(range(len(texts)), key=costs.__getitem__):
            if portion and (len(portion) + 1) * costs[index] > self._device.run_tokens:
                yield portion
                portion = []
            portion.append(texts[index])
        if portion:
            yield portion

    def _costs(self, request: TextRequest) -> list[int]:
        sizes = list(map(len, request.text.flat))
        if request.text_pair is not None:
            sizes = [size + len(pair) for size, pair in zip(sizes, request.text_pair.flat, strict=True)]
        return self._tokeniser.costs(sizes)

    def _runs(self, texts: Sequence[tuple[Text, list[TokenRow]]], answers: _Answers) -> Iterator[None]:
        """Runs the network on a portion, and decodes each text once all its rows have been run."""
        rows = [row for _, own in texts for row in own]
        places = [(text, window) for text, (_, own) in enumerate(texts) for window in range(len(own))]
        raw: list[dict[int, Array]] = [{} for _ in texts]
        for group in self._groups(rows):
            output = self._network(self._padded([rows[index] for index in group]))
            for index, line in zip(group, output, strict=True):
                place, window = places[index]
                (text, own), results = texts[place], raw[place]
                results[window] = line[: len(rows[index].ids)] if output.ndim > 2 else line
                if len(results) == len(own):
                    answers.add(text, own, self._decode(self._settings, text.text, own, results))
            yield

    def _padded(self, rows: Sequence[TokenRow]) -> dict[str, Array]:
        lengths = np.array([len(row.ids) for row in rows])
        positions = np.arange(lengths[-1])
        mask = positions < lengths[:, None]

        def filled(values: list[Sequence[int]], padding: int) -> Array:
            tensor = np.full(mask.shape, padding, np.int64)
            tensor[mask] = np.fromiter(chain.from_iterable(values), np.int64)
            return tensor

        tensors: dict[str, Callable[[], Array]] = {
            "input_ids": lambda: filled([row.ids for row in rows], self._settings["pad"]),
            "token_type_ids": lambda: filled([row.types for row in rows], 0),
            "attention_mask": lambda: mask,
            "pooling_mask": lambda: mask & (positions >= np.array([[row.unpooled] for row in rows])),
        }
        return {name: np.asarray(tensors[name](), np.int64) for name in self._settings["inputs"]}

    def _groups(self, rows: Sequence[TokenRow]) -> Iterator[list[int]]:
        """Puts rows of similar length together, the longest of each group last."""
        # BART looks for a token in the whole batch, and takes every row to have as many of that token.
        marker, shares = self._settings["marker"], self._settings["shares"]
        keys = [(0 if marker is None else row.ids.count(marker), len(row.ids)) for row in rows]
        group: list[int] = []
        tokens = 0
        for index in sorted(range(len(rows)), key=keys.__getitem__):
            markers, length = keys[index]
            padded = len(group) * length
            fits = padded - tokens <= self._device.spare_tokens and padded + length <= self._device.run_tokens
            if group and not (shares and fits and markers == keys[group[0]][0]):
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += length
        if group:
            yield group


class _Answers:
    """Collects the outputs of texts, which come in any order, into the answers to their requests."""

    def __init__(self, requests: Sequence[TextRequest]) -> None:
        self.requests = requests
        self.done: dict[int, Outputs | Exception] = {}
        """The answer or the error of each request that has one, by the request's index."""
        self._outputs: list[dict[int, Outputs]] = [{} for _ in requests]

    def add(self, text: Text, rows: Sequence[TokenRow], outputs: Outputs) -> None:
        request, answered = self.requests[text.request], self._outputs[text.request]
        if request.count_tokens:
            outputs["token_count"] = np.array([sum(len(row.ids) for row in rows)], np.int32)
        answered[text.row] = outputs
        if len(answered) == request.text.size:
            ordered = [answered[row] for row in range(len(answered))]
            self.done[text.request] = {name: np.array([each[name] for each in ordered]) for name in outputs}


def _texts_of(request: TextRequest, number: int) -> list[Text]:
    count = request.text.size
    pairs = [None] * count if request.text_pair is None else request.text_pair.flat
    names = [b""] * count if request.prompt_name is None else request.prompt_name.flat
    return list(map(Text, [number] * count, range(count), request.text.flat, pairs, names))
