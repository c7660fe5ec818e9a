"""TextClassification: a text or a pair of texts in, a label and its scores out. A reranker is such a model."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_operator.conversion.export import sentence_models
from triton_operator.conversion.export.labels import (
    activation_of,
    describe_scores,
    labels_of,
    meaning_of_scores,
    scores_in_order,
)
from triton_operator.conversion.export.libraries import Reference, load_reference
from triton_operator.conversion.export.text import TextAnswer, TextOriginal, length_limit, margin_of
from triton_operator.conversion.recipe import OWN_EXPORT, Recipe, cannot_convert
from triton_operator.conversion.runtime.tokens import Prompt

_ACTIVATIONS = {torch.nn.Sigmoid: "sigmoid", torch.nn.Tanh: "tanh", torch.nn.Softmax: "softmax"}


def load(recipe: Recipe, root: Path) -> TextOriginal:
    reference = load_reference(recipe, root)
    return (_cross_encoder if recipe.library == "CrossEncoder" else _pipeline)(recipe, reference)


def _pipeline(recipe: Recipe, reference: Reference) -> TextOriginal:
    """Serves what the text-classification pipeline gives. To that pipeline, an empty second text is none."""
    config, limit = reference.model.config, length_limit(reference, recipe.options.get("max_length"))
    options = recipe.options | {"top_k": None, "truncation": True, "max_length": limit}

    def ask(text: str, pair: str | None) -> TextAnswer:
        with reference.recording_logits() as seen:
            (ranked,) = reference.caller([{"text": text, "text_pair": pair}], **options)
        (logits,) = seen
        scores = scores_in_order(ranked, logits)
        margin = margin_of(logits) if len(ranked) == 1 or ranked[0]["score"] > ranked[1]["score"] else 0
        return TextAnswer({"scores": scores, "logits": logits}, {"label": str(ranked[0]["label"])}, margin)

    activation = activation_of(config, recipe.options.get("function_to_apply"))
    return _original(
        recipe,
        reference,
        ask,
        lambda tokens: reference.model(**tokens).logits,
        limit,
        labels_of(config),
        activation,
    )


def _cross_encoder(recipe: Recipe, reference: Reference) -> TextOriginal:
    """Serves what CrossEncoder.predict gives: in `scores`, or in `logits` if the model was saved with no activation."""
    model, config, kind = reference.caller, reference.model.config, type(reference.caller.activation_fn)
    has_own_head = reference.model is reference.model.base_model or len(model) > 1
    labels = [f"LABEL_{index}" for index in range(model.num_labels)] if has_own_head else labels_of(config)
    usual = ("sigmoid" if len(labels) == 1 else "softmax") if has_own_head else activation_of(config)
    if kind is not torch.nn.Identity and kind not in _ACTIVATIONS:
        raise cannot_convert(
            f"The CrossEncoder's activation is {kind.__name__}, which is not converted. {OWN_EXPORT}"
        )
    activation, prompt = _ACTIVATIONS.get(kind, usual), sentence_models.prompt_of(model, {})
    as_documented = {
        "sigmoid": torch.sigmoid,
        "softmax": lambda logits: logits.softmax(-1),
        "none": torch.clone,
    }

    def ask(text: str, pair: str | None) -> TextAnswer:
        if pair is None:  # predict takes only pairs
            logits = model(model.preprocess([text], prompt=prompt))["scores"]
            scores = model.activation_fn(logits)
        else:
            logits = model.predict([(text, pair)], activation_fn=torch.nn.Identity(), convert_to_tensor=True)
            scores = model.predict([(text, pair)], convert_to_tensor=True) if kind in _ACTIVATIONS else logits
        scores = scores if kind in _ACTIVATIONS else as_documented[usual](logits.flatten())
        numbers = {"scores": np.asarray(scores.flatten()), "logits": np.asarray(logits.flatten())}
        return TextAnswer(numbers, {"label": labels[logits.argmax()]}, margin_of(numbers["logits"]))

    def forward(tokens: dict[str, Tensor]) -> Tensor:
        return sentence_models.features_of(model, tokens)["scores"]

    limit = sentence_models.limit_of(reference)
    original = _original(recipe, reference, ask, forward, limit, labels, activation, keeps_empty_pair=True)
    return replace(original, prompts={"": Prompt(prompt, limit)})


def _original(
    recipe: Recipe,
    reference: Reference,
    ask: Callable[[str, str | None], TextAnswer],
    forward: Callable[[dict[str, Tensor]], Tensor],
    limit: int,
    labels: Sequence[str],
    activation: str,
    **settings: Any,
) -> TextOriginal:
    settings |= {"decoder": "label", "labels": labels, "activation": activation}
    notes, meaning = [describe_scores(labels, activation)], meaning_of_scores(labels, activation)
    return TextOriginal(recipe, reference, ask, forward, limit, settings, notes, meaning, takes_pairs=True)
