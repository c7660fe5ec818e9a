"""What a rollout does by itself, where there is no trial."""

import numpy as np
import pytest

from dev.backends import custom
from dev.process import answers, wait_until
from dev.samples import FAIL_ON_LOAD, ask, expecting, python_scaler
from tests.support.models import UNTRIED, contents, leftovers, message, reason, versions_on_disk, waits_for
from tests.support.pipeline import triton_of_pipeline
from tests.support.replicas import scaler
from triton_operator.errors import TransientError


@pytest.fixture(autouse=True)
def untried(pipeline):
    pipeline.defaults = UNTRIED


triton = triton_of_pipeline()


@pytest.fixture
def servers(pipeline, start_triton):
    """The canary comes first."""
    pair = sorted((start_triton(pipeline.repository) for _ in range(2)), key=lambda server: server.url)
    pipeline.serve_with(*pair)
    return pair


def served(server):
    return answers(f"{server.url}/v2/models/m/ready")


def test_adding_a_version_does_not_reload_the_retained_one(pipeline, triton, tmp_path):
    diary = tmp_path / "loads"
    for factor in (1, 2, 3):
        pipeline.publish(
            "m", scaler(pipeline, factor, on_load=f"open({str(diary)!r}, 'a').write('{factor}')")
        )
    pipeline.restart()
    pipeline.again("m")
    assert diary.read_text() == "123"


def test_a_broken_version_reaches_only_the_canary_and_is_not_retried(pipeline, servers, proxy):
    canary, other = servers
    pipeline.publish("m", scaler(pipeline, 1))
    intact = contents(pipeline.repository)

    status = pipeline.apply("m", scaler(pipeline, 2, on_load=FAIL_ON_LOAD))

    assert (reason(status, "Stalled"), status.version, status.holds("Loaded")) == ("LoadFailed", 1, True)
    assert "these weights are no good" in message(status, "Stalled")
    assert "loading: m:2" not in other.log()
    assert [ask(server, "m") for server in servers] == [1, 1]
    assert (contents(pipeline.repository), leftovers(pipeline.root)) == (intact, [])

    proxy.requests.clear()
    pipeline.restart()
    assert pipeline.again("m") == status
    assert (canary.log().count("loading: m:2"), proxy.downloads) == (1, [])
    assert pipeline.events == ["RolledOut", "RolledBack"]

    scaler(pipeline, 2)
    assert (pipeline.again("m").version, [ask(server, "m") for server in servers]) == (2, [2, 2])


def test_a_version_that_fails_its_test_on_triton_is_withdrawn(pipeline, triton):
    assert reason(pipeline.apply("m", scaler(pipeline, 1), tests=expecting(5))) == "TestFailed"
    assert not (pipeline.repository / "m").exists()
    assert not served(triton)

    tests = expecting(1)
    tests[0]["outputs"][0]["name"] = "absent"
    assert "absent" in message(pipeline.apply("m", scaler(pipeline, 1), tests=tests), "Stalled")

    pipeline.publish("m", scaler(pipeline, 1), tests=expecting(1))
    status = pipeline.apply("m", scaler(pipeline, 2), tests=expecting(1))
    assert "has 2.0 at index 0, expected 1" in message(status)
    assert (ask(triton, "m"), versions_on_disk(pipeline.repository / "m")) == (1, [1])


def test_an_unreachable_replica_is_a_retry_and_catches_up(pipeline, servers):
    first, second = servers
    pipeline.publish("m", scaler(pipeline, 1))
    first.stop()
    status = pipeline.apply("m", scaler(pipeline, 2))
    assert (status.version, status.servers.loaded, reason(status, "Reconciling")) == (2, 1, "LoadPending")

    second.stop()
    status = pipeline.apply("m", scaler(pipeline, 3))
    assert (reason(status), versions_on_disk(pipeline.repository / "m")) == ("LoadPending", [1, 2, 3])

    pipeline.restart()
    for server in servers:
        server.start()
    assert pipeline.again("m").versions == versions_on_disk(pipeline.repository / "m") == [2, 3]
    assert [ask(server, "m") for server in servers] == [3, 3]
    assert "RolledBack" not in pipeline.events


def test_a_slow_load_is_a_retry_not_a_rollback(pipeline, triton, tmp_path):
    pipeline.load_timeout = 0.2
    pipeline.restart()
    gate = tmp_path / "gate"
    wait = waits_for(gate)
    assert reason(pipeline.apply("m", scaler(pipeline, 1, on_load=wait)), "Reconciling") == "LoadPending"
    wait_until(lambda: "still loading" in message(pipeline.again("m")))
    gate.touch()
    wait_until(lambda: pipeline.again("m").holds("Ready"))
    assert pipeline.events == ["RolledOut"]


