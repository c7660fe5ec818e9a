"""Turns the network's output for one text into that text's row of each output tensor."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .tokens import Array, TokenRow

Settings = dict[str, Any]
Raw = dict[int, Array]
Decoder = Callable[[Settings, bytes, Sequence[TokenRow], Raw], dict[str, Array]]
"""Takes the model's settings, a text, the text's rows, and the network's output by each row's index."""


def _softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "softmax": _softmax,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "tanh": np.tanh,
    "none": lambda logits: logits,
}


def _embedding(settings: Settings, text: bytes, rows: Sequence[TokenRow], raw: Raw) -> dict[str, Array]:
    return {"embedding": raw[0]}


def _label(settings: Settings, text: bytes, rows: Sequence[TokenRow], raw: Raw) -> dict[str, Array]:
    logits = raw[0]
    return {
        "label": np.array([settings["labels"][logits.argmax()].encode()], object),
        "scores": ACTIVATIONS[settings["activation"]](logits).astype(np.float32),
        "logits": logits,
    }


def _entities(settings: Settings, text: bytes, rows: Sequence[TokenRow], raw: Raw) -> dict[str, Array]:
    characters = text.decode()
    found = [
        entity
        for window, row in enumerate(rows)
        for entity in _entities_in(settings["labels"], characters, row, raw[window])
        if entity["label"] not in settings["ignored_labels"]
    ]
    listed = json.dumps(_without_overlaps(found) if len(rows) > 1 else found, ensure_ascii=False)
    return {"entities": np.array([listed.encode()], object)}


def _entities_in(tags: Sequence[str], text: str, row: TokenRow, logits: Array) -> Iterator[dict[str, Any]]:
    """Joins neighbouring tokens that have one tag, B- and I- aside. A B- tag always begins another entity."""
    assert row.spans is not None
    best, scores = logits.argmax(-1), _softmax(logits).max(-1)
    groups: list[list[int]] = []
    previous = None
    for token in np.flatnonzero(row.spans[:, 0] >= 0):
        tag = tags[best[token]]
        kind = tag[2:] if tag.startswith(("B-", "I-")) else tag
        if kind != previous or tag.startswith("B-"):
            groups.append([])
        groups[-1].append(int(token))
        previous = kind
    for tokens in groups:
        start, end = int(row.spans[tokens[0], 0]), int(row.spans[tokens[-1], 1])
        label, score = tags[best[tokens[0]]].split("-", 1)[-1], float(scores[tokens].mean())
        yield {"label": label, "score": score, "start": start, "end": end, "word": text[start:end].strip()}


def _without_overlaps(entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps the longer of two entities that overlap, or the likelier if their lengths are equal."""
    kept: list[dict[str, Any]] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept


DECODERS: dict[str, Decoder] = {"embedding": _embedding, "label": _label, "entities": _entities}
