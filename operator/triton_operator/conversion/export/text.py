"""Makes a text model of a checkpoint: a network that takes tokens, its tokeniser, and the settings to decode with."""

import importlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from triton_operator.api.tensors import ENTITIES, same_entities
from triton_operator.api.text_models import PROMPT_NAME
from triton_operator.conversion.export import onnx_file
from triton_operator.conversion.export.attention import fused_attention
from triton_operator.conversion.export.guards import Guard, guards_of, user_inputs
from triton_operator.conversion.export.libraries import Reference
from triton_operator.conversion.export.network_warmup import add_warmup
from triton_operator.conversion.export.proof import TOLERANCE, compare, load_converted, mismatch
from triton_operator.conversion.export.proof_texts import LONGEST, prompted_texts, proof_requests
from triton_operator.conversion.export.token_inputs import example_tokens, token_inputs
from triton_operator.conversion.recipe import OWN_EXPORT, Proven, Recipe, cannot_convert
from triton_operator.conversion.runtime.text_model import TextModel
from triton_operator.conversion.runtime.tokens import Prompt
from triton_operator.errors import StallingError
from triton_operator.formats.converted import PROOF, RUNTIME
from triton_operator.formats.text import SETTINGS, TOKENISER
from triton_operator.inspection.exchanges import Exchange, Exchanges, Packed, write_exchanges
from triton_operator.inspection.failures import cause
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import OTHER_KERNELS
from triton_operator.modelconfig import ModelConfig, render
from triton_operator.repository.network_folders import NETWORK, NETWORK_CONFIG

_USUAL_LENGTH, _NO_LIMIT = 512, 10**9
_NO_TOKEN = -1
_WARMUP_TOKENS = 32
# Between the two highest logits: other hardware may decide a nearer tie otherwise, and so may rounding alone.
_NEAR_TIE, _TIE = 0.1, 1e-4
_INPUTS = ("text", "text_pair", PROMPT_NAME)

Texts = Sequence[tuple[str | None, ...]]
"""The rows of a request. Each has a text, its pair or None, and perhaps the name of its prompt."""


@dataclass(frozen=True)
class TextAnswer:
    """What the library answers for one text."""

    numbers: dict[str, Array]
    texts: dict[str, str] = field(default_factory=dict)
    margin: float = np.inf
    """By how much the highest logit leads, at the closest decision that went into `texts`."""


def margin_of(logits: Array) -> float:
    return float(np.diff(np.sort(logits)[..., -2:]).min(initial=np.inf))


def length_limit(reference: Reference, stated: int | None = None) -> int:
    """Gives the most tokens of a text: what the tokeniser or the caller states, if the model can read that many."""
    model = reference.model
    positions = getattr(model.config, "max_position_embeddings", None) or _NO_LIMIT
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # RoBERTa counts from there
    wanted = stated or reference.caller.tokenizer.model_max_length
    if 0 < positions < wanted < _NO_LIMIT and _reads_past(model, positions):
        return int(wanted)
    limit = min(each for each in (wanted, positions, _NO_LIMIT) if each > 0)
    return int(limit) if limit < _NO_LIMIT else _USUAL_LENGTH


def _reads_past(model: Any, positions: int) -> bool:
    """Says whether a model takes more tokens than its config has positions, as with rotary or relative positions."""
    if getattr(model.config, "rope_parameters", None):
        return True
    if positions > 2 * LONGEST:  # too many to try
        return False
    try:
        model(**example_tokens(model, token_inputs(model), positions + 1, rows=1))
    except (IndexError, RuntimeError, ValueError):
        return False
    return True


