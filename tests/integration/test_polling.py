"""A polling Triton acts whenever it likes, and retries a failed load at every poll."""

import os
import re
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from dev.process import answers, free_port, wait_until
from dev.samples import FAIL_ON_LOAD, ask, offset, python_scaler
from dev.triton import InferenceError
from tests.support.crashes import Crash
from tests.support.models import contents, leftovers, message, reason
from tests.support.pipeline import triton_of_pipeline
from tests.support.replicas import kill_processes_of
from triton_operator.cancellation import Cancellation, Cancelled
from triton_operator.repository import files, interim_config

pytestmark = pytest.mark.slow

SLOW_IMPORT = b"import time; time.sleep(0.5)\n"


triton = triton_of_pipeline(mode="poll")


def source(pipeline, factor, prelude=b"", **options):
    model = python_scaler(factor, **options)
    return pipeline.upload(f"v{factor}", model | {"model.py": prelude + model["model.py"]})


@pytest.fixture
def hold_back(pipeline, triton, monkeypatch):
    """Delays moving an entry of version 2's directory until Triton begins a load, if it does in two polls."""
    model, held = pipeline.repository / "m", set()

    def loading():
        return re.findall(r'"(loading:|successfully loaded|failed to load) \'?m', triton.log())[-1:] == [
            "loading:"
        ]

    def await_load(path):
        if path in held and (model / "2").exists():
            wait_until(lambda: not loading())
            deadline = time.monotonic() + 2.2
            while not loading() and time.monotonic() < deadline:
                time.sleep(0.02)

    def rename(source, target, rename=os.rename):
        await_load(source)
        rename(source, target)

    def exchange(first, second, exchange=files.exchange):
        await_load(second)
        return exchange(first, second)

    monkeypatch.setattr(os, "rename", rename)
    monkeypatch.setattr(files, "exchange", exchange)
    return lambda *names: held.update(model / name for name in names)


@pytest.mark.parametrize("input_name", ["x", "y"], ids=["a version", "a whole directory"])
def test_withdrawing_what_is_being_retried_does_not_hang_the_server(pipeline, triton, hold_back, input_name):
    hold_back("2", ".")
    pipeline.publish("m", source(pipeline, 1))
    intact = contents(pipeline.repository)

    broken = source(pipeline, 2, SLOW_IMPORT, on_load=FAIL_ON_LOAD, input_name=input_name)
    assert reason(pipeline.apply("m", broken, allowBreakingChanges=True)) == "LoadFailed"
    assert (contents(pipeline.repository), leftovers(pipeline.root), ask(triton, "m")) == (intact, [], 1)

    pipeline.publish("m", source(pipeline, 3))
    assert ask(triton, "m") == 3
    assert "unloaded 'm' version 1" not in triton.log()  # which a reload ends with


def test_withdrawing_a_version_that_is_being_reloaded_does_not_hang_the_server(
    pipeline, triton, hold_back, monkeypatch
):
    """The index shows no reload of a version that is served."""
    hold_back("config.pbtxt")
    pipeline.publish("m", source(pipeline, 1), retainVersions=1)
    slow = source(pipeline, 2, SLOW_IMPORT)

    def cancelled_once_the_reload_fails(cancellation, seconds):
        time.sleep(seconds)
        if "could not convert" in triton.log():
            cancellation.cancel()
            raise Cancelled

    with monkeypatch.context() as patch:  # as by an edit
        patch.setattr(Cancellation, "sleep", cancelled_once_the_reload_fails)
        with pytest.raises(Cancelled):
            pipeline.apply("m", slow, retainVersions=1, config=offset("no number"))

    pipeline.publish("m", source(pipeline, 3), retainVersions=1)
    assert ask(triton, "m") == 3


def test_a_crash_before_the_interim_config_does_not_let_recovery_hang_the_server(
    pipeline, triton, hold_back, monkeypatch
):
    hold_back("2")
    pipeline.publish("m", source(pipeline, 1))
    with monkeypatch.context() as patch:
        patch.setattr(interim_config, "install", Mock(side_effect=Crash))
        with pytest.raises(Crash):
            pipeline.apply("m", source(pipeline, 2, SLOW_IMPORT, on_load=FAIL_ON_LOAD))
    pipeline.restart()
    pipeline.publish("m", source(pipeline, 3))
    assert ask(triton, "m") == 3


