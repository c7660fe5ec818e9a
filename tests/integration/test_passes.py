"""What holds for a pass as a whole: observing is harmless, decisions are logged, and replicas are kept right."""

import logging
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from dev.process import answers, wait_until
from dev.proxy import Fault
from dev.samples import FAIL_ON_LOAD, ask, python_scaler
from tests.support.models import UNTRIED, message, reason, snapshot, versions_on_disk
from triton_operator.reconcile.observe import observe
from triton_operator.sources.http import client


@pytest.fixture
def triton(pipeline, start_triton):
    server = start_triton(pipeline.repository)
    pipeline.serve_with(server)
    pipeline.publish("m", pipeline.upload("v1", python_scaler(1)))
    return server


def served(server):
    return answers(f"{server.url}/v2/models/m/ready")


def test_observing_a_damaged_and_unloaded_model_changes_nothing(pipeline, triton):
    model = pipeline.repository / "m"
    triton.unload("m")
    wait_until(lambda: not served(triton))
    (model / "config.pbtxt").unlink()
    (model / "1/model.py").touch()
    shutil.copytree(model / "1", model / "9")
    before = snapshot(pipeline.root), list(pipeline.events), triton.log().count("loading: m")

    first = observe(pipeline.resources["m"], pipeline.environment("m"))
    second = observe(pipeline.resources["m"], pipeline.environment("m"), first)

    assert (first.drift.damaged, first.drift.strays) == ({"config.pbtxt"}, {"9"})
    assert [(seen.newly_changed, bool(seen.listing)) for seen in (first, second)] == [
        (True, False),
        (False, True),
    ]
    assert (snapshot(pipeline.root), pipeline.events, triton.log().count("loading: m")) == before


def test_the_log_says_why_a_model_was_loaded_and_an_idle_pass_is_silent(pipeline, triton, caplog):
    caplog.set_level(logging.INFO, "triton_operator")

    def logged(act):
        caplog.clear()
        act()
        assert all(each.resource == "default/m" and each.seconds >= 0 for each in caplog.records)
        return [each.step for each in caplog.records], caplog.text

    assert logged(lambda: pipeline.again("m")) == ([], "")

    pipeline.upload("v1", python_scaler(2))
    steps, text = logged(lambda: pipeline.again("m"))
    assert steps == ["observe", "plan", "prepare", "trial", "rollout"]
    assert "Update: the source changed" in text
    assert "stage 1 of 1 (put in 2, serve [1, 2]): done" in text

    triton.unload("m")
    wait_until(lambda: not served(triton))
    assert (
        f"loaded version 2 on {triton.url}, which did not serve it" in logged(lambda: pipeline.again("m"))[1]
    )

    pipeline.upload("v1", python_scaler(3, on_load=FAIL_ON_LOAD))
    assert ": LoadFailed" in logged(lambda: pipeline.again("m"))[1]
    assert logged(lambda: pipeline.again("m")) == ([], "")


def test_a_name_conflict_is_a_logged_decision(pipeline, caplog):
    uri = pipeline.upload("v1", python_scaler(1))
    pipeline.publish("m", uri)
    caplog.set_level(logging.INFO, "triton_operator")
    assert reason(pipeline.apply("second", uri, modelName="m")) == "NameConflict"
    assert [each.step for each in caplog.records] == ["observe", "plan"]
    assert "the name belongs to default/m" in caplog.text
    assert caplog.records[1].decision == "Refuse"


def test_a_pass_that_can_start_no_other_thread_still_loads_the_model(pipeline, minio, triton, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pipeline.credentials = minio.environment()  # the proxy needs threads
    triton.unload("m")
    wait_until(lambda: not served(triton))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert (pipeline.again("m").holds("Ready"), ask(triton, "m")) == (True, 1)


@pytest.mark.parametrize("stalls", ["is_download", "is_listing"])
@pytest.mark.slow
def test_a_replica_gets_the_served_version_back_while_the_source_stalls(
    pipeline, triton, proxy, monkeypatch, stalls
):
    monkeypatch.setattr(client, "QUERY_SECONDS", 60)
    uri = pipeline.upload("v2", python_scaler(2))
    proxy.requests.clear()
    proxy.inject(Fault(stall_after=1), when=lambda request: getattr(request, stalls))
    with ThreadPoolExecutor(1) as pool:
        try:
            update = pool.submit(pipeline.apply, "m", uri)
            wait_until(lambda: any(getattr(request, stalls) for request in proxy.requests))
            triton.unload("m")
            wait_until(lambda: triton.log().count("successfully loaded 'm'") == 2, 15)
            assert (ask(triton, "m"), update.done()) == (1, False)
        finally:
            proxy.clear()
    assert (update.result().holds("Ready"), ask(triton, "m")) == (True, 2)


@pytest.mark.parametrize("ending", ["pass", "open(weights)"], ids=["it loads", "it fails to load"])
def test_a_file_deleted_during_a_rollout_restarts_it_and_the_content_is_not_blamed(
    pipeline, triton, tmp_path, ending
):
    once, weights = tmp_path / "once", pipeline.repository / "m/2/weights"
    once.touch()
    lose = (
        f"import os; once, weights = {str(once)!r}, {str(weights)!r}\n"
        f"        if os.path.exists(once): os.remove(once); os.remove(weights)\n        {ending}"
    )
    status = pipeline.apply(
        "m", pipeline.upload("v2", python_scaler(2, on_load=lose) | {"weights": b"w"}), **UNTRIED
    )
    assert (reason(status, "Reconciling"), ask(triton, "m")) == ("InternalError", 1)
    assert "2/weights was moved or deleted" in message(status)
    assert versions_on_disk(pipeline.repository / "m") == [1]

    assert (pipeline.again("m").holds("Ready"), ask(triton, "m"), weights.read_bytes()) == (True, 2, b"w")


def test_an_interrupted_rollout_that_lost_a_file_is_never_loaded(pipeline, triton):
    """Without its model.py, a Python version would hang the server."""
    triton.stop()
    assert reason(pipeline.apply("m", pipeline.upload("v2", python_scaler(2)), **UNTRIED)) == "LoadPending"
    (pipeline.repository / "m/2/model.py").unlink()
    triton.process.command.remove("--load-model=*")
    triton.start()
    assert (pipeline.again("m").holds("Ready"), ask(triton, "m")) == (True, 2)
