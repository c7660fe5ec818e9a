"""A first pull, or one after an edit, waits for an upload that may still be going on."""

import json
import time
from email.utils import formatdate

import pytest
from pydantic import TypeAdapter

from dev.proxy import Fault
from dev.samples import model_manifest, python_scaler
from tests.support.models import reason
from tests.support.pinned import DIGEST, PINNED
from tests.support.stores import *  # noqa: F403
from triton_operator.api.manifests import load_manifests
from triton_operator.cancellation import Cancellation
from triton_operator.reconcile.debounce import Debounce
from triton_operator.reconcile.standalone import sync_all
from triton_operator.sources.listing import Listing

HOUR = 3600


def dated(seconds_ahead):
    """Sets the store's clock, as its replies show it, apart from the dates of its files."""
    return Fault(reply_headers={"date": formatdate(time.time() + seconds_ahead, usegmt=True)})


def with_min_age(pipeline, seconds):
    pipeline.runtime.debounce.min_age = seconds


@pytest.mark.parametrize(("settle_time", "min_age"), [(30, 5), (2, 2), (0, 0)])
def test_the_newest_file_must_be_five_seconds_old_unless_the_settle_time_is_shorter(settle_time, min_age):
    assert Debounce(settle_time).min_age == min_age


@pytest.mark.parametrize("kind", ["s3", "gs", "az"])
def test_a_prefix_has_its_age_by_the_clock_of_its_store(shelves, kind):
    shelf = shelves(kind)
    shelf.put({"a": b"a"})
    listings = []
    for fault in (dated(HOUR), dated(-HOUR), Fault(reply_headers={"date": None})):
        shelf.proxy.inject(fault)
        listings.append(shelf.listing()[2])
        shelf.proxy.clear()
    assert [each.age for each in listings] == [pytest.approx(HOUR, abs=600), 0, 0]
    # A Job is named after its request, and a restarted operator must find it again.
    assert len({(TypeAdapter(Listing).dump_json(each), repr(each)) for each in listings}) == 1


@pytest.mark.parametrize("kind", ["hf", "https", "oci artifact"])
def test_a_source_that_appears_at_once_has_no_age(shelves, kind):
    shelf = shelves(kind)
    shelf.put({"a": b"a"})
    assert shelf.listing()[2].age is None


def test_a_first_pull_and_an_edit_wait_for_a_fresh_upload(pipeline, proxy):
    with_min_age(pipeline, HOUR)
    for version, pulled in enumerate([None, 1], start=1):
        proxy.clear()
        proxy.requests.clear()
        waiting = pipeline.apply("m", pipeline.upload(f"v{version}", python_scaler(version)))
        assert (reason(waiting), waiting.holds("Reconciling")) == ("SourceChanging", True)
        assert (waiting.version, proxy.downloads, pipeline.outcome.retry_after > 0) == (pulled, [], True)

        proxy.inject(dated(2 * HOUR))
        assert pipeline.again("m").version == version


def test_a_pin_shows_whether_a_fresh_upload_is_whole(pipeline, proxy):
    with_min_age(pipeline, HOUR)
    uri = pipeline.upload("m", {path: PINNED[path] for path in PINNED if path != "Z.txt"})
    incomplete = pipeline.apply("m", uri, source={"digest": DIGEST})
    assert (reason(incomplete), incomplete.holds("Stalled")) == ("SourceChanging", False)

    proxy.inject(dated(2 * HOUR))
    assert reason(pipeline.again("m")) == "DigestMismatch"

    proxy.clear()
    pipeline.bucket.put("m/Z.txt", PINNED["Z.txt"])
    assert reason(pipeline.again("m")) == "Succeeded"


@pytest.mark.parametrize(("deadline", "outcome"), [("10m", ("Succeeded", 2)), ("0s", ("SourceChanging", 1))])
def test_sync_waits_even_for_files_that_are_dated_in_the_future(
    pipeline, proxy, minio, tmp_path, deadline, outcome
):
    uri = pipeline.upload("m", python_scaler(1))
    pipeline.publish("m", uri)
    pipeline.upload("m", python_scaler(2))
    with_min_age(pipeline, 0.3)
    proxy.inject(dated(-HOUR))
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "s3"},
        "stringData": pipeline.credentials,
    }
    documents = (model_manifest("m", uri, progressDeadline=deadline), secret)
    (tmp_path / "m.yaml").write_text("\n---\n".join(map(json.dumps, documents)))
    (synced,) = sync_all(load_manifests([tmp_path / "m.yaml"]), pipeline.runtime, Cancellation())
    assert (reason(synced.status), synced.status.version) == outcome
