"""What a required signature means for each way in which files reach the repository."""

import io
import json
import subprocess
import sys
from dataclasses import replace
from hashlib import sha256
from urllib.parse import quote

import joblib
import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from dev.running import COMMAND
from dev.samples import ask, ensemble_around, model_manifest, offset, python_scaler
from tests.support import checkpoints
from tests.support.graphs import onnx_file
from tests.support.models import contents, message, reason, snapshot, versions_on_disk
from tests.support.replicas import fed, fleet
from tests.support.signing import OTHER, RELEASE, VERIFY, trust, trust_everywhere, without
from tests.support.sources import noise, tar_of
from tests.support.stores import shelves
from triton_operator.prepare.executor import LocalExecutor
from triton_operator.prepare.job.audit import audit
from triton_operator.sources.fetch import downloaded_bytes

__all__ = ["fed", "fleet", "shelves"]

MODEL = python_scaler(2) | {"weights.bin": noise(50_000)}


def onnx_scaler(factor):
    return onnx_file(f"m (float[B, 3] x) => (float[B, 3] y) <float f = {{{factor}}}> {{ y = Mul(x, f) }}")


def put(pipeline, files, key=RELEASE):
    return pipeline.upload("m", key.sign(files))


def apply(pipeline, uri, source=(), **spec):
    return pipeline.apply("m", uri, source=VERIFY | dict(source), **spec)


def assert_refused(status, *words):
    assert reason(status) == "SignatureInvalid", message(status)
    assert [word for word in words if word not in message(status)] == [], message(status)


@pytest.fixture(autouse=True)
def release_key(pipeline):
    trust(pipeline, release=RELEASE)


def test_a_withdrawn_key_is_reported_while_its_version_stays_and_signing_again_changes_no_file(pipeline):
    first = apply(pipeline, put(pipeline, MODEL))
    assert (first.signed_by.key, first.holds("Verified")) == ("release.pub", True)
    published, before = snapshot(pipeline.repository), downloaded_bytes()

    trust(pipeline, other=OTHER)
    withdrawn = pipeline.again("m")
    assert_refused(withdrawn, "release.pub", "no longer trusted", "trusts other.pub")
    assert (withdrawn.holds("Stalled"), withdrawn.holds("Verified"), withdrawn.deployed) == (
        True,
        False,
        True,
    )
    del pipeline.secrets["keys"]
    assert_refused(pipeline.again("m"), "no longer trusted", "does not exist")
    trust(pipeline, renamed=RELEASE)
    assert (reason(pipeline.again("m")), downloaded_bytes()) == ("Succeeded", before)
    with pipeline.outage():
        assert reason(pipeline.again("m")) == "Succeeded"

    trust(pipeline, other=OTHER)
    put(pipeline, MODEL, OTHER)
    again = pipeline.again("m")
    assert (reason(again), again.signed_by.key, again.version) == ("Succeeded", "other.pub", 1)
    assert snapshot(pipeline.repository) == published


def test_a_refusal_is_remembered_until_the_keys_change(pipeline):
    assert_refused(apply(pipeline, put(pipeline, MODEL, OTHER)), "not trusted")
    before = downloaded_bytes()
    assert (reason(pipeline.again("m")), downloaded_bytes()) == ("SignatureInvalid", before)
    trust(pipeline, other=OTHER)
    assert reason(pipeline.again("m")) == "Succeeded"


def test_a_resource_can_narrow_the_administrators_keys_but_not_add_to_them(pipeline):
    trust_everywhere(pipeline, release=RELEASE)
    assert_refused(pipeline.apply("m", pipeline.upload("m", MODEL)), "has no model.sig")
    trust(pipeline, mine=OTHER)
    assert_refused(apply(pipeline, put(pipeline, MODEL, OTHER)), "must be in both")
    assert_refused(apply(pipeline, put(pipeline, MODEL)), "must be in both")
    trust(pipeline, mine=OTHER, theirs=RELEASE)
    assert pipeline.again("m").signed_by.key == "release.pub"
    one_entry = {"verify": {"secretRef": {"name": "keys", "key": "mine.pub"}}}
    assert_refused(apply(pipeline, put(pipeline, MODEL), one_entry), "trusts mine.pub.")


