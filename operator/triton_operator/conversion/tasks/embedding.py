"""Embedding: a text in, a vector out."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from triton_operator.conversion.export import prompts, sentence_models
from triton_operator.conversion.export.libraries import Reference, load_reference
from triton_operator.conversion.export.text import TextAnswer, TextOriginal, length_limit
from triton_operator.conversion.recipe import Recipe

_SETTINGS = {"decoder": "embedding"}


def load(recipe: Recipe, root: Path) -> TextOriginal:
    reference = load_reference(recipe, root)
    return (_encoded if recipe.library == "SentenceTransformer" else _averaged)(recipe, reference)


def _encoded(recipe: Recipe, reference: Reference) -> TextOriginal:
    """Serves what SentenceTransformer.encode gives."""
    model, limit = reference.caller, sentence_models.limit_of(reference)
    model.prompts |= recipe.prompts

    def ask(text: str, pair: str | None, prompt_name: str = "") -> TextAnswer:
        return TextAnswer({"embedding": prompts.encode(model, text, prompt_name, recipe.options)})

    def forward(tokens: dict[str, Tensor]) -> Tensor:
        with prompts.pooling_only(model, tokens.pop("pooling_mask", None)) as marks:
            features = sentence_models.features_of(model, tokens | marks)
        embedding = features["sentence_embedding"][:, : model.truncate_dim]
        return (
            torch.nn.functional.normalize(embedding)
            if recipe.options.get("normalize_embeddings")
            else embedding
        )

    modules = ", then ".join(type(each).__name__ for each in model)
    cut = f", and is cut to {model.truncate_dim} values" if model.truncate_dim else ""
    named = prompts.sentence_prompts(reference, recipe.options, limit)
    notes = [f"The embedding is that of {modules}{cut}."]
    return TextOriginal(recipe, reference, ask, forward, limit, _SETTINGS, notes, prompts=named)


def _averaged(recipe: Recipe, reference: Reference) -> TextOriginal:
    """Serves the mean of the vectors that the feature-extraction pipeline gives for a text's tokens."""
    limit = length_limit(reference)
    named = prompts.plain_prompts(recipe.prompts, limit)

    def ask(text: str, pair: str | None, prompt_name: str = "") -> TextAnswer:
        tokens = reference.caller(
            named[prompt_name].text + text,
            return_tensors=True,
            tokenize_kwargs={"truncation": True, "max_length": limit},
        )
        return TextAnswer({"embedding": np.asarray(tokens[0]).mean(0)})

    def forward(tokens: dict[str, Tensor]) -> Tensor:
        vectors: Tensor = reference.model(**tokens)[0]
        weights = tokens.get("attention_mask", torch.ones_like(tokens["input_ids"]))[..., None].to(
            vectors.dtype
        )
        return (vectors * weights).sum(1) / weights.sum(1).clamp(min=1)

    notes = ["The embedding is the mean over the tokens."]
    return TextOriginal(recipe, reference, ask, forward, limit, _SETTINGS, notes, prompts=named)
