"""Replicas with their own volumes, with the operator's side and the mirrors in this process."""

import io
import os
import shutil
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import urllib3

from dev.process import wait_until
from dev.proxy import Fault, Proxy
from dev.samples import FAIL_ON_LOAD, ask, ensemble_around, expecting, offset, python_scaler
from tests.support.mirrors import TOKEN, fed
from tests.support.models import UNTRIED, contents, leftovers, message, reason, snapshot, waits_for
from triton_operator.mirror.feed import judges, mirrors
from triton_operator.repository import files

__all__ = ["fed"]
pytestmark = pytest.mark.slow


def scaler(fed, factor, on_load="pass", prefix=None, **more):
    return fed.upload(prefix or f"v{factor}", python_scaler(factor, on_load=on_load) | more)


def is_file(request):
    return "/files/" in request.path


def only_on(pod):
    """An `on_load` that fails on every other pod."""
    return f"assert '/{pod.name}/' in args['model_repository'], 'no room on this node'"


@contextmanager
def traffic(model, *pods):
    """Yields each pod's answers during the block, and fails if a request did."""
    answers, failures, over = {pod.name: set() for pod in pods}, [], threading.Event()

    def send():
        while not over.wait(0.02):
            for pod in pods:
                try:
                    answers[pod.name].add(ask(pod.triton, model))
                except Exception as error:
                    failures.append(error)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield answers
    finally:
        over.set()
        thread.join()
    assert failures == []


def test_a_change_is_tried_on_one_mirror_and_reaches_the_other_only_once_proven(fed):
    assert "No mirror of the pool default" in message(fed.apply("m", scaler(fed, 2)))
    with Proxy(fed.feed_url) as watched:
        first, second = fed.pod("a"), fed.pod("b", feed_url=watched.endpoint)
        status = fed.publish("m", scaler(fed, 2))
        assert (status.servers.loaded, status.servers.total, status.notes[-1][:14]) == (
            2,
            2,
            "Passed a trial",
        )
        before = snapshot(second.repository)
        watched.requests.clear()
        with traffic("m", first, second) as answers:
            refused = fed.apply("m", scaler(fed, 7, FAIL_ON_LOAD))
            assert (reason(refused), refused.holds("Loaded")) == ("LoadFailed", True)
            assert "On mirror a" in message(refused)
            assert "these weights are no good" in message(refused)
            assert reason(fed.apply("m", scaler(fed, 8), tests=expecting(2))) == "TestFailed"
            assert (snapshot(second.repository), list(filter(is_file, watched.requests))) == (before, [])
            assert fed.publish("m", scaler(fed, 3), tests=expecting(3)).versions == [1, 2]
            wait_until(lambda: all(3 in each for each in answers.values()))
        assert answers == {"a": {2, 3}, "b": {2, 3}}
        assert [request.path for request in filter(is_file, watched.requests)] == ["/v1/files/m/2/model.py"]
        fed.publish("m", scaler(fed, 3), config=offset(1))
        assert fed.publish("m", scaler(fed, 3), rollbackTo=4).version == 2
        for pod in (first, second):
            assert (ask(pod.triton, "m"), contents(pod.repository)) == (3, contents(fed.repository))
            wait_until(lambda pod=pod: not leftovers(pod.root))
        fed.delete("m")
        assert [(pod.serves(), os.listdir(pod.repository)) for pod in (first, second)] == [(set(), [])] * 2


def test_without_a_trial_only_the_canary_meets_a_bad_change(fed):
    first, second = fed.pod("a"), fed.pod("b")
    fed.defaults = UNTRIED
    fed.publish("m", scaler(fed, 2))
    before, published = snapshot(second.repository), contents(fed.repository)
    assert reason(fed.apply("m", scaler(fed, 8), tests=expecting(2))) == "TestFailed"
    assert (snapshot(second.repository), contents(first.repository)) == (before, published)
    assert (ask(first.triton, "m"), contents(fed.repository)) == (2, published)
    # This version cannot load under the old config, so it is tried again with only its own.
    status = fed.publish("m", scaler(fed, 3, "assert self.offset"), config=offset(1))
    assert (status.versions, ask(first.triton, "m"), ask(second.triton, "m")) == ([2], 4, 4)


