"""Finds a transformers checkpoint's task from its settings, or refuses it before its weights are pulled."""

import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from triton_operator.api.spec import ModelTask, Spec
from triton_operator.conversion.recipe import Recipe, cannot_convert
from triton_operator.conversion.settings import read_settings
from triton_operator.sources.checkpoint_files import SNAPSHOT, WEIGHTS

OWN_EXPORT = (
    "Export it with torch.export.save or to ONNX, or put a model.py for the Python backend beside it."
)
IMAGE_PROCESSOR = "preprocessor_config.json"

_TOKENISER = re.compile(r"tokenizer\.json|vocab\.(txt|json)|.*\.model")
_HEADS = {
    "ForSequenceClassification": ModelTask.TEXT_CLASSIFICATION,
    "ForTokenClassification": ModelTask.TOKEN_CLASSIFICATION,
    "ForImageClassification": ModelTask.IMAGE_CLASSIFICATION,
    "ForImageClassificationWithTeacher": ModelTask.IMAGE_CLASSIFICATION,
}
_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "VisionEncoderDecoderModel")
_ENCODES = ("Model", "ForMaskedLM", "ForPreTraining")


def checkpoint_recipe(
    root: Path, names: Collection[str], spec: Spec, path: str = "", beside: str = ""
) -> Recipe:
    """`path` is the folder of the model, and `beside` that of its tokeniser or image processor."""
    own, others = (_inside(names, folder) for folder in (path, beside))
    _require_whole_model(root / path, own, names)
    config = read_settings(root / path / "config.json", dict)
    if "model_type" not in config:
        raise cannot_convert(
            f"config.json has no model_type, so transformers did not save this model. {OWN_EXPORT}"
        )
    if config.get("quantization_config"):
        raise cannot_convert(
            "The checkpoint is quantised. Point source.uri at one with floating-point weights."
        )
    if (
        "text_config" in config
        and "vision_config" in config
        and not architecture_of(config).endswith(_GENERATES)
    ):
        raise cannot_convert(
            "The checkpoint takes text and images together. Save the half that you need on its own, as with "
            f"CLIPVisionModel.from_pretrained(...).save_pretrained(). For both: {OWN_EXPORT}"
        )
    if "model_head.pkl" in own and not spec.task:
        raise cannot_convert(
            f"The checkpoint has a SetFit head, which is not converted. {OWN_EXPORT} "
            "To serve it without the head, set spec.task to Embedding."
        )
    has_tokeniser = any(map(_TOKENISER.fullmatch, others))
    sees = not has_tokeniser and (IMAGE_PROCESSOR in others or "num_channels" in config)
    task = spec.task or _detect_task(config, sentence_model="modules.json" in own, sees=sees)
    if task is ModelTask.TENSORS:
        return Recipe("checkpoint", path, task=task, beside=beside)
    if task.takes_text and not has_tokeniser:
        raise cannot_convert(
            f"The checkpoint has no tokeniser, which {task} needs: neither tokenizer.json nor a vocabulary. "
            "Call tokenizer.save_pretrained() on the same folder, or set spec.task to Tensors and send token ids."
        )
    if not task.takes_text and IMAGE_PROCESSOR not in others:
        raise cannot_convert(
            f"The checkpoint has no {IMAGE_PROCESSOR}, which {task} needs. "
            "Call the image processor's save_pretrained() on the same folder."
        )
    return Recipe("checkpoint", path, task=task, beside=beside)


def architecture_of(config: dict[str, Any]) -> str:
    stated = config.get("architectures")
    return str(stated[0]) if isinstance(stated, list) and stated else ""


def _inside(names: Collection[str], folder: str) -> set[str]:
    return {posixpath.basename(name) for name in names if posixpath.dirname(name) == folder}


def _require_whole_model(folder: Path, own: set[str], names: Collection[str]) -> None:
    weights = set(filter(WEIGHTS.fullmatch, own))
    if "adapter_config.json" in own:
        base = read_settings(folder / "adapter_config.json", dict).get("base_model_name_or_path")
        if "config.json" in own and any(not name.startswith("adapter") for name in weights):
            raise cannot_convert(
                "The checkpoint has both a model and an adapter, and it is unclear which is meant. Save the result "
                "of merge_and_unload() to a folder of its own, or leave adapter_* out with source.exclude."
            )
        raise cannot_convert(
            f"The source is a LoRA adapter without its base model ({str(base)[:200]}). Load both with peft, and "
            "upload what merge_and_unload().save_pretrained() writes, together with the tokeniser."
        )
    if "config.json" not in own or not weights:
        snapshots = sorted((int(match[2]), match[1]) for name in names if (match := SNAPSHOT.fullmatch(name)))
        fix = (
            f"Point source.uri at one of its snapshots, such as {snapshots[-1][1]}/, or call"
            if snapshots
            else "Call"
        )
        raise cannot_convert(
            f"The folder has no config.json with weights beside it. {fix} save_pretrained() on it."
        )
    for index in (
        name for name in own if name.endswith(".index.json") and name.removesuffix(".index.json") not in own
    ):
        shards = read_settings(folder / index, dict).get("weight_map")
        if missing := set(map(str, shards.values() if isinstance(shards, dict) else ())) - own:
            raise cannot_convert(
                f"{index} names the shard {min(missing)[:200]}, which the source lacks. Upload it."
            )


def _detect_task(config: dict[str, Any], *, sentence_model: bool, sees: bool) -> ModelTask:
    architecture = architecture_of(config)
    for ending, task in _HEADS.items():
        if architecture.endswith(ending):
            return task
    if sentence_model:
        return ModelTask.EMBEDDING
    if architecture.endswith(_GENERATES):
        raise cannot_convert(
            f"{architecture[:200]} generates text, which a converted model cannot do. Serve it with Triton's vLLM or "
            "TensorRT-LLM backend, from a model folder with a config.pbtxt. For embeddings, set spec.task."
        )
    if architecture.endswith(_ENCODES):
        return ModelTask.IMAGE_EMBEDDING if sees else ModelTask.EMBEDDING
    what = f"{architecture[:200]} has no task here" if architecture else "config.json names no architecture"
    raise cannot_convert(
        f"{what}. Set spec.task: Tensors serves a text or image model's own inputs and outputs. Otherwise: {OWN_EXPORT}"
    )
