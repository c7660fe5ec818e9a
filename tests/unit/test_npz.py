"""Test files, as people save them."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from pydantic import ValidationError

from tests.support.awkward import tensor
from triton_operator.api.tensors import ModelTest
from triton_operator.errors import StallingError
from triton_operator.inspection.exchanges import Packed
from triton_operator.inspection.npz import FileTest

X, Y = np.array([[1, 2], [3, 4]], np.float32), np.array([5, 6], np.int32)


def saved(save=np.savez, *unnamed, **arrays):
    file = io.BytesIO()
    save(file, *unnamed, **arrays)
    return file.getvalue()


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return file.getvalue()


def read(tmp_path, content, input_type="FP32"):
    (path := tmp_path / "t.npz").write_bytes(content)
    return FileTest(ModelTest(name="t", file="t.npz"), path).for_model({"x": input_type}, {"y": "INT32"})


@pytest.mark.parametrize(
    "content",
    [
        saved(x=X, y=Y),
        saved(np.savez_compressed, y=Y, x=X),
        saved(x=X.tolist(), y=Y.tolist()),
        saved(x=np.asfortranarray(X).astype(">f8"), y=Y.astype(float)),
    ],
    ids=["plain", "compressed", "default types", "another order of bytes and axes"],
)
def test_a_file_gives_the_test_that_could_be_typed(tmp_path, content):
    typed = {
        "inputs": [tensor("x", (2, 2), data=[1, 2, 3, 4])],
        "outputs": [tensor("y", (2,), "INT32", data=[5, 6])],
    }
    assert read(tmp_path, content) == ModelTest(name="t", **typed)


@pytest.mark.parametrize("text", [["é"], ["é".encode()]])
def test_text_may_be_str_or_bytes(tmp_path, text):
    assert read(tmp_path, saved(x=text, y=Y), "BYTES").inputs[0].data == ["é"]


def test_bytes_that_are_no_text_reach_triton_unchanged(tmp_path):
    jpeg = b"\xff\xd8\x00\x10JFIF\xff\xd9"
    (image,) = read(tmp_path, saved(x=[jpeg], y=Y), "BYTES").inputs
    packed = Packed.of_tensor(image)
    assert (packed.data[4:], list(packed.values())) == (jpeg, image.data)


BAD = {
    "empty": (b"", "is not a readable .npz"),
    "an .npy": (saved(np.save, X), "is not a readable .npz"),
    "a pickle": (pickle.dumps({"x": X}), "is not a readable .npz"),
    "truncated": (saved(x=X, y=Y)[:-30], "is not a readable .npz"),
    "objects": (saved(x=np.array([{}], object), y=Y), "holds pickled objects"),
    "a checkpoint": (zipped("archive/data.pkl", pickle.dumps(1)), "not an array of numbers or text"),
    "a short array": (zipped("x.npy", saved(np.save, X)[:-4]), "is not a readable .npz"),
    "complex": (saved(x=X * 1j, y=Y), "not an array of numbers or text"),
    "unnamed": (saved(np.savez, X, Y), "has the arrays arr_0, arr_1, but the model takes x and gives y"),
    "a misspelt name": (saved(x=X, y=Y, z=Y), "has the arrays x, y, z"),
    "no output": (saved(x=X), "has the arrays x, but"),
    "a fraction": (saved(x=X, y=[0.5]), "has 0.5 in 'y', which the model's INT32 cannot hold"),
    "too many values": (saved(np.savez_compressed, x=np.zeros(2_000_001, np.int8)), "Split it"),
    "too many bytes": (zipped("x.npy", bytes(65 << 20)), "Split it"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, kind):
    with pytest.raises(StallingError, match=r"The file t\.npz of test 't'") as caught:
        read(tmp_path, BAD[kind][0])
    assert BAD[kind][1] in caught.value.message


@pytest.mark.parametrize(
    "fields", [{}, {"file": "a.npz", "inputs": [tensor("x", (1,), data=[1])]}, {"file": "ftp://x/a.npz"}]
)
def test_a_test_has_a_file_or_tensors(fields):
    with pytest.raises(ValidationError, match="file"):
        ModelTest(name="t", **fields)
