"""Makes an image model of a checkpoint: a network that takes pixels, and the steps that lead to them from a file."""

import base64
import json
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from triton_operator.conversion.export import images
from triton_operator.conversion.export.image_files import image_files
from triton_operator.conversion.export.network_warmup import add_warmup
from triton_operator.conversion.export.proof import answer_of, compare, load_converted, mismatch
from triton_operator.conversion.export.tensor_model import TensorOriginal
from triton_operator.conversion.recipe import Original, Proven
from triton_operator.conversion.runtime.images.pixels import Preprocessor
from triton_operator.formats.converted import PROOF, RUNTIME
from triton_operator.formats.image import SETTINGS
from triton_operator.inspection.exchanges import Exchange, Exchanges, Packed, write_exchanges
from triton_operator.inspection.failures import cause
from triton_operator.inspection.recording import pack
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import OTHER_KERNELS
from triton_operator.modelconfig import ModelConfig, render
from triton_operator.repository.network_folders import NETWORK, NETWORK_CONFIG

# As a fraction of the range of the pixels. One level of 255 is forty times as much.
_ROUNDING = 1e-4


def taking_files(
    network: TensorOriginal, ask: Callable[[str], Sequence[Array]], labels: Sequence[str] = ()
) -> Original:
    """Puts decoding and preprocessing before a network, if they give the pipeline's own pixels for every file.

    `ask` gives the pipeline's answer to a file in base64. With any other processor, clients send the pixels.
    """
    pipeline, files = network.reference.caller, image_files()
    try:
        steps = steps_of(pipeline.image_processor)
        pixels = {
            name: pipeline.preprocess(_in_base64(data))["pixel_values"][0] for name, data in files.items()
        }
        _require_same_pixels(Preprocessor(steps), files, pixels)
    except Exception as error:
        processor = type(pipeline.image_processor).__name__
        note = f"It takes only pixel_values, because the steps of {processor} are of an unusual kind: {cause(error)}."
        return replace(network, reference=replace(network.reference, notes=(*network.reference.notes, note)))
    answers = [np.stack(rows) for rows in zip(*map(ask, map(_in_base64, files.values())), strict=True)]
    return ImageOriginal(network, steps, labels, files, pixels, answers)


