import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dev import ROOT
from dev.minio import Minio
from dev.process import Process, wait_until
from dev.triton import InferenceError

ECHO_CONFIG = """
backend: "python"
input [{name: "text" data_type: TYPE_STRING dims: -1}, {name: "x" data_type: TYPE_FP32 dims: [-1, 2]}]
output [{name: "text" data_type: TYPE_STRING dims: -1}, {name: "x" data_type: TYPE_FP32 dims: [-1, 2]}]
"""
ECHO_MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [
            pb.InferenceResponse([pb.Tensor(t.name(), t.as_numpy()) for t in request.inputs()])
            for request in requests
        ]
"""
PARENT = """
import sys, time
from pathlib import Path
from dev.process import Process
child = Process(["sh", "-c", "sleep 600 & echo $$ $!; wait"], Path(sys.argv[1])).start()
time.sleep(600)
"""


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_children_and_grandchildren_die_with_a_killed_parent(tmp_path):
    log = tmp_path / "child.log"
    with subprocess.Popen([sys.executable, "-c", PARENT, log], cwd=ROOT) as parent:
        try:
            pids = wait_until(lambda: log.exists() and log.read_text().split())
            assert [running(pid) for pid in pids] == [True, True]
        finally:
            parent.kill()
    assert wait_until(lambda: not any(map(running, pids)), what="the children to die")


def test_a_server_that_exits_at_start_is_reported_with_its_log(tmp_path):
    server = Process(["sh", "-c", "echo no such flag; exit 3"], tmp_path / "log").start()
    with pytest.raises(RuntimeError, match=r"exited with 3(.|\n)*no such flag"):
        server.wait_until_ready(lambda: False)


def test_minio_keeps_its_address_and_data_over_a_restart(tmp_path):
    with Minio(tmp_path, tls=True) as minio:
        bucket = minio.create_bucket("models")
        bucket.put("key", Path(__file__))
        minio.stop()
        minio.start()
        stored = bucket.client.get_object(Bucket="models", Key="key")["Body"].read()
    assert stored == Path(__file__).read_bytes()


def test_the_audit_log_tells_the_operator_from_the_tests(cluster, namespace):
    cluster.kubectl("create", "configmap", "a", "-n", namespace)
    cluster.kubectl("create", "configmap", "b", "-n", namespace, "--kubeconfig", cluster.operator_kubeconfig)

    def writers():
        events = [e for e in cluster.audit() if f"{namespace}/configmaps" in e["requestURI"]]
        return len(events) == 2 and [event["user"]["username"] for event in events]

    assert wait_until(writers) == ["admin", "operator"]


def test_tensors_survive_the_round_trip_through_triton(start_triton, tmp_path):
    (tmp_path / "echo" / "1").mkdir(parents=True)
    (tmp_path / "echo" / "config.pbtxt").write_text(ECHO_CONFIG)
    (tmp_path / "echo" / "1" / "model.py").write_text(ECHO_MODEL)
    inputs = {"text": np.array([b"caf\xc3\xa9", b""], object), "x": np.arange(6, dtype="f").reshape(2, 3).T}
    triton = start_triton(tmp_path)

    np.testing.assert_equal(triton.infer("echo", inputs), inputs)
    with pytest.raises(InferenceError, match="version 2"):
        triton.infer("echo", inputs, version=2)
