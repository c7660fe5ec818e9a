import hashlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triton_operator.api.spec import Source
from triton_operator.errors import StallingError
from triton_operator.sources import paths
from triton_operator.sources.checksums import Checksum

KEYS = st.lists(st.sampled_from(["..", ".", "", "\0", "é" * 128]) | st.text(max_size=5), max_size=5).map(
    "/".join
)


@given(KEYS)
def test_any_key_is_refused_or_becomes_a_file_inside_the_folder(key):
    path = paths.tidy(key) or "top"
    try:
        paths.require_safe(path, "the prefix")
    except StallingError:
        assert ".." in key.split("/") or "\0" in key or "é" * 128 in key
        return
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary).resolve()
        assert (root / path).resolve().relative_to(root).as_posix() == path
        for folder in paths.all_folders([path], []):
            (root / folder).mkdir()
        (root / path).touch(exist_ok=False)


@pytest.mark.parametrize(
    ("glob", "matching", "other"),
    [
        ("*.pt", ["a.pt", "1/a.pt"], ["a.pth", "a.PT"]),
        ("**/*.pt", ["a.pt", "1/2/a.pt"], ["apt"]),
        ("logs", ["logs", "logs/a"], ["logs2/a", "1/logs/a"]),
        ("./logs/", ["logs/a/b"], ["log"]),
        ("logs/*", ["logs/a/b"], ["logs.txt"]),
        ("1/**/a", ["1/a", "1/x/y/a"], ["2/a"]),
        ("w[12].pt", ["w1.pt", "w[12].pt"], ["w3.pt"]),
    ],
)
def test_globs_select_as_people_write_them(glob, matching, other):
    including, excluding = Source(uri="s3://b", include=[glob]), Source(uri="s3://b", exclude=[glob])
    assert [path for path in matching + other if paths.is_selected(path, including)] == matching
    assert [path for path in matching + other if paths.is_selected(path, excluding)] == other


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=5).filter(any), st.integers(1, 20))
def test_a_checksum_of_parts_does_not_depend_on_how_the_bytes_arrive(parts, step):
    expected = hashlib.md5(b"".join(hashlib.md5(part).digest() for part in parts)).digest()
    checksum, data = Checksum("md5", expected, [len(part) for part in parts]), memoryview(b"".join(parts))
    for start in range(0, len(data), step):
        checksum.update(data[start : start + step])
    assert checksum.matches()
