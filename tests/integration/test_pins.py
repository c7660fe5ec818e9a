"""source.digest, beyond what test_every_store.py shows for each store."""

import io
import json
import shutil

import pytest
import yaml

from dev import ROOT
from dev.samples import offset, python_scaler, upload
from tests.support.models import contents, message, reason, snapshot
from tests.support.pinned import DIGEST, PINNED
from tests.support.sources import zip_of
from triton_operator.api.resource import TritonModel
from triton_operator.api.spec import Source
from triton_operator.reconcile.alias_rollback import with_alias_rollback
from triton_operator.sources.listing import Listing

OTHER = "blake3:" + "0" * 64


def pin(digest):
    return {"source": {"digest": digest}}


def test_pinning_a_served_model_pulls_and_reloads_nothing(pipeline, proxy):
    uri = pipeline.upload("m", PINNED)
    assert pipeline.publish("m", uri).source_digest == DIGEST
    before = snapshot(pipeline.repository)
    proxy.requests.clear()

    wrong = pipeline.apply("m", uri, **pin(OTHER))
    assert (reason(wrong), DIGEST in message(wrong), wrong.deployed) == ("DigestMismatch", True, True)
    assert pipeline.publish("m", uri, **pin(DIGEST)).version == 1
    assert (proxy.downloads, snapshot(pipeline.repository)) == ([], before)


def test_an_archive_and_a_signature_leave_the_digest_as_it_is(pipeline):
    files = PINNED | {"model.sig": b"{}", "README.md": b"edited", ".DS_Store": b""}
    pipeline.bucket.put("m.zip", zip_of({f"export/{path}": content for path, content in files.items()}))
    assert pipeline.publish("m", pipeline.bucket.uri("m.zip"), **pin(DIGEST)).source_digest == DIGEST


@pytest.mark.parametrize("change", ["added", "removed", "renamed"])
def test_a_pinned_source_that_changes_is_refused_once_and_may_be_put_right(pipeline, proxy, change):
    bucket, uri = pipeline.bucket, pipeline.upload("m", python_scaler(1) | {"a": b"a"})
    digest = pipeline.publish("m", uri).source_digest
    pipeline.publish("m", uri, **pin(digest))
    if change != "added":
        bucket.delete("m/a")
    if change != "removed":
        bucket.put("m/b", b"a")
    refused = pipeline.again("m")
    assert (reason(refused), "'model.py'" in message(refused)) == ("DigestMismatch", True)
    assert (refused.versions, refused.source_digest) == ([1], digest)

    proxy.requests.clear()
    assert (pipeline.again("m"), proxy.downloads) == (refused, [])
    with pipeline.outage():
        assert reason(pipeline.again("m")) == "DigestMismatch"

    bucket.delete("m/b")
    bucket.put("m/a", b"a")
    assert reason(pipeline.again("m")) == "Succeeded"
    for key in ("a", *python_scaler(1)):
        bucket.delete(f"m/{key}")
    gone = pipeline.again("m")
    assert (reason(gone), reason(gone, "SourceAvailable")) == ("Succeeded", "SourceNotFound")


@pytest.mark.parametrize("pasted", [DIGEST[7:], f"blake3:{DIGEST[7:].upper()}", f" {DIGEST}\n"])
def test_a_digest_may_be_pasted_in_other_spellings(pasted):
    assert Source(uri="s3://models/m", digest=pasted).digest == DIGEST


@pytest.mark.parametrize("wrong", ["", f"sha256:{DIGEST[7:]}", DIGEST[:-1]])
def test_what_is_no_source_digest_is_refused_with_where_to_find_one(wrong):
    with pytest.raises(ValueError, match=r"status\.sourceDigest"):
        Source(uri="s3://models/m", digest=wrong)


def test_a_file_outside_the_digest_does_not_reach_a_pinned_model(pipeline):
    uri = pipeline.upload("m", PINNED | {".gitattributes": b"*"})
    pipeline.publish("m", uri, **pin(DIGEST))
    assert contents(pipeline.repository / "m/1").keys().isdisjoint({"README.md", ".gitattributes"})

    before = snapshot(pipeline.repository)
    pipeline.bucket.put("m/README.md", b"edited")
    edited = pipeline.again("m")
    assert (reason(edited), edited.versions, snapshot(pipeline.repository)) == ("Succeeded", [1], before)