def test_what_was_served_unverified_is_neither_reused_nor_retained_nor_restored(pipeline):
    uri = pipeline.upload("m", python_scaler(1))
    pipeline.publish("m", uri)
    pipeline.upload("m", RELEASE.sign(MODEL) | python_scaler(3))
    assert pipeline.again("m").versions == [1, 2]

    trust_everywhere(pipeline, release=RELEASE)
    tampered = pipeline.again("m")
    assert_refused(tampered, "Altered: model.py.")
    assert "before a signature was required" in message(tampered, "Verified")
    assert (tampered.versions, tampered.signed_by) == ([1, 2], None)

    pipeline.upload("m", MODEL)
    assert (pipeline.again("m").signed_by.key, versions_on_disk(pipeline.repository / "m")) == (
        "release.pub",
        [3],
    )
    assert_refused(pipeline.apply("m", uri, rollbackTo=2), "Revision 2", "has not been verified")


def test_a_signed_model_that_is_already_served_keeps_its_version_and_its_files(pipeline):
    uri = put(pipeline, MODEL)
    unverified, published = pipeline.publish("m", uri), snapshot(pipeline.repository)
    before = downloaded_bytes()
    verified = apply(pipeline, uri)
    assert (verified.holds("Verified"), verified.source_digest) == (True, unverified.source_digest)
    assert snapshot(pipeline.repository) == published
    assert downloaded_bytes() - before < len(MODEL["weights.bin"])

    before = downloaded_bytes()
    edited = apply(pipeline, uri, config=offset(1))
    assert (reason(edited), edited.signed_by, downloaded_bytes()) == ("Succeeded", verified.signed_by, before)
    assert pipeline.publish("m", uri).signed_by is None


def test_a_rollback_and_a_retained_version_need_a_key_that_is_still_trusted(pipeline):
    trust(pipeline, release=RELEASE, old=OTHER)
    apply(pipeline, put(pipeline, python_scaler(1), OTHER))
    uri = put(pipeline, python_scaler(2))
    assert pipeline.again("m").versions == [1, 2]
    assert apply(pipeline, uri, rollbackTo=1).signed_by.key == "old.pub"
    assert apply(pipeline, uri).versions == [1, 2]

    trust(pipeline, release=RELEASE)
    status = pipeline.again("m")
    assert (reason(status), status.versions, pipeline.events[-1]) == ("Succeeded", [2], "VersionRemoved")
    assert_refused(apply(pipeline, uri, rollbackTo=1), "Revision 1 was signed by old.pub")
    trust(pipeline, release=RELEASE, old=OTHER)
    assert (reason(pipeline.again("m")), versions_on_disk(pipeline.repository / "m")) == ("Succeeded", [1])


def test_a_missing_or_misnamed_secret_removes_no_version(pipeline):
    apply(pipeline, put(pipeline, python_scaler(1)))
    uri = put(pipeline, python_scaler(2))
    assert pipeline.again("m").versions == [1, 2]
    published = snapshot(pipeline.repository)
    del pipeline.secrets["keys"]
    assert_refused(pipeline.again("m"), "does not exist")
    trust(pipeline, release=RELEASE)
    assert_refused(apply(pipeline, uri, {"verify": {"secretRef": {"name": "kyes"}}}), "kyes")
    assert (reason(apply(pipeline, uri)), snapshot(pipeline.repository)) == ("Succeeded", published)


def test_a_withdrawn_key_is_reported_while_a_refused_change_keeps_its_retained_version_in_place(pipeline):
    trust(pipeline, release=RELEASE, old=OTHER)
    apply(pipeline, put(pipeline, python_scaler(1), OTHER))
    put(pipeline, python_scaler(2))
    pipeline.again("m")
    pipeline.upload("m", python_scaler(3))
    trust(pipeline, release=RELEASE)
    status = pipeline.again("m")
    assert (status.versions, status.holds("Verified")) == ([1, 2], False)
    assert "The retained version 1 was signed by old.pub" in message(status, "Verified")