@dataclass
class TextOriginal:
    """A text model as its library runs it, with what its task says of how to serve it."""

    recipe: Recipe
    reference: Reference
    ask: Callable[..., TextAnswer]
    """Has the library answer one row of a request alone, through the call that the model's author would make."""
    forward: Callable[[dict[str, Tensor]], Tensor]
    """Runs the library's modules from tokens to the one tensor that is decoded. This becomes the network."""
    limit: int
    settings: dict[str, Any]
    """For runtime/: the decoder with its own settings, and whatever differs from the defaults of `_settings`."""
    notes: Sequence[str] = ()
    meaning: dict[str, str] = field(default_factory=dict)
    takes_pairs: bool = False
    prompts: dict[str, Prompt] = field(default_factory=dict)
    """The prompts that a request may name. The empty name has the default prompt, if there is one."""

    def convert(self, out: Path) -> Proven:
        # These are read before the model is touched.
        answers, settings = self._answers + self._prompted_answers, self._settings()
        backend = tokenizers.Tokenizer.from_str(self.reference.caller.tokenizer.backend_tokenizer.to_str())
        backend.no_padding()
        backend.no_truncation()
        backend.save(str(out / TOKENISER), pretty=False)
        exchanges = Exchanges(tuple(_exchange(*each) for each in answers))
        write_exchanges(out / PROOF, exchanges)
        (out / SETTINGS).write_text(json.dumps(settings, indent=1), encoding="utf-8")
        self._give_padding_token()
        fused: list[Tensor] = []
        try:
            self._save_network(settings["inputs"], out, fused_attention(fused))
            return self.prove(out)
        except StallingError:  # perhaps only because of the fused attention
            if not (fused or (out / NETWORK_CONFIG).exists()):
                raise
            if fused:
                self._save_network(settings["inputs"], out, nullcontext())
                with suppress(StallingError):
                    return self.prove(out)
        # The padding of a batch may be all that changes its answers.
        (out / SETTINGS).write_text(json.dumps(settings | {"shares": False}, indent=1), encoding="utf-8")
        return self.prove(out)

    def prove(self, folder: Path) -> Proven:
        """The library answered each text alone, so this also shows that no answer depends on its neighbours."""
        settings = json.loads((folder / SETTINGS).read_bytes())
        run = load_converted(folder / NETWORK, torch.get_num_threads())
        backend = tokenizers.Tokenizer.from_file(str(folder / TOKENISER))
        self._require_same_cut(settings, backend)
        served = _serving_code(folder)(settings, backend, lambda tensors: run([*tensors.values()])[0])
        names_prompts = "prompts" in settings  # what format 2 stored does not
        answers = self._answers + (self._prompted_answers if names_prompts else [])
        difference = max(_difference(served, *each) for each in answers)
        windows = self.settings.get("overlap") is not None
        longer = "Longer text is read in windows of" if windows else "Text is cut after"
        notes = [
            f"Converted {type(self.reference.model).__name__} for {self.recipe.task}, and compared it with "
            f"{self.reference.name} on {sum(len(request) for request, _ in answers)} texts of up to "
            f"{min(self.limit, LONGEST)} tokens. {longer} {self.limit} tokens.",
            *self.notes,
            *self.reference.notes,
        ]
        if prompt := self._prompts[""].text:
            notes.append(f"The prompt {prompt[:100]!r} is put before each text that names no other.")
        named = [f"{name} is {each.text[:60]!r}" for name, each in self.prompts.items() if name and each.text]
        if named and names_prompts:
            notes.append(f"Of the prompts that {PROMPT_NAME} can name, {', '.join(named)}.")
        if not names_prompts:
            notes.append(
                "It counts no tokens and has no named prompts. To give it those, set spec.task, or remove it."
            )
        if not settings["shares"]:
            notes.append("A batch changes its answers, so each text is run alone.")
        offered = {f"the prompt {name!r}": "offered" for name in self.prompts if name and names_prompts}
        return Proven(difference, tuple(notes), meaning=self.meaning | offered)

    def _require_same_cut(self, settings: dict[str, Any], backend: Any) -> None:
        """Compares where a long text is cut, which no text of the proof shows if the limit is over LONGEST."""
        cut = backend.truncation or {}  # format 2 kept the limit in the tokeniser
        served = settings.get("limit", cut.get("max_length")), settings.get("overlap")
        if served != (self.limit, self.settings.get("overlap")):
            raise mismatch(f"it does not read a text of over {self.limit} tokens as the original does")

    @property
    def _prompts(self) -> dict[str, Prompt]:
        return {"": Prompt("", self.limit)} | self.prompts

    @cached_property
    def _answers(self) -> list[tuple[Texts, list[TextAnswer]]]:
        tokeniser = self.reference.caller.tokenizer
        return self._asked(proof_requests(tokeniser, self._vocabulary, self.limit, pairs=self.takes_pairs))

    @cached_property
    def _prompted_answers(self) -> list[tuple[Texts, list[TextAnswer]]]:
        """Asks one request with a short text for each named prompt. Each new length to cut at gets a long text too."""
        rows, cuts = [], set[tuple[int, bool]]()
        for name, prompt in self.prompts.items():
            long, *short = prompted_texts(self.reference.caller.tokenizer, self._vocabulary, prompt.limit)
            is_new = (
                prompt != Prompt("", self.limit) and (cut := (prompt.limit, bool(prompt.text))) not in cuts
            )
            cuts |= {cut} if is_new else set()
            rows += [(text, None, name) for text in ([long, *short] if is_new else short[:1])]
        return self._asked([rows]) if any(self.prompts) else []

    def _asked(self, requests: Sequence[Texts]) -> list[tuple[Texts, list[TextAnswer]]]:
        """Asks the library each text. A text that it rejects, as some do an empty one, is left out."""
        answered: list[tuple[Texts, list[TextAnswer]]] = []
        errors = []
        for request in requests:
            answers = {}
            for texts in request:
                try:
                    answers[texts] = self.ask(*texts)
                except Exception as error:
                    errors.append(cause(error))
            if not answers:
                raise cannot_convert(
                    f"{self.reference.name} itself fails on this model: {errors[-1]}. {OWN_EXPORT}"
                )
            answered.append((list(answers), list(answers.values())))
        return answered

    @property
    def _vocabulary(self) -> int:
        return int(self.reference.model.get_input_embeddings().num_embeddings)

    def _settings(self) -> dict[str, Any]:
        model, tokeniser, first = (
            self.reference.model,
            self.reference.caller.tokenizer,
            self._answers[0][1][0],
        )
        pad, config = getattr(model.config, "pad_token_id", None), model.config
        leaves_prompts_out = any(each.unpooled for each in self.prompts.values())
        return {
            "task": self.recipe.task,
            "takes_pairs": self.takes_pairs,
            "outputs": dict.fromkeys(first.texts) | {name: each.size for name, each in first.numbers.items()},
            "inputs": token_inputs(model, tokeniser) + (["pooling_mask"] if leaves_prompts_out else []),
            "vocabulary": self._vocabulary,
            "pad": _NO_TOKEN if pad is None else pad,
            "marker": config.eos_token_id
            if config.is_encoder_decoder and model is not model.base_model
            else None,
            "shares": True,
            "limit": self.limit,
            "side": tokeniser.truncation_side,
            "split_special_tokens": bool(tokeniser.split_special_tokens),
            "overlap": None,
            "prompts": {name: asdict(each) for name, each in self._prompts.items()},
            "keeps_empty_pair": False,
        } | self.settings

    def _give_padding_token(self) -> None:
        model = self.reference.model
        if getattr(model.config, "pad_token_id", None) is None:
            # A decoder finds the end of a text by the padding, and any real token may be part of a text.
            model.config.pad_token_id = _NO_TOKEN
            model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0].clamp(min=0))

    def _save_network(self, names: Sequence[str], out: Path, tracing: AbstractContextManager[None]) -> None:
        model, caller = self.reference.model, self.reference.caller
        example = example_tokens(model, names, min(self.limit, 7))
        network = onnx_file.Traceable(
            caller if isinstance(caller, torch.nn.Module) else model, names, self.forward
        ).eval()
        with tracing:
            program = onnx_file.trace(network, example, dict.fromkeys(example, (0, 1)))
        tensors = dict(zip(names, user_inputs(program).values(), strict=True))
        guards = [each for each in guards_of(program, tensors) if self._is_needed(each, len(names))]
        graph = onnx_file.save(program, out / NETWORK, names, ["output"], guards)
        config = ModelConfig(
            platform="onnxruntime_onnx",
            default_model_filename=NETWORK,
            input=[{"name": name, "data_type": "TYPE_INT64", "dims": [-1, -1]} for name in names],
            output=[
                {"name": "output", "data_type": "TYPE_FP32", "dims": onnx_file.shape_of(graph.outputs[0])}
            ],
        )
        add_warmup(config, out / NETWORK, np.zeros((1, min(self.limit, _WARMUP_TOKENS)), np.int64))
        (out / NETWORK_CONFIG).write_text(render(config), encoding="utf-8")

    def _is_needed(self, guard: Guard, inputs: int) -> bool:
        """Says whether a guard stops lengths that are too long for the proof, such as those past a sliding window.

        Up to LONGEST tokens, the proof itself shows whether the network is right. A guard that stops only the full
        length comes from a slice of the table of positions.
        """

        def holds(length: int) -> bool:
            return guard.holds([(2, length)] * inputs)

        return self.limit > LONGEST and holds(LONGEST * 3 // 4) and not holds(self.limit - 1)


def _serving_code(folder: Path) -> Any:
    """Gives the TextModel that serves a folder's files. A published version has its own copy of that class."""
    if not (folder / "model.py").exists():
        return TextModel
    sys.path.insert(0, str(folder))
    module = f"{RUNTIME}.text_model" if (folder / RUNTIME).is_dir() else "text_model"  # as format 2 has it
    return importlib.import_module(module).TextModel


def _columns(request: Texts) -> dict[str, Any]:
    """Gives the texts of each input that a request has."""
    columns = zip(_INPUTS, zip(*request, strict=True), strict=False)
    return {name: column for name, column in columns if column[0] is not None}


def _difference(served: Any, request: Texts, expected: Sequence[TextAnswer]) -> float:
    """Gives the largest difference between the served answers to a request and the library's, or raises."""
    tensors = {
        name: np.array([[text.encode()] for text in column], object)
        for name, column in _columns(request).items()
    }
    (got,) = served.answer([tuple(map(tensors.get, _INPUTS[: len(request[0])]))])
    if isinstance(got, Exception):
        raise mismatch(
            f"it fails on {len(request)} text(s), the first being {request[0][0]!r:.42}: {cause(got)}"
        )
    if got.keys() != expected[0].numbers.keys() | expected[0].texts.keys():
        raise mismatch(f"it answers with {', '.join(got)}")
    largest = 0.0
    for row, (texts, wanted) in enumerate(zip(request, expected, strict=True)):
        given = zip(("the text", "with the pair", "with the prompt"), texts, strict=False)
        asked = " ".join(f"{role} {text[:40]!r}" for role, text in given if text is not None)
        ours = [got[name][row] for name in wanted.numbers]
        largest = max(largest, compare(list(wanted.numbers.values()), ours, asked))
        for name, value in wanted.texts.items() if wanted.margin > _TIE else ():
            answer = got[name][row, 0].decode()
            if not (same_entities(value, answer, TOLERANCE) if name == ENTITIES else value == answer):
                raise mismatch(f"on {asked}, it answers {answer[:200]}, and the original {value[:200]}")
            largest = max(largest, _score_difference(value, answer) if name == ENTITIES else 0)
    return largest


def _score_difference(expected: str, got: str) -> float:
    pairs = zip(json.loads(expected), json.loads(got), strict=True)
    return float(max((abs(wanted["score"] - ours["score"]) for wanted, ours in pairs), default=0))


def _exchange(request: Texts, expected: Sequence[TextAnswer]) -> Exchange:
    """Holds the library's answer to a request, which the trial requires of Triton."""
    rows = len(request)
    outputs = [
        Packed(name, "FP32", array.shape, array.tobytes())
        for name in expected[0].numbers
        for array in [np.array([each.numbers[name] for each in expected], np.float32)]
    ]
    for name in expected[0].texts if all(each.margin > _NEAR_TIE for each in expected) else ():
        outputs.append(Packed.of(name, "BYTES", (rows, 1), [each.texts[name] for each in expected]))
    inputs = tuple(Packed.of(name, "BYTES", (rows, 1), texts) for name, texts in _columns(request).items())
    return Exchange(inputs, tuple(outputs), OTHER_KERNELS)