def steps_of(processor: Any) -> dict[str, Any]:
    """Finds a processor's steps by watching it at work, since each class reads its settings in a way of its own."""
    resize, asked = Image.Image.resize, []

    def watched(image: Image.Image, size: Any, resample: Any = None, **options: Any) -> Image.Image:
        asked.append((tuple(map(int, size)), int(resample)))
        return resize(image, size, resample, **options)

    def processed(colour: str, size: tuple[int, int] = (640, 480), **info: Any) -> Array:
        image = Image.new("RGB", size, colour)
        image.info.update(info.items())
        return np.asarray(images.pixels_of(processor, [image])[0], np.float64)

    with mock.patch.object(Image.Image, "resize", watched):
        shape = processed("black").shape
        processed("black", (480, 640))
    (landscape, resample), (portrait, _) = (asked[0], asked[-1]) if asked else [(None, None)] * 2
    plain = [*map(processed, ("black", "white", "red")), processed("black", transparency=(0, 0, 0))]
    black, white, red, transparent = (each[:, shape[1] // 2, shape[2] // 2] for each in plain)
    return {
        "whitens": bool((transparent != black).any()),
        "size": landscape if landscape == portrait else None,
        "shorter_side": min(landscape) if landscape and landscape != portrait else None,
        "resample": resample,
        "crop": (shape[2], shape[1]),
        "bgr": bool(np.argmax((red - black) / (white - black))),
        "scale": ((white - black) / 255).tolist(),
        "offset": black.tolist(),
    }


@dataclass(frozen=True)
class ImageOriginal:
    """A checkpoint that takes encoded files, with what its pipeline made of the proof's files."""

    network: TensorOriginal
    steps: dict[str, Any]
    labels: Sequence[str]
    files: dict[str, bytes]
    pixels: dict[str, Any]
    """The pipeline's pixels for each of the files."""
    answers: list[Array]
    """The pipeline's outputs, with a row for each of the files."""

    def convert(self, out: Path) -> Proven:
        names = [*(["label"] if self.labels else []), *self.network.forward(self.network.example)]
        sizes = {
            name: None if each.dtype == object else each.shape[1]
            for name, each in zip(names, self.answers, strict=True)
        }
        proven = replace(self.network, filename=NETWORK).convert(out)
        shape = list(self.network.example["pixel_values"].shape[1:])
        settings = {"shape": shape, "outputs": sizes, "labels": list(self.labels), "steps": self.steps}
        (out / SETTINGS).write_text(json.dumps(settings, indent=1), encoding="utf-8")
        config = _network_config(shape, sizes)
        add_warmup(config, out / NETWORK, np.zeros((1, *shape), np.float32))
        (out / NETWORK_CONFIG).write_text(render(config), encoding="utf-8")
        write_exchanges(out / PROOF, self._exchanges(names))
        return self._proven_on_files(out, proven)

    def prove(self, folder: Path) -> Proven:
        if not (folder / SETTINGS).exists():  # as format 2 stored an image model
            proven = self.network.prove(folder)
            note = "It takes only pixel_values. To have it take image too, set spec.task, or remove it."
            return replace(proven, notes=(*proven.notes, note))
        return self._proven_on_files(folder, replace(self.network, filename=NETWORK).prove(folder))

    def _proven_on_files(self, folder: Path, proven: Proven) -> Proven:
        """Extends the proof of a folder's network to the way from a file to its answer."""
        own_code = folder / RUNTIME / "pixels.py"  # which a published version has
        kind = runpy.run_path(str(own_code))["Preprocessor"] if own_code.exists() else Preprocessor
        preprocessor = kind(json.loads((folder / SETTINGS).read_bytes())["steps"])
        try:
            pixels = _require_same_pixels(preprocessor, self.files, self.pixels)
        except ValueError as error:
            raise mismatch(str(error)) from None
        run, difference = load_converted(folder / NETWORK, torch.get_num_threads()), proven.difference
        for row, name in enumerate(self.files):
            got = answer_of(run, [pixels[row : row + 1]], name)
            # Rounding may decide a near tie for another label, and the network's proof has covered the labels.
            pairs = [
                (wanted[row : row + 1], ours)
                for wanted, ours in zip(self.answers, got, strict=True)
                if wanted.dtype != object
            ]
            difference = max(
                difference, compare([each for each, _ in pairs], [each for _, each in pairs], name)
            )
        note = f"Its pixels and its answers are also the pipeline's for {len(self.files)} JPEG, PNG and WebP files."
        return replace(proven, difference=difference, notes=(proven.notes[0], note, *proven.notes[1:]))

    def _exchanges(self, names: Sequence[str]) -> Exchanges:
        """Holds the pipeline's answers to pixels and to the files, which the trial requires of Triton."""

        def numbers(answers: Sequence[Array]) -> tuple[Packed, ...]:
            named = zip(names, answers, strict=True)
            return tuple(pack(name, each.astype(np.float32)) for name, each in named if each.dtype != object)

        (pixels,), answers = min(self.network.exchanges, key=lambda exchange: len(exchange[0][0]))
        texts = [data.decode(errors="surrogateescape") for data in self.files.values()]
        requests = [
            Exchange((pack("pixel_values", pixels.astype(np.float32)),), numbers(answers), OTHER_KERNELS)
        ]
        for row, text in enumerate(texts):  # one by one, since spec.config may allow no larger batch
            image = Packed.of("image", "BYTES", (1, 1), [text])
            requests.append(
                Exchange((image,), numbers([each[row : row + 1] for each in self.answers]), OTHER_KERNELS)
            )
        return Exchanges(tuple(requests))


def _in_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _require_same_pixels(preprocessor: Any, files: dict[str, bytes], expected: dict[str, Any]) -> Array:
    """Gives the preprocessor's pixels for the files, or raises a ValueError if any are not the pipeline's."""
    rows = []
    for name, data in files.items():
        ours, theirs = preprocessor.pixels_of(data, name), np.asarray(expected[name])
        if ours.shape != theirs.shape:
            raise ValueError(f"{name} gets the shape {list(theirs.shape)}, and not {list(ours.shape)}")
        if not np.abs(ours - theirs).max() <= _ROUNDING * np.ptp(theirs):
            raise ValueError(f"the pixels of {name} differ by {np.abs(ours - theirs).max():.2g}")
        rows.append(ours)
    return np.stack(rows)


def _network_config(shape: Sequence[int], sizes: dict[str, int | None]) -> ModelConfig:
    return ModelConfig(
        platform="onnxruntime_onnx",
        default_model_filename=NETWORK,
        input=[{"name": "pixel_values", "data_type": "TYPE_FP32", "dims": [-1, *shape]}],
        output=[
            {"name": name, "data_type": "TYPE_FP32" if size else "TYPE_STRING", "dims": [-1, size or 1]}
            for name, size in sizes.items()
        ],
    )