def test_a_model_that_kills_the_canary_is_not_tried_on_the_next_replica(pipeline, servers):
    canary, other = servers
    pipeline.publish("m", scaler(pipeline, 1))
    pipeline.apply("m", scaler(pipeline, 2, on_load=f"import os; os.kill({canary.pid}, 9); os._exit(1)"))
    assert (reason(pipeline.again("m")), versions_on_disk(pipeline.repository / "m")) == ("LoadPending", [1])
    assert not canary.alive
    assert "loading: m:2" not in other.log()

    assert pipeline.apply("m", scaler(pipeline, 1)).versions == [1]
    assert ask(other, "m") == 1


def test_a_server_that_cannot_reload_gets_the_flag_to_set(pipeline, start_triton):
    server = start_triton(pipeline.repository, "none")
    pipeline.load_timeout = 0.5
    pipeline.serve_with(server)
    status = pipeline.apply("m", scaler(pipeline, 1))
    assert "--model-control-mode=explicit" in message(status, "Stalled")
    assert status.deployed

    server.stop()
    server.start()
    assert pipeline.again("m").holds("Ready")


@pytest.mark.parametrize("folder", ["", "1/"], ids=["beside the versions", "in the version"])
def test_a_new_build_of_a_custom_backend_takes_effect(pipeline, triton, tmp_path, folder):
    def build(factor):
        library = custom.build(tmp_path / custom.LIBRARY, factor).read_bytes()
        files = {"config.pbtxt": custom.CONFIG.encode(), "1/data": b"", folder + custom.LIBRARY: library}
        return pipeline.upload(f"build-{factor}", files)

    def answer():
        return triton.infer("m", {"INPUT": np.ones(1, np.float32)})["OUTPUT"][0]

    for factor, spec in ((2, {}), (3, {}), (4, {"version": 1}), (5, {"version": 1})):
        pipeline.publish("m", build(factor), **spec)
        assert answer() == factor
    pipeline.delete("m")
    pipeline.publish("m", build(6))
    assert answer() == 6


def test_deletion_unloads_before_removing_and_does_not_wait_for_a_dead_server(pipeline, servers, tmp_path):
    witness = tmp_path / "files-at-unload"
    files = python_scaler(1)
    files["model.py"] += (
        "\n    def finalize(self):\n        import os\n"
        f"        open({str(witness)!r}, 'w').write(str(os.path.exists(__file__)))\n"
    ).encode()
    pipeline.publish("m", pipeline.upload("m", files))
    servers[0].stop()
    pipeline.delete("m")
    assert witness.read_text() == "True"
    assert not (pipeline.repository / "m").exists()


def test_nothing_is_retired_or_removed_while_a_replica_is_still_loading(pipeline, servers, tmp_path):
    pipeline.publish("m", scaler(pipeline, 1), retainVersions=1)
    gate = tmp_path / "gate"
    slow = f"os.getppid() == {servers[1].pid} and not os.path.exists({str(gate)!r})"
    wait = f"import os, time\n        while {slow}: time.sleep(0.05)\n        assert os.getppid() != {servers[1].pid}"
    pipeline.load_timeout = 1
    pipeline.restart()
    pipeline.declare("m", scaler(pipeline, 2, on_load=wait), retainVersions=1)
    wait_until(lambda: pipeline.again("m") and "loading: m:2" in servers[1].log())

    assert reason(pipeline.again("m")) == "LoadPending"
    assert versions_on_disk(pipeline.repository / "m") == [1, 2]
    with pytest.raises(TransientError, match="still loading"):
        pipeline.delete("m")

    gate.touch()
    wait_until(lambda: reason(pipeline.again("m")) == "LoadFailed")
    wait_until(lambda: pipeline.again("m").holds("Loaded"))
    assert [ask(server, "m") for server in servers] == [1, 1]


def test_a_wider_policy_loads_no_idle_version_together_with_an_unproven_one(pipeline, triton):
    newest = {"versionPolicy": {"latest": {"numVersions": 1}}}
    for factor in (1, 2):
        pipeline.publish("m", scaler(pipeline, factor), retainVersions=3, config=newest)
    assert (
        reason(pipeline.apply("m", scaler(pipeline, 3, on_load=FAIL_ON_LOAD), retainVersions=3))
        == "LoadFailed"
    )
    assert triton.log().count("loading: m:1") == 1
    pipeline.publish("m", scaler(pipeline, 4), retainVersions=3)
    assert [ask(triton, "m", version) for version in (1, 2, 3)] == [1, 2, 4]
