"""Answers texts with a network that takes tokens.

This file is published with each text model and runs in Triton, whose Python has only numpy. The proof of a
conversion runs the same code.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_TEXT_BYTES = 2 << 20
# One run of the network has at most this many tokens, padding included, unless it is of a single text.
_MAX_TOKENS = 8192
# A run of its own costs about as much as this many tokens of padding.
_SPARE_TOKENS = 256

Array = Any
Network = Callable[[dict[str, Array]], Array]


class Unavailable(Exception):
    """The network is not loaded, which is no request's fault."""


@dataclass(frozen=True)
class Row:
    text: str
    encoding: Any

    def __len__(self) -> int:
        return len(self.encoding)


class TextModel:
    def __init__(self, settings: dict[str, Any], tokenizer: Any, network: Network) -> None:
        self._settings, self._tokenizer, self._network = settings, tokenizer, network

    def answer(self, requests: Sequence[tuple[Array, Array | None]]) -> list[dict[str, Array] | Exception]:
        """Gives each request of texts and pairs its outputs, or its own error."""
        encoded = [_caught(self.encode, *request) for request in requests]
        sound = [row for rows in encoded if isinstance(rows, list) for row in rows]
        together = _caught(self.run, sound)
        results = iter(together if isinstance(together, list) else ())

        def outputs(rows: list[Row]) -> dict[str, Array]:
            if isinstance(together, Unavailable):
                raise together
            # After a failure, only a run of its own shows whether a request is to blame.
            raw = [next(results) for _ in rows] if isinstance(together, list) else self.run(rows)
            return self.decode(rows, raw)

        return [_caught(outputs, rows) if isinstance(rows, list) else rows for rows in encoded]

    def encode(self, texts: Array, pairs: Array | None = None) -> list[Row]:
        rows = []
        for index, raw in enumerate(np.ravel(texts)):
            text = _decoded(raw, f"text {index}")
            first = self._settings["prompt"] + text
            # To transformers, an empty second text is none.
            second = None if pairs is None else _decoded(np.ravel(pairs)[index], f"text_pair {index}") or None
            encoding = self._tokenizer.encode(first.lower() if self._settings["lower"] else first, second)
            if not encoding.ids:
                raise ValueError(f"text {index} has no tokens, and this model needs at least one")
            if max(encoding.ids) >= self._settings["vocabulary"]:
                token = self._tokenizer.id_to_token(max(encoding.ids))
                raise ValueError(f"text {index} has the token {token!r}, for which the model has no weights")
            rows.append(Row(text, encoding))
        return rows

    def run(self, rows: Sequence[Row]) -> list[Array]:
        """Gives the network's output for each row."""
        results: list[Array] = [None] * len(rows)
        for group in self._groups(rows):
            shape = (len(group), len(rows[group[-1]]))
            ids = np.full(shape, self._settings["pad"], np.int64)
            mask, types = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
            for line, index in enumerate(group):
                encoding, size = rows[index].encoding, len(rows[index])
                ids[line, :size], mask[line, :size], types[line, :size] = encoding.ids, 1, encoding.type_ids
            tensors = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
            output = self._network({name: tensors[name] for name in self._settings["inputs"]})
            for line, index in enumerate(group):
                results[index] = output[line, : len(rows[index])] if output.ndim > 2 else output[line]
        return results

    def decode(self, rows: Sequence[Row], raw: Sequence[Array]) -> dict[str, Array]:
        if self._settings["task"] == "Embedding":
            return {"embedding": np.stack(raw)}
        if self._settings["task"] == "TokenClassification":
            found = (self._entities(row, raw[index]) for index, row in enumerate(rows))
            return {"entities": _column([json.dumps(each, ensure_ascii=False) for each in found])}
        logits = np.stack(raw)
        labels = [self._settings["labels"][best] for best in logits.argmax(-1)]
        scores = _ACTIVATIONS[self._settings["activation"]](logits)
        return {"label": _column(labels), "scores": scores.astype(np.float32), "logits": logits}

    def _groups(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """Puts rows of similar length together, the longest of each group last."""
        # BART looks for a token in the whole batch, and takes every row to have as many of it.
        markers = [row.encoding.ids.count(self._settings["marker"]) for row in rows]
        group: list[int] = []
        tokens = 0
        for index in sorted(range(len(rows)), key=lambda index: (markers[index], len(rows[index]))):
            padded = len(group) * len(rows[index])
            fits = padded - tokens <= _SPARE_TOKENS and padded + len(rows[index]) <= _MAX_TOKENS
            if group and not (self._settings["shares"] and fits and markers[index] == markers[group[0]]):
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += len(rows[index])
        if group:
            yield group

    def _entities(self, row: Row, logits: Array) -> list[dict[str, Any]]:
        """Joins neighbouring tokens of one label, unless the later one is marked B- as a beginning."""
        spans: list[tuple[str, list[int]]] = []
        special, offsets, scores = (
            row.encoding.special_tokens_mask,
            row.encoding.offsets,
            _softmax(logits).max(-1),
        )
        for index, best in enumerate(logits.argmax(-1)):
            if special[index]:
                continue
            tag = self._settings["labels"][best]
            label = tag[2:] if tag.startswith(("B-", "I-")) else tag
            if not spans or spans[-1][0] != label or tag.startswith("B-"):
                spans.append((label, []))
            spans[-1][1].append(index)
        return [
            {"label": label, "score": float(scores[tokens].mean()), "start": start, "end": end, "word": word}
            for label, tokens in spans
            for start, end in [(offsets[tokens[0]][0], offsets[tokens[-1]][1])]
            for word in [row.text[start:end]]
            if label != "O"
        ]


def _caught(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        return error


def _decoded(raw: bytes, name: str) -> str:
    if len(raw) > MAX_TEXT_BYTES:
        raise ValueError(f"{name} has {len(raw)} bytes, and the most is {MAX_TEXT_BYTES}")
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8: {error.reason} at byte {error.start}") from None


def _column(texts: Sequence[str]) -> Array:
    return np.array([[text.encode()] for text in texts], object)


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "softmax": _softmax,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "none": lambda logits: logits,
}
