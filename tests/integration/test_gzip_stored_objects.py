"""Objects that GCS keeps with the encoding gzip, as `gcloud storage cp --gzip-local-all` leaves them."""

import gzip
import hashlib
from dataclasses import replace

import pytest

from dev.samples import ask, python_scaler
from tests.support.models import UNTRIED, message, reason
from tests.support.signing import RELEASE, VERIFY, trust
from tests.support.sources import noise, refused, tar_of
from tests.support.stores import *  # noqa: F403
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason
from triton_operator.limits import MIB, Limits
from triton_operator.sources.fetch import downloaded_bytes, fetch
from triton_operator.sources.listing import list_source


@pytest.fixture(params=["gs", "https"])
def gzipped(request, shelves):
    """Stores an object with the encoding gzip in GCS, and returns a Shelf whose URI names it."""
    shelf = shelves("gs")

    def put(name, stored):
        shelf.server.put(name, stored, "gzip")
        if request.param == "gs":
            return replace(shelf, uri=f"gs://models/{name}")
        return replace(shelf, uri=f"{shelf.server.endpoint}/models/{name}", secret=None, endpoint=None)

    return put


def test_a_gzip_stored_object_is_pulled_as_it_was_before_its_upload(gzipped):
    content = noise(9 * MIB) + bytes(9 * MIB)
    stored, before = gzip.compress(content, 1), downloaded_bytes()
    assert gzipped("model.onnx", stored).pull() == {"model.onnx": content}
    assert downloaded_bytes() - before == len(stored)

    archive, words = tar_of({"1/a": b"a"}, "w:gz"), gzip.compress(b"words")
    assert gzipped("m.tar.gz", archive).pull() == {"1/a": b"a"}
    assert gzipped("vocab.gz", words).pull() == {"vocab.gz": words}
    assert gzipped("vocab.gz", gzip.compress(words)).pull() == {"vocab.gz": words}
    assert gzipped("empty", gzip.compress(b"")).pull() == {"empty": b""}


def test_a_gzip_stored_object_is_pinned_by_either_form_and_bounded_by_its_inflated_size(gzipped):
    shelf = gzipped("a", stored := gzip.compress(content := bytes(MIB)))
    for form in (stored, content):
        assert shelf.pull(sha256=hashlib.sha256(form).hexdigest().upper()) == {"a": content}
    with refused(Reason.CHECKSUM_MISMATCH, hashlib.sha256(content).hexdigest()):
        shelf.pull(sha256="0" * 64)

    source, access, _ = shelf.listing()
    limits = Limits(max_unpacked_bytes=MIB - 1)
    listing, quietly = list_source(source, access, limits, Cancellation()), {"progress": lambda *_: None}
    with refused(Reason.LIMIT_EXCEEDED, "--max-unpacked-bytes"):
        fetch(
            source,
            access,
            listing,
            shelf.folder / "w",
            local=(),
            limits=limits,
            cancel=Cancellation(),
            **quietly,
        )


def test_a_gzip_stored_object_is_pulled_through_a_proxy_that_always_inflates_it(shelves):
    shelf, content = shelves("gs"), noise(5000) * 3
    shelf.server.put("a", gzip.compress(content), "gzip")
    answer = shelf.server.answer

    def inflating(asked):
        del asked.headers["accept-encoding"]
        return answer(asked)

    shelf.server.answer = inflating
    link = replace(shelf, uri=f"{shelf.server.endpoint}/models/a", secret=None, endpoint=None)
    assert link.pull(sha256=hashlib.sha256(content).hexdigest()) == link.pull() == {"a": content}


@pytest.mark.slow
def test_a_signed_folder_that_was_uploaded_with_gzip_is_served_and_a_damaged_one_refused(
    pipeline, shelves, start_triton
):
    shelf, triton = shelves("gs"), start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    trust(pipeline, release=RELEASE)
    pipeline.credentials = shelf.secret
    for name, content in RELEASE.sign(python_scaler(2)).items():
        shelf.server.put(f"m/{name}", gzip.compress(content), "gzip")
    first = pipeline.publish("m", shelf.uri, source=shelf.source(**VERIFY), **UNTRIED)
    assert (ask(triton, "m"), pipeline.again("m")) == (2, first)

    shelf.server.put("m/model.py", gzip.compress(python_scaler(3)["model.py"])[:-20], "gzip")
    damaged = pipeline.again("m")
    assert (reason(damaged), "model.py" in message(damaged), ask(triton, "m")) == ("InvalidArtifact", True, 2)