def test_a_mirror_that_was_away_catches_up_and_fetches_only_what_it_lacks(fed):
    weights = {"weights": os.urandom(1 << 20)}
    with Proxy(fed.feed_url) as watched:
        fed.pod("a")
        away = fed.pod("b", feed_url=watched.endpoint)
        for name in ("m", "gone", "kept"):
            fed.publish(
                name, scaler(fed, 2, **weights), deletionPolicy="Retain" if name == "kept" else "Delete"
            )
        away.stop_mirror()
        assert fed.again("m").servers.total == 1
        fed.delete("gone")
        fed.delete("kept")
        for factor in (3, 4):
            fed.publish("m", scaler(fed, factor, **weights))
        fed.publish("e", None, config=ensemble_around("m"))
        watched.requests.clear()
        away.start_mirror().await_ready()
        assert (ask(away.triton, "e"), ask(away.triton, "kept")) == (4, 2)
        wait_until(lambda: away.serves() == {"m", "e", "kept"} == set(os.listdir(away.repository)))
        assert contents(away.repository) == contents(fed.repository)
        assert {request.path.rpartition("/")[2] for request in filter(is_file, watched.requests)} == {
            "model.py"
        }
    assert fed.pod("c").serves() == {"m", "e", "kept"}


def test_a_mirror_repairs_its_own_volume(fed):
    pod = fed.pod("a")
    for factor in (2, 3):
        fed.publish("m", scaler(fed, factor))
    model, whole = pod.repository / "m", contents(fed.repository)
    for damage in (
        (model / "2/model.py").unlink,
        lambda: (model / "1/model.py").write_bytes(b"x" * len(whole["m/1/model.py"])),
        lambda: (model / "config.pbtxt").write_text("nonsense"),
        lambda: shutil.copytree(fed.repository / "m/1", pod.root / "9").rename(model / "9"),
        lambda: model.rename(pod.root / "away"),
        (pod.root / ".triton-operator/records/m.json").unlink,
    ):
        with pod.volume.exclusive("m", SimpleNamespace(check=lambda: None)):
            damage()
        wait_until(lambda: (record := pod.volume.store("m").read()) and record.current and not record.rollout)
        wait_until(
            lambda: not pod.volume.store("m").staging.exists() and safely(contents, pod.repository) == whole
        )
        assert fed.until("m", lambda status: status.holds("Ready"))
        assert ask(pod.triton, "m") == 3
    assert not list((pod.root / ".triton-operator").glob("adopted/*"))
    shutil.copytree(fed.repository / "m", pod.root / "stray").rename(pod.repository / "stray")
    (aside,) = wait_until(lambda: list((pod.root / ".triton-operator").glob("adopted/stray/*")))
    assert (contents(aside), contents(pod.repository)) == (contents(model), whole)


def safely(read, folder):
    try:
        return read(folder)
    except FileNotFoundError:
        return None


def test_a_download_is_verified_and_resumed(fed):
    fed.pod("a")
    weights = os.urandom(6 << 20)
    fed.publish("m", scaler(fed, 2, weights=weights))
    with Proxy(fed.feed_url) as link:
        link.inject(Fault(corrupt_at=5), when=lambda request: request.path.endswith("weights"))
        pod = fed.new_pod("b", feed_url=link.endpoint).start_mirror()
        status = fed.until(
            "m", lambda status: "other content than was published" in (status.servers.message or "")
        )
        assert (status.holds("Ready"), status.servers.waiting, os.listdir(pod.repository)) == (True, 1, [])

        link.inject(Fault(stall_after=4 << 20), when=lambda request: request.path.endswith("weights"))
        link.requests.clear()
        download = pod.volume.store("m").download
        wait_until(lambda: any(each.bytes_sent >= 4 << 20 for each in link.requests))
        wait_until(
            lambda: any(3 << 20 < path.stat().st_size < len(weights) for path in download.glob("objects/*"))
        )
        assert "does not serve m" in pod.why_not_ready
        pod.stop_mirror()
        link.clear()
        link.requests.clear()
        pod.start_mirror().await_ready()
        assert 0 < sum(each.bytes_sent for each in filter(is_file, link.requests)) <= 3 << 20
        assert (pod.repository / "m/1/weights").read_bytes() == weights


