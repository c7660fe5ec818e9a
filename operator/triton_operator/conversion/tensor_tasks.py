"""Makes one ONNX file of a checkpoint that takes pixels, or that is served with its own tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from PIL import Image
from torch import Tensor

from triton_operator.api.spec import ModelTask
from triton_operator.conversion import export
from triton_operator.conversion.checkpoint_choice import IMAGE_PROCESSOR
from triton_operator.conversion.pretrained import (
    activation_of,
    labels_of,
    load_image_processor,
    load_tokeniser,
)
from triton_operator.conversion.proof import compare_runs, load_converted
from triton_operator.conversion.recipe import Proven, Recipe, cannot_convert
from triton_operator.conversion.text_tasks import example_tokens, token_inputs
from triton_operator.errors import StallingError
from triton_operator.inspection.samples import Array

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": partial(torch.softmax, dim=-1),
    "sigmoid": torch.sigmoid,
    "none": torch.clone,
}
# Rows and tokens. The first is what a model is exported on.
_SIZES = ((2, 7), (1, 3), (3, 20))
_PHOTO = (640, 480)


class _Network(torch.nn.Module):
    def __init__(self, model: Any, names: Sequence[str], task: ModelTask) -> None:
        super().__init__()
        self.model, self.names, self.task = model, names, task

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        answer = self.model(**dict(zip(self.names, tensors, strict=True)))
        if self.task is ModelTask.IMAGE_CLASSIFICATION:
            return {
                "scores": _ACTIVATIONS[activation_of(self.model.config)](answer.logits),
                "logits": answer.logits,
            }
        if self.task is ModelTask.IMAGE_EMBEDDING:
            if (pooled := answer.get("pooler_output")) is None:  # of tokens, or of a map of features
                pooled = answer[0][:, 0] if answer[0].dim() == 3 else answer[0].mean((2, 3))
            return {"embedding": pooled.flatten(1)}
        return {name: value for name, value in answer.items() if isinstance(value, Tensor)}


def convert(model: Any, recipe: Recipe, root: Path, out: Path, threads: int) -> Proven:
    folder, preprocessing = root / recipe.beside, None
    axes: tuple[int, ...]
    if model.main_input_name == "pixel_values":
        processor = load_image_processor(folder) if (folder / IMAGE_PROCESSOR).exists() else None
        requests = [{"pixel_values": _pixels(model, processor, rows)} for rows, _ in _SIZES]
        size = list(requests[0]["pixel_values"].shape[1:])
        axes, preprocessing = (0,), processor and _describe(processor, size)
    else:
        names = token_inputs(model, _tokeniser_if_any(folder))
        requests, axes = [example_tokens(model, names, length, rows) for rows, length in _SIZES], (0, 1)
    network = _Network(model, list(requests[0]), recipe.task).eval()
    outputs = list(network(*requests[0].values()))
    labelled = recipe.task is ModelTask.IMAGE_CLASSIFICATION
    export.save(
        export.trace(network, requests[0], dict.fromkeys(requests[0], axes)),
        out / export.MODEL,
        list(requests[0]),
        outputs,
        lambda graph: _add_label(graph, labels_of(model.config)) if labelled else None,
    )

    def original(inputs: Sequence[Array]) -> list[Array]:
        answer = export.arrays_of(network(*map(torch.from_numpy, inputs)))
        if labelled:
            answer.insert(0, np.array(labels_of(model.config), object)[answer[1].argmax(-1, keepdims=True)])
        return answer

    arrays = [[tensor.numpy() for tensor in request.values()] for request in requests]
    difference = compare_runs(original, load_converted(out / export.MODEL, threads), arrays)
    shapes = ", ".join(str(list(inputs[0].shape)) for inputs in arrays)
    note = f"Converted {type(model).__name__} for {recipe.task}, and compared the two on the shapes {shapes}."
    return Proven(difference, (note,), preprocessing)


def _tokeniser_if_any(folder: Path) -> Any:
    with suppress(StallingError):
        return load_tokeniser(folder)
    return None


def _pixels(model: Any, processor: Any, rows: int) -> Tensor:
    random = np.random.default_rng(rows)
    if processor:
        # Enlarged, since resizing would turn fine noise into a plain grey.
        noise = (Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)) for _ in range(rows))
        pixels = processor([each.resize(_PHOTO) for each in noise], return_tensors="pt")["pixel_values"]
        return torch.as_tensor(pixels, dtype=torch.float32)
    if not (size := getattr(model.config, "image_size", None)):
        raise cannot_convert(f"The checkpoint gives no size for its images. Upload its {IMAGE_PROCESSOR}.")
    return torch.from_numpy(
        random.standard_normal((rows, model.config.num_channels, *np.broadcast_to(size, 2)), np.float32)
    )


def _describe(processor: Any, shape: list[int]) -> str:
    stated, steps = processor.to_dict(), ["Convert to RGB"]
    size, crops = {key: value for key, value in dict(stated.get("size") or {}).items() if value}, False
    if stated.get("do_resize"):
        method = Image.Resampling(int(stated.get("resample") or 0)).name.lower()
        edge, part = size.get("shortest_edge"), stated.get("crop_pct")
        # ConvNeXt's processor, which ResNet has too, crops small images and stretches large ones.
        crops = bool(edge and part and edge < 384)
        if edge and (crops or not part):
            steps.append(f"resize the shorter side to {int(edge / part) if crops else edge} ({method})")
        else:
            steps.append(
                f"resize to {size.get('height', shape[1])} by {size.get('width', shape[2])} ({method})"
            )
    if crops or stated.get("do_center_crop"):
        steps.append(f"crop the centre to {shape[1]} by {shape[2]}")
    steps += _arithmetic(processor)
    name = type(processor).__name__.removesuffix("Pil")
    return f"{', '.join(steps)}, and send each image as FP32 {shape}. {name} does all of that."


def _arithmetic(processor: Any) -> list[str]:
    """Reads off plain colours what becomes of a pixel, since each processor has settings of its own for that."""
    colours = [Image.new("RGB", _PHOTO, name) for name in ("black", "white", "red")]
    pixels = processor(colours, return_tensors="np")["pixel_values"].astype(np.float64)
    black, white, red = pixels[:, :, pixels.shape[2] // 2, pixels.shape[3] // 2]
    flipped = ["reverse the channels to BGR"] if np.argmax((red - black) / (white - black)) else []
    mean, deviation = (np.round(each / (white - black), 5) + 0 for each in (-black, 1))
    return [*flipped, f"divide by 255, subtract {mean.tolist()}, divide by {deviation.tolist()}"]


def _add_label(graph: ir.Graph, labels: list[str]) -> None:
    logits = graph.outputs[-1]
    names = ir.node("Constant", [], {"value_strings": ir.AttrStrings("value_strings", labels)})
    best = ir.node("ArgMax", [logits], {"axis": 1, "keepdims": 1})
    chosen = ir.node("Gather", [names.outputs[0], best.outputs[0]])
    graph.extend([names, best, chosen])
    label = chosen.outputs[0]
    assert logits.shape
    label.name, label.dtype, label.shape = "label", ir.DataType.STRING, ir.Shape([logits.shape[0], 1])
    graph.outputs.insert(0, label)
