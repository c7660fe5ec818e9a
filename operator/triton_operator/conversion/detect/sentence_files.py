"""Reads the files that sentence-transformers saves, and refuses every setting that the conversion does not know.

The library ignores a setting that it does not know, with a warning at most. A later release of the library may have
written that setting, and may answer otherwise because of it.
"""

import posixpath
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from triton_operator.conversion.recipe import OWN_EXPORT, cannot_convert
from triton_operator.conversion.settings import read_settings
from triton_operator.errors import StallingError

MODULES, _GENERAL = "modules.json", "config_sentence_transformers.json"

_GENERAL_KEYS = {
    "__version__", "model_type", "prompts", "default_prompt_name", "similarity_fn_name", "truncate_dim",
    "activation_fn", "keep_in_fp32_modules", "requirements",
}  # fmt: skip
_TRANSFORMER_KEYS = {
    "max_seq_length", "do_lower_case", "transformer_task", "modality_config", "module_output_name",
    "processing_kwargs", "unpad_inputs", "query_length", "document_length", "query_expansion",
    "model_args", "tokenizer_args", "config_args", "model_kwargs", "processor_kwargs", "config_kwargs",
}  # fmt: skip
_ENTRY_KEYS = {"idx", "name", "path", "type", "kwargs"}
_MODALITY_KEYS = {"method", "method_output_name"}
_MODULE_FILE = re.compile(r"[0-9]+_(Pooling|Dense|LayerNorm)/config\.json")
_FEATURES = {"module_input_name", "module_output_name"}
_POOLINGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
# The modules that may follow the Transformer, each with the keys of its config.json.
_MODULE_KEYS = {
    "Pooling": {"word_embedding_dimension", "embedding_dimension", "pooling_mode", "include_prompt"}
    | {f"pooling_mode_{name}" for name in _POOLINGS},
    "Dense": {"in_features", "out_features", "bias", "activation_function", "use_residual"} | _FEATURES,
    "Normalize": _FEATURES,
    "LayerNorm": {"dimension"},
    "Dropout": {"dropout"},
}
# The tokeniser's arguments, with the values that the served tokeniser follows. None stands for any value.
_TOKENISER_ARGUMENTS: dict[str, tuple[object, ...] | None] = {
    "max_length": None,
    "truncation": (True, "longest_first"),
    "padding": None,
    "padding_side": None,
    "pad_to_multiple_of": None,
    "return_tensors": None,
}
_OTHER_MODALITIES = {"image", "audio", "video", "chat_template"}


@dataclass(frozen=True)
class SentenceModel:
    """What the files of a sentence-transformers model say about loading it."""

    library: Literal["SentenceTransformer", "CrossEncoder"]
    transformer: str
    """The folder of its first module, which has config.json, the weights and the tokeniser."""


def read_sentence_model(root: Path, home: str) -> SentenceModel | None:
    """Says which class saved the folder `home`, if sentence-transformers did."""
    folder = root / home
    general, modules = read_settings(folder / _GENERAL, dict), read_settings(folder / MODULES, list)
    if not modules:  # before it had modules, CrossEncoder left only a key in config.json
        config = read_settings(folder / "config.json", dict)
        marked = {"sentence_transformers", "sbert_ce_default_activation_function"} & config.keys()
        saved = marked or general.get("model_type") == "CrossEncoder"
        return SentenceModel("CrossEncoder", home) if saved else None
    kind = general.get("model_type", "SentenceTransformer")
    if kind not in ("SentenceTransformer", "CrossEncoder"):
        raise cannot_convert(
            f"sentence-transformers saved this as a {str(kind)[:100]}, and only a SentenceTransformer or a "
            f"CrossEncoder is converted. {OWN_EXPORT}"
        )
    return SentenceModel(kind, _folder_of(home, _listed(modules)[0][1]))


def require_no_stray_modules(names: Collection[str], home: str) -> None:
    """Refuses a folder that has lost its modules.json, and would be served without its pooling and its layers."""
    for name in names:
        if _MODULE_FILE.fullmatch(posixpath.relpath(name, home or ".")):
            raise cannot_convert(
                f"The source has {name[:200]}, and no {MODULES} that lists that module. Upload all that "
                "sentence-transformers saved, or leave the module's folder out with source.exclude."
            )