def test_pods_serve_with_the_operator_down_and_after_its_volume_is_wiped(fed):
    pod, uri = fed.pod("a"), scaler(fed, 2)
    fed.publish("m", uri)
    fed.publish("kept", uri, deletionPolicy="Retain")
    fed.delete("kept")
    wait_until(lambda: pod.volume.store("kept").read().owner == fed.mirrors.catalog.volume_id)
    fed.go_down()
    pod.stop_mirror()
    pod.triton.stop()
    pod.start_mirror()
    empty = fed.new_pod("b").start_mirror()
    pod.triton.start()
    assert ask(pod.await_ready().triton, "m") == 2
    assert "answered 503" in wait_until(lambda: "503" in empty.why_not_ready and empty.why_not_ready)

    before = snapshot(pod.repository / "m")
    with traffic("m", pod):
        shutil.rmtree(fed.root)
        fed.bucket.client.delete_object(Bucket=fed.bucket.name, Key="v2/model.py")
        fed.restart()
        assert not fed.again("m").deployed
        wait_until(lambda: "does not serve m" in (empty.why_not_ready or ""))
        fed.publish("m", scaler(fed, 2))
        assert ask(empty.await_ready().triton, "m") == 2
    assert (snapshot(pod.repository / "m"), ask(pod.triton, "kept"), pod.why_not_ready) == (before, 2, None)


def test_a_pod_that_cannot_load_a_model_takes_no_traffic_unless_none_can(fed, tmp_path):
    able, unable = fed.pod("a"), fed.pod("b")
    gate = tmp_path / "broken-everywhere"
    fed.apply("m", scaler(fed, 2, f"{only_on(able)}; assert not __import__('os').path.exists({str(gate)!r})"))
    status = fed.until("m", lambda status: status.servers.waiting)
    assert status.holds("Ready")
    assert "no room on this node" in status.servers.message
    assert "no room on this node" in unable.why_not_ready
    gate.touch()
    able.triton.stop()
    unable.await_ready()
    able.triton.start()
    able.await_ready()
    assert "On mirror" in message(fed.until("m", lambda status: reason(status) == "LoadFailed"))


def test_every_mirror_runs_the_tests_on_an_update_after_a_restart_and_when_they_change(fed, tmp_path):
    fed.pod("a")
    odd, gate = fed.pod("b"), tmp_path / "odd"
    on_load = (
        f"self.offset += '/b/' in args['model_repository'] and __import__('os').path.exists({str(gate)!r})"
    )
    fed.publish("m", scaler(fed, 2))
    gate.touch()
    status = fed.apply("m", uri := scaler(fed, 3, on_load), tests=expecting(3))
    assert (reason(status), message(status)[:11], ask(odd.triton, "m")) == ("TestFailed", "On mirror b", 2)
    gate.unlink()
    fed.declare("m", uri, tests=expecting(3), annotations={"triton-operator.dev/requestedAt": "now"})
    fed.until("m", lambda status: status.holds("Ready"))
    gate.touch()
    odd.triton.stop()
    wait_until(lambda: odd.why_not_ready)
    odd.triton.start()
    wait_until(lambda: "Test 'ones' failed" in odd.why_not_ready)
    fed.publish("m", uri)
    odd.await_ready()


