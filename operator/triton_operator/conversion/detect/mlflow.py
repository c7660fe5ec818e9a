"""Finds the model in a folder that MLflow wrote, from its MLmodel file."""

import json
import posixpath
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from triton_operator.api.spec import Spec
from triton_operator.api.tensors import DataType
from triton_operator.conversion.detect import table
from triton_operator.conversion.detect.checkpoint import checkpoint_recipe
from triton_operator.conversion.recipe import Recipe, cannot_convert
from triton_operator.conversion.settings import read_settings
from triton_operator.conversion.tasks.registry import TASKS
from triton_operator.formats.pyfunc import MLMODEL as MLMODEL
from triton_operator.inspection.findings import VARIABLE, Example
from triton_operator.sources.checkpoint_files import has_servable

AS_PYFUNC = " To serve the model through its own code instead, set spec.format to pyfunc."

_TYPES: dict[str, DataType] = {
    "float16": "FP16", "float32": "FP32", "float64": "FP64", "bool": "BOOL",
    "int8": "INT8", "int16": "INT16", "int32": "INT32", "int64": "INT64", "uint8": "UINT8",
}  # fmt: skip
# Arguments of a call that do not change what a converted model answers, with the values for which that holds.
# None stands for any value.
_HARMLESS: dict[str, tuple[object, ...] | None] = {
    **dict.fromkeys(
        ("batch_size", "num_workers", "show_progress_bar", "device", "top_k", "return_all_scores")
    ),
    "task": None,
    "padding": (True, False, "longest", "do_not_pad"),
    "truncation": (True, "longest_first"),
    "aggregation_strategy": ("simple",),
    "pyfunc_predict_fn": ("predict", "predict_proba"),  # a classifier is served with the answers of both
}


def is_mlflow(names: Collection[str]) -> bool:
    """Says whether a folder is an MLflow model that must be converted. The ONNX flavour need not be."""
    return MLMODEL in names and not has_servable(names)


def recipe(root: Path, names: Collection[str], spec: Spec) -> Recipe | None:
    """Describes the model in an MLflow folder. Returns None for a flavour that is served through its own code."""
    described = read_settings(root / MLMODEL, dict, yaml.safe_load)
    try:
        flavours = described["flavors"]
        if "transformers" in flavours:
            return _with_options(_transformers(root, names, spec, flavours["transformers"]), root, described)
        if "sentence_transformers" in flavours:
            inner = checkpoint_recipe(root, names, spec, "model.sentence_transformer")
            return _with_options(inner, root, described)
        if "pytorch" in flavours:
            return _pytorch(names, spec, flavours["pytorch"], described.get("signature") or {})
        if flavours.keys() & table.FLAVOURS:
            return _with_options(
                table.flavour_recipe(described.get("signature") or {}, spec), root, described
            )
        if "python_function" in flavours:
            return None
        found = ", ".join(flavours)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise cannot_convert(
            f"{MLMODEL} is not as MLflow writes it ({error!r:.200}). Log the model again."
        ) from None
    raise cannot_convert(
        f"The MLflow model has the flavour {found[:200]}, which is not converted, and no python_function that "
        "MLflow could run. Export it to ONNX, or add a model.py."
    )


def _transformers(root: Path, names: Collection[str], spec: Spec, flavour: dict[str, Any]) -> Recipe:
    if flavour.get("peft_adaptor"):
        raise cannot_convert(
            "The MLflow model is a PEFT adapter, and MLflow did not save its base model. Load it, call "
            "merge_and_unload() on the pipeline's model, and log the result with its tokeniser."
        )
    if not flavour.get("model_binary"):
        uri = f"hf://{flavour['source_model_name']}@{flavour.get('source_model_revision', 'main')}"
        raise cannot_convert(f"The MLflow model only refers to the Hub. Set source.uri to {uri[:300]}.")
    parts = (
        f"components/{name}" for name in ("tokenizer", "image_processor", "feature_extractor", "processor")
    )
    beside = next((part for part in parts if any(name.startswith(f"{part}/") for name in names)), "")
    inner = checkpoint_recipe(root, names, spec, flavour["model_binary"], beside)
    logged = flavour.get("task")
    if logged not in TASKS[inner.task].pipelines:
        if logged and not spec.task:
            raise cannot_convert(
                f"The MLflow model was logged as a {str(logged)[:100]} pipeline, which is not converted. To serve the "
                f"checkpoint inside it for {inner.task}, which answers otherwise, set spec.task to {inner.task}."
            )
        return replace(inner, library="transformers")
    # MLflow makes no pipeline of a model that has a processor, and would import a model's own code.
    own_loading = "processor_type" in flavour or flavour.get("code") or spec.accept_stock_class
    return replace(inner, library="transformers" if own_loading else "MLflow")


def _with_options(inner: Recipe, root: Path, described: dict[str, Any]) -> Recipe:
    """Adds the arguments that MLflow passes at each call: the model's config, then the signature's defaults."""
    logged = read_settings(root / "components" / "inference_config.txt", dict)
    pyfunc = described["flavors"].get("python_function", {})
    logged = (logged or dict(pyfunc.get("config") or {})) | {"pyfunc_predict_fn": pyfunc.get("predict_fn")}
    logged |= _defaults(described.get("signature") or {})
    if template := (described.get("metadata") or {}).get("prompt_template"):
        logged["prompt_template"] = template
    followed, options = TASKS[inner.task].options if inner.task in TASKS else (), {}
    for name, value in logged.items():
        if name in followed and value is not None:
            options[name] = value
        elif not (_is_harmless(name, value) or inner.accepts_stock_class):
            raise cannot_convert(
                f"The MLflow model was logged with {name[:100]}={value!r:.100}, which may change its answers and "
                "which the conversion does not follow. Log it without that, or set spec.acceptStockClass to ignore it."
            )
    return replace(inner, options=options)


def _defaults(signature: dict[str, Any]) -> dict[str, Any]:
    """Gives the defaults of a signature's parameters, which MLflow passes to the model as keyword arguments."""
    return {each["name"]: each.get("default") for each in json.loads(signature.get("params") or "[]")}


def _is_harmless(name: str, value: object) -> bool:
    return value is None or (name in _HARMLESS and value in (_HARMLESS[name] or [value]))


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
        library="MLflow" if "pytorch_version" in flavour else "torch",
        options=_defaults(signature),
    )


def _examples(signature: dict[str, Any]) -> tuple[Example, ...]:
    """Gives the inputs of a logged signature. MLflow passes the columns of a table as one matrix of floats."""
    inputs = json.loads(signature.get("inputs") or "[]")
    if any(each["type"] != "tensor" for each in inputs):
        return (Example("", "FP32", (VARIABLE, len(inputs))),)
    return tuple(
        Example(str(each.get("name") or ""), _TYPES[tensor["dtype"]], tuple(map(int, tensor["shape"])))
        for each in inputs
        for tensor in [each["tensor-spec"]]
    )
