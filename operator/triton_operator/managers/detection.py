"""Which format a set of files is in, and what to do when it is in none."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path

from triton_operator.api.spec import Format
from triton_operator.errors import invalid_artifact
from triton_operator.managers.content import Content, content_of
from triton_operator.managers.custom import LIBRARY
from triton_operator.managers.declared import backend_of
from triton_operator.managers.formats import MANAGERS
from triton_operator.managers.python import CLASS_NAME, mentions
from triton_operator.managers.pytorch import RUNTIME
from triton_operator.modelconfig import ModelConfig

_BY_CONTENT = {
    Content.TORCHSCRIPT: Format.TORCHSCRIPT,
    Content.ONNX: Format.ONNX,
    Content.TENSORRT: Format.TENSORRT,
    Content.LIBRARY: Format.CUSTOM,
}
_BY_BACKEND = {
    "onnxruntime": Format.ONNX,
    "tensorrt": Format.TENSORRT,
    "python": Format.PYTHON,
    "ensemble": Format.ENSEMBLE,
}
_BY_FILE = (Format.TORCHSCRIPT, Format.ONNX, Format.TENSORRT, Format.PYTHON)
_CHECKPOINT = re.compile(r".*\.safetensors|pytorch_model.*\.bin")
_NESTED_MODEL = re.compile(r"([^/]+)/(config\.pbtxt|[0-9]+/.+)", re.DOTALL)


def refuse_repository(paths: Collection[str]) -> None:
    """For a source in which no model was found."""
    if models := sorted({match[1] for path in paths if (match := _NESTED_MODEL.fullmatch(path))}):
        raise invalid_artifact(
            f"The source is a model repository ({_some(models)}), and a TritonModel is one model. Point "
            "source.uri at one model's folder. `triton-operator import` prints a manifest for each."
        )


def detect(files: Mapping[str, str], beside: Collection[str], config: ModelConfig) -> Format:
    """From a version's files, the names of the files beside it, and the config."""
    top = {name: Path(path) for name, path in files.items() if "/" not in name}
    backend = backend_of(config)
    if backend == "pytorch":
        has_source = (config.default_model_filename or RUNTIME).endswith(".py") and _with_suffix(top, ".py")
        scripted = any(content_of(top[name]) is Content.TORCHSCRIPT for name in _with_suffix(top, ".pt"))
        return Format.PYTORCH if has_source and not scripted else Format.TORCHSCRIPT
    if backend:
        shipped = library_name([*top, *beside], config) is not None
        return _BY_BACKEND.get(backend) or (Format.CUSTOM if shipped else Format.OTHER)
    if config.default_model_filename in top:
        top = {config.default_model_filename: top[config.default_model_filename]}
    if library_name([*top, *beside], config):
        return Format.CUSTOM
    if RUNTIME in top and mentions(top[RUNTIME], CLASS_NAME):
        return Format.PYTHON
    weights = _with_suffix(top, *MANAGERS[Format.TORCHSCRIPT].suffixes)
    if RUNTIME in top and any(content_of(top[name]) is Content.STATE_DICT for name in weights):
        return Format.PYTORCH
    if "model.onnx/model.onnx" in files:
        return Format.ONNX
    return _from_main_file(top, files)


def library_name(names: Collection[str], config: ModelConfig) -> str | None:
    """The file that Triton would load as the backend."""
    if config.runtime.endswith(".so"):
        return str(config.runtime) if config.runtime in names else None
    matches = filter(None, map(LIBRARY.fullmatch, sorted(names)))
    return next((match[0] for match in matches if config.backend in ("", match["backend"])), None)


def _from_main_file(top: Mapping[str, Path], files: Collection[str]) -> Format:
    suffixes = {suffix: kind for kind in _BY_FILE for suffix in MANAGERS[kind].suffixes}
    usual = [MANAGERS[kind].filename for kind in _BY_FILE]
    named = _with_suffix(top, *suffixes)
    candidates = (
        [name for name in usual if name in top and name != RUNTIME]
        or [name for name in named if not name.endswith(".py")]
        or [name for name in named if mentions(top[name], CLASS_NAME) or name == RUNTIME]
        or (list(top) if len(files) == 1 else [])
    )
    found = {}
    for name in candidates:
        content = content_of(top[name])
        if kind := _BY_CONTENT.get(content) or suffixes.get(Path(name).suffix.lower()):
            found[kind] = name
        elif content.is_unusable:
            raise invalid_artifact(f"{name} is {content.value}")
        elif mentions(top[name], CLASS_NAME):
            found[Format.PYTHON] = name
    if len(found) > 1:
        raise invalid_artifact(
            f"The source holds models in several formats ({_some(found.values())}). "
            "Choose one with spec.format or source.include."
        )
    if found:
        return next(iter(found))
    refuse_repository(files)
    nested = _with_suffix(files, ".onnx")
    there = f" Or point source.uri at {nested[0]}, or at its folder." if nested else ""
    if "config.json" in top and any(map(_CHECKPOINT.fullmatch, top)):
        raise invalid_artifact(
            "The source is a Hugging Face checkpoint, which Triton cannot load as it is. Export it with "
            f"torch.jit.trace or `optimum-cli export onnx`, or add a model.py for the Python backend.{there}"
        )
    raise invalid_artifact(
        f"No model was recognised among {_some(files)}. Upload a TorchScript, ONNX or TensorRT file or a "
        f"model.py, or set spec.format and name the backend in spec.config.{there}"
    )


def _with_suffix(names: Collection[str], *suffixes: str) -> list[str]:
    return sorted(name for name in names if name.lower().endswith(suffixes))


def _some(names: Collection[str]) -> str:
    return (", ".join(sorted(names)[:8]) or "no files") + (", ..." if len(names) > 8 else "")
