"""From an encoded file to pixels, compared with what transformers makes of the same file."""

import base64
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import transformers
from PIL import Image
from transformers.image_utils import load_image

from tests.support.images import black_png, encoded
from triton_operator.conversion.export.image_model import steps_of
from triton_operator.conversion.runtime.images import pixels
from triton_operator.conversion.runtime.images.image_model import MOST_HELD, ImageModel, Request
from triton_operator.conversion.runtime.images.pixels import MAX_BYTES, Preprocessor

MODES = {"JPEG": ["RGB", "L", "CMYK"], "PNG": ["RGB", "RGBA", "L", "LA", "P", "1"], "WEBP": ["RGB", "RGBA"]}
JPEG = encoded((300, 200))


@pytest.fixture(scope="module")
def steps():
    return steps_of(transformers.ConvNextImageProcessorPil(size={"shortest_edge": 224}))


def random_file(chance):
    kind = chance.choice(list(MODES))
    mode, exif = chance.choice(MODES[kind]), Image.Exif()
    exif[274] = chance.randint(1, 8)
    keyed = {"transparency": chance.choice([0, 15, 100])} if kind == "PNG" and mode in "LP" else {}
    size = chance.randint(20, 400), chance.randint(20, 400)
    return encoded(size, kind, mode, chance.randrange(99), exif=exif, **keyed)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ViT", {"size": {"height": 31, "width": 44}}),
        ("ConvNext", {"size": {"shortest_edge": 63}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("CLIP", {"size": {"shortest_edge": 40}, "crop_size": {"height": 45, "width": 51}}),  # which pads
        *(
            (name, {})
            for name in ("Bit", "DeiT", "MobileViT", "Levit", "PoolFormer", "EfficientNet", "Siglip")
        ),
    ],
)
def test_any_file_gets_the_pixels_that_the_processor_gives_it(name, options):
    processor, chance = getattr(transformers, f"{name}ImageProcessorPil")(**options), random.Random(name)
    ours = Preprocessor(json.loads(json.dumps(steps_of(processor))))
    for data in (random_file(chance) for _ in range(20)):
        opened = load_image(base64.b64encode(data).decode())
        expected = processor(opened, return_tensors="np")["pixel_values"][0]
        np.testing.assert_allclose(ours.pixels_of(data, "it"), expected, atol=1e-5)


@pytest.mark.parametrize(
    "written",
    [
        base64.b64encode,
        lambda data: base64.encodebytes(data).replace(b"\n", b"\r\n"),
        lambda data: base64.urlsafe_b64encode(data).rstrip(b"="),
        lambda data: b"data:image/jpeg;base64," + base64.b64encode(data),
    ],
)
def test_base64_gives_what_the_raw_file_does(steps, written):
    for data in (JPEG, JPEG + b"?", JPEG + b"??"):
        ours = Preprocessor(steps)
        np.testing.assert_array_equal(ours.pixels_of(written(data), "it"), ours.pixels_of(JPEG, "it"))


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b"", "is not a JPEG, PNG or WebP file"),
        (lambda: b"/etc/hostname", "is not a JPEG, PNG or WebP file"),
        (lambda: encoded(kind="GIF"), "is not a JPEG, PNG or WebP file"),
        (lambda: JPEG[:20], "is a truncated or damaged JPEG file"),
        (lambda: JPEG[:-500], "is a truncated or damaged JPEG file: image file is truncated"),
        (lambda: encoded(kind="PNG")[:-500], "is a truncated or damaged PNG file"),
        (lambda: encoded(kind="WEBP")[:-50], "is a truncated or damaged WebP file"),
        (lambda: JPEG + bytes(MAX_BYTES), "is over 32 MiB"),
        (lambda: base64.b64encode(JPEG + bytes(MAX_BYTES)), "is over 32 MiB"),
        (lambda: black_png(8193, 8192), "has 8193 by 8192 pixels, and the limit is 67108864"),
        (lambda: black_png(1, 5000), "has 1 by 5000 pixels, which would be resized to 256 by 1280000, and"),
        (lambda: black_png(70000, 300), "has 70000 by 300 pixels, and a side may have 65535"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_the_cause(steps, make, problem):
    with pytest.raises(ValueError, match=f"^image 3 {problem}"):
        Preprocessor(steps).pixels_of(make(), "image 3")


def test_a_progressive_jpeg_is_decoded_unless_it_has_too_many_scans(steps):
    file = encoded(progressive=True)
    assert Preprocessor(steps).pixels_of(file, "it").shape == (3, 224, 224)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    with pytest.raises(ValueError, match="over 100 scans"):
        Preprocessor(steps).pixels_of(file[:-2] + last_scan * 100 + file[-2:], "it")


def test_files_at_and_past_the_limits_stay_under_a_cap_on_memory(steps, tmp_path):
    sizes = [(8192, 8192), (30000, 30000), (1, 60000), (1, 10**7)]
    for index, size in enumerate(sizes):
        (tmp_path / str(index)).write_bytes(black_png(*size))
    program = f"""
import pathlib, resource, runpy
ours = runpy.run_path({pixels.__file__!r})["Preprocessor"]({steps!r})
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (600 << 20),) * 2)
for path in sorted(pathlib.Path({str(tmp_path)!r}).iterdir()):
    try:
        print(ours.pixels_of(path.read_bytes(), "it").shape)
    except ValueError:
        print("refused")
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == ["(3, 224, 224)", *["refused"] * 3]


def test_a_bad_request_fails_alone_and_no_run_is_over_its_size():
    sizes = []

    def network(rows):
        sizes.append(len(rows))
        return {"twice": rows * 2}

    def numbers(*values):
        return Request(np.array([[str(each).encode()] for each in values], object), None)

    model = ImageModel(lambda data, name: np.float32([int(data)]), network, 20)
    ones = np.ones((1, 1), np.float32)
    requests = [numbers(1, 2), numbers(3, "x"), Request(None, ones), numbers(*range(MOST_HELD))]
    requests += [Request(None, None), Request(numbers(1).image, ones), Request(None, ones * np.nan)]
    first, bad, third, fourth, neither, both, nan = model.answer(requests)
    sound = [each["twice"].ravel().tolist() for each in (first, third, fourth)]
    assert sound == [[2, 4], [2], list(range(0, 2 * MOST_HELD, 2))]
    assert (sizes, type(bad)) == ([3, 20, MOST_HELD - 20], ValueError)
    assert all("either image or pixel_values" in str(each) for each in (neither, both))
    assert str(nan) == "pixel_values must not hold NaN"
