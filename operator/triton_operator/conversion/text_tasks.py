"""Makes a text model of a checkpoint: a network that takes tokens, its tokeniser, and the settings to decode with."""

import inspect
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from triton_operator.api.spec import ModelTask
from triton_operator.conversion import export
from triton_operator.conversion.pretrained import activation_of, labels_of, load_tokeniser
from triton_operator.conversion.proof import compare, load_converted, mismatch
from triton_operator.conversion.recipe import Proven, Recipe
from triton_operator.conversion.sentence_modules import Pooler, read_recipe
from triton_operator.conversion.text_model import TextModel
from triton_operator.errors import StallingError
from triton_operator.formats.text import PROOF, SETTINGS, TOKENISER
from triton_operator.inspection.exchanges import Exchange, Exchanges, Packed, exchanges_adapter
from triton_operator.inspection.failures import cause
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import OTHER_KERNELS
from triton_operator.modelconfig import ModelConfig, render
from triton_operator.repository.network_folders import NETWORK, NETWORK_CONFIG

_USUAL_LENGTH, _NO_LIMIT = 512, 10**9
# The proof's longest text. Beyond it, attention can take more memory than the sandbox has.
_LONGEST_PROOF = 1024
_TEXTS = (
    "Good.",
    "Ada Lovelace wrote the first program in London, and the Royal Society never saw it run.",
    "  I did NOT like the café in Zürich 😀; 東京 was better.\n",
    "What is the capital of France?",
)
_NO_TOKEN = -1
_NEAR_TIE = 0.1

Request = tuple[Sequence[str], Sequence[str] | None]


class _Network(torch.nn.Module):
    def __init__(self, model: Any, names: Sequence[str], pooler: Pooler | None) -> None:
        super().__init__()
        self.model, self.names, self.pooler = model, names, pooler

    def forward(self, *tensors: Tensor) -> Any:
        given = dict(zip(self.names, tensors, strict=True))
        answer = self.model(**given)
        if self.pooler is None:
            return answer.logits
        return self.pooler(answer[0], given.get("attention_mask", torch.ones_like(given["input_ids"])))


def convert(model: Any, recipe: Recipe, root: Path, out: Path, threads: int) -> Proven:
    task, tokeniser, config = recipe.task, load_tokeniser(root / recipe.beside), model.config
    embeds = task is ModelTask.EMBEDDING
    sentence = read_recipe(root / recipe.path, task)
    limit, names = _length_limit(model, tokeniser, sentence.max_length), token_inputs(model, tokeniser)
    pad = getattr(config, "pad_token_id", None)
    settings = {
        "task": task,
        "inputs": names,
        "vocabulary": model.get_input_embeddings().num_embeddings,
        "pad": _NO_TOKEN if pad is None else pad,
        "marker": config.eos_token_id if config.is_encoder_decoder and not embeds else None,
        "shares": True,
        "prompt": sentence.prompt,
        "lower": sentence.lower,
        "labels": [] if embeds else labels_of(config),
        "activation": activation_of(config),
    }
    network = _Network(model, names, Pooler(sentence) if embeds else None).eval()
    _save_tokeniser(tokeniser, limit, out / TOKENISER)

    def original(text: str, pair: str | None) -> Array:
        text = sentence.prompt + text
        tokens = tokeniser(
            text.lower() if sentence.lower else text, pair or None, truncation=True, max_length=limit
        )
        return np.asarray(network(*(torch.tensor([tokens[name]]) for name in names))[0])

    requests = _requests(task, limit, tokeniser, settings["vocabulary"])
    expected = [
        [original(text, pairs[index] if pairs else None) for index, text in enumerate(texts)]
        for texts, pairs in requests
    ]
    if pad is None:
        _pad_with_no_token(model)
    settings["size"] = _save_network(network, example_tokens(model, names, min(limit, 7)), out)
    run, backend = (
        load_converted(out / NETWORK, threads),
        tokenizers.Tokenizer.from_file(str(out / TOKENISER)),
    )
    ours = TextModel(settings, backend, lambda given: run([*given.values()])[0])
    try:
        difference = _compare(ours, requests, expected)
    except StallingError:
        settings["shares"] = False
        difference = _compare(ours, requests, expected)
    (out / SETTINGS).write_text(json.dumps(settings, indent=1), encoding="utf-8")
    exchanges = tuple(_exchange(ours, *each) for each in zip(requests, expected, strict=True))
    (out / PROOF).write_bytes(exchanges_adapter().dump_json(Exchanges(exchanges)))
    notes = [
        f"Converted {type(model).__name__} for {task}, and compared the two on {sum(map(len, expected))} texts of "
        f"up to {min(limit, _LONGEST_PROOF)} tokens. Text is cut after {limit} tokens.",
        sentence.describe() if embeds else _describe_labels(settings),
        *([f"The prompt {sentence.prompt[:100]!r} is put before each text."] if sentence.prompt else []),
        *([] if settings["shares"] else ["A batch changes its answers, so each text is run alone."]),
    ]
    return Proven(difference, tuple(notes))


def _pad_with_no_token(model: Any) -> None:
    """A decoder finds the end of a text by the padding, and any real token may be part of a text."""
    model.config.pad_token_id = _NO_TOKEN
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(min=0))