def test_a_model_that_was_pinned_later_is_repaired_with_the_readme_that_it_had(pipeline):
    uri = pipeline.upload("m", PINNED)
    pipeline.publish("m", uri)
    pipeline.publish("m", uri, **pin(DIGEST))
    before = contents(pipeline.repository / "m")
    (pipeline.repository / "m/1/Z.txt").unlink()
    pipeline.restart()
    assert (reason(pipeline.again("m")), contents(pipeline.repository / "m")) == ("Succeeded", before)


def test_a_checkpoint_with_training_files_has_one_digest_as_a_prefix_and_as_an_archive(pipeline):
    files = {"config.json": b"{}", "model.safetensors": b"?"}
    spare = {"optimizer.pt": b"?", "checkpoint-5/config.json": b"{}", "pytorch_model.bin": b"?"}
    pipeline.bucket.put("m.zip", zip_of(files | spare))
    uris = (pipeline.upload("a", files), pipeline.upload("b", files | spare), pipeline.bucket.uri("m.zip"))
    found = [message(pipeline.apply("m", uri, **pin(OTHER))).partition("has the digest")[2] for uri in uris]
    assert found == [found[0]] * 3
    assert "covers 'config.json', 'model.safetensors'." in found[0]


def test_a_rollback_overrides_the_pin_and_shows_the_restored_digest(pipeline):
    pipeline.publish("m", pipeline.upload("v1", PINNED))
    uri = pipeline.upload("v2", PINNED | {"Z.txt": b"new"})
    second = pipeline.publish("m", uri).source_digest
    assert pipeline.publish("m", uri, rollbackTo=1, **pin(second)).source_digest == DIGEST != second
    assert pipeline.publish("m", uri, **pin(second)).source_digest == second


def test_an_alias_that_is_moved_back_does_not_override_the_pin(pipeline):
    first = pipeline.publish("m", pipeline.upload("v1", python_scaler(1)))
    second = pipeline.publish("m", pipeline.upload("v2", python_scaler(2)))
    record, moved_back = (
        pipeline.runtime.volume.store("m").read(),
        Listing((), (), False, first.source_revision),
    )
    for digest, revision in ((None, 1), (first.source_digest, 1), (second.source_digest, None)):
        pipeline.declare("m", "models:/m@champion", **pin(digest))
        assert with_alias_rollback(pipeline.resources["m"], record, moved_back).spec.rollback_to == revision


def test_nothing_opens_a_checkpoint_that_is_not_the_pinned_one(pipeline):
    uri = pipeline.upload("m", {"config.json": json.dumps({}).encode(), "model.safetensors": b"?"})
    assert reason(pipeline.apply("m", uri, **pin(OTHER))) == "DigestMismatch"
    assert reason(pipeline.apply("m", uri)) not in ("DigestMismatch", "Succeeded")


@pytest.mark.slow
def test_a_converted_model_has_the_digest_of_its_source(pipeline):
    import joblib
    from sklearn.linear_model import LinearRegression

    joblib.dump(LinearRegression().fit([[0.0], [1.0]], [0.0, 2.0]), saved := io.BytesIO())
    uri = pipeline.upload("m", {"model.joblib": saved.getvalue()})
    # As a file of a custom backend, the same bytes are published as they are.
    as_it_is = pipeline.publish("plain", uri, config={"backend": "identity"}, skipChecks=["Config"])
    converted = pipeline.publish("m", uri, **pin(as_it_is.source_digest))
    assert (as_it_is.conversion, converted.conversion.task) == (None, "TabularRegression")
    assert converted.source_digest == as_it_is.source_digest is not None


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_a_model_of_an_earlier_release_can_be_pinned_and_gets_its_digest_at_an_edit(
    pipeline, bucket, release
):
    stored = ROOT / "tests/stored" / release
    shutil.copytree(stored / "volume", pipeline.root)
    documents = yaml.safe_load_all((stored / "resources.yaml").read_text())
    pipeline.resources = {each["metadata"]["name"]: TritonModel.model_validate(each) for each in documents}
    (pipeline.repository / "pipeline/1").mkdir(exist_ok=True)
    uri = upload(bucket, "v2", contents(stored / "bucket/v2"))
    digest = pipeline.publish("fresh", uri).source_digest

    assert reason(pipeline.apply("scaler", uri, **pin(OTHER))) == "DigestMismatch"
    edited = pipeline.publish("scaler", uri, config=offset(1))
    assert (edited.version, edited.source_digest) == (2, digest)
    assert pipeline.publish("scaler", uri, **pin(digest)).version == 2
