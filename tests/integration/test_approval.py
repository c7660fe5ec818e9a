"""spec.approval on a real Triton. The tests that take `fleet` run on a shared volume and on mirrors."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml

from dev.process import wait_until
from dev.samples import ask, offset, python_scaler
from dev.triton import InferenceError
from tests.support import checkpoints
from tests.support.models import contents, leftovers, message, reason
from tests.support.replicas import fed, fleet, scaler, traffic

__all__ = ["fed", "fleet"]

MANUAL = {"approval": "Manual"}


def trial_loads(*pods):
    return sum(pod.triton.log().count("loading: .trial-") for pod in pods)


def previewed(fleet, pod, answer):
    """Runs passes until a pod serves the candidate, and returns the status."""

    def serves(status):
        try:
            return status.candidate and ask(pod.triton, status.candidate.model_name) == answer
        except InferenceError:
            return False

    return fleet.until("m", serves)


@pytest.mark.slow
def test_a_candidate_waits_on_every_replica_until_exactly_that_candidate_is_approved(fleet):
    pods = fleet.pod("a"), fleet.pod("b")
    fleet.publish("m", scaler(fleet, 2))
    with traffic("m", *pods) as answers:
        stale = fleet.publish("m", scaler(fleet, 7), **MANUAL).candidate
        uri = scaler(fleet, 3)
        status = fleet.publish("m", uri, approved=stale.id, **MANUAL)
        candidate = status.candidate
        assert (status.version, status.holds("AwaitingApproval"), candidate.version) == (1, True, 2)
        assert candidate.id != stale.id
        assert f"set spec.approved to {candidate.id}." in message(status, "AwaitingApproval")
        for pod in pods:
            previewed(fleet, pod, 3)
            assert pod.serves() == {"m", candidate.model_name}
        loads, fleet.reports = trial_loads(*pods), []
        fleet.restart()
        with fleet.outage():
            assert fleet.until("m", lambda status: status.holds("Ready")).candidate == candidate
            assert (answers, fleet.reports) == ({"a": {2}, "b": {2}}, [])
            status = fleet.publish("m", uri, approved=candidate.id, **MANUAL)
        wait_until(lambda: all(3 in each for each in answers.values()))
    assert (status.version, status.candidate, status.condition("AwaitingApproval")) == (2, None, None)
    assert (trial_loads(*pods), status.history[0].id) == (loads, candidate.id)
    assert fleet.events.count("AwaitingApproval") == 2
    for pod in pods:
        wait_until(lambda pod=pod: not leftovers(pod.root) and pod.serves() == {"m"})
        assert contents(pod.repository) == contents(fleet.repository)


@pytest.mark.slow
def test_a_first_version_waits_too_and_reaches_replicas_that_restart_or_join(fleet):
    pod, uri = fleet.pod("a"), scaler(fleet, 2)
    status = fleet.apply("m", uri, **MANUAL)
    assert (reason(status), status.holds("Reconciling"), status.holds("Stalled")) == (
        "AwaitingApproval",
        False,
        False,
    )
    assert "m" not in pod.serves()
    pod.triton.stop()
    pod.triton.start()
    previewed(fleet, pod, 2)
    other = fleet.pod("b")
    assert previewed(fleet, other, 2).candidate == status.candidate
    assert fleet.apply("m", uri, suspend=True, **MANUAL).candidate == status.candidate
    assert ask(other.triton, status.candidate.model_name) == 2
    fleet.apply("m", uri)
    fleet.until("m", lambda status: status.holds("Ready"))
    assert [ask(each.triton, "m") for each in (pod, other)] == [2, 2]


@pytest.mark.slow
def test_a_waiting_candidate_holds_up_no_repair_no_rollback_and_no_deletion(fleet):
    pod = fleet.pod("a")
    fleet.publish("m", scaler(fleet, 1))
    fleet.publish("m", scaler(fleet, 2, prefix="latest"))
    intact = contents(fleet.repository / "m/2")
    uri = scaler(fleet, 3, prefix="latest")  # the source no longer has what is published
    candidate = fleet.publish("m", uri, **MANUAL).candidate
    for damage in (
        lambda: (fleet.repository / "m/config.pbtxt").unlink(),
        lambda: shutil.rmtree(fleet.repository / "m"),
    ):
        damage()
        previewed(fleet, pod, 3)
        status = fleet.until("m", lambda status: status.holds("Ready"))
        assert (status.candidate.id, contents(fleet.repository / "m/2")) == (candidate.id, intact)
        assert ask(pod.triton, "m") == 2
    fleet.publish("m", uri, rollbackTo=2, **MANUAL)
    assert fleet.publish("m", uri, **MANUAL).candidate.id == candidate.id
    fleet.delete("m")
    wait_until(lambda: not (pod.serves() or leftovers(pod.root)))


def test_the_id_depends_only_on_the_files_and_on_what_is_served(pipeline):
    uri = scaler(pipeline, 2)
    pipeline.publish("older", scaler(pipeline, 1))
    first = pipeline.apply("m", uri, **MANUAL).candidate
    assert (first.model_name, yaml.safe_load(first.id)) == (None, first.id)  # no Triton, so no preview
    elsewhere = pipeline.apply("older", uri, interval="1m", approved="another", **MANUAL).candidate
    assert (elsewhere.id, elsewhere.version, first.version) == (first.id, 2, 1)
    assert pipeline.apply("older", uri, config=offset(1), **MANUAL).candidate.id != first.id
    assert pipeline.publish("m", uri, approved=first.id, **MANUAL).version == 1
    # Clients meet nothing new.
    assert pipeline.publish("m", uri, retainVersions=3, **MANUAL).candidate is None
    assert pipeline.publish("older", scaler(pipeline, 1), **MANUAL).candidate is None
    assert not leftovers(pipeline.root)


def test_an_approval_that_was_used_releases_no_new_config_from_the_source(pipeline):
    uri = scaler(pipeline, 2)
    used = pipeline.apply("m", uri, **MANUAL).candidate.id
    pipeline.publish("m", uri, approved=used, **MANUAL)
    published = contents(pipeline.repository)
    config = python_scaler(2)["config.pbtxt"] + b'parameters { key: "offset" value { string_value: "9" } }'
    scaler(pipeline, 2, **{"config.pbtxt": config})
    status = pipeline.again("m")
    assert contents(pipeline.repository) == published
    assert status.candidate.id != used


def test_a_repair_needs_no_approval_after_a_harmless_edit_or_under_another_generated_config(pipeline):
    uri, spec = scaler(pipeline, 2), MANUAL | {"skipChecks": ["Determinism"]}
    pipeline.publish("m", uri)
    pipeline.publish("m", uri, **spec)
    for folder in (pipeline.repository / "m", pipeline.root / ".triton-operator"):
        shutil.rmtree(folder)
    pipeline.restart()
    assert pipeline.again("m").holds("Ready")

    store = pipeline.runtime.volume.store("m")
    current = store.read().current
    older = replace(current, config=f"{current.config}\nresponse_cache {{}}\n")  # as another release wrote it
    store.write(replace(store.read(), current=older))
    (pipeline.repository / "m/1/model.py").unlink()
    assert ((status := pipeline.again("m")).holds("Ready"), status.candidate) == (True, None)


@pytest.mark.slow
def test_a_candidate_waits_beside_a_directory_that_it_will_adopt(pipeline, start_triton):
    files = python_scaler(2)
    (pipeline.repository / "m/1").mkdir(parents=True)
    (pipeline.repository / "m/1/model.py").write_bytes(files["model.py"])
    (pipeline.repository / "m/config.pbtxt").write_bytes(files["config.pbtxt"])
    pipeline.serve_with(triton := start_triton(pipeline.repository))
    triton.load("m")
    uri, spec = scaler(pipeline, 3), MANUAL | {"annotations": {"triton-operator.dev/adopt": "true"}}
    status = pipeline.apply("m", uri, **spec)
    assert status.candidate, message(status)
    assert (ask(triton, status.candidate.model_name), ask(triton, "m")) == (3, 2)
    pipeline.publish("m", uri, approved=status.candidate.id, **spec)
    assert ask(triton, "m") == 3


@pytest.mark.slow
def test_the_network_of_a_replaced_text_candidate_is_unloaded(pipeline, start_triton, tmp_path):
    pipeline.serve_with(triton := start_triton(pipeline.repository))
    for name, labels in (("first", ["a", "b"]), ("second", ["a", "b", "c"])):
        model = checkpoints.model_of("BertForSequenceClassification", labels=labels, **checkpoints.TEXT)
        files = checkpoints.saved(tmp_path / name, model, checkpoints.tokeniser())
        candidate = pipeline.apply("m", pipeline.upload(name, files), **MANUAL).candidate
    assert len(list(pipeline.repository.glob(".net-m-*"))) == 1
    assert triton.infer(candidate.model_name, {"text": np.array([["a"]], object)})["scores"].shape == (1, 3)