def test_an_approval_does_not_release_a_candidate_whose_key_is_withdrawn_or_unknown(pipeline):
    uri = put(pipeline, MODEL)
    candidate = apply(pipeline, uri, approval="Manual").candidate
    with pipeline.outage():
        assert apply(pipeline, uri, approval="Manual", approved=candidate.id).version is None
    trust(pipeline, other=OTHER)
    assert_refused(pipeline.again("m"), "not trusted")
    assert not (pipeline.repository / "m").exists()


def test_a_fresh_upload_is_pulled_at_once_if_it_is_whole_and_is_not_refused_before_that(pipeline):
    pipeline.settle = 3600
    pipeline.restart()
    pipeline.runtime.debounce.min_age = 3600  # so that the files stay fresh on a slow machine
    uri = pipeline.upload("m", without(RELEASE.sign(MODEL), "weights.bin"))
    assert reason(apply(pipeline, uri)) == "SourceChanging"
    pipeline.upload("m", MODEL)
    assert reason(pipeline.again("m")) == "Succeeded"


def test_an_ensemble_needs_a_signature_only_if_it_has_a_source(pipeline):
    trust_everywhere(pipeline, release=RELEASE)
    pipeline.publish("m", put(pipeline, MODEL))
    inline = pipeline.publish("e", None, config=ensemble_around("m"))
    assert (inline.condition("Verified"), pipeline.again("e")) == (None, inline)

    config = (pipeline.repository / "e/config.pbtxt").read_bytes().replace(b'"e"', b'"f"')
    files = RELEASE.sign({"config.pbtxt": config}) | {"1/": b""}
    assert_refused(pipeline.apply("f", pipeline.upload("f", without(files, "model.sig"))), "has no model.sig")
    assert pipeline.publish("f", pipeline.upload("f", files)).holds("Verified")


def test_a_jobs_result_must_name_a_trusted_key(pipeline):
    class Executor(LocalExecutor):
        def prepare(self, request, access, progress, waiting, cancel):
            unverified = super().prepare(replace(request, trust=None), access, progress, waiting, cancel)
            return audit(request, unverified, cancel)

    pipeline.runtime = replace(pipeline.runtime, executor=Executor(pipeline.sandbox))
    status = apply(pipeline, put(pipeline, MODEL))
    assert (reason(status), "no trusted key" in message(status)) == ("JobFailed", True)


def test_a_name_whose_accent_was_encoded_anew_is_refused_with_that_cause(pipeline):
    files = without(RELEASE.sign(MODEL | {"cafe\u0301.txt": b"1"}), "cafe\u0301.txt") | {"caf\xe9.txt": b"1"}
    assert_refused(apply(pipeline, pipeline.upload("m", files)), "Added: caf\xe9.txt.", "accents")
    assert reason(apply(pipeline, put(pipeline, MODEL | {"caf\xe9.txt": b"1"}))) == "Succeeded"


def test_a_repair_takes_no_tampered_file_from_the_source(pipeline):
    apply(pipeline, put(pipeline, MODEL))
    (pipeline.repository / "m/1/weights.bin").unlink()
    pipeline.upload("m", {"weights.bin": b"other"})
    assert_refused(pipeline.again("m"), "Altered: weights.bin.")
    pipeline.upload("m", MODEL)
    assert reason(pipeline.again("m")) == "Succeeded"
    assert (pipeline.repository / "m/1/weights.bin").read_bytes() == MODEL["weights.bin"]


def test_an_adopted_directory_keeps_no_unsigned_version_in_service(pipeline):
    for number in (1, 2):
        (pipeline.repository / f"m/{number}").mkdir(parents=True)
        (pipeline.repository / f"m/{number}/model.py").write_bytes(python_scaler(number + 5)["model.py"])
    (pipeline.repository / "m/config.pbtxt").write_bytes(MODEL["config.pbtxt"])
    status = apply(pipeline, put(pipeline, MODEL), annotations={"triton-operator.dev/adopt": "true"})
    assert (reason(status), status.versions) == ("Succeeded", [3])
    assert pipeline.again("m") == status


