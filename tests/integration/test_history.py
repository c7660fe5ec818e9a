"""status.history and spec.rollbackTo."""

import json
import os
import shutil
import subprocess

import pytest

from dev.proxy import s3_error
from dev.running import COMMAND
from dev.samples import ask, expecting, model_manifest, offset, python_scaler
from tests.support.models import contents, leftovers, message, reason, snapshot


def overwrite(pipeline, factor, **options):
    return pipeline.upload("m", python_scaler(factor, **options))


def summary(status):
    return [(each.revision, each.version, each.result, each.restorable) for each in status.history]


@pytest.mark.parametrize("spec", [{}, {"version": 1}], ids=["numbered", "replaced"])
@pytest.mark.slow
def test_one_field_brings_back_an_overwritten_model_with_the_bucket_down(pipeline, start_triton, proxy, spec):
    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    uri = overwrite(pipeline, 1)
    good = pipeline.publish("m", uri, **spec)
    overwrite(pipeline, 2)
    bad = pipeline.publish("m", uri, tests=expecting(2), config=offset(0), **spec)
    assert summary(bad) == [(2, bad.version, "Published", True), (1, 1, "Published", True)]
    assert [each.source.uri for each in bad.history] == [uri, uri]
    assert bad.history[0].source.revision != bad.history[1].source.revision

    proxy.inject(s3_error(503, "ServiceUnavailable"))
    proxy.requests.clear()
    pipeline.restart()
    status = pipeline.publish("m", uri, tests=expecting(2), config=offset(0), rollbackTo=1, **spec)
    assert (ask(triton, "m"), status.versions, status.digest) == (1, [1], good.digest)
    assert "offset" not in (pipeline.repository / "m/config.pbtxt").read_text()
    assert summary(status)[0] == (3, 1, "Restored", True)
    assert "until spec.rollbackTo is removed" in message(status)
    before = snapshot(pipeline.repository)
    assert (pipeline.again("m"), snapshot(pipeline.repository), proxy.requests) == (status, before, [])

    proxy.clear()
    overwrite(pipeline, 3)
    status = pipeline.publish("m", uri, **spec)
    assert (ask(triton, "m"), status.version, leftovers(pipeline.root)) == (3, spec.get("version", 3), [])
    assert [each.revision for each in status.history if each.restorable] == [4, 3, 1]


