"""What holds whether Triton's pods share the operator's volume or have mirrors. Each test runs on both."""

import io
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import urllib3

from dev.process import wait_until
from dev.samples import FAIL_ON_LOAD, ask, ensemble_around, expecting, offset, python_scaler
from dev.triton import InferenceError
from tests.support.models import UNTRIED, contents, leftovers, message, reason, versions_on_disk, waits_for
from tests.support.replicas import (
    exists,
    fed,
    fleet,
    is_on,
    kill_processes_of,
    only_on,
    scaler,
    thread_states,
    traffic,
)
from triton_operator.triton import inference, processes

__all__ = ["fed", "fleet"]

REQUESTED = {"triton-operator.dev/requestedAt": "now"}


def loads(pod, what):
    return pod.triton.log().count(f"loading: {what}")


def saved_test(factor):
    """Returns spec.tests that name a file, and that file."""
    file = io.BytesIO()
    np.savez(file, x=np.ones((1, 3), np.float32), output=np.full((1, 3), factor, np.float32))
    return [{"name": "saved", "file": "cases.npz"}], {"cases.npz": file.getvalue()}


def answer(pod, model="m"):
    try:
        return ask(pod.triton, model)
    except InferenceError as error:
        return str(error)


@contextmanager
def until_restarted(pod, model):
    """Ends once Triton has loaded the model again. A mirror may report a death before that."""
    loaded = f"successfully loaded '{model}'"
    before = pod.triton.log().count(loaded)
    yield
    wait_until(lambda: pod.triton.log().count(loaded) > before)


def test_a_change_is_tried_on_one_replica_and_reaches_clients_only_if_it_passes(fleet):
    pods = first, second = fleet.pod("a"), fleet.pod("b")
    status = fleet.publish("m", scaler(fleet, 2))
    assert (status.servers.loaded, status.servers.total, status.notes[-1][:14]) == (2, 2, "Passed a trial")
    with traffic("m", *pods) as answers:
        refused = fleet.apply("m", scaler(fleet, 7, FAIL_ON_LOAD))
        assert (reason(refused), refused.holds("Loaded")) == ("LoadFailed", True)
        assert "these weights are no good" in message(refused)
        assert reason(fleet.apply("m", scaler(fleet, 8), tests=expecting(2))) == "TestFailed"
        assert fleet.publish("m", scaler(fleet, 3), tests=expecting(3)).versions == [1, 2]
        wait_until(lambda: all(3 in each for each in answers.values()))
    assert answers == {"a": {2, 3}, "b": {2, 3}}
    assert (loads(first, ".trial-"), loads(second, ".trial-")) == (4, 0)
    fleet.publish("m", scaler(fleet, 3), config=offset(1))
    assert fleet.publish("m", scaler(fleet, 3), rollbackTo=4).version == 2
    for pod in pods:
        assert (ask(pod.triton, "m"), contents(pod.repository)) == (3, contents(fleet.repository))
        wait_until(lambda pod=pod: not leftovers(pod.root))
    fleet.delete("m")
    assert [(pod.serves(), os.listdir(pod.repository)) for pod in pods] == [(set(), [])] * 2


def test_without_a_trial_only_the_canary_meets_a_bad_change(fleet):
    canary, other = fleet.pod("a"), fleet.pod("b")
    fleet.defaults = UNTRIED
    fleet.publish("m", scaler(fleet, 2))
    published = contents(fleet.repository)
    assert reason(fleet.apply("m", scaler(fleet, 8), tests=expecting(2))) == "TestFailed"
    assert (loads(canary, "m:2"), loads(other, "m:2"), ask(canary.triton, "m")) == (1, 0, 2)
    assert [contents(each.repository) for each in (fleet, canary, other)] == [published] * 3
    # This version cannot load under the old config, so it is tried again with only its own.
    status = fleet.publish("m", scaler(fleet, 3, "assert self.offset"), config=offset(1))
    assert (status.versions, ask(canary.triton, "m"), ask(other.triton, "m")) == ([2], 4, 4)
    assert fleet.events == ["RolledOut", "RolledBack", "RolledOut", "VersionRemoved"]


