"""TokenClassification: a text in, its entities out. A text over the length limit is read in overlapping windows."""

import json
from pathlib import Path

from triton_operator.api.tensors import ENTITIES
from triton_operator.conversion.export.labels import labels_of, listed
from triton_operator.conversion.export.libraries import load_reference
from triton_operator.conversion.export.text import TextAnswer, TextOriginal, length_limit, margin_of
from triton_operator.conversion.recipe import Recipe

_MOST_OVERLAP, _MOST_NAMED = 128, 200


def load(recipe: Recipe, root: Path) -> TextOriginal:
    """Serves what the token-classification pipeline gives with aggregation_strategy="simple" and a stride."""
    reference = load_reference(recipe, root)
    pipeline, tags, limit = reference.caller, labels_of(reference.model.config), length_limit(reference)
    pipeline.tokenizer.model_max_length = (
        limit  # the pipeline takes the size of its windows from nowhere else
    )
    options = {"stride": min(limit // 4, _MOST_OVERLAP), "ignore_labels": ["O"]} | recipe.options

    def ask(text: str, pair: str | None) -> TextAnswer:
        with reference.recording_logits() as seen:
            (found,) = pipeline([text], aggregation_strategy="simple", **options)
        entities = [
            {
                "label": each["entity_group"],
                "score": float(each["score"]),
                "start": start,
                "end": end,
                "word": word,
            }
            for each in found
            for start, end in [(each["start"], each["end"])]
            # The pipeline's own word is put together from the tokens, and so loses case, accents and spacing.
            for word in [text[start:end].strip()]
        ]
        margin = min(map(margin_of, seen))
        return TextAnswer({}, {ENTITIES: json.dumps(entities, ensure_ascii=False)}, margin)

    ignored = options["ignore_labels"]
    settings = {
        "decoder": "entities",
        "labels": tags,
        "overlap": options["stride"],
        "ignored_labels": ignored,
    }
    kinds = sorted({tag.split("-", 1)[-1] for tag in tags} - set(ignored))  # type: ignore[call-overload]
    return TextOriginal(
        recipe,
        reference,
        ask,
        lambda tokens: reference.model(**tokens).logits,
        limit,
        settings,
        [f"Its tags are {listed(tags)}."],
        {f"the entity label {kind[:100]!r}": "present" for kind in kinds[:_MOST_NAMED]},
    )
