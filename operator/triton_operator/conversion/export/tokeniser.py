"""Loads a checkpoint's tokeniser so that it gives the tokens which the checkpoint's files describe.

transformers 5 builds a tokeniser from the class that tokenizer_config.json names, and takes little more than the
vocabulary from tokenizer.json. Release 4 took the whole file. Where the two differ, the model was trained on the file.
"""

import json
import string
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import transformers

from triton_operator.conversion.export.pretrained import OFFLINE, loaded
from triton_operator.conversion.recipe import cannot_convert
from triton_operator.conversion.settings import read_settings
from triton_operator.errors import StallingError
from triton_operator.formats.text import TOKENISER

_TEXTS = (
    "The Royal Society didn't see Ada's 1843 program run, at 12,345.67 e-mail_steps/hour (really)!",
    "Élan, café, Zürich, naïve, ﬁne, Ⅳ, 東京, Привет, 😀.",
    " ".join(string.punctuation),
)
_SAMPLED_WORDS = 2000
# Both releases let tokenizer_config.json overrule these parts of the file.
_OVERRULED = {
    "do_lower_case": ("normalizer", "lowercase"),
    "strip_accents": ("normalizer", "strip_accents"),
    "tokenize_chinese_chars": ("normalizer", "handle_chinese_chars"),
    "add_prefix_space": ("pre_tokenizer", "add_prefix_space"),
}
_FROM_PRETRAINED = transformers.PreTrainedTokenizerBase.from_pretrained.__func__  # type: ignore[attr-defined]


def load(folder: Path) -> tuple[Any, bool]:
    """Gives the tokeniser, and says whether it was taken from the file because its class cannot be used."""
    try:
        by_class = loaded(
            "The tokeniser", lambda: transformers.AutoTokenizer.from_pretrained(folder, **OFFLINE)
        )
    except StallingError as error:
        # A class that needs another library ignores the file.
        if not isinstance(error.__cause__, ImportError):
            with suppress(Exception):  # a class fails on a vocabulary of another kind than its own
                return _usable(_from_file(folder, None)), True
        raise error
    if (folder / TOKENISER).is_file():
        by_file = loaded(TOKENISER, lambda: _from_file(folder, by_class))
        # No release read the file for a class that is written in Python, so the file may only stand in for that class.
        agree = _agree(by_class, by_file)
        if agree if _is_python(by_class) else not agree:
            return _usable(by_file), True
    return _usable(by_class), False


@contextmanager
def as_saved(folder: Path) -> Iterator[list[str]]:
    """Gives any library that loads a tokeniser meanwhile the file's, if the class differs. Yields notes."""
    found, from_file = load(folder)
    if not from_file:
        yield []
        return

    def replacement(kind: Any, *arguments: Any, **options: Any) -> Any:
        return _from_file(folder, found, **options)

    with mock.patch.object(transformers.PreTrainedTokenizerBase, "from_pretrained", classmethod(replacement)):
        yield [
            f"The tokens are those of {TOKENISER}, since the tokeniser's class gives others or is written in Python."
        ]


def _from_file(folder: Path, by_class: Any, **options: Any) -> Any:
    """Loads tokenizer.json as it is, with the defaults of the class for what the files leave open."""
    options = {key: value for key, value in options.items() if key not in ("subfolder", "config")}
    tokeniser = _FROM_PRETRAINED(transformers.TokenizersBackend, folder, **options | OFFLINE)
    backend, stated = tokeniser.backend_tokenizer, read_settings(folder / "tokenizer_config.json", dict)
    for key, (part, setting) in _OVERRULED.items():
        if key in stated and hasattr(getattr(backend, part), setting):
            setattr(getattr(backend, part), setting, stated[key])
    if by_class is not None:
        tokeniser.model_input_names = by_class.model_input_names
    # sentence-transformers needs a padding token even for a single text, and masks it out.
    if tokeniser.pad_token is None:
        candidates = (getattr(by_class, "pad_token", None), "[PAD]", "<pad>")
        tokeniser.pad_token = next(
            (each for each in candidates if each and backend.token_to_id(each) is not None), None
        )
    return tokeniser


def _agree(by_class: Any, by_file: Any) -> bool:
    """Compares two tokenisers on ordinary text, on words of the vocabulary, and on whatever the file has a rule for."""
    backend = by_file.backend_tokenizer
    size = backend.get_vocab_size()
    words = " ".join(backend.decode([each]) for each in range(0, size, size // _SAMPLED_WORDS + 1))
    rules = [part and part.__getstate__().decode() for part in (backend.normalizer, backend.pre_tokenizer)]
    patterns = (each for rule in filter(None, rules) for each in _patterns(json.loads(rule)))
    texts = [
        " ".join(text.split()) for text in (*_TEXTS, words, *(f"a {each} a{each}a" for each in patterns))
    ]
    for arguments in (*((text,) for text in texts), texts[:2]):
        with suppress(Exception):  # the file's tokeniser may have no token for what is unknown
            if by_class(*arguments)["input_ids"] != by_file(*arguments)["input_ids"]:
                return False
    return True


def _patterns(rule: Any) -> Iterator[str]:
    """Finds the strings that a normaliser or pre-tokeniser looks for."""
    for key, value in (
        rule.items() if isinstance(rule, dict) else enumerate(rule if isinstance(rule, list) else ())
    ):
        if key in ("String", "Regex") and isinstance(value, str):
            yield value
        yield from _patterns(value)


def _is_python(tokeniser: Any) -> bool:
    return not isinstance(getattr(tokeniser, "backend_tokenizer", None), tokenizers.Tokenizer)


def _usable(tokeniser: Any) -> Any:
    if _is_python(tokeniser):
        raise cannot_convert(
            f"{type(tokeniser).__name__} is written in Python, and only a tokeniser of the tokenizers library runs on "
            "Triton. Set spec.task to Tensors and send token ids, or add a tokenizer.json that gives the same tokens."
        )
    if len(tokeniser) <= len(tokeniser.all_special_ids):
        raise cannot_convert(
            "The tokeniser has no vocabulary. Call tokenizer.save_pretrained() on the same folder."
        )
    return tokeniser