def test_moving_a_stray_version_aside_does_not_hang_the_server(pipeline, triton, hold_back):
    hold_back("2")
    pipeline.publish("m", source(pipeline, 1))
    stray = pipeline.root / "2"
    stray.mkdir()
    (stray / "model.py").write_bytes(SLOW_IMPORT + python_scaler(2, on_load=FAIL_ON_LOAD)["model.py"])
    stray.rename(pipeline.repository / "m/2")
    pipeline.publish("m", source(pipeline, 3))
    assert ask(triton, "m") == 3


def test_a_failure_is_remembered_while_its_withdrawal_waits_for_a_slower_server(
    pipeline, start_triton, tmp_path
):
    quick, slow = sorted(
        (start_triton(pipeline.repository, "poll") for _ in range(2)), key=lambda each: each.url
    )
    pipeline.load_timeout = 8
    pipeline.serve_with(quick, slow)
    gate = tmp_path / "gate"
    wait = f"while os.getppid() == {slow.pid} and not os.path.exists({str(gate)!r}): time.sleep(0.05)"
    broken = source(pipeline, 1, SLOW_IMPORT, on_load=f"import os\n        {wait}\n        {FAIL_ON_LOAD}")
    pipeline.declare("m", broken)
    wait_until(lambda: "being withdrawn" in message(pipeline.again("m")))

    gate.touch()
    wait_until(lambda: reason(pipeline.again("m")) == "LoadFailed")
    assert (pipeline.events, (pipeline.repository / "m").read_bytes()) == (["RolledBack"], b"")


def test_deleting_what_is_being_retried_does_not_hang_the_server(pipeline, triton, hold_back):
    hold_back(".")
    pipeline.serve_with()
    pipeline.publish("m", source(pipeline, 2, SLOW_IMPORT, on_load=FAIL_ON_LOAD), version=2)
    pipeline.serve_with(triton)
    pipeline.delete("m")

    pipeline.publish("other", source(pipeline, 3))
    assert ask(triton, "other") == 3


def test_a_dead_process_is_restarted_by_the_next_poll(pipeline, triton):
    pipeline.publish("m", source(pipeline, 2))
    assert kill_processes_of(triton, "m") == 1
    with pytest.raises(InferenceError, match="is not healthy"):
        ask(triton, "m")
    pipeline.until("m", lambda status: "ProcessDied" in pipeline.events)
    wait_until(lambda: triton.log().count("successfully loaded 'm'") == 2)
    assert (ask(triton, "m"), pipeline.again("m").holds("Ready")) == (2, True)


def test_a_removed_model_leaves_a_placeholder_that_can_be_published_over(pipeline, triton):
    assert reason(pipeline.apply("m", source(pipeline, 1, on_load=FAIL_ON_LOAD))) == "LoadFailed"
    assert (pipeline.repository / "m").read_bytes() == b""
    pipeline.publish("m", source(pipeline, 2))
    pipeline.delete("m")
    assert (pipeline.repository / "m").read_bytes() == b""
    assert not answers(f"{triton.url}/v2/models/m/ready")


def test_a_replacement_planned_while_the_server_was_unreachable_is_still_verified(pipeline, triton):
    pipeline.publish("m", source(pipeline, 1), version=1)
    intact = contents(pipeline.repository)

    pipeline.serve_with(SimpleNamespace(url=f"http://127.0.0.1:{free_port()}"))
    assert reason(pipeline.apply("m", source(pipeline, 2, on_load=FAIL_ON_LOAD), version=1)) == "LoadPending"
    pipeline.load_timeout = 2
    pipeline.serve_with(triton)
    assert reason(pipeline.again("m")) == "LoadFailed"
    assert (contents(pipeline.repository), ask(triton, "m")) == (intact, 1)


def test_a_lower_version_does_not_hang_a_server_that_is_reloading_the_higher(pipeline, start_triton):
    server = start_triton(pipeline.repository, "poll")
    pipeline.load_timeout = 20
    pipeline.serve_with(server)
    pipeline.publish("m", pipeline.upload("v2", python_scaler(2)), version=2)
    lower = pipeline.upload("v1", python_scaler(1))
    os.utime(pipeline.repository / "m/2")  # as after a withdrawal
    wait_until(lambda: server.log().count("loading: m:2") == 2)
    assert (pipeline.publish("m", lower, version=1).versions, ask(server, "m")) == ([1], 1)