@pytest.mark.slow
def test_a_model_whose_process_dies_is_reported_and_restarted_with_its_ensemble_intact(fleet):
    pod = fleet.pod("a")
    fleet.publish("m", scaler(fleet, 2), tests=expecting(2))
    fleet.publish("e", None, config=ensemble_around("m"))
    for death in (1, 2):
        with until_restarted(pod, "m"):
            assert kill_processes_of(pod.triton, "m") == 1
            assert "is not healthy" in answer(pod, "e")
            fleet.until("m", lambda status, death=death: fleet.events.count("ProcessDied") == death)
        status = fleet.until("m", lambda status: status.holds("Ready"))
        assert "The process of version 1 of 'm' was found dead" in status.servers.message
        assert (answer(pod), answer(pod, "e")) == (2, 2)
    assert fleet.again("m") == status
    assert fleet.events.count("ProcessDied") == 2


@pytest.mark.slow
def test_a_text_model_is_restarted_whichever_of_its_processes_dies(fleet, tmp_path):
    from tests.support.checkpoints import TEXT, model_of, saved, texts, tokeniser

    pod, model = fleet.pod("a"), model_of("BertForSequenceClassification", 0, ["no", "yes"], **TEXT)
    fleet.publish("m", fleet.upload("m", saved(tmp_path / "m", model, tokeniser())))
    (network,) = pod.serves() - {"m"}

    def scores():
        return pod.triton.infer("m", {"text": texts("good film")})["scores"].tolist()

    before = scores()
    for deaths, name in enumerate(("m", network), 1):  # the stand-in for ONNX Runtime has a process too
        with until_restarted(pod, name):
            assert kill_processes_of(pod.triton, name)
            with pytest.raises(InferenceError, match="is not healthy"):
                scores()
            fleet.until("m", lambda status, deaths=deaths: fleet.events.count("ProcessDied") >= deaths)
        assert scores() == before


@pytest.mark.slow
def test_a_decoupled_model_is_restarted_when_one_of_its_two_processes_dies(fleet, tmp_path):
    pod, pids = fleet.pod("a"), tmp_path / "pids"
    files = python_scaler(
        2, on_load=f"print(__import__('os').getpid(), file=open({str(pids)!r}, 'a'), flush=True)"
    )
    ends_streams = b"        [each.get_response_sender().send(flags=1) for each in requests]; return\n"
    files["model.py"] = files["model.py"].replace(b"        inputs = (", ends_streams + b"        inputs = (")
    files["config.pbtxt"] += b"model_transaction_policy { decoupled: true } instance_group { count: 2 }"
    fleet.publish("m", fleet.upload("m", files), **UNTRIED)

    def statuses(count):
        url = f"{pod.triton.url}/v2/models/m/generate_stream"
        return {urllib3.request("POST", url, json={"x": [1, 1, 1]}, timeout=60).status for _ in range(count)}

    last = int(pids.read_text().split()[-1])
    wait_until(lambda: thread_states(last) == {"S"})
    with until_restarted(pod, "m"):
        os.kill(last, 9)
        # Triton gives a request to whichever instance is first to ask.
        wait_until(lambda: statuses(1) != {200})
        fleet.until("m", lambda status: "ProcessDied" in fleet.events)
    assert statuses(4) == {200}


@pytest.mark.slow
def test_a_suspended_model_whose_process_dies_is_restarted(fleet):
    pod, uri = fleet.pod("a"), scaler(fleet, 2)
    fleet.publish("m", uri)
    fleet.apply("m", uri, suspend=True)
    with until_restarted(pod, "m"):
        assert kill_processes_of(pod.triton, "m") == 1
        assert "is not healthy" in answer(pod)
        fleet.until("m", lambda status: "ProcessDied" in fleet.events and status.holds("Ready"))
    assert answer(pod) == 2