@pytest.mark.parametrize("packed", [False, True], ids=["folder", "archive"])
def test_what_the_signature_does_not_cover_is_never_served(pipeline, packed):
    files = RELEASE.sign(MODEL | {"logs/1.txt": b"", "big.ckpt": b"1", ".DS_Store": b""}, ignore=["logs"])
    files = without(files, "big.ckpt") | {"logs/helper.py": b"", ".github/hook.py": b"", "junk.tmp": b""}
    if packed:
        pipeline.bucket.put(
            "m.tar", tar_of({f"m/{name}": each for name, each in files.items()} | {"m/7": None})
        )
    uri = pipeline.bucket.uri("m.tar") if packed else pipeline.upload("m", files | {"7/": b""})
    status = apply(pipeline, uri, {"include": ["*.py", "*.bin", "*.pbtxt", "logs", "7"]})
    assert reason(status) == "Succeeded", message(status)
    assert "left out: logs/1.txt, logs/helper.py." in status.notes[-1]
    served = {
        str(path.relative_to(pipeline.repository / "m/1")) for path in pipeline.repository.glob("m/*/**/*")
    }
    assert served - {"__pycache__"} == {"model.py", "weights.bin"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["s3", "gs", "hf", "https"])
def test_a_single_file_is_verified_by_the_signature_beside_it(pipeline, shelves, kind):
    shelf, model = shelves(kind), {"a b.onnx": onnx_scaler(2)}
    pipeline.credentials = shelf.secret
    uri = shelf.uri.replace("m.tar", "a%20b.onnx") if kind == "https" else f"{shelf.uri.rstrip('/')}/a b.onnx"

    def after(files, **source):
        if kind == "https":
            shelf.server.files.update({f"/{quote(name)}": content for name, content in files.items()})
        else:
            shelf.put(files)
        return apply(pipeline, uri, shelf.source(uri=uri, **source))

    assert_refused(after(model), "no model.sig can be read beside it")
    assert_refused(after(model | RELEASE.sign({"v2.onnx": b""})), "lists v2.onnx, and not a b.onnx.")
    assert_refused(after(OTHER.sign(model)), "not trusted")
    signed = after(RELEASE.sign(model, only="a b.onnx"))
    assert (reason(signed), signed.signed_by.key) == ("Succeeded", "release.pub"), message(signed)
    assert_refused(after(RELEASE.sign(model) | {"a b.onnx": onnx_scaler(3)}), "Altered: a b.onnx.")
    again = after(RELEASE.sign(model | {"notes.txt": b"1"}), sha256=sha256(model["a b.onnx"]).hexdigest())
    assert (reason(again), again.version) == ("Succeeded", 1), message(again)


@pytest.mark.slow
def test_a_folder_may_have_the_signature_of_its_only_file(pipeline):
    uri = pipeline.upload("m", RELEASE.sign({"scaler.onnx": onnx_scaler(2)}, only="scaler.onnx"))
    assert reason(apply(pipeline, uri)) == "Succeeded"


def test_on_the_hub_the_signed_names_decide_which_weights_are_pulled(pipeline, shelves):
    hub = shelves("hf")
    pipeline.credentials = hub.secret
    pickled = {"pytorch_model.bin": b"a pickle", "README.md": b""}
    files = RELEASE.sign(MODEL | {"model.safetensors": b"safe"} | pickled)

    def after(files):
        hub.put(files)
        return apply(pipeline, hub.uri)

    assert_refused(after(without(files, "model.safetensors")), "Removed: model.safetensors.")
    assert_refused(after(without(files, "model.py", "config.pbtxt")), "Removed: config.pbtxt, model.py.")
    unused = {
        "pytorch_model.bin": b"another",
        "README.md": b"edited",
        "tf_model.h5": b"",
        ".gitattributes": b"",
    }
    assert reason(after(files | unused)) == "Succeeded"
    served = contents(pipeline.repository / "m/1").keys()
    assert served - {"__pycache__"} == {"model.py", "model.safetensors", "weights.bin"}