def test_a_slow_mirror_holds_up_no_other(fed, monkeypatch):
    monkeypatch.setattr(judges, "PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(mirrors, "_FOLLOW_SECONDS", 0.2)
    with Proxy(fed.feed_url) as link:
        slow, quick = fed.pod("a", feed_url=link.endpoint), fed.pod("b")
        link.inject(Fault(stall_after=1), when=is_file)
        status = fed.apply("m", scaler(fed, 2))
        assert (reason(status), status.servers.loaded, ask(quick.triton, "m")) == ("LoadPending", 1, 2)
        assert "Mirror a is still fetching" in message(status)
        link.clear()
        fed.until("m", lambda status: status.holds("Ready"))
        assert ask(slow.triton, "m") == 2


def test_a_canary_whose_load_outlasts_the_timeout_is_not_tried_again(fed, tmp_path):
    pod, gate, loads = fed.new_pod("a"), tmp_path / "gate", tmp_path / "loads"
    pod.load_timeout = 0.5
    pod.start_mirror().await_ready()
    on_load = f"print(args['model_name'], file=open({str(loads)!r}, 'a'), flush=True)\n"
    on_load += f"        if args['model_name'] != 'm': return\n        {waits_for(gate)}"
    fed.declare("m", scaler(fed, 2, on_load))
    fed.until("m", lambda status: "still loading 'm'" in message(status))
    assert reason(fed.again("m")) == "LoadPending"
    gate.touch()
    fed.until("m", lambda status: status.holds("Ready"))
    assert [name[:7] for name in loads.read_text().split()] == [".trial-", "m"]


def test_a_restarted_mirror_serves_while_the_operator_cannot_finish_starting(fed):
    pod = fed.pod("a")
    fed.publish("m", scaler(fed, 2))
    pod.stop_mirror()
    fed.stop_ticking()
    fed.restart()
    assert ask(pod.start_mirror().await_ready().triton, "m") == 2


def test_a_full_mirror_says_so_and_keeps_the_old_version(fed, monkeypatch):
    full, roomy = fed.pod("a"), fed.pod("b")
    fed.publish("m", scaler(fed, 2))
    usage = shutil.disk_usage
    with monkeypatch.context() as patch:
        no_room = SimpleNamespace(free=10)
        patch.setattr(
            files.shutil, "disk_usage", lambda path: no_room if full.root in path.parents else usage(path)
        )
        status = fed.apply("m", scaler(fed, 3))
        assert (reason(status, "Stalled"), ask(full.triton, "m"), ask(roomy.triton, "m")) == (
            "InsufficientSpace",
            2,
            3,
        )
        assert message(status).startswith("On mirror a: The model needs")
        assert "triton.localVolume" in message(status)
    fed.until("m", lambda status: status.holds("Ready"))


def test_a_change_that_kills_triton_is_tried_on_no_second_mirror(fed):
    victim, other = fed.pod("a"), fed.pod("b")
    fed.publish("m", scaler(fed, 2))
    fed.declare("m", scaler(fed, 3, "import os; os.kill(os.getppid(), 9)"))

    def refused(status):
        if not victim.triton.alive:
            victim.triton.stop()
            victim.triton.start()
        return status.holds("Stalled")

    with traffic("m", other):
        assert "stopped twice" in message(fed.until("m", refused))
    assert ask(victim.await_ready().triton, "m") == 2


def test_an_ensembles_tests_and_a_file_of_tests_reach_the_trial(fed):
    pod, file = fed.pod("a"), io.BytesIO()
    np.savez(file, x=np.ones((1, 3), np.float32), output=np.full((1, 3), 2, np.float32))
    tests = [{"name": "saved", "file": "cases.npz"}]
    cases = {"cases.npz": file.getvalue()}
    fed.publish("m", scaler(fed, 2, **cases), tests=tests)
    assert reason(fed.apply("m", scaler(fed, 3, **cases), tests=tests)) == "TestFailed"
    fed.publish("m", scaler(fed, 2, **cases))
    fed.bucket.put("cases.npz", file.getvalue())
    fed.publish("e", fed.upload("e", {"1/empty": b""} | cases), config=ensemble_around("m"), tests=tests)
    assert "would break the ensemble 'e'" in message(fed.apply("m", scaler(fed, 4, **cases)))
    assert ask(pod.triton, "e") == 2


def test_pools_serve_their_own_models_and_a_move_loads_before_it_unloads(fed, monkeypatch):
    fed.every_model_pools = ["all"]
    fed.restart()
    cpu, gpu, every = fed.pod("cpu"), fed.pod("gpu1", "gpu"), fed.pod("all", "all")
    status = fed.apply("m", scaler(fed, 2), pools=["tpu"])
    assert (reason(status, "Stalled"), status.deployed) == ("UnknownPool", False)
    assert "The pools are: all, default, gpu" in message(status)

    uri = scaler(fed, 2, only_on(cpu), "picky")
    assert "On mirror all" in message(fed.apply("m", uri))
    fed.publish("m", uri, pools=["default"])
    assert "On mirror gpu1" in message(fed.apply("m", uri, pools=["gpu"]))
    assert [pod.serves() for pod in (cpu, every, gpu)] == [{"m"}, set(), set()]
    fed.delete("m")

    uri = scaler(fed, 2)
    assert fed.publish("m", uri).servers.total == 2
    assert [pod.serves() for pod in (cpu, every, gpu)] == [{"m"}, {"m"}, set()]
    with Proxy(fed.feed_url) as link:
        late = fed.pod("gpu2", "gpu", link.endpoint)
        link.inject(Fault(stall_after=1), when=is_file)
        with traffic("m", cpu) as answers, monkeypatch.context() as patch:
            patch.setattr(mirrors, "_FOLLOW_SECONDS", 2)
            assert fed.apply("m", scaler(fed, 3), pools=["gpu"]).servers.loaded == 1
        assert answers == {"cpu": {2}}
        link.clear()
        status = fed.until("m", lambda status: status.holds("Ready"))
        assert (status.url, status.servers.total) == ("http://gpu:8000/v2/models/m/infer", 2)
        wait_until(lambda: [pod.serves() for pod in (cpu, every, gpu, late)] == [set(), set(), {"m"}, {"m"}])


def test_an_ensemble_and_its_member_share_a_pool_and_can_move_together(fed):
    cpu, gpu, uri = fed.pod("cpu"), fed.pod("gpu", "gpu"), scaler(fed, 2)
    fed.publish("m", uri)
    status = fed.apply("e", None, config=ensemble_around("m"), pools=["gpu"])
    assert reason(status) == "DependencyNotReady"
    assert "needs 'm' in the pool gpu, and that is for default" in message(status)
    fed.publish("e", None, config=ensemble_around("m"))
    with traffic("e", cpu):
        fed.publish("m", uri, pools=["gpu"])
        assert "must share a pool" in message(fed.again("e"))
    fed.publish("e", None, config=ensemble_around("m"), pools=["gpu"])
    assert ask(gpu.triton, "e") == 2
    wait_until(lambda: not cpu.serves())
    cpu.stop_mirror()
    assert "No replica of the pool default" in message(fed.apply("m", uri, pools=["gpu", "default"]))


def test_mirrors_take_over_from_a_replica_on_the_shared_volume(fed, start_triton):
    fed.serve_with(shared := start_triton(fed.repository))
    fed.publish("m", scaler(fed, 2))
    pod = fed.pod("a")
    assert fed.publish("m", scaler(fed, 3)).servers.loaded == 2
    assert (ask(shared, "m"), ask(pod.triton, "m")) == (3, 3)


def test_the_feed_serves_published_files_only_and_only_for_the_token(fed):
    pod = fed.pod("a")
    fed.publish("m", scaler(fed, 2, **{"a b%2F?#é.txt": b"text"}))
    assert contents(pod.repository) == contents(fed.repository)
    (fed.repository / "m/1/stray").write_text("private")
    (fed.repository / "theirs").mkdir()
    (fed.repository / "theirs/file").write_text("private")

    def get(path, token=TOKEN):
        with urllib3.HTTPConnectionPool("127.0.0.1", fed.port) as pool:
            response = pool.urlopen("GET", path, headers={"Authorization": f"Bearer {token}"})
        return response.status, response.data.decode()

    assert get("/v1/files/m/1/model.py") == (200, python_scaler(2)["model.py"].decode())
    for path in ("/v1/files/m/1/model.py", "/v1/offers/m", "/"):
        assert get(path, "wrong") == (
            401,
            "The token is wrong. A mirror's --token-file must hold the operator's token.\n",
        )
    for path in (
        "m/%2e%2e%2f%2e%2e%2f.triton-operator/lock",
        "%2e%2e%2f.triton-operator/lock",
        "m/%2fetc/hosts",
    ):
        status, said = get(f"/v1/files/{path}")
        assert (status, said.endswith("is outside the repository.\n")) == (403, True), path
    (fed.repository / "m/1/model.py").rename(fed.root / "elsewhere")
    (fed.repository / "m/1/model.py").symlink_to(fed.root / "elsewhere")
    for path in ("m/1/stray", "theirs/file", "m/1/model.py"):
        status, said = get(f"/v1/files/{path}")
        assert (status, "is not a published file" in said) == (404, True), path

    twin = fed.new_pod("twin")
    twin.name = "a"
    twin.start_mirror()
    assert wait_until(lambda: "Another mirror has the name 'a'" in (pod.sidecar.link.offline or ""))