CHANGES = {
    "another signature": ({"input_name": "y"}, {"allowBreakingChanges": True}),
    "only the config": (None, {"config": offset(1)}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_rollback_restores_the_directory_as_it_was(pipeline, change):
    def layout(factor, **options):
        files = python_scaler(factor, **options)
        return pipeline.upload("m", {"1/model.py": files.pop("model.py"), "labels": bytes(factor), **files})

    options, spec = CHANGES[change]
    pipeline.publish("m", uri := layout(1))
    before = contents(pipeline.repository)
    pipeline.publish("m", layout(2, **options) if options else uri, **spec)
    assert contents(pipeline.repository) != before
    pipeline.publish("m", uri, rollbackTo=1)
    assert contents(pipeline.repository) == before


def test_only_the_last_retained_revisions_are_kept_and_the_others_are_refused(pipeline):
    for factor in (1, 2, 3, 4):
        status = pipeline.publish("m", uri := overwrite(pipeline, factor), version=1, retainVersions=3)
    assert [each.restorable for each in status.history] == [True, True, True, False]
    kept = contents(pipeline.root / ".triton-operator/originals").values()
    assert [python_scaler(factor)["model.py"] in kept for factor in (1, 2, 3, 4)] == [
        False,
        True,
        True,
        False,
    ]

    before = snapshot(pipeline.repository)
    for revision in (1, 99):
        status = pipeline.apply("m", uri, version=1, retainVersions=3, rollbackTo=revision)
        assert reason(status, "Stalled") == "RevisionNotFound"
        assert message(status).endswith("can be restored are: 2, 3, 4.")
    assert snapshot(pipeline.repository) == before

    pipeline.publish("m", uri, version=1, retainVersions=1)
    assert python_scaler(3)["model.py"] not in contents(pipeline.root).values()


@pytest.mark.parametrize("spec", [{}, {"version": 1}], ids=["numbered", "replaced"])
def test_edits_of_the_config_do_not_use_up_a_rollback(pipeline, spec):
    pipeline.publish("m", uri := overwrite(pipeline, 1), **spec)
    good = contents(pipeline.repository)
    pipeline.publish("m", overwrite(pipeline, 2), **spec)
    for value in range(11):
        pipeline.publish("m", uri, config=offset(value), **spec)
    pipeline.bucket.put("m/config.pbtxt", python_scaler(2)["config.pbtxt"] + b"dynamic_batching {}")
    status = pipeline.publish("m", uri, **spec)
    assert [each.revision for each in status.history if each.restorable] == [14, 13, 1]
    pipeline.publish("m", uri, rollbackTo=1, **spec)
    assert contents(pipeline.repository) == good


def test_refusals_are_listed_once_and_push_out_no_restorable_revision(pipeline):
    pipeline.publish("m", uri := overwrite(pipeline, 1))
    for factor in range(2, 14):
        overwrite(pipeline, factor, input_name="y")
        pipeline.again("m")
        status = pipeline.again("m")
    assert [each.revision for each in status.history] == [*range(13, 3, -1), 1]
    assert {(each.result, each.reason, each.restorable) for each in status.history[:-1]} == {
        ("Refused", "BreakingChange", False)
    }
    assert "are: 1." in message(pipeline.apply("m", uri, rollbackTo=13))
    assert pipeline.publish("m", uri, rollbackTo=1).version == 1


def test_a_number_that_a_rollback_took_away_goes_to_no_other_content(pipeline):
    for factor in (1, 2):
        pipeline.publish("m", uri := overwrite(pipeline, factor))
    pipeline.publish("m", uri, rollbackTo=1)
    assert pipeline.publish("m", overwrite(pipeline, 1), config=offset(1)).versions == [1]
    assert pipeline.publish("m", overwrite(pipeline, 3)).versions == [1, 3]


def test_a_repair_or_an_edit_that_changes_nothing_is_no_revision(pipeline):
    history = pipeline.publish("m", uri := overwrite(pipeline, 1)).history
    (pipeline.repository / "m/1/model.py").unlink()
    assert pipeline.again("m").history == pipeline.publish("m", uri, tests=expecting(1)).history == history


def test_a_kept_file_that_was_altered_is_never_served(pipeline):
    for factor in (1, 2):
        pipeline.publish("m", uri := overwrite(pipeline, factor), version=1)
    before = contents(pipeline.repository)
    for path in (pipeline.root / ".triton-operator/originals/m").iterdir():
        path.write_bytes(python_scaler(9)["model.py"])
    assert "was changed there" in message(pipeline.apply("m", uri, version=1, rollbackTo=1), "Stalled")
    assert contents(pipeline.repository) == before


def test_after_a_wipe_no_number_comes_to_mean_other_content(pipeline):
    for factor in (1, 2):
        pipeline.publish("m", uri := overwrite(pipeline, factor))
    shutil.rmtree(pipeline.root)
    status = pipeline.apply("m", uri, rollbackTo=1)
    assert (reason(status), [each.restorable for each in status.history]) == (
        "RevisionNotFound",
        [False, False],
    )
    assert summary(pipeline.publish("m", uri)) == [(3, 2, "Published", True)]


def test_a_rollback_does_not_wait_for_a_triton_that_is_down(pipeline, start_triton):
    for factor in (1, 2):
        pipeline.publish("m", uri := overwrite(pipeline, factor))
    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    pipeline.again("m")
    triton.stop()
    assert reason(pipeline.apply("m", uri, rollbackTo=1)) == "LoadPending"
    assert ask(triton.start(), "m") == 1
    assert pipeline.again("m").holds("Ready")


def test_sync_shows_the_history_and_rolls_back(pipeline, minio, tmp_path):
    def sync(environment, **spec):
        manifest = model_manifest("m", pipeline.bucket.uri("m/"), source={"secretRef": None}, **spec)
        command = [COMMAND, "sync", "-f", "-", "--volume", pipeline.root, "-o", "json"]
        done = subprocess.run(
            command, input=json.dumps(manifest), env=os.environ | environment, capture_output=True, text=True
        )
        return done.returncode, json.loads(done.stdout)[0]["status"]

    for factor in (1, 2):
        overwrite(pipeline, factor)
        code, status = sync(minio.environment())
    assert (code, [each["revision"] for each in status["history"]]) == (0, [2, 1])
    down = minio.environment() | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    assert [sync(down, rollbackTo=revision)[0] for revision in (7, 1)] == [1, 0]
    assert os.listdir(pipeline.repository / "m").count("2") == 0
