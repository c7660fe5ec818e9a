"""spec.evaluation on a real Triton. The tests that take `fleet` run on a shared volume and on mirrors."""

import io
import json
import os
import subprocess
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from transformers import pipeline as library_pipeline

from dev.process import wait_until
from dev.running import COMMAND
from dev.samples import ask, ensemble_around, model_manifest, python_scaler
from dev.stores.web import WebServer
from tests.support import checkpoints
from tests.support.graphs import onnx_file
from tests.support.models import UNTRIED, leftovers, message, reason
from tests.support.replicas import exists, fed, fleet, is_on, scaler, traffic
from triton_operator.mirror.feed.orders import Orders
from triton_operator.mirror.sidecar.passes import MirrorPass

__all__ = ["fed", "fleet"]

ROWS = np.arange(300, dtype=np.float32).reshape(100, 3) / 100
MAE = {"metric": "MAE", "maxDrop": 0.1}
LAST_ROW = "any((r.inputs()[0].as_numpy() == __import__('numpy').float32(2.99)).any() for r in requests)"


def holdout(pipeline, factor=2, *required, key="holdout.parquet"):
    """Returns a spec.evaluation on which a scaler with this factor makes no error."""
    pipeline.bucket.put(key, pd.DataFrame({"x": list(ROWS), "y": list(ROWS * factor)}).to_parquet())
    return {"data": pipeline.bucket.uri(key), "target": "y", "require": list(required or [MAE])}


def error_of(factor, right=2):
    return pytest.approx(metrics.mean_absolute_error(ROWS * right, ROWS * factor), abs=1e-5)


def figures(holder):
    return [(each.value, each.served) for each in holder.metrics]


def with_code(pipeline, factor, code):
    """Uploads a scaler that runs `code` for each batch."""
    source = python_scaler(factor)["model.py"].replace(b"inputs = (", f"{code}\n        inputs = (".encode())
    return scaler(pipeline, factor, **{"model.py": source})


def counting(pipeline, factor, folder):
    """Uploads a scaler that notes each row of the holdout's last batch, and returns a way to count those."""
    log = folder / f"asked-{factor}"
    log.touch()
    return with_code(pipeline, factor, f"{LAST_ROW} and open({str(log)!r}, 'a').write('.')"), log.read_text


@pytest.fixture
def served(pipeline, start_triton):
    triton = start_triton(pipeline.repository)
    pipeline.serve_with(triton)
    return triton


def test_a_worse_change_is_refused_unseen_and_the_served_version_is_asked_only_once(fleet, tmp_path):
    pod, evaluation = fleet.pod("a"), holdout(fleet)
    first, times_asked = counting(fleet, 2.5, tmp_path)
    assert figures(fleet.publish("m", first, evaluation=evaluation).evaluation) == [(error_of(2.5), None)]
    with traffic("m", pod) as answers:
        status = fleet.apply("m", scaler(fleet, 3), evaluation=evaluation)
        assert (reason(status), status.version, status.holds("Loaded")) == ("EvaluationFailed", 1, True)
        assert message(status) == (
            "Version 2 fails its evaluation on 100 rows. "
            "MAE is 1.495, against 0.7475 for the served version, which misses maxDrop 0.1."
        )
        assert figures(status.evaluation) == figures(status.history[0]) == [(error_of(3), error_of(2.5))]
        assert (status.evaluation.passed, status.evaluation.served_version) == (False, 1)
        assert reason(fleet.again("m")) == "EvaluationFailed"
        status = fleet.publish("m", scaler(fleet, 2), evaluation=evaluation)
        wait_until(lambda: 2 in answers["a"])
    assert (answers, times_asked()) == ({"a": {2.5, 2}}, ".")
    assert figures(status.evaluation) == figures(status.history[0]) == [(0, error_of(2.5))]
    assert fleet.events.count("Evaluated") == 2
    assert fleet.again("m") == status
    assert fleet.publish("m", scaler(fleet, 2), evaluation=evaluation, rollbackTo=1).version == 1
    wait_until(lambda: not leftovers(pod.root))


