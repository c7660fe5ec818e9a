"""What holds for every store."""

import itertools
import json
import logging
import re
import subprocess
from dataclasses import replace

import pytest

from dev.process import wait_until
from dev.proxy import Fault
from dev.running import COMMAND
from dev.samples import ask, model_manifest, python_scaler
from tests.support.models import UNTRIED, message, reason
from tests.support.pinned import DIGEST, PINNED
from tests.support.signing import RELEASE, VERIFY, trust, without
from tests.support.sources import noise, refused
from tests.support.stores import *  # noqa: F403
from tests.support.stores import KINDS
from triton_operator.errors import Reason
from triton_operator.limits import MIB
from triton_operator.repository.digest import PART_SIZE
from triton_operator.sources.access import AccessPolicy
from triton_operator.sources.fetch import downloaded_bytes

SMALL = {"weights.bin": noise(200_000)}


@pytest.fixture(params=KINDS)
def shelf(request, shelves):
    return shelves(request.param)


def apply(pipeline, shelf, secret=None, **source):
    pipeline.credentials = secret or shelf.secret
    return pipeline.apply("m", shelf.uri, source=shelf.source(**source), **UNTRIED)


def test_a_uri_leads_to_an_answered_request_and_a_change_is_picked_up(pipeline, shelf, start_triton):
    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    shelf.put(python_scaler(2) | SMALL)
    first = apply(pipeline, shelf)
    assert (reason(first), ask(triton, "m")) == ("Succeeded", 2)

    before = downloaded_bytes()
    assert (pipeline.again("m"), downloaded_bytes()) == (first, before)

    shelf.put(python_scaler(3) | SMALL)
    second = pipeline.again("m")
    assert (second.version, ask(triton, "m")) == (2, 3)
    assert second.source_revision not in (None, first.source_revision)


def test_a_folder_has_one_digest_in_every_store_and_a_pin_admits_no_other_bytes(pipeline, shelf):
    shelf.put(PINNED)
    pinned = apply(pipeline, shelf, digest=DIGEST)
    assert (reason(pinned), pinned.source_digest) == ("Succeeded", DIGEST)

    shelf.put(PINNED | {"data.txt": b"sorts before data!"})
    altered = pipeline.again("m")
    assert (reason(altered), altered.version, altered.source_digest) == ("DigestMismatch", 1, DIGEST)
    assert (pipeline.repository / "m/1/data.txt").read_bytes() == PINNED["data.txt"]


def test_a_signed_model_is_served_and_a_tampered_one_refused(pipeline, shelf, start_triton):
    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    trust(pipeline, release=RELEASE)
    files = RELEASE.sign(python_scaler(2) | SMALL)

    def after(files):
        shelf.put(files)
        return apply(pipeline, shelf, **VERIFY)

    def assert_refused(files, cause):
        status = after(files)
        assert (reason(status), cause in message(status)) == ("SignatureInvalid", True), message(status)

    # In this order, a store whose uploads delete nothing holds exactly each set of files.
    assert_refused(without(files, "model.sig", "weights.bin"), "has no model.sig")
    assert_refused(without(files, "weights.bin"), "Removed: weights.bin.")
    assert not (pipeline.repository / "m").exists()
    signed = after(files)
    assert (reason(signed), signed.signed_by.key, ask(triton, "m")) == ("Succeeded", "release.pub", 2)
    assert_refused(files | python_scaler(3), "Altered: model.py.")
    assert_refused(files | {"numpy.py": b"pass"}, "Added: numpy.py.")
    assert ask(triton, "m") == 2


def test_a_pull_resumes_after_a_kill(pipeline, shelf, tmp_path):
    weights = noise(12 * MIB)
    shelf.put(python_scaler(2) | {"weights.bin": weights})
    shelf.proxy.inject(Fault(stall_after=3 * MIB))
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": shelf.secret}
    manifests = (model_manifest("m", shelf.uri, source=shelf.source(), **UNTRIED), secret)
    (tmp_path / "m.yaml").write_text("\n---\n".join(map(json.dumps, manifests)))
    journal = pipeline.root / ".triton-operator/staging/m/download/journal"
    with subprocess.Popen([COMMAND, "sync", "-f", tmp_path / "m.yaml", "--volume", pipeline.root]) as sync:
        try:
            wait_until(lambda: journal.exists() and journal.read_text().count(f", {3 * MIB}, ") == 2)
        finally:
            sync.kill()
    shelf.proxy.clear()

    before = downloaded_bytes()
    assert reason(apply(pipeline, shelf)) == "Succeeded"
    assert (pipeline.repository / "m/1/weights.bin").read_bytes() == weights
    assert 6 * MIB <= downloaded_bytes() - before < 7 * MIB


