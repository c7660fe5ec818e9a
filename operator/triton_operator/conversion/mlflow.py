"""Finds the model in a folder that MLflow wrote, from its MLmodel file."""

import json
import posixpath
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from triton_operator.api.spec import Spec
from triton_operator.api.tensors import DataType
from triton_operator.conversion.checkpoint_choice import checkpoint_recipe
from triton_operator.conversion.recipe import Recipe, cannot_convert
from triton_operator.conversion.settings import read_settings
from triton_operator.inspection.findings import VARIABLE, Example
from triton_operator.sources.checkpoint_files import has_servable

MLMODEL = "MLmodel"

_TYPES: dict[str, DataType] = {
    "float16": "FP16", "float32": "FP32", "float64": "FP64", "bool": "BOOL",
    "int8": "INT8", "int16": "INT16", "int32": "INT32", "int64": "INT64", "uint8": "UINT8",
}  # fmt: skip


def is_mlflow(names: Collection[str]) -> bool:
    """The ONNX flavour is left out, since it has its model.onnx where any folder of loose files would."""
    return MLMODEL in names and not has_servable(names)


def recipe(root: Path, names: Collection[str], spec: Spec) -> Recipe:
    described = read_settings(root / MLMODEL, dict, yaml.safe_load)
    try:
        flavours = described["flavors"]
        if "transformers" in flavours:
            return _transformers(root, names, spec, flavours["transformers"])
        if "sentence_transformers" in flavours:
            folder = "model.sentence_transformer"
            return checkpoint_recipe(root, names, spec, folder, folder)
        if "pytorch" in flavours:
            return _pytorch(names, spec, flavours["pytorch"], described.get("signature") or {})
        found = ", ".join(name for name in flavours if name != "python_function") or "python_function"
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise cannot_convert(
            f"{MLMODEL} is not as MLflow writes it ({error!r:.200}). Log the model again."
        ) from None
    raise cannot_convert(
        f"The MLflow model has the flavour {found[:200]}, and only pytorch, onnx, transformers and "
        "sentence_transformers are served. Export it to ONNX, for scikit-learn with skl2onnx."
    )


def _transformers(root: Path, names: Collection[str], spec: Spec, flavour: dict[str, Any]) -> Recipe:
    if not flavour.get("model_binary"):
        uri = f"hf://{flavour['source_model_name']}@{flavour.get('source_model_revision', 'main')}"
        raise cannot_convert(f"The MLflow model only refers to the Hub. Set source.uri to {uri[:300]}.")
    parts = (
        f"components/{name}" for name in ("tokenizer", "image_processor", "feature_extractor", "processor")
    )
    beside = next((part for part in parts if any(name.startswith(f"{part}/") for name in names)), "")
    return checkpoint_recipe(root, names, spec, flavour["model_binary"], beside)


def _pytorch(
    names: Collection[str], spec: Spec, flavour: dict[str, Any], signature: dict[str, Any]
) -> Recipe:
    files = (posixpath.join(flavour["model_data"], name) for name in ("model.pt2", "model.pth"))
    path = next((name for name in files if name in names), None)
    if path is None:
        raise cannot_convert(
            f"The MLflow model has no model.pth in {flavour['model_data']}/. Upload all of it."
        )
    code = flavour.get("code") or ""
    return Recipe(
        "program",
        path,
        beside=code if any(name.startswith(f"{code}/") for name in names) else "",
        examples=tuple(map(Example.of, spec.example_inputs)) or _examples(signature),
    )


def _examples(signature: dict[str, Any]) -> tuple[Example, ...]:
    """MLflow gives a module the columns of a table as one matrix of floats."""
    inputs = json.loads(signature.get("inputs") or "[]")
    if any(each["type"] != "tensor" for each in inputs):
        return (Example("", "FP32", (VARIABLE, len(inputs))),)
    return tuple(
        Example(str(each.get("name") or ""), _TYPES[tensor["dtype"]], tuple(map(int, tensor["shape"])))
        for each in inputs
        for tensor in [each["tensor-spec"]]
    )
