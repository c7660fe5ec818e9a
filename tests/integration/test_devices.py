"""Where Triton runs a model: what the status says of it, and what follows for the tests' tolerance."""

import io
from dataclasses import replace

import pytest
import torch

from dev.samples import ask, ensemble_around, expecting
from tests.support.models import UNTRIED, reason, snapshot
from tests.support.replicas import fed, fleet, scaler
from triton_operator import modelconfig
from triton_operator.errors import Reason, StallingError
from triton_operator.modelconfig.devices import is_on_cpu
from triton_operator.repository import candidates, stored_tests
from triton_operator.rollout.trial.loader import TrialLoader

__all__ = ["fed", "fleet"]

# Triton takes this kind without a GPU, and such a model may be on one.
CHOOSES = {"instanceGroup": [{"kind": "KIND_MODEL"}]}


def test_the_status_and_the_default_tolerance_follow_the_device(fleet):
    fleet.pod("a")
    source, nearly = scaler(fleet, 2, on_load="if False: import cupy"), expecting(2.01)
    assert fleet.publish("m", source).servers.devices == ["CPU"]
    assert fleet.publish("e", None, config=ensemble_around("m")).servers.devices == ["CPU"]
    assert reason(fleet.apply("m", source, tests=nearly)) == "TestFailed"

    assert fleet.publish("m", source, tests=nearly, config=CHOOSES).servers.devices == ["ChosenByModel"]
    assert fleet.publish("e", None, config=ensemble_around("m"), tests=nearly).holds("Loaded")
    fleet.until("e", lambda status: status.servers.devices == ["ChosenByModel"])
    assert reason(fleet.apply("m", source, tests=expecting(2.1), config=CHOOSES)) == "TestFailed"
    fleet.apply("m", source, tests=[nearly[0] | {"tolerance": 1e-4}], config=CHOOSES)
    advice = "within 0.0001. If the model computes on a GPU"
    fleet.until("m", lambda status: advice in status.condition("Ready").message)


def test_a_tolerance_that_was_filled_in_leaves_the_replicas_tests_when_it_leaves_the_spec(pipeline):
    source, store = scaler(pipeline, 2, on_load="if False: import cupy"), pipeline.runtime.volume.store("m")
    filled_in = [expecting(2)[0] | {"tolerance": 1e-4}]
    pipeline.publish("m", source, tests=expecting(2))
    record = store.read()
    store.write(replace(record, current=replace(record.current, tests=())))  # as formats 1 and 2 have it
    for tests, stored in ((filled_in, [1e-4]), (expecting(2), [None])):
        pipeline.publish("m", source, tests=tests)
        assert stored_tests.tolerances(store.read().current.tests) == stored
        assert store.read().history == record.history


def test_python_code_that_has_no_use_for_a_gpu_keeps_the_narrow_tolerance_on_one(fleet):
    fleet.pod("a")
    fleet.publish("m", scaler(fleet, 2), tests=expecting(2), config=CHOOSES)
    assert reason(fleet.apply("m", scaler(fleet, 2.01), tests=expecting(2), config=CHOOSES)) == "TestFailed"
    # An edit of the tests alone has no trial.
    fleet.apply("m", scaler(fleet, 2), tests=expecting(2.01), config=CHOOSES)
    fleet.until("m", lambda status: reason(status) == "TestFailed")


class Positions(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.lstm = torch.nn.LSTM(3, 3, batch_first=True)
        self.factor = torch.nn.Parameter(torch.full([3], float(factor)))

    def forward(self, x):
        state = self.lstm((x + torch.arange(3, device=x.device))[:, None])[0][:, 0]
        return x * self.factor + (state - state)


def trace(pipeline, module, name):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, torch.ones(1, 3)), file)
    pipeline.bucket.put(name, file.getvalue())
    return pipeline.bucket.uri(name)


def runs_elsewhere(pipeline, version):
    """Loads a version as Triton would on a GPU. torch's device meta is as strict about tensors on the CPU."""
    model = torch.jit.load(pipeline.repository / f"m/{version}/model.pt", map_location="meta")
    try:
        return model(torch.ones(2, 3, device="meta")).is_meta
    except RuntimeError:
        return False


def kind_in(pipeline):
    config = modelconfig.parse((pipeline.repository / "m/config.pbtxt").read_text())
    (group,) = config.instance_group
    return group.Kind.Name(group.kind)


def fail_to_load_on_gpu(pipeline, monkeypatch, version):
    """No server here has a GPU, on which a version that needs the CPU fails its warm-up, and so its load."""
    load, store = TrialLoader.load_version, pipeline.runtime.volume.store("m")

    def load_on_gpu(loader, replica, name, number, *more, **options):
        if number == version and not is_on_cpu(modelconfig.parse(candidates.read(store).revision.config)):
            raise StallingError(Reason.LOAD_FAILED, "Expected all tensors to be on the same device")
        load(loader, replica, name, number, *more, **options)

    monkeypatch.setattr(TrialLoader, "load_version", load_on_gpu)


@pytest.mark.slow
def test_a_trace_that_names_the_cpu_follows_its_device_once_a_trial_can_prove_that(fleet, monkeypatch):
    pod = fleet.pod("a")
    fleet.publish("m", trace(fleet, Positions(2), "2.pt"), **UNTRIED)
    assert (kind_in(fleet), runs_elsewhere(fleet, 1)) == ("KIND_CPU", False)

    fail_to_load_on_gpu(fleet, monkeypatch, version=1)
    status = fleet.publish("m", trace(fleet, Positions(3), "3.pt"))
    assert (kind_in(fleet), status.versions, ask(pod.triton, "m")) == ("KIND_CPU", [1, 2], 3)
    assert any("Pinned to the CPU while version 1 is served" in note for note in status.notes)

    status = fleet.publish("m", trace(fleet, Positions(4), "4.pt"))
    assert (kind_in(fleet), runs_elsewhere(fleet, 3), ask(pod.triton, "m")) == ("KIND_AUTO", True, 4)
    published = snapshot(fleet.repository / "m")
    fleet.publish("m", fleet.bucket.uri("4.pt"), tests=expecting(4))
    assert snapshot(fleet.repository / "m") == published


@pytest.mark.slow
def test_a_rewritten_trace_that_fails_its_warmup_on_a_gpu_is_served_on_the_cpu(fleet, monkeypatch):
    pod = fleet.pod("a")
    fail_to_load_on_gpu(fleet, monkeypatch, version=1)
    status = fleet.publish("m", trace(fleet, Positions(2), "2.pt"))
    assert (kind_in(fleet), ask(pod.triton, "m")) == ("KIND_CPU", 2)
    assert any("passed its trial only there" in note and "same device" in note for note in status.notes)
    assert fleet.publish("m", trace(fleet, Positions(3), "3.pt")).versions == [1, 2]