def test_wrong_credentials_and_corrupted_bytes_are_refused_with_the_cause(pipeline, shelf, caplog):
    caplog.set_level(logging.DEBUG)
    shelf.put(python_scaler(2) | SMALL)
    caplog.clear()
    denied = apply(pipeline, shelf, shelf.wrong_secret)
    assert (reason(denied), "Secret s3" in message(denied)) == ("AccessDenied", True)

    shelf.proxy.inject(Fault(corrupt_at=100_000))
    corrupted = apply(pipeline, shelf)
    assert (reason(corrupted), "does not match" in message(corrupted)) == ("ChecksumMismatch", True)
    assert not (pipeline.repository / "m").exists()

    shelf.proxy.clear()
    told = json.dumps([each.to_json() for each in (denied, corrupted, apply(pipeline, shelf))]) + caplog.text
    assert "Succeeded" in told
    private = [
        value.strip() for name, value in shelf.secret.items() if not re.search("ENDPOINT|REGION", name)
    ]
    assert [value for value in (*private, "sig=", "Signature=", "Bearer ") if value in told] == []


def test_globs_restrictions_and_a_missing_source_mean_the_same(shelf):
    files = {"1/a b+%41#é.bin": b"a", "1/empty": b"", "notes.txt": b"n"}
    shelf.put(files)
    assert shelf.pull() == files
    assert shelf.pull(exclude=["*.txt", "1/empty"]) == {"1/a b+%41#é.bin": b"a"}

    shelf.proxy.requests.clear()
    with refused(Reason.ACCESS_DENIED, "--allowed-endpoint"):
        shelf.pull(policy=AccessPolicy(allowed_endpoints=("other.test",)))
    with refused(Reason.ACCESS_DENIED, "--allowed-bucket"):
        shelf.pull(policy=AccessPolicy(allowed_buckets=("other",)))
    assert not shelf.proxy.requests

    absent = shelf.uri.replace("m.tar", "absent") if "m.tar" in shelf.uri else f"{shelf.uri}absent"
    with refused(Reason.SOURCE_NOT_FOUND):
        shelf.pull(uri=absent.replace("nameabsent", "name/absent"))


@pytest.mark.parametrize("kind", ["s3", "hf", "oci artifact", "gs", "az"])
def test_a_server_that_is_not_the_store_is_never_an_empty_source_or_a_crash(shelves, kind):
    shelf = shelves(kind)
    for fault in (Fault(200, b"<html>Console</html>"), Fault(200, b"[1]"), Fault(200), Fault(503)):
        shelf.proxy.inject(fault)
        with refused(Reason.SOURCE_UNREACHABLE):
            shelf.listing()


WHOLE = Fault(request_headers={"range": None})
PARTS = {"weights.bin": noise(3 * PART_SIZE + 5000)}


def is_range(asked):
    """The first bytes that a web server is asked for belong to the listing."""
    return asked.headers.get("range", "bytes=0-511") != "bytes=0-511"


@pytest.mark.slow
def test_a_cache_that_answers_ranges_with_the_whole_file_sends_it_about_once(shelf):
    shelf.put(PARTS)
    if shelf.uri.startswith("s3:"):
        # A signature covers the Range header, so the proxy can drop it only from anonymous reads.
        bucket, shelf.secret = shelf.server, {"anonymous": "true"}
        public = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": "s3:*",
            "Resource": f"arn:aws:s3:::{bucket.name}*",
        }
        bucket.client.put_bucket_policy(
            Bucket=bucket.name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]})
        )
    size = shelf.listing()[2].size

    def pull(answer):
        """Returns how many times the file was read. `answer` gives the fault for the nth request for a range."""
        numbers, before = itertools.count(), downloaded_bytes()
        shelf.proxy.requests.clear()
        shelf.proxy.hook = lambda asked: answer(next(numbers)) if is_range(asked) else None
        assert shelf.pull() == PARTS
        return round((downloaded_bytes() - before) / size, 1)

    # The Hub's redirect and a registry's challenge may come before the request that counts.
    assert pull(lambda number: WHOLE) == 1
    assert sum(asked.bytes_sent > MIB for asked in shelf.proxy.requests) == 1
    first = sum(map(is_range, shelf.proxy.requests))
    assert first <= 2
    assert pull(lambda number: WHOLE if number < first else None) == 1
    assert pull(lambda number: None if number < first else WHOLE) == 1.3
    cut = replace(WHOLE, truncate_after=2 * PART_SIZE)
    assert pull(lambda number: cut if number < first else None) == 1
    assert pull(lambda number: cut if number < first else WHOLE) == 1.7


def test_a_rate_limit_is_waited_out_by_every_source_of_that_login_and_no_other(shelf, clock):
    shelf.put(SMALL)
    headers = {"ratelimit": '"api";r=0;t=120', "ratelimit-policy": '"fixed window";"api";q=500;w=300'}
    shelf.proxy.inject(Fault(429, reply_headers=headers), times=1)
    for fields in ({}, {"exclude": ["other"]}):
        with refused(Reason.SOURCE_RATE_LIMITED, "500 api requests in 300 s", "token"):
            shelf.pull(**fields)
        clock.skip(50)
    assert len(shelf.proxy.requests) == 1

    with refused(Reason.ACCESS_DENIED):
        replace(shelf, secret=shelf.wrong_secret).pull()
    clock.skip(21)
    assert shelf.pull() == SMALL
