"""Pools a text's tokens into one embedding, as a checkpoint's sentence-transformers files say."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from triton_operator.api.spec import ModelTask
from triton_operator.conversion.checkpoint_choice import OWN_EXPORT
from triton_operator.conversion.recipe import cannot_convert
from triton_operator.conversion.settings import read_settings

# By the flags of older files, in the order in which their results are joined.
_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TINY = 1e-9


@dataclass(frozen=True)
class SentenceRecipe:
    modes: tuple[str, ...] = ("mean",)
    steps: tuple[tuple[str, Path], ...] = ()
    """The modules after the pooling, with their folders."""
    max_length: int | None = None
    lower: bool = False
    prompt: str = ""
    size: int | None = None

    def describe(self) -> str:
        cut = f", and cut to {self.size} values" if self.size else ""
        steps = "".join(f", then {kind}" for kind, _ in self.steps)
        return f"The tokens are pooled by {' and '.join(self.modes)}{steps}{cut}."


def read_recipe(folder: Path, task: ModelTask) -> SentenceRecipe:
    """A cross-encoder has a prompt too, but no pooling."""
    general = read_settings(folder / "config_sentence_transformers.json", dict)
    prompt = (general.get("prompts") or {}).get(general.get("default_prompt_name")) or ""
    if task is not ModelTask.EMBEDDING or not (listed := read_settings(folder / "modules.json", list)):
        return SentenceRecipe(prompt=prompt if task is not ModelTask.TOKEN_CLASSIFICATION else "")
    modules = [(each["type"].rpartition(".")[2], folder / each["path"]) for each in listed]
    kinds = [kind for kind, _ in modules]
    ours = all(each["type"].startswith("sentence_transformers.") for each in listed)
    if (
        not ours
        or kinds[:2] != ["Transformer", "Pooling"]
        or set(kinds[2:]) - {"Dense", "Normalize", "Dropout"}
    ):
        raise cannot_convert(
            f"modules.json lists {', '.join(each['type'] for each in listed)[:300]}, and only sentence-transformers' "
            f"Transformer, Pooling, Dense and Normalize are converted. {OWN_EXPORT}"
        )
    pooling = read_settings(modules[1][1] / "config.json", dict)
    stated = pooling.get("pooling_mode") or [mode for flag, mode in _MODES.items() if pooling.get(flag)]
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if not modes or set(modes) - set(_MODES.values()):
        raise cannot_convert(
            f"{listed[1]['path']}/config.json is missing, or names no known pooling. Upload it."
        )
    if prompt and not pooling.get("include_prompt", True):
        raise cannot_convert(
            f"The pooling leaves the default prompt out, which is not converted. {OWN_EXPORT}"
        )
    text = read_settings(folder / "sentence_bert_config.json", dict)
    return SentenceRecipe(
        modes,
        tuple(modules[2:]),
        text.get("max_seq_length"),
        bool(text.get("do_lower_case")),
        prompt,
        general.get("truncate_dim"),
    )


class Pooler(nn.Module):
    def __init__(self, recipe: SentenceRecipe) -> None:
        super().__init__()
        self._modes, self._size = recipe.modes, recipe.size
        self.steps = nn.Sequential(*(_step(kind, folder) for kind, folder in recipe.steps))

    def forward(self, tokens: Tensor, mask: Tensor) -> Any:
        weights = mask[..., None].to(tokens.dtype)
        return self.steps(torch.cat([_pool(mode, tokens, weights) for mode in self._modes], -1))[
            :, : self._size
        ]


def _pool(mode: str, tokens: Tensor, weights: Tensor) -> Tensor:
    """Padding is on the right."""
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(weights == 0, -1e9).amax(1)
    if mode == "weightedmean":
        weights = weights * weights.cumsum(1)
    if mode == "lasttoken":
        weights = weights * (weights.cumsum(1) == weights.sum(1, keepdim=True))
    total = weights.sum(1).clamp(min=_TINY)
    return (tokens * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return nn.functional.normalize(embedding, dim=-1)


def _step(kind: str, folder: Path) -> nn.Module:
    if kind != "Dense":
        return _Normalize() if kind == "Normalize" else nn.Identity()
    config = read_settings(folder / "config.json", dict)
    safe, pickled = folder / "model.safetensors", folder / "pytorch_model.bin"
    library, _, activation = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not (config and (safe.exists() or pickled.exists())):
        raise cannot_convert(f"{folder.name}/ lacks its config.json or its weights. Upload them.")
    if not library.startswith("torch.nn") or config.get("use_residual"):
        raise cannot_convert(
            f"{folder.name}/ is more than a linear layer and one of torch's activations. {OWN_EXPORT}"
        )
    weights = load_file(safe) if safe.exists() else torch.load(pickled, map_location="cpu", weights_only=True)
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): weight for name, weight in weights.items()})
    return nn.Sequential(linear, getattr(nn, activation)())