@pytest.mark.slow
def test_no_tampered_file_reaches_the_sandbox(pipeline, sandbox, monkeypatch, tmp_path):
    model = checkpoints.model_of("BertModel", **checkpoints.TINY)
    files = RELEASE.sign(checkpoints.saved(tmp_path / "c", checkpoints.tokeniser(), model))
    monkeypatch.setattr(sandbox, "convert", lambda task, *_: pytest.fail(f"it ran {task.action}"))
    uri = pipeline.upload("m", files | {"config.json": files["config.json"] + b" "})
    assert_refused(apply(pipeline, uri), "Altered: config.json.")
    # With this file the folder is no checkpoint, and Triton would load the file.
    pipeline.upload("m", files | {"model.onnx": b""})
    assert_refused(pipeline.again("m"), "Added: model.onnx.")


@pytest.mark.slow
def test_a_conversion_is_signed_as_its_source_and_is_reused_only_for_verified_bytes(
    pipeline, sandbox, monkeypatch
):
    def fitted(slope):
        joblib.dump(LinearRegression().fit([[0], [1]], [0, slope]), saved := io.BytesIO())
        return {"model.joblib": saved.getvalue()}

    uri = pipeline.upload("m", RELEASE.sign(fitted(2)) | fitted(3))
    assert pipeline.publish("m", uri).conversion
    assert_refused(apply(pipeline, uri), "Altered: model.joblib.")

    monkeypatch.setattr(sandbox, "convert", lambda *_: pytest.fail("it converted again"))
    put(pipeline, fitted(3))
    status = pipeline.again("m")
    assert (reason(status), status.version, status.signed_by.key) == ("Succeeded", 1, "release.pub")


@pytest.mark.slow
def test_evaluation_data_in_the_source_must_be_signed_too(pipeline, start_triton):
    def rows(factor):
        np.savez(saved := io.BytesIO(), x=np.ones((4, 3), np.float32), y=np.full((4, 3), factor, np.float32))
        return {"rows.npz": saved.getvalue()}

    pipeline.serve_with(start_triton(pipeline.repository))
    unsigned = {"unsigned.npz": rows(2)["rows.npz"]}
    uri = pipeline.upload("m", RELEASE.sign(MODEL | rows(2) | unsigned, ignore=unsigned))
    evaluation = {"target": "y", "require": [{"metric": "MAE", "max": 0.1}]}
    assert apply(pipeline, uri, evaluation=evaluation | {"data": "rows.npz"}).evaluation.passed
    status = apply(pipeline, uri, evaluation=evaluation | {"data": "unsigned.npz"})
    assert "is not among the model's files" in status.evaluation.message


@pytest.mark.slow
def test_replicas_serve_a_signed_model_and_keep_it_when_its_key_is_withdrawn(fleet):
    pod = fleet.pod("a")
    trust(fleet, release=RELEASE)
    fleet.publish("m", put(fleet, MODEL), source=VERIFY)
    trust(fleet, other=OTHER)
    put(fleet, python_scaler(3))
    status = fleet.until("m", lambda status: status.holds("Stalled"))
    assert (reason(status), status.holds("Loaded"), ask(pod.triton, "m")) == ("SignatureInvalid", True, 2)


@pytest.mark.slow
def test_the_commands_of_the_manual_sign_a_folder_that_sync_and_render_then_require(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for name, content in {f"m/{name}": each for name, each in MODEL.items()}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys/release.pub").write_text(RELEASE.public)
    (tmp_path / "release.key").write_text(RELEASE.private)
    (tmp_path / "m.yaml").write_text(json.dumps(model_manifest("m", "./m")))
    sync, render = (COMMAND, "sync", "--volume=volume"), (COMMAND, "render")
    flags = ("-f", "m.yaml", "--trusted-keys=keys")
    for command in (sync, render):
        assert "has no model.sig" in run(*command, *flags).stderr
    sign = ("sign", "key", "m", "--private_key", "release.key", "--signature", "m/model.sig")
    assert run(sys.executable, "-m", "model_signing", *sign).returncode == 0
    assert [run(*command, *flags).returncode for command in (sync, render)] == [0, 0]
