"""Buckets as people leave them."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote_plus

import pytest
from pydantic import TypeAdapter

from dev.proxy import Fault
from tests.support.s3_fixtures import *  # noqa: F403
from tests.support.sources import contents, refused, tar_of, zip_of
from triton_operator.errors import Reason
from triton_operator.limits import Limits
from triton_operator.sources.listing import Listing


def pretend_keys(proxy, *keys):
    """MinIO keeps objects as files, so it cannot hold every key that S3 can."""
    entries = "".join(
        f"<Contents><Key>{quote_plus(key)}</Key><Size>1</Size><ETag>e</ETag></Contents>" for key in keys
    )
    page = f"<ListBucketResult><EncodingType>url</EncodingType>{entries}</ListBucketResult>"
    proxy.inject(Fault(200, page.encode()), when=lambda request: request.is_listing)


@pytest.mark.parametrize("key", ["m", "m/"])
def test_a_prefix_does_not_reach_its_longer_sibling(pull, bucket, key):
    bucket.put("m/a", b"a")
    bucket.put("m-hf/b", b"b")
    assert pull(key) == {"a": b"a"}


def test_a_whole_bucket_is_a_prefix(pull, bucket):
    bucket.put("1/model.pt", b"a")
    assert pull("") == {"1/model.pt": b"a"}


def test_an_object_is_checked_with_one_head_and_never_listed(pull, bucket, proxy):
    bucket.put("m/weights", b"abc")
    bucket.put("m/weights.old", b"old")
    listing = pull.listing("m/weights")
    assert [request.method for request in proxy.requests] == ["HEAD"]
    tree = pull.tree("m/weights", listing=listing)
    assert (contents(tree), tree.single_object, listing.size) == ({"weights": b"abc"}, True, 3)
    assert tree.files["weights"].etag == hashlib.md5(b"abc").hexdigest()
    assert not any(request.is_listing for request in proxy.requests)


def test_folder_markers_become_folders_and_empty_files_are_present(pull, bucket):
    for key in ("m/", "m/1/", "m/2_$folder$", "m/pkg/__init__.py", "m/.DS_Store", "m/pkg/._x"):
        bucket.put(key, b"")
    tree = pull.tree("m")
    assert (contents(tree), tree.folders) == ({"pkg/__init__.py": b""}, ("1", "2"))


def test_1001_keys_are_all_present(pull, bucket):
    expected = {f"{number:04}": str(number).encode() for number in range(1001)}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: bucket.put(f"m/{name}", expected[name]), expected))
    assert pull("m/") == expected


def test_nothing_under_the_prefix_is_not_found(pull, bucket):
    bucket.put("m/", b"")
    with refused(Reason.SOURCE_NOT_FOUND, bucket.uri("m")):
        pull.listing("m")


def test_a_missing_bucket_is_named(pull, bucket):
    bucket.client.delete_bucket(Bucket=bucket.name)
    with refused(Reason.SOURCE_NOT_FOUND, f"no bucket {bucket.name}"):
        pull.listing("m")


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["m/x", "m/x/y"], ["'x'", "'x/y'"]),
        (["m/a/b", "m/a//b"], ["'m/a/b'", "'m/a//b'"]),
        (["m/../../escape"], ["../../escape"]),
        (["m/" + "x" * 256], ["255 bytes"]),
    ],
)
def test_keys_that_no_folder_can_hold_are_named(pull, proxy, keys, words):
    pretend_keys(proxy, *keys)
    with refused(Reason.INVALID_ARTIFACT, *words):
        pull.listing("m/")


def test_a_uri_cannot_step_into_another_bucket(pull, proxy):
    with refused(Reason.SOURCE_NOT_FOUND, ".."):
        pull.listing("../other/model.pt")
    assert not proxy.requests


def test_special_characters_keep_their_names(pull, bucket):
    names = [
        "a b",
        "a+b",
        "a%20b",
        "a%2Fb",
        "100%",
        "q?x=1&y",
        "h#1",
        "é模型",
        "<&>'\"",
        "~*[1]",
        "a\\b",
        "t\tb",
    ]
    for name in names:
        bucket.put(f"p +%41/{name}", name.encode())
    assert pull("p +%41") == {name: name.encode() for name in names}
    assert pull("p +%41/q?x=1&y") == {"q?x=1&y": b"q?x=1&y"}


def test_excluded_files_are_not_requested(pull, bucket, proxy):
    for name in ("model.onnx", "logs/a.onnx", "README.md"):
        bucket.put(f"m/{name}", b"x")
    assert pull("m", include=["*.onnx"], exclude=["logs/"]) == {"model.onnx": b"x"}
    assert len(proxy.downloads) == 1
    with refused(Reason.SOURCE_NOT_FOUND, "include and exclude"):
        pull.listing("m", include=["*.pt"])


def test_a_tarball_beside_a_model_stays_packed(pull, bucket):
    environment = tar_of({"bin/python": b"x"}, "w:gz")
    bucket.put("m/model.py", b"code")
    bucket.put("m/env.tar.gz", environment)
    assert pull("m") == {"model.py": b"code", "env.tar.gz": environment}


def test_an_archive_is_unpacked_once_and_then_removed(pull, bucket, proxy):
    bucket.put("m.zip", zip_of({"wrapper/1/model.pt": b"w"}))
    tree = pull.tree("m.zip")
    assert (contents(tree), tree.single_object) == ({"1/model.pt": b"w"}, False)
    assert (pull.tree("m.zip"), len(proxy.downloads)) == (tree, 1)
    assert not list(pull.workdir.rglob("m.zip"))


def test_the_fingerprint_follows_content_and_not_location(pull, bucket):
    for key in ("a/x", "b/x"):
        bucket.put(key, b"1")
    first = pull.listing("a")
    assert TypeAdapter(Listing).validate_json(TypeAdapter(Listing).dump_json(first)) == first
    assert pull.listing("b").fingerprint == first.fingerprint
    listings = [first, pull.listing("a/x"), pull.listing("a/x", sha256="0" * 64)]
    listings += [pull.listing("a/x", include=["y"]), pull.listing("a/x", exclude=["y"])]
    for key, content in (("a/x", b"2"), ("a/1/", b""), ("a/y", b"")):
        bucket.put(key, content)
        listings.append(pull.listing("a"))
    assert len({listing.fingerprint for listing in listings}) == len(listings)


def test_a_version_id_pins_an_overwritten_object(pull, bucket):
    bucket.client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    version = bucket.client.put_object(Bucket=bucket.name, Key="m.pt", Body=b"old")["VersionId"]
    bucket.put("m.pt", b"newer")
    assert pull("m.pt", version_id=version) == {"m.pt": b"old"}
    with refused(Reason.SOURCE_NOT_FOUND, "source.versionId"):
        pull.listing("m.pt", version_id="unknown")


def test_a_pin_on_a_prefix_is_refused_and_not_ignored(pull, bucket):
    bucket.put("m/a", b"a")
    with refused(Reason.INVALID_ARTIFACT, "source.sha256"):
        pull.listing("m", sha256="0" * 64)


@pytest.mark.parametrize(
    ("limits", "flag"),
    [(Limits(max_files=2), "--max-files"), (Limits(max_unpacked_bytes=5), "--max-unpacked-bytes")],
)
def test_a_prefix_past_a_limit_is_refused_by_its_listing(pull, bucket, limits, flag):
    for name in "abc":
        bucket.put(f"m/{name}", b"12")
    pull.limits = limits
    with refused(Reason.LIMIT_EXCEEDED, flag):
        pull.listing("m")
    assert pull.listing("m", exclude=["c"]).size == 4