@pytest.mark.slow
def test_an_edit_of_the_bounds_or_the_data_evaluates_what_is_served_and_takes_nothing_down(fleet):
    pod, uri = fleet.pod("a"), scaler(fleet, 3)
    fleet.publish("m", uri)
    fleet.reports.clear()
    with traffic("m", pod) as answers:
        status = fleet.publish("m", uri, evaluation=holdout(fleet, 2, {"metric": "MAE", "max": 0.5}))
        assert (figures(status.evaluation), status.evaluation.passed) == ([(error_of(3), None)], False)
        assert fleet.events[-1] == "EvaluationFailed"
        holdout(fleet, 3)
        assert (figures((status := fleet.again("m")).evaluation), status.evaluation.passed) == (
            [(0, None)],
            True,
        )
        fleet.bucket.put("holdout.parquet", b"")
        assert "The file is empty" in (status := fleet.again("m")).evaluation.message
        assert (status.holds("Ready"), len(status.history)) == (True, 1)
        assert fleet.publish("m", uri).evaluation is None
    assert (answers, pod.triton.log().count("loading: m:")) == ({"a": {3}}, 1)
    assert all(each.up_to_date for each in fleet.reports)
    assert not list((fleet.root / ".triton-operator/tests/m").iterdir())


@pytest.mark.slow
def test_a_slower_change_is_refused_and_the_status_shows_progress(fleet):
    fleet.pod("a")
    evaluation = holdout(fleet, 2, {"metric": "Latency", "maxRatio": 3}, {"metric": "Agreement", "min": 0})
    fleet.publish("m", scaler(fleet, 2), evaluation=evaluation)
    status = fleet.apply("m", with_code(fleet, 3, "__import__('time').sleep(0.15)"), evaluation=evaluation)
    latency, agreement = status.evaluation.metrics
    assert (reason(status), latency.missed, latency.value > 150) == ("EvaluationFailed", "maxRatio 3", True)
    assert (agreement.value, agreement.missed) == (0, None)
    assert any(each.activity and "of 100 rows" in each.activity.message for each in fleet.reports)