def token_inputs(model: Any, tokeniser: Any = None) -> list[str]:
    taken = inspect.signature(model.forward).parameters
    given = tokeniser.model_input_names if tokeniser else ["attention_mask"]
    return [
        "input_ids",
        *(name for name in ("attention_mask", "token_type_ids") if name in given and name in taken),
    ]


def example_tokens(model: Any, names: Sequence[str], length: int, rows: int = 2) -> dict[str, Tensor]:
    """The last row is padded, or a model might be exported without its mask."""
    ids = torch.arange(rows * length).reshape(rows, length) % min(
        model.get_input_embeddings().num_embeddings - 5, 97
    )
    mask = torch.ones_like(ids)
    mask[-1, length // 2 + 1 :] = 0
    tensors = {"input_ids": ids + 5, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    if getattr(model.config, "is_encoder_decoder", False) and model.config.eos_token_id is not None:
        tensors["input_ids"][:, length // 2] = model.config.eos_token_id  # where BART reads its answer
    return {name: tensors[name] for name in names}


def _length_limit(model: Any, tokeniser: Any, stated: int | None) -> int:
    positions = getattr(model.config, "max_position_embeddings", None) or _NO_LIMIT
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts from there
    limit = min(each for each in (stated or tokeniser.model_max_length, positions, _NO_LIMIT) if each > 0)
    return int(limit) if limit < _NO_LIMIT else _USUAL_LENGTH


def _save_network(network: _Network, example: dict[str, Tensor], out: Path) -> int:
    """Gives the size of its output's last axis."""
    program = export.trace(network, example, dict.fromkeys(example, (0, 1)))
    graph = export.save(program, out / NETWORK, list(example), ["output"])
    shape = export.shape_of(graph.outputs[0])
    config = ModelConfig(
        platform="onnxruntime_onnx",
        default_model_filename=NETWORK,
        input=[{"name": name, "data_type": "TYPE_INT64", "dims": [-1, -1]} for name in example],
        output=[{"name": "output", "data_type": "TYPE_FP32", "dims": shape}],
    )
    (out / NETWORK_CONFIG).write_text(render(config), encoding="utf-8")
    return shape[-1]


def _save_tokeniser(tokeniser: Any, limit: int, path: Path) -> None:
    backend = tokenizers.Tokenizer.from_str(tokeniser.backend_tokenizer.to_str())
    backend.no_padding()
    backend.enable_truncation(limit, direction=tokeniser.truncation_side)
    backend.save(str(path), pretty=False)


def _requests(task: ModelTask, limit: int, tokeniser: Any, vocabulary: int) -> list[Request]:
    marks = (getattr(tokeniser, f"{role}_token") for role in ("pad", "sep", "eos"))
    marked = " or ".join(
        ["Good", *(each for each in marks if each and tokeniser.convert_tokens_to_ids(each) < vocabulary)]
    )
    long = " ".join([_TEXTS[1]] * limit if limit <= _LONGEST_PROOF else ["the"] * (_LONGEST_PROOF - 2))
    pairs: list[Request] = [(_TEXTS[1:], ("", *_TEXTS[:2]))] if task is ModelTask.TEXT_CLASSIFICATION else []
    return [(_TEXTS[:1], None), ([*_TEXTS[1:], marked], None), ([long, _TEXTS[0]], None), *pairs]


def _encode(ours: TextModel, request: Request) -> Any:
    return ours.encode(*(texts and np.array([each.encode() for each in texts], object) for texts in request))


def _compare(ours: TextModel, requests: Sequence[Request], expected: Sequence[Sequence[Array]]) -> float:
    """The original answered each text alone, so this also shows that no answer depends on its neighbours."""
    differences = []
    for request, wanted in zip(requests, expected, strict=True):
        asked = f"{len(wanted)} text(s), the first being {request[0][0][:40]!r}"
        try:
            got = ours.run(_encode(ours, request))
        except Exception as error:
            raise mismatch(f"it fails on {asked}: {cause(error)}") from error
        differences.append(compare(wanted, got, asked))
    return max(differences)


def _exchange(ours: TextModel, request: Request, expected: Sequence[Array]) -> Exchange:
    """Holds the original's answer, for the trial. Other hardware may decide a near tie between labels otherwise."""
    inputs = tuple(
        Packed.of(name, "BYTES", (len(texts), 1), texts)
        for name, texts in zip(("text", "text_pair"), request, strict=True)
        if texts
    )
    clear = all(np.diff(np.sort(each)[..., -2:]).min(initial=np.inf) > _NEAR_TIE for each in expected)
    outputs = tuple(
        Packed.of(name, "BYTES", array.shape, [each.decode() for each in array.ravel()])
        if array.dtype == object
        else Packed(name, "FP32", array.shape, array.tobytes())
        for name, array in ours.decode(_encode(ours, request), expected).items()
        if clear or array.dtype != object
    )
    return Exchange(inputs, outputs, OTHER_KERNELS)


def _describe_labels(settings: dict[str, Any]) -> str:
    labels = ", ".join(settings["labels"][:20]) + (", ..." if len(settings["labels"]) > 20 else "")
    if settings["task"] is ModelTask.TOKEN_CLASSIFICATION:
        return f"Its tags are {labels}."
    scores = (
        "the logits themselves"
        if settings["activation"] == "none"
        else f"the {settings['activation']} of the logits"
    )
    return f"The scores are {scores}, in the order {labels}."