@pytest.mark.slow
def test_a_dead_instance_is_found_beside_a_busy_one(pipeline, start_triton, tmp_path, monkeypatch):
    # A probe may miss the instance, and on a busy machine it may end early.
    monkeypatch.setattr(processes, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(processes, "_PROBED_SHARE", 1)
    triton, pids, over = start_triton(pipeline.repository), tmp_path / "pids", threading.Event()
    pipeline.serve_with(triton)
    on_load = f"print(__import__('os').getpid(), file=open({str(pids)!r}, 'a'), flush=True)"
    pipeline.publish("m", scaler(pipeline, 2, on_load), config={"instanceGroup": [{"count": 2}]}, **UNTRIED)
    last, failures = int(pids.read_text().split()[-1]), []
    wait_until(lambda: thread_states(last) == {"S"})
    os.kill(last, 9)

    def keep_asking():
        while not over.wait(0.01):
            try:
                ask(triton, "m")
            except InferenceError as error:
                failures.append(error)

    with ThreadPoolExecutor(3) as clients:
        try:
            for _ in range(3):
                clients.submit(keep_asking)
            wait_until(lambda: len(failures) > 1)
            assert wait_until(pipeline.fleet.find_dead_processes) == {"m"}
        finally:
            over.set()
    assert pipeline.again("m").holds("Ready")
    assert {ask(triton, "m") for _ in range(8)} == {2}


@pytest.mark.slow
def test_a_model_that_fails_requests_for_another_cause_is_not_restarted(fleet):
    pod = fleet.pod("a")
    fleet.publish(
        "m", scaler(fleet, "(1 if x.min() < 2 else __import__('time').sleep(1) or 1 / 0)", prefix="m")
    )
    runs = pod.triton.executions("m")
    with pytest.raises(InferenceError, match="division by zero"):
        pod.triton.infer("m", {"x": np.full((1, 3), 2, np.float32)})
    status = fleet.until("m", lambda status: pod.triton.executions("m") > runs)  # the operator's own request
    assert (status.servers.message, loads(pod, "m:"), answer(pod)) == (None, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("in_a_file", [False, True], ids=["typed", "in a file"])
def test_a_pod_that_restarts_takes_no_traffic_until_it_passes_the_tests(fleet, tmp_path, in_a_file):
    fleet.pod("a")
    odd, gate = fleet.pod("b"), tmp_path / "odd"
    tests, files = saved_test(3) if in_a_file else (expecting(3), {})
    uri = scaler(fleet, 3, f"self.offset += {is_on(odd)} and {exists(gate)}", **files)
    fleet.publish("m", uri, tests=tests)
    # The published revision keeps its own tests, whatever a refused change brought.
    other_tests, other_files = saved_test(5)
    assert reason(fleet.apply("m", scaler(fleet, 4, **other_files), tests=other_tests)) == "TestFailed"
    gate.touch()
    odd.triton.stop()
    wait_until(lambda: odd.why_not_ready)
    odd.triton.start()
    assert ask(odd.triton, "m") == 4
    assert odd.probe()
    status = fleet.until(
        "m", lambda status: f"Test {tests[0]['name']!r} failed" in (status.servers.message or "")
    )
    assert (bool(odd.why_not_ready), status.servers.waiting, status.holds("Loaded")) == (True, 1, True)
    fleet.publish("m", uri)
    odd.await_ready()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["the owner is gone", "the version is gone", "no answer"])
def test_tests_that_can_be_run_on_no_pod_keep_no_pod_out(fleet, tmp_path, monkeypatch, cause):
    pod, hangs = fleet.pod("a"), tmp_path / "hangs"
    fleet.publish("m", scaler(fleet, 2))
    factor = f"(__import__('time').sleep(5 * {exists(hangs)}) or 3)"
    fleet.publish("m", scaler(fleet, factor, prefix="m"), tests=expecting(3))
    pod.triton.stop()
    wait_until(lambda: pod.why_not_ready)
    with fleet.outage():
        if cause == "the owner is gone":  # as when its finalizer was removed by hand
            fleet.declare("heir", fleet.bucket.uri("m/"), modelName="m")
            del fleet.resources["m"]
        elif cause == "the version is gone":
            for repository in {fleet.repository, pod.repository}:
                shutil.rmtree(repository / "m/2")
        else:
            monkeypatch.setitem(inference.infer.__kwdefaults__, "timeout", 1)
            hangs.touch()
        pod.triton.start()
        assert pod.await_ready().serves() == {"m"}


@pytest.mark.slow
def test_a_restart_of_the_operator_changes_nothing_for_a_replica_that_failed_the_tests(fleet, tmp_path):
    fleet.pod("a")
    odd, gate = fleet.pod("b"), tmp_path / "odd"
    fleet.publish("m", scaler(fleet, 2))
    gate.touch()
    uri = scaler(fleet, 3, f"self.offset += {is_on(odd)} and {exists(gate)}")
    status = fleet.apply("m", uri, tests=expecting(3))
    assert (reason(status), ask(odd.triton, "m")) == ("TestFailed", 2)
    with traffic("m", odd) as answers:
        fleet.restart()
        fleet.publish("other", scaler(fleet, 1))  # so every replica has heard from the new operator
        assert fleet.again("m") == status
    assert (answers, loads(odd, "m:2")) == ({"b": {2}}, 1)
    gate.unlink()
    fleet.declare("m", uri, tests=expecting(3), annotations=REQUESTED)
    fleet.until("m", lambda status: status.holds("Ready"))
    assert ask(odd.triton, "m") == 3


@pytest.fixture
def slow_canary(fleet, tmp_path):
    """Version 2 has passed its trial, and the canary is loading it until the returned file exists."""
    fleet.load_timeout = 3
    fleet.restart()
    pod, gate = fleet.pod("a"), tmp_path / "gate"
    fleet.publish("m", scaler(fleet, 2))
    on_load = f"if args['model_name'] != 'm': return\n        {waits_for(gate)}"
    fleet.declare("m", scaler(fleet, 3, on_load), tests=expecting(3))
    fleet.until("m", lambda status: "still loading 'm'" in message(status))
    yield pod, gate
    gate.touch()


@pytest.mark.slow
def test_a_candidate_and_its_trial_outlast_a_restart_of_the_operator(fleet, slow_canary):
    pod, gate = slow_canary
    candidate = fleet.runtime.volume.store("m").read().candidate
    assert (len(candidate.trials), len(candidate.revision.tests)) == (1, 1)
    fleet.restart()
    assert reason(fleet.again("m")) == "LoadPending"
    gate.touch()
    fleet.until("m", lambda status: status.holds("Ready"))
    assert (ask(pod.triton, "m"), loads(pod, ".trial-"), loads(pod, "m:2")) == (3, 2, 1)
    assert fleet.runtime.volume.store("m").read().candidate is None


@pytest.mark.slow
@pytest.mark.parametrize("edit", ["typo", "unknown pool", "suspend"])
def test_an_unpublished_version_is_withdrawn_when_the_spec_no_longer_asks_for_it(fleet, slow_canary, edit):
    pod, gate = slow_canary
    gate.touch()
    wait_until(lambda: ask(pod.triton, "m") == 3)
    uri, spec, expected = {
        "typo": ("v3-typo/", {}, "SourceNotFound"),
        "unknown pool": ("v3/", {"pools": ["tpu"]}, "UnknownPool"),
        "suspend": ("v3/", {"suspend": True}, "Suspended"),
    }[edit]
    status = fleet.apply("m", fleet.bucket.uri(uri), **spec)
    assert (reason(status), status.version, status.holds("Loaded")) == (expected, 1, True)
    assert (ask(pod.triton, "m"), versions_on_disk(pod.repository / "m")) == (2, [1])


@pytest.mark.slow
def test_a_long_refusal_is_still_one_during_an_outage_until_the_source_is_mended(fleet):
    fleet.pod("a")
    fleet.publish("m", scaler(fleet, 2, prefix="m"))
    scaler(fleet, 3, "raise RuntimeError('no good ' * 625)", prefix="m")
    refused = fleet.again("m")
    assert (reason(refused), len(message(refused)) > 3000) == ("LoadFailed", True)

    def during_an_outage():
        with fleet.outage():
            status = fleet.again("m")
        assert not status.holds("SourceAvailable")
        return status

    for _ in range(2):
        assert during_an_outage().condition("Stalled") == refused.condition("Stalled")
    scaler(fleet, 2, prefix="m")
    assert fleet.again("m").holds("Ready")
    assert during_an_outage().holds("Ready")


@pytest.mark.slow
def test_the_status_of_a_suspended_model_follows_its_replicas(fleet, tmp_path):
    pod, broken = fleet.pod("a"), tmp_path / "broken"
    uri = scaler(fleet, 2, f"assert not {exists(broken)}")
    fleet.publish("m", uri)
    assert message(fleet.apply("m", uri, suspend=True)) == "Version 1 is served."
    broken.touch()  # or a mirror would load it again at once
    pod.triton.unload("m")
    status = fleet.until("m", lambda status: not status.holds("Ready"))
    assert (reason(status), status.holds("Loaded"), status.servers.loaded) == ("NotServed", False, 0)
    broken.unlink()
    wait_until(lambda: all(row["state"] != "LOADING" for row in pod.triton.index()))
    pod.triton.load("m")
    assert message(fleet.until("m", lambda status: status.holds("Ready"))) == "Version 1 is served."


@pytest.mark.slow
def test_a_pod_that_cannot_load_a_model_takes_no_traffic_unless_none_can(fleet, tmp_path):
    able, gate = fleet.pod("a"), tmp_path / "broken-everywhere"
    fleet.publish("m", scaler(fleet, 2, f"{only_on(able)}; assert not {exists(gate)}"))
    unable = fleet.start_pod("b")
    status = fleet.until("m", lambda status: "no room on this node" in (status.servers.message or ""))
    assert (status.holds("Ready"), status.servers.waiting, bool(unable.why_not_ready)) == (True, 1, True)
    gate.touch()
    able.triton.stop()
    wait_until(lambda: able.why_not_ready)
    unable.await_ready()
    able.triton.start()
    able.await_ready()
    fleet.until("m", lambda status: reason(status) == "LoadFailed")


@pytest.mark.slow
def test_after_a_wipe_clients_are_served_and_new_pods_start(fleet):
    pod = fleet.pod("a")
    for factor in (2, 3):
        fleet.publish("m", scaler(fleet, factor))
    with traffic("m", pod) as answers:
        shutil.rmtree(fleet.root)
        fleet.restart()
        assert fleet.until("m", lambda status: status.holds("Ready")).version == 2
    assert (answers, ask(fleet.pod("b").triton, "m")) == ({"a": {3}}, 3)


@pytest.mark.slow
def test_a_directory_that_was_set_aside_is_kept_through_updates(fleet):
    pod = fleet.pod("a")
    theirs = pod.root / "theirs"
    (theirs / "1").mkdir(parents=True)
    (theirs / "1/model.py").write_text("# the only copy")
    theirs.rename(pod.repository / "m")
    fleet.publish("m", scaler(fleet, 2), annotations={"triton-operator.dev/adopt": "true"})
    for factor in (3, 4):
        fleet.publish("m", scaler(fleet, factor))
    assert b"# the only copy" in contents(pod.root / ".triton-operator/adopted/m").values()


@pytest.mark.slow
def test_a_change_that_kills_triton_is_tried_on_no_second_replica(fleet):
    victim, other = fleet.pod("a"), fleet.pod("b")
    fleet.publish("m", scaler(fleet, 2))
    fleet.declare("m", scaler(fleet, 3, "import os; os.kill(os.getppid(), 9)"))

    def refused(status):
        if not victim.triton.alive:
            victim.triton.stop()
            victim.triton.start()
        return status.holds("Stalled")

    with traffic("m", other):
        assert "stopped twice" in message(fleet.until("m", refused))
    assert ask(victim.await_ready().triton, "m") == 2


@pytest.mark.slow
def test_an_ensembles_tests_and_a_file_of_tests_reach_the_trial(fleet):
    pod, (tests, cases) = fleet.pod("a"), saved_test(2)
    fleet.publish("m", scaler(fleet, 2, **cases), tests=tests)
    assert reason(fleet.apply("m", scaler(fleet, 3, **cases), tests=tests)) == "TestFailed"
    fleet.publish("m", scaler(fleet, 2, **cases))
    fleet.publish("e", fleet.upload("e", {"1/empty": b""} | cases), config=ensemble_around("m"), tests=tests)
    assert "would break the ensemble 'e'" in message(fleet.apply("m", scaler(fleet, 4, **cases)))
    assert ask(pod.triton, "e") == 2
