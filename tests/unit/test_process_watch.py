"""How many requests the search for dead processes sends. Only a scripted server can fix the order of its failures."""

from dataclasses import replace

import pytest

from triton_operator.triton import processes
from triton_operator.triton.errors import Refused
from triton_operator.triton.replica import Usage


class Server:
    """Has a Python model with two instances, one of whose requests has failed slowly."""

    def __init__(self):
        self.counts, self.probes = Usage(failures=1, failed_seconds=1), 0
        self.answer = self.between_reads = lambda: None

    def count(self, successes=0, slow_failures=0):
        self.counts = replace(
            self.counts,
            successes=self.counts.successes + successes,
            failures=self.counts.failures + slow_failures,
            failed_seconds=self.counts.failed_seconds + slow_failures,
        )

    def usage(self):
        self.between_reads()
        return {("m", 1): self.counts}

    def config(self, model, version):
        return {"backend": "python", "instance_group": [{"count": 2}]}

    def tensors(self, model, version):
        return [], []

    def infer(self, *_, timeout):
        self.probes += 1
        self.answer()


@pytest.fixture
def server(monkeypatch):
    def send_round(send, count):
        errors = []
        for _ in range(count):
            try:
                send()
            except Refused as error:
                errors.append(error)
        return errors

    monkeypatch.setattr(processes, "infer", Server.infer)
    monkeypatch.setattr(processes, "_send_round", send_round)
    monkeypatch.setattr(processes, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(processes, "_PROBED_SHARE", 1)
    return Server()


def test_a_model_that_fails_on_zeros_is_not_probed_again_for_those_failures(server):
    def fail():
        server.count(slow_failures=1)
        raise Refused("division by zero")

    server.answer = fail
    watch = processes.ProcessWatch(server)
    assert ([watch.check() for _ in range(3)], server.probes) == ([set()] * 3, 5)


def test_one_check_reaches_a_dead_instance_that_takes_one_request_in_a_hundred(server):
    def answer():
        if server.probes % 100 == 0:
            raise Refused("Stub process 'm_0_1' is not healthy.")
        server.count(successes=1)

    server.answer = answer
    server.between_reads = lambda: server.count(successes=198, slow_failures=2)
    assert processes.ProcessWatch(server).check() == {"m"}