@pytest.mark.slow
def test_a_member_is_refused_for_its_ensembles_evaluation(fleet):
    pod = fleet.pod("a")
    fleet.publish("m", scaler(fleet, 2.5))
    spec = {
        "config": ensemble_around("m"),
        "evaluation": holdout(fleet, 2, MAE, {"metric": "Latency", "maxRatio": 9}),
    }
    spec["evaluation"]["secretRef"] = {"name": "s3"}
    fleet.publish("e", None, **spec)
    status = fleet.apply("m", scaler(fleet, 3))
    assert "MAE of the ensemble 'e' is 1.495, against 0.7475" in message(status)
    assert (ask(pod.triton, "e"), status.evaluation.metrics[1].served > 0) == (2.5, True)
    holdout(fleet, 3)
    assert figures(fleet.again("e").evaluation)[0] == (error_of(2.5, right=3), None)
    assert (fleet.again("m").holds("Ready"), ask(pod.triton, "e")) == (True, 3)
    assert figures(fleet.again("e").evaluation)[0] == (0, None)
    fleet.bucket.put("holdout.parquet", b"")
    fleet.again("e")
    assert "The ensemble 'e' cannot be evaluated" in message(fleet.apply("m", scaler(fleet, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("approval", ["Automatic", "Manual"])
def test_members_that_change_at_once_are_not_both_published_if_together_they_miss_a_bound(
    pipeline, served, approval
):
    config = ensemble_around("a")
    first = config["ensembleScheduling"]["step"][0]
    config["ensembleScheduling"]["step"] = [
        first | {"outputMap": {"output": "between"}},
        first | {"modelName": "b", "inputMap": {"x": "between"}},
    ]
    for member in "ab":
        pipeline.publish(member, scaler(pipeline, 1))
    evaluation = holdout(pipeline, 1, {"metric": "MAE", "max": 2}) | {"secretRef": {"name": "s3"}}
    pipeline.publish("e", None, config=config, evaluation=evaluation)
    uri = scaler(pipeline, 2)
    for member in "ab":
        approved = approval == "Manual" and pipeline.apply(member, uri, approval=approval).candidate.id
        pipeline.declare(member, uri, approval=approval, approved=approved or "")
    with ThreadPoolExecutor() as threads:
        list(threads.map(pipeline.again, "ab"))
    assert sorted(reason(pipeline.again(member)) for member in "ab") == ["EvaluationFailed", "Succeeded"]
    assert ask(served, "e") == 2


@pytest.mark.slow
def test_a_change_that_leaves_the_default_version_alone_is_published(pipeline, served):
    evaluation, uri = holdout(pipeline), scaler(pipeline, 2)
    pipeline.publish("m", scaler(pipeline, 3))
    for policy in ({"latest": {"numVersions": 1}}, {"all": {}}):
        pipeline.publish("m", uri, evaluation=evaluation, config={"versionPolicy": policy})
    assert (ask(served, "m", 1), ask(served, "m")) == (3, 2)


KILLS_TRITON = "(__import__('os').kill(__import__('os').getppid(), 9), __import__('os')._exit(1))"


@pytest.mark.slow
def test_an_evaluation_of_the_served_version_is_given_up_once_it_has_killed_triton_twice(pipeline, served):
    uri = with_code(pipeline, 2, f"{LAST_ROW} and {KILLS_TRITON}")
    pipeline.publish("m", uri)
    pipeline.apply("m", uri, evaluation=holdout(pipeline))
    for _ in range(2):
        wait_until(lambda: not served.alive)
        served.start()
        status = pipeline.until("m", lambda status: status.holds("Ready") or not served.alive)
    assert "Triton stopped twice" in status.evaluation.message
    assert (pipeline.again("m").holds("Ready"), ask(served, "m")) == (True, 2)


@pytest.mark.slow
def test_one_restart_of_triton_during_an_evaluation_refuses_nothing(pipeline, served, tmp_path):
    pipeline.publish("m", scaler(pipeline, 3))
    uri = with_code(pipeline, 2, f"{LAST_ROW} and not {exists(tmp_path / 'calm')} and {KILLS_TRITON}")
    assert reason(pipeline.apply("m", uri, evaluation=holdout(pipeline))) == "LoadPending"
    (tmp_path / "calm").touch()
    wait_until(lambda: not served.alive)
    served.start()
    status = pipeline.until("m", lambda status: reason(status) != "LoadPending")
    assert (reason(status), figures(status.evaluation)) == ("Succeeded", [(0, error_of(3))])


@pytest.mark.slow
def test_a_refusal_leaves_the_model_loaded_although_its_mirror_is_slow_to_report(fed, monkeypatch):
    fed.pod("a")
    fed.publish("m", scaler(fed, 2), evaluation=(evaluation := holdout(fed)))
    run = MirrorPass.run
    monkeypatch.setattr(MirrorPass, "run", lambda *arguments: time.sleep(1) or run(*arguments))
    status = fed.apply("m", scaler(fed, 3), evaluation=evaluation)
    assert (reason(status), status.holds("Loaded")) == ("EvaluationFailed", True)


@pytest.mark.slow
def test_a_change_that_met_a_mirror_without_the_served_version_is_tried_again(fed, tmp_path, monkeypatch):
    gate, evaluation = tmp_path / "room", holdout(fed)
    good = fed.pod("a")
    fed.publish("m", scaler(fed, 3, on_load=f"assert {is_on(good)} or {exists(gate)}"))
    fed.start_pod("b")
    fed.until("m", lambda status: status.servers.total == 2 and status.servers.message)
    with monkeypatch.context() as patch:  # as when the other mirror is slow to fetch the change
        patch.setattr(Orders, "_ranked", lambda _, mirrors: [each for each in mirrors if each.name == "b"])
        assert "could compare" in message(fed.apply("m", scaler(fed, 2), evaluation=evaluation))
    gate.touch()
    assert figures(fed.until("m", lambda status: status.version == 2).evaluation) == [(0, error_of(3))]


@pytest.mark.slow
def test_a_change_that_cannot_be_evaluated_is_not_published_and_no_message_quotes_the_data(
    pipeline, served, caplog
):
    evaluation, better = holdout(pipeline), scaler(pipeline, 2)
    pipeline.publish("m", scaler(pipeline, 3))

    def refusal(uri=better, **spec):
        status = pipeline.apply("m", uri, **{"evaluation": evaluation} | spec)
        assert (status.version, status.holds("Ready"), ask(served, "m")) == (1, False, 3)
        return message(status)

    assert "there is none because spec.skipChecks has Trial" in refusal(**UNTRIED)
    assert "does not exist" in refusal(evaluation=evaluation | {"data": pipeline.bucket.uri("absent.csv")})
    assert "not among the model's files" in refusal(evaluation=evaluation | {"data": "absent.csv"})
    assert "no column z, which evaluation.target names" in refusal(evaluation=evaluation | {"target": "z"})
    quoting = with_code(
        pipeline, 4, "x = requests[0].inputs()[0].as_numpy(); assert x.max() < 2.5, f'saw {x}'"
    )
    assert "The model fails on row" in refusal(quoting)
    assert "saw" not in str(pipeline.resources["m"].status) + caplog.text
    assert pipeline.publish("m", better, evaluation=evaluation).version == 2


@pytest.mark.slow
def test_data_is_read_from_the_source_an_archive_or_another_store(pipeline, served):
    csv = pd.DataFrame({"x": ROWS.tolist(), "y": (ROWS * 2).tolist()}).to_csv(index=False).encode()
    evaluation, files = (
        {"data": "./d/a.csv", "target": "y", "require": [MAE]},
        python_scaler(3) | {"d/a.csv": csv},
    )
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(member, io.BytesIO(content))
    pipeline.bucket.put("m.tar", archive.getvalue())
    with WebServer() as web:
        web.files["/a.csv"] = csv
        for name, uri, data in (
            ("prefix", pipeline.upload("m", files), "./d/a.csv"),
            ("archive", pipeline.bucket.uri("m.tar"), "d/a.csv"),
            (
                "spark",
                scaler(pipeline, 3),
                pipeline.upload("b.csv", {"part-0.csv": csv, "_SUCCESS": b""})[:-1],
            ),
            ("web", scaler(pipeline, 3), f"{web.endpoint}/a.csv?signature=SECRET"),
        ):
            status = pipeline.publish(name, uri, evaluation=evaluation | {"data": data})
            assert figures(status.evaluation) == [(error_of(3), None)]
    assert "SECRET" not in (pipeline.root / ".triton-operator/tests/web/evaluation.json").read_text()


@pytest.mark.slow
def test_a_damaged_or_wiped_model_is_repaired_although_it_misses_a_bound(pipeline, served):
    uri = scaler(pipeline, 3)
    pipeline.publish("m", uri)
    pipeline.publish(
        "m", uri, evaluation=holdout(pipeline, 2, {"metric": "MAE", "max": 0}), approval="Manual"
    )
    (pipeline.repository / "m/1/model.py").unlink()
    assert pipeline.again("m").holds("Ready")
    served.unload("m")
    subprocess.run(["rm", "-r", pipeline.repository / "m", pipeline.root / ".triton-operator"], check=True)
    pipeline.restart()
    assert (pipeline.again("m").holds("Ready"), ask(served, "m")) == (True, 3)


@pytest.mark.slow
def test_a_worse_change_is_not_published_while_no_replica_can_load_the_old_version(fleet, tmp_path):
    pod, broken, evaluation = fleet.pod("a"), tmp_path / "broken", holdout(fleet)
    fleet.publish("m", scaler(fleet, 2, f"assert not {exists(broken)}"))
    broken.touch()
    pod.triton.unload("m")
    fleet.until("m", lambda status: not status.holds("Loaded"))
    status = fleet.apply("m", scaler(fleet, 3), evaluation=evaluation)
    assert (reason(status), status.version) == ("EvaluationFailed", 1)
    assert "require only min and max" in message(status)
    absolute = holdout(fleet, 2, {"metric": "MAE", "max": 2})
    assert fleet.publish("m", scaler(fleet, 3), evaluation=absolute, retainVersions=1).version == 2


@pytest.mark.slow
def test_a_wipe_does_not_let_in_the_upload_that_was_refused(pipeline, served):
    evaluation, good, worse = holdout(pipeline), scaler(pipeline, 2), scaler(pipeline, 3)
    pipeline.publish("m", good, evaluation=evaluation)
    assert "misses maxDrop" in message(pipeline.apply("m", worse, evaluation=evaluation))
    served.unload("m")
    subprocess.run(["rm", "-r", pipeline.repository / "m", pipeline.root / ".triton-operator"], check=True)
    pipeline.restart()
    assert "The volume has lost version 1" in message(pipeline.again("m"))
    assert (
        reason(pipeline.apply("m", pipeline.upload("junk", {"a.txt": b"a"}), evaluation=evaluation))
        == "InvalidArtifact"
    )
    assert "The volume has lost version 1" in message(pipeline.apply("m", worse, evaluation=evaluation))
    assert (pipeline.publish("m", good, evaluation=evaluation).version, ask(served, "m")) == (1, 2)


@pytest.mark.slow
def test_a_model_that_was_rolled_back_before_a_wipe_is_repaired_from_its_files(pipeline, served):
    evaluation, first, second = holdout(pipeline), scaler(pipeline, 2.5), scaler(pipeline, 2)
    for uri, more in ((first, {}), (second, {}), (second, {"rollbackTo": 1})):
        pipeline.publish("m", uri, evaluation=evaluation, **more)
    served.unload("m")
    subprocess.run(["rm", "-r", pipeline.repository / "m", pipeline.root / ".triton-operator"], check=True)
    pipeline.restart()
    assert "The volume has lost version 1" in message(pipeline.apply("m", second, evaluation=evaluation))
    pipeline.publish("m", first, evaluation=evaluation)
    assert ask(served, "m") == 2.5


@pytest.mark.slow
def test_an_ensembles_bounds_can_be_edited_to_let_in_a_member_whose_old_version_is_lost(pipeline, served):
    def apply_ensemble(bound):
        evaluation = holdout(pipeline, 2, bound) | {"secretRef": {"name": "s3"}}
        return pipeline.apply("e", None, config=ensemble_around("m"), evaluation=evaluation)

    pipeline.publish("m", scaler(pipeline, 2))
    assert apply_ensemble(MAE).holds("Ready")
    served.unload("m")
    wait_until(lambda: all(row.get("state", "UNAVAILABLE") == "UNAVAILABLE" for row in served.index()))
    subprocess.run(["rm", "-r", pipeline.repository / "m"], check=True)
    assert "require only min and max" in message(pipeline.apply("m", scaler(pipeline, 3)))
    assert reason(apply_ensemble({"metric": "MAE", "max": 2})) == "DependencyNotReady"
    assert (pipeline.again("m").holds("Ready"), ask(served, "m")) == (True, 3)


@pytest.mark.slow
def test_a_text_classifier_gets_the_accuracy_of_its_pipeline(pipeline, served, tmp_path):
    files = checkpoints.saved(
        tmp_path / "checkpoint",
        checkpoints.model_of(
            "BertForSequenceClassification", labels=["no", "maybe", "yes"], **checkpoints.TEXT
        ),
        checkpoints.tokeniser(),
    )
    texts = [" ".join(np.random.default_rng(seed).choice(checkpoints.WORDS, 4)) for seed in range(40)]
    guesses = [
        each["label"] for each in library_pipeline("text-classification", str(tmp_path / "checkpoint"))(texts)
    ]
    truth = guesses[:25] + guesses[:15]
    pipeline.bucket.put("a.csv", pd.DataFrame({"text": texts, "y": truth}).to_csv(index=False).encode())
    evaluation = {
        "data": pipeline.bucket.uri("a.csv"),
        "target": "y",
        "require": [{"metric": "F1", "min": 0}],
    }
    status = pipeline.publish("m", pipeline.upload("m", files), evaluation=evaluation)
    assert figures(status.evaluation) == [
        (pytest.approx(metrics.f1_score(truth, guesses, average="macro")), None)
    ]


@pytest.mark.slow
def test_sync_prints_the_figures_of_an_onnx_classifier_as_a_table(bucket, minio, start_triton, tmp_path):
    triton, x = start_triton(tmp_path / "repository"), np.random.default_rng(0).normal(size=(500, 3))
    np.savez(data := io.BytesIO(), x=x, y=x.argmax(axis=1))
    bucket.put("a.npz", data.getvalue())
    evaluation = {
        "data": bucket.uri("a.npz"),
        "target": "y",
        "require": [{"metric": "Accuracy", "maxDrop": 0.01}],
    }

    def sync(operator):
        bucket.put(
            f"{operator}.onnx", onnx_file(f"g (float[N,3] x) => (float[N,3] y) {{ y = {operator}(x) }}")
        )
        manifest = model_manifest(
            "m", bucket.uri(f"{operator}.onnx"), source={"secretRef": None}, evaluation=evaluation
        )
        return subprocess.run(
            [COMMAND, "sync", "-f", "-", "--volume", tmp_path, "--triton-url", triton.address],
            input=json.dumps(manifest),
            env=os.environ | minio.environment(),
            capture_output=True,
            text=True,
        )

    assert sync("Tanh").returncode == 0
    result, accuracy = sync("Abs"), metrics.accuracy_score(x.argmax(axis=1), abs(x).argmax(axis=1))
    assert (result.returncode, "EvaluationFailed" in result.stderr) == (1, True)
    assert [line.split() for line in result.stdout.splitlines()[1:]] == [
        ["metric", "version", "2", "served", "(1)", "result"],
        ["Accuracy", f"{accuracy:.4g}", "1", "misses", "maxDrop", "0.01"],
    ]
