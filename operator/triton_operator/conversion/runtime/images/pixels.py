"""Turns an encoded image into the tensor that a network takes, within limits on its bytes and its pixels."""

from __future__ import annotations

import base64
import binascii
import io
import itertools
import re
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_BYTES = 32 << 20
MAX_PIXELS = 8192 * 8192
# Resizing takes memory by the length of a side too. No JPEG has a longer one.
_MAX_SIDE = 65535
# Each scan of a progressive JPEG goes over all pixels, and may have only a few bytes. Encoders write about ten.
_MAX_SCANS = 100
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e][\x01-\x04]")
_SIGNATURES = {"JPEG": rb"\xff\xd8\xff", "PNG": rb"\x89PNG", "WebP": rb"(?s)RIFF.{4}WEBP"}
_DATA_URL = re.compile(rb"\s*data:[^,]{0,100},")


class Preprocessor:
    """Opens a file as a transformers pipeline does, and then takes the steps of the checkpoint's processor."""

    def __init__(self, steps: dict[str, Any], max_pixels: int | None = None) -> None:
        self._steps, self._max_pixels = steps, MAX_PIXELS if max_pixels is None else max_pixels
        self._scale, self._offset = (np.float32(steps[key]).reshape(3, 1, 1) for key in ("scale", "offset"))

    def pixels_of(self, data: bytes, name: str) -> Any:
        """Gives FP32 [3, height, width], or raises a ValueError that calls the image `name`."""
        kind, data = _file_in(data, name)
        try:
            with Image.open(io.BytesIO(data), formats=[kind]) as image:
                problem = self._excess(*image.size)
                if not problem:
                    return self._tensor(self._fitted(self._in_rgb(image)))
        except UnidentifiedImageError:
            problem = f"is a truncated or damaged {kind} file: its header cannot be read"
        except MemoryError:
            raise
        except Exception as error:  # Pillow raises errors of many types
            problem = f"is a truncated or damaged {kind} file: {str(error)[:200]}"
        raise ValueError(f"{name} {problem}")

    def _excess(self, width: int, height: int) -> str | None:
        """Says how an image of this size is over a limit, if it is."""
        size, limit = f"has {width} by {height} pixels", f"the limit is {self._max_pixels} (MAX_PIXELS)"
        if max(width, height) > _MAX_SIDE:
            return f"{size}, and a side may have {_MAX_SIDE}"
        if width * height > self._max_pixels:
            return f"{size}, and {limit}"
        new_width, new_height = self._resized(width, height)
        if new_width * new_height > self._max_pixels:
            return f"{size}, which would be resized to {new_width} by {new_height}, and {limit}"
        return None

    def _resized(self, width: int, height: int) -> tuple[int, int]:
        if edge := self._steps["shorter_side"]:
            return (
                (edge, int(edge * height / width)) if width <= height else (int(edge * width / height), edge)
            )
        width, height = self._steps["size"] or (width, height)
        return width, height

    def _in_rgb(self, image: Image.Image) -> Image.Image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode != "RGB":
            image = image.convert("RGB")
        # An alpha channel is gone by now, but some processors paint a colour white that a file marks as transparent.
        if self._steps["whitens"] and image.info.get("transparency") is not None:
            image = image.convert("RGBA")
            white = Image.new("RGB", image.size, "white")
            white.paste(image, mask=image)
            return white
        return image

    def _fitted(self, image: Image.Image) -> Image.Image:
        if (size := self._resized(*image.size)) != image.size:
            image = image.resize(size, self._steps["resample"])
        width, height = self._steps["crop"]
        left, top = (image.width - width) // 2, (image.height - height) // 2
        return image.crop((left, top, left + width, top + height))

    def _tensor(self, image: Image.Image) -> Any:
        channels = np.asarray(image).transpose(2, 0, 1)[:: -1 if self._steps["bgr"] else 1]
        pixels = np.ascontiguousarray(channels, np.float32)
        pixels *= self._scale
        pixels += self._offset
        return pixels


def _file_in(data: bytes, name: str) -> tuple[str, bytes]:
    """Gives the format and the bytes of a file that was sent raw, in base64 or as a data URL."""
    if not _format_of(data) and len(data) <= 2 * MAX_BYTES:
        text = data[match.end() :] if (match := _DATA_URL.match(data)) else data
        try:
            data = base64.urlsafe_b64decode(text + b"==")  # which takes both alphabets, and skips line breaks
        except binascii.Error:
            data = b""
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name} is over {MAX_BYTES >> 20} MiB")
    if not (kind := _format_of(data)):
        raise ValueError(f"{name} is not a JPEG, PNG or WebP file, raw or in base64")
    if kind == "JPEG" and any(itertools.islice(_SCAN.finditer(data), _MAX_SCANS, None)):
        raise ValueError(
            f"{name} is a JPEG file of over {_MAX_SCANS} scans, which would take too long to decode"
        )
    return kind, data


def _format_of(data: bytes) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, data)), None)
