"""Replicas that are pods: one that takes no traffic, one that is starting, and one that asks for a key."""

import re

import pytest

from dev.process import answers, wait_until
from dev.samples import ask, expecting, python_scaler
from dev.triton import InferenceError, Triton
from tests.support.models import UNTRIED, message, reason, versions_on_disk, waits_for
from triton_operator.errors import ModelError
from triton_operator.triton import starting
from triton_operator.triton.state import Pod

KILLED = "The kernel killed Triton"


def place(pipeline, **pods):
    """Tells the fleet of each (server, takes_traffic, and further fields of its pod)."""
    pipeline.fleet.update([], {server.address: Pod(name, *rest) for name, (server, *rest) in pods.items()})


def only_on(server, otherwise):
    """An `on_load` that does something in every server but one."""
    return f"if __import__('os').getppid() != {server.pid}:\n            {otherwise.replace(chr(10), chr(10) + '    ')}"


@pytest.fixture
def old(pipeline, start_triton):
    server = start_triton(pipeline.repository)
    pipeline.serve_with(server)
    pipeline.defaults = UNTRIED
    return server


@pytest.fixture
def new(pipeline, tmp_path, monkeypatch):
    """A server that is not started yet, and that loads one model at a time."""
    monkeypatch.setattr(starting, "_LAG_SECONDS", 0.1)
    monkeypatch.setattr("triton_operator.triton.waiting._BRIEF_SECONDS", 2)
    server = Triton(pipeline.repository, tmp_path / "new", flags=["--model-load-thread-count=1"])
    yield server
    server.stop()


def test_a_pod_that_takes_no_traffic_is_in_servers_and_neither_counts_for_ready_nor_refuses_a_change(
    pipeline, old, new
):
    picky = only_on(old, "raise RuntimeError('no room here')")
    pipeline.publish("m", pipeline.upload("v1", python_scaler(1, on_load=picky)))

    place(pipeline, old=(old, True), new=(new, False, False))
    status = pipeline.again("m")
    assert (status.holds("Ready"), status.holds("Loaded")) == (True, True)
    assert (status.servers.loaded, status.servers.total, status.servers.waiting) == (1, 2, 1)

    new.start()
    status = pipeline.publish("m", pipeline.upload("v2", python_scaler(2, on_load=picky)))
    assert re.match("Pod new takes no traffic.*no room here", status.servers.message, re.DOTALL)
    assert not status.holds("Stalled")
    assert {each.pod.name: each.failing for each in pipeline.fleet.replicas} == {
        "old": set(),
        "new": {"m"},
    }

    place(pipeline, old=(old, True), new=(new, True))
    assert reason(pipeline.again("m")) == "LoadFailed"
    place(pipeline, old=(old, False))
    assert "No Triton pod takes traffic" in message(pipeline.again("m"))


def test_a_kill_for_memory_is_told_while_the_pod_is_down_and_after(pipeline, old, new):
    pipeline.publish("m", pipeline.upload("v1", python_scaler(1)))
    place(pipeline, old=(old, True, True, KILLED))
    assert pipeline.again("m").servers.message == f"{KILLED}."
    place(pipeline, new=(new, False, False, KILLED))
    assert KILLED in message(pipeline.again("m"))
    assert KILLED in message(pipeline.apply("first", pipeline.upload("v1", python_scaler(1)), skipChecks=[]))


def test_a_python_process_that_is_killed_alone_names_the_memory_limit(pipeline, old):
    status = pipeline.apply(
        "m", pipeline.upload("m", python_scaler(1, on_load="import os; os.kill(os.getpid(), 9)"))
    )
    assert "triton.resources.limits.memory" in message(status, "Stalled")


def test_a_python_model_is_deleted_only_once_a_starting_pod_listens(pipeline, old, new, tmp_path):
    gate, held = tmp_path / "gate", tmp_path / "held"
    hold = f"open({str(held)!r}, 'w').write(args['model_name'])\n        {waits_for(gate)}"
    for name in "ab":
        pipeline.publish(name, pipeline.upload("m", python_scaler(1, on_load=only_on(old, hold))))
    new.process.start()
    place(pipeline, old=(old, True), new=(new, False, True))
    (queued,) = set("ab") - {wait_until(lambda: held.exists() and held.read_text())}

    with pytest.raises(ModelError, match="is starting, and would hang"):
        pipeline.delete(queued)
    gate.touch()
    wait_until(lambda: answers(f"{new.url}/v2/health/live"))
    pipeline.delete(queued)
    assert not (pipeline.repository / queued).exists()
    with pytest.raises(InferenceError):
        ask(new, queued)


@pytest.mark.slow
def test_a_withdrawal_waits_for_a_starting_pod_while_clients_get_the_old_version(pipeline, old, new):
    pipeline.publish("m", pipeline.upload("v1", python_scaler(1)))
    place(pipeline, old=(old, True), new=(new, False, True))
    wrong = pipeline.upload("v2", python_scaler(2))
    assert "is starting" in message(pipeline.apply("m", wrong, tests=expecting(1)))
    assert (ask(old, "m"), versions_on_disk(pipeline.repository / "m")) == (1, [1, 2])

    new.start()
    assert ask(new, "m") == 1
    assert reason(pipeline.again("m")) == "TestFailed"
    assert versions_on_disk(pipeline.repository / "m") == [1]


@pytest.mark.parametrize(
    "change", [{"retainVersions": 1}, {"allowBreakingChanges": True}], ids=["retired", "directory replaced"]
)
def test_an_update_takes_a_version_away_only_while_no_pod_is_starting(pipeline, old, new, change):
    pipeline.publish("m", pipeline.upload("v1", python_scaler(1)))
    files = python_scaler(2, input_name="y" if "allowBreakingChanges" in change else "x")
    place(pipeline, old=(old, True), new=(new, False, True))
    assert "is starting" in message(pipeline.apply("m", pipeline.upload("v2", files), **change))
    assert (pipeline.repository / "m/1/model.py").exists()

    place(pipeline, old=(old, True), new=(new, False, False))  # as while its image is pulled
    assert pipeline.again("m").versions == [2]


def test_a_restricted_repository_opens_to_the_header_over_both_protocols(pipeline, start_triton, caplog):
    flags = [
        f"--{flag}=model-repository:my-key=a=b"
        for flag in ("http-restricted-api", "grpc-restricted-protocol")
    ]
    triton = start_triton(pipeline.repository, flags=flags)
    pipeline.serve_with(triton)
    status = pipeline.apply("m", pipeline.upload("m", python_scaler(2)))
    assert re.search("expecting header 'my-key'.*--triton-header", message(status))

    pipeline.fleet.headers["My-Key"] = "a=b"
    assert (pipeline.again("m").holds("Ready"), ask(triton, "m")) == (True, 2)
    assert "Loading over HTTP" not in caplog.text