def require_known_settings(root: Path, names: Collection[str], home: str) -> None:
    """Refuses a sentence-transformers model that has a module or a setting which the conversion does not know."""
    general = read_settings(root / home / _GENERAL, dict)
    _require_keys(general, _GENERAL_KEYS, _GENERAL)
    _require_torch_class(general, "activation_fn", _GENERAL)
    modules = read_settings(root / home / MODULES, list)
    if not modules:  # an earlier CrossEncoder, whose settings are in config.json
        config = read_settings(root / home / "config.json", dict)
        _require_torch_class(config, "sbert_ce_default_activation_function", "config.json")
        _require_keys(
            own := config.get("sentence_transformers") or {}, {"activation_fn", "version"}, "config.json"
        )
        _require_torch_class(own, "activation_fn", "config.json")
        return
    for entry in modules:
        _require_keys(entry, _ENTRY_KEYS, MODULES)
    (_, first), *others = _listed(modules)
    for name in names:
        folder, file = posixpath.split(name)
        if (
            folder == _folder_of(home, first)
            and file.startswith("sentence_")
            and file.endswith("_config.json")
        ):
            _require_known_transformer(read_settings(root / name, dict), name)
    for kind, path in others:
        name = posixpath.join(_folder_of(home, path), "config.json")
        if name not in names and kind != "Normalize":
            raise cannot_convert(f"{MODULES} lists a {kind}, and the source has no {name[:200]}. Upload it.")
        config = read_settings(root / name, dict)
        _require_keys(config, _MODULE_KEYS[kind], name)
        _require_torch_class(config, "activation_function", name)


def _listed(modules: list[Any]) -> list[tuple[str, str]]:
    """Gives the class and the folder of each module."""
    if not all(isinstance(each, dict) and {"type", "path"} <= each.keys() for each in modules):
        raise cannot_convert(f"{MODULES} is not as sentence-transformers writes it. Save the model again.")
    types = [str(each["type"]) for each in modules]
    kinds = [each.rpartition(".")[2] for each in types]
    stock = all(each.startswith("sentence_transformers.") for each in types)
    if not stock or kinds[0] != "Transformer" or set(kinds[1:]) - _MODULE_KEYS.keys():
        raise cannot_convert(
            f"{MODULES} lists {', '.join(types)[:300]}, and only sentence-transformers' Transformer, followed by "
            f"{', '.join(_MODULE_KEYS)}, is converted. {OWN_EXPORT}"
        )
    return [(kind, str(each["path"])) for kind, each in zip(kinds, modules, strict=True)]


def _folder_of(home: str, path: str) -> str:
    folder = posixpath.normpath(posixpath.join(home, path))
    if folder.startswith(("/", "..")):
        raise cannot_convert(f"{MODULES} names the folder {path[:200]!r}, which is outside the source.")
    return "" if folder == "." else folder


def _require_known_transformer(config: dict[str, Any], name: str) -> None:
    _require_keys(config, _TRANSFORMER_KEYS, name)
    if config.get("transformer_task", "feature-extraction") not in (
        "feature-extraction",
        "sequence-classification",
    ):
        raise _unknown(name, f"transformer_task to {config['transformer_task']!r}")
    modalities = config.get("modality_config") or {}
    if not isinstance(modalities, dict):
        raise _unknown(name, f"modality_config to {modalities!r}")
    if "message" in modalities:
        raise cannot_convert(
            f'{name} has "message" in its modality_config, so sentence-transformers puts each text into the chat '
            "template, and a converted model cannot. Serve it with a model.py for the Python backend."
        )
    _require_keys(modalities.get("text") or {}, _MODALITY_KEYS, f"modality_config in {name}")
    arguments = config.get("processing_kwargs") or {}
    _require_keys(arguments, {"text", "common", *_OTHER_MODALITIES}, f"processing_kwargs in {name}")
    for group in ("text", "common"):
        _require_keys(arguments.get(group) or {}, _TOKENISER_ARGUMENTS, f"processing_kwargs in {name}")
        for key, value in (arguments.get(group) or {}).items():
            if value not in (_TOKENISER_ARGUMENTS[key] or [value]):
                raise _unknown(name, f"the tokeniser's {key} to {value!r}")


def _require_keys(settings: Any, known: Collection[str], name: str) -> None:
    if not isinstance(settings, dict):
        raise cannot_convert(f"{name} is not as sentence-transformers writes it. Save the model again.")
    if unknown := [key for key, value in settings.items() if key not in known and value is not None]:
        raise _unknown(name, unknown[0])


def _require_torch_class(settings: dict[str, Any], key: str, name: str) -> None:
    """Refuses an activation of the author's own, which the library would replace with its default."""
    if not str(settings.get(key) or "torch.").startswith("torch."):
        raise _unknown(name, f"{key} to {settings[key]!r}")


def _unknown(name: str, setting: str) -> StallingError:
    return cannot_convert(
        f"{name} sets {setting[:200]}, which may change the answers and which the conversion does not know. "
        f"{OWN_EXPORT}"
    )
