"""The fixture `fleet`: a pipeline whose pods either share its volume or have mirrors, behind one interface."""

import os
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from dev.chart import CHART
from dev.process import HOST, wait_until
from dev.samples import ask, python_scaler
from dev.triton import Triton
from tests.support.mirrors import BasePod, fed
from tests.support.pipeline import Pipeline
from triton_operator.replicas.probe_list import write_probe_list
from triton_operator.triton.fleet import Fleet
from triton_operator.triton.state import Pod

__all__ = ["fed", "fleet"]


class SharedPod(BasePod):
    """A Triton on the pipeline's volume, with the chart's real readiness probe."""

    def __init__(self, name, pipeline):
        self.name, self.root, self.repository = name, pipeline.root, pipeline.repository
        self.triton = Triton(self.repository, pipeline.root.with_name(f"{name}-triton"))
        self.in_service, self._pipeline = False, pipeline

    @property
    def why_not_ready(self):
        """Gives the operator its turn, and then probes the pod as its kubelet would."""
        self._pipeline.pass_over_all()
        return self.probe()

    def probe(self):
        # The probe's memory lasts as long as the container.
        memory = self.root.with_name(f"{self.name}-tmp-{self.triton.pid if self.triton.alive else 0}")
        memory.mkdir(exist_ok=True)
        write_probe_list(self._pipeline.runtime.volume, self._pipeline.fleet, self._pipeline.still_claims)
        pods = self.root / ".triton-operator/probe/replicas.json"
        result = subprocess.run(
            [sys.executable, "-I", "-S", CHART / "files/ready.py", pods, str(self.triton.port)],
            env={"TMPDIR": memory, "POD_NAME": self.name, "POD_IP": HOST},
            capture_output=True,
            text=True,
        )
        self.in_service = not result.returncode
        self._pipeline.list_endpoints()
        return result.stderr.strip() or None


class SharedPipeline(Pipeline):
    def __init__(self, *arguments):
        self.pods, self.servers = [], ExitStack()
        super().__init__(*arguments)

    def restart(self):
        super().restart()
        self.fleet = Fleet([], self.load_timeout)
        self.use_replicas()
        self.list_endpoints()
        self.runtime.volume.open()

    def list_endpoints(self):
        self.fleet.update(
            [], {pod.triton.address: Pod(pod.name, pod.in_service, pod.triton.alive) for pod in self.pods}
        )

    def start_pod(self, name):
        """Starts a pod. Its address sorts last, so that the first pod is the canary, as it is among mirrors."""
        pod = SharedPod(name, self)
        if self.pods:
            pod.triton.address = pod.triton.address.replace(HOST, "localhost")
        self.servers.enter_context(pod.triton)
        self.pods.append(pod)
        self.list_endpoints()
        return pod

    def pod(self, name):
        return self.start_pod(name).await_ready()

    def pass_over_all(self):
        for name, resource in self.resources.items():
            if not resource.spec.suspend:
                self.again(name)


@pytest.fixture(params=["shared", "mirrored"])
def fleet(request, needs_triton, minio, bucket, sandbox, tmp_path):
    if request.param == "mirrored":
        yield request.getfixturevalue("fed")
        return
    credentials = minio.environment() | {"AWS_ENDPOINT_URL": minio.endpoint}
    with (
        closing(SharedPipeline(tmp_path / "volume", bucket, credentials, sandbox)) as running,
        running.servers,
    ):
        yield running


def scaler(pipeline, factor, on_load="pass", prefix=None, **more):
    return pipeline.upload(prefix or f"v{factor}", python_scaler(factor, on_load=on_load) | more)


def is_on(pod):
    """An expression that is true in a Python model on this pod's Triton, and on no other."""
    return f"('/{pod.name}-triton/' in open('/proc/%d/cmdline' % __import__('os').getppid()).read())"


def only_on(pod):
    """An `on_load` that fails on every other pod."""
    return f"assert {is_on(pod)}, 'no room on this node'"


def exists(path):
    """An expression for an `on_load`."""
    return f"__import__('os').path.exists({str(path)!r})"


def kill_processes_of(triton, model):
    """Kills the processes in which a Triton runs a model, as the kernel does for memory. Returns how many."""
    children = [
        int(pid)
        for task in os.listdir(f"/proc/{triton.pid}/task")
        for pid in _read(f"/proc/{triton.pid}/task/{task}/children").split()
    ]
    victims = [pid for pid in children if f"\0{model}_0" in _read(f"/proc/{pid}/cmdline")]
    # A client has its answer before the process is done with the request, and a death in between aborts Triton.
    wait_until(lambda: all(thread_states(pid) == {"S"} for _ in range(5) for pid in (triton.pid, *victims)))
    for pid in victims:
        os.kill(pid, 9)
    return len(victims)


def thread_states(pid):
    """Returns the states of a process's threads, such as S for asleep and T for stopped."""
    stats = (_read(f"/proc/{pid}/task/{task}/stat") for task in os.listdir(f"/proc/{pid}/task"))
    return {stat.rpartition(") ")[2][0] for stat in stats if stat}


def _read(path):
    try:
        with open(path) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError):
        return ""


@contextmanager
def traffic(model, *pods, version=None):
    """Yields each pod's answers during the block, and fails if a request did."""
    answers, failures, over = {pod.name: set() for pod in pods}, [], threading.Event()

    def send():
        while not over.wait(0.02):
            for pod in pods:
                try:
                    answers[pod.name].add(ask(pod.triton, model, version))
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
