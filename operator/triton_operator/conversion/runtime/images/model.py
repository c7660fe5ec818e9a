"""The Python-backend model that clients of an image model call. Another model in Triton runs its network.

This file is published at the top of the version, and the other files of this package in runtime/ beside it.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runtime import backend, image_model  # type: ignore[import-not-found]

_FOLDER = Path(__file__).parent


class TritonPythonModel:
    """Serves the image model in this folder."""

    def initialize(self, args: dict[str, str]) -> None:
        settings = json.loads((_FOLDER / "image-model.json").read_bytes())
        network, outputs = backend.Network(args, _FOLDER), list(settings["outputs"])
        on_gpu = args["model_instance_kind"] == "GPU"  # the network has the same instance groups
        model = image_model.ImageModel(
            _load_decoder(settings["steps"], backend.whole_number(args, "MAX_PIXELS")),
            lambda pixels: network.run({"pixel_values": pixels}, outputs),
            image_model.GPU_RUN if on_gpu else image_model.CPU_RUN,
        )
        self._dispatcher = backend.Dispatcher(model, _read)

    def execute(self, requests: list[Any]) -> Any:
        return self._dispatcher.execute(requests)

    def finalize(self) -> None:
        self._dispatcher.finish()


def _read(request: Any) -> Any:
    image, pixels = (backend.input_of(request, name) for name in ("image", "pixel_values"))
    # A large request is answered after `execute` has returned, when Triton has freed its tensors.
    outlives = pixels is not None and len(pixels) > image_model.MOST_HELD
    return image_model.Request(image, pixels.copy() if outlives else pixels)


def _load_decoder(steps: dict[str, Any], max_pixels: int | None) -> Callable[[bytes, str], Any]:
    """Takes the Pillow that the version has for this Python. Without any Pillow, only pixel_values are answered."""
    python = "{}.{}".format(*sys.version_info)
    sys.path.insert(0, str(_FOLDER / "pillow" / python))
    try:
        from PIL import Image
        from runtime.pixels import Preprocessor  # type: ignore[import-not-found]
    except ImportError as error:
        problem = (
            f"this version has no decoder of images for Triton's Python {python} ({error}). Run the operator on "
            f"Python {python}, or give it --triton-python={python} and add pillow to spec.requirements"
        )

        def refuse(data: bytes, name: str) -> None:
            raise RuntimeError(problem)

        return refuse
    Image.MAX_IMAGE_PIXELS = None  # the Preprocessor has a limit of its own
    return Preprocessor(steps, max_pixels).pixels_of  # type: ignore[no-any-return]
