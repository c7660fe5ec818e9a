"""Loads the parts of a checkpoint with transformers' own classes, and says why where it cannot."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from triton_operator.api.spec import ModelTask
from triton_operator.conversion.checkpoint_choice import OWN_EXPORT, architecture_of
from triton_operator.conversion.recipe import cannot_convert
from triton_operator.conversion.settings import read_settings
from triton_operator.inspection.failures import cause

_OFFLINE: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_CLASSES = {
    ModelTask.EMBEDDING: "MODEL_MAPPING",
    ModelTask.TEXT_CLASSIFICATION: "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    ModelTask.TOKEN_CLASSIFICATION: "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    ModelTask.IMAGE_CLASSIFICATION: "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    ModelTask.IMAGE_EMBEDDING: "MODEL_MAPPING",
}
_EMBEDDINGS = (ModelTask.EMBEDDING, ModelTask.IMAGE_EMBEDDING)


def load_config(folder: Path) -> Any:
    stated = read_settings(folder / "config.json", dict)
    architecture, kind = architecture_of(stated), str(stated.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING or (architecture and architecture not in dir(transformers)):
        code = "needs its own code, which is never run" if "auto_map" in stated else "is unknown"
        raise cannot_convert(
            f"The architecture {architecture[:200] or '(none)'} of the type {kind[:200]} {code}: it is not in "
            f"transformers {transformers.__version__}. {OWN_EXPORT}"
        )
    return _loaded("config.json", lambda: transformers.AutoConfig.from_pretrained(folder, **_OFFLINE))


def model_class(config: Any, task: ModelTask) -> Any:
    stated = getattr(transformers, (config.architectures or ["AutoModel"])[0])
    if task is ModelTask.TENSORS:
        found = stated if config.architectures else transformers.MODEL_MAPPING.get(type(config), None)
    elif task is ModelTask.EMBEDDING and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        found = transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[type(config)]  # of a T5, only the encoder
    else:
        found = getattr(transformers, _CLASSES[task]).get(type(config), None)
    if isinstance(found, tuple):
        found = stated if stated in found else found[0]
    wanted = "input_ids" if task.takes_text else "pixel_values"
    if not found or found.main_input_name not in (
        wanted,
        *(["input_ids"] if task is ModelTask.TENSORS else ()),
    ):
        raise cannot_convert(
            f"A model of the type {config.model_type} cannot be served for {task}. Correct spec.task. "
            f"If it takes neither text nor images: {OWN_EXPORT}"
        )
    return found


def load_model(folder: Path, task: ModelTask) -> Any:
    """Loads it in FP32, and refuses it if transformers would fill a layer with random weights."""
    config = load_config(folder)
    config.use_cache, config.return_dict = False, True
    config.output_attentions = config.output_hidden_states = False
    kind = model_class(config, task)
    model, report = _loaded(
        "The checkpoint",
        lambda: kind.from_pretrained(
            folder, config=config, dtype=torch.float32, output_loading_info=True, **_OFFLINE
        ),
    )
    missing = sorted(report["missing_keys"])
    if task in _EMBEDDINGS and any(name.startswith("pooler.") for name in missing):
        model.pooler, missing = None, [name for name in missing if not name.startswith("pooler.")]
    if missing:
        raise cannot_convert(
            f"The checkpoint has no weights for {', '.join(missing[:4])}, which {kind.__name__} needs, so its answers "
            f"would be random. Use a checkpoint that was trained for {task}, or correct spec.task. "
            "Tensors serves the class that the checkpoint names."
        )
    for name in (name for name, weight in model.named_parameters() if weight.isnan().any()):
        raise cannot_convert(
            f"The weight {name} is NaN, as after a run that diverged. Use an earlier checkpoint."
        )
    return model.eval()


def load_tokeniser(folder: Path) -> Any:
    tokeniser = _loaded(
        "The tokeniser", lambda: transformers.AutoTokenizer.from_pretrained(folder, **_OFFLINE)
    )
    if not getattr(tokeniser, "backend_tokenizer", None):
        raise cannot_convert(
            f"{type(tokeniser).__name__} is written in Python, and only one of the tokenizers library runs on Triton. "
            "Save a tokenizer.json, or set spec.task to Tensors and send token ids."
        )
    if len(tokeniser) <= len(tokeniser.all_special_ids):
        raise cannot_convert(
            "The tokeniser has no vocabulary. Call tokenizer.save_pretrained() on the same folder."
        )
    return tokeniser


def load_image_processor(folder: Path) -> Any:
    return _loaded(
        "The image processor", lambda: transformers.AutoImageProcessor.from_pretrained(folder, **_OFFLINE)
    )


def labels_of(config: Any) -> list[str]:
    return [str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels)]


def activation_of(config: Any) -> str:
    """Chooses as transformers' pipelines do."""
    if config.problem_type == "regression":
        return "none"
    several = config.problem_type == "multi_label_classification"
    return "sigmoid" if several or config.num_labels == 1 else "softmax"


def _loaded(what: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except Exception as error:
        raise cannot_convert(
            f"{what} does not load in transformers {transformers.__version__}: {cause(error)}. "
            "If a file is damaged or missing, save and upload it again."
        ) from error
