"""Models that load, and would fail or answer wrongly."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, save

from tests.support.awkward import tensor
from tests.support.examining import MODULE_SOURCE, config_of, examined, refusal, scripted, traced
from triton_operator import modelconfig

ROW = [tensor("x", (1, 4))]


class Applies(torch.nn.Module):
    def __init__(self, function, weight=1.0):
        super().__init__()
        self.function, self.layer = function, torch.nn.Linear(4, 4)
        torch.nn.init.constant_(self.layer.weight, weight)

    def forward(self, x):
        return self.function(self.layer, x)


def traces(function, weight=1.0):
    return {"model.pt": traced(Applies(function, weight), (2, 4))}


def onnx_node(kind, weights, outputs=("y",), **attributes):
    def write(path):
        port = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy"]
        values = [
            numpy_helper.from_array(np.full(4, each, np.float32), f"w{n}") for n, each in enumerate(weights)
        ]
        node = helper.make_node(kind, ["x", *(each.name for each in values)], outputs, **attributes)
        graph = helper.make_graph([node], "g", port[:1], port[1:], values)
        save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path)

    return {"model.onnx": write}


def nan_state(path):
    torch.save({"layer.weight": torch.full((2, 4), torch.nan), "layer.bias": torch.zeros(2)}, path)


NOT_FINITE = {
    "NaN weights": (traces(lambda layer, x: layer(x), torch.nan), [], "'layer.weight' holds NaN"),
    "NaN behind an argmax": (traces(lambda layer, x: layer(x).argmax(1), torch.nan), [], "holds NaN"),
    "an overflow": (traces(lambda layer, x: layer(x.abs() + 1).exp(), 1e30), [], "NaN or infinity"),
    "NaN in ONNX": (onnx_node("Mul", [np.nan]), [], "NaN or infinity"),
    "NaN in a state dict": ({"model.py": MODULE_SOURCE, "model.pt": nan_state}, ROW, "holds NaN"),
    "NaN for the example": (
        traces(lambda _, x: x.log()),
        [tensor("x", (1, 4), data=[-1] * 4)],
        "NaN or infinity",
    ),
}


@pytest.mark.parametrize("kind", NOT_FINITE)
def test_answers_that_are_not_finite_are_refused_unless_allowed(tmp_path, kind):
    files, examples, cause = NOT_FINITE[kind]
    problem = refusal(tmp_path, files, exampleInputs=examples)
    assert problem.startswith("InspectionFailed")
    assert cause in problem
    assert "add Finite to spec.skipChecks" in problem
    assert config_of(tmp_path, files, exampleInputs=examples, skipChecks=["Finite"]).input


def test_a_model_whose_domain_is_the_positive_numbers_is_finite(tmp_path):
    assert config_of(tmp_path, traces(lambda _, x: x.log())).input


class Normalises(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4, **options)

    def forward(self, x):
        return self.norm(x)


@pytest.mark.parametrize(
    "files",
    [
        {"model.pt": traced(Normalises().train(), (2, 4))},
        {"model.pt": scripted(Normalises().train())},
        onnx_node("BatchNormalization", [1, 0, 0, 1], ["y", "mean", "variance"], training_mode=1),
    ],
    ids=["traced", "scripted", "onnx"],
)
def test_a_batch_norm_in_training_mode_is_refused(tmp_path, files):
    examples = [tensor("x", (2, 4))]
    assert "batch norm in training mode" in (problem := refusal(tmp_path, files, exampleInputs=examples))
    assert "call eval()" in problem
    assert config_of(tmp_path, files, exampleInputs=examples, skipChecks=["Determinism"]).input


@pytest.mark.parametrize(
    "files",
    [
        {"model.pt": traced(Normalises().eval(), (2, 4))},
        {"model.pt": traced(Normalises(track_running_stats=False).eval(), (2, 4))},
        onnx_node("BatchNormalization", [1, 0, 0, 1], training_mode=0),
    ],
    ids=["traced", "without statistics", "onnx"],
)
def test_a_batch_norm_in_evaluation_mode_is_served(tmp_path, files):
    assert config_of(tmp_path, files).input


def test_a_trace_that_lost_its_input_is_refused(tmp_path):
    files = traces(lambda layer, x: layer(torch.from_numpy(x.numpy() * 2)))
    assert "never reads its inputs" in refusal(tmp_path, files)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(4, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


POSITIONS = traces(lambda _, x: x + torch.arange(4, device=x.device))


@pytest.mark.parametrize(
    "files", [POSITIONS, {"model.pt": traced(Recurrent(), (1, 5, 4))}], ids=["arange", "lstm"]
)
@pytest.mark.parametrize("config", [None, {"instanceGroup": [{"count": 2}]}], ids=["generated", "counted"])
def test_a_trace_that_names_the_cpu_is_pinned_to_it(tmp_path, files, config):
    result = examined(tmp_path, files, config=config)
    (group,) = modelconfig.parse(result.config).instance_group
    assert (group.kind, group.count) == (group.KIND_CPU, 2 if config else 1)
    assert any(note.startswith("Pinned to the CPU") for note in result.notes)


def test_a_gpu_that_the_spec_asks_for_is_kept_with_a_warning(tmp_path):
    result = examined(tmp_path, POSITIONS, config={"instanceGroup": [{"kind": "KIND_GPU"}]})
    assert "KIND_GPU" in result.config
    assert any("would fail on a GPU" in note for note in result.notes)


@pytest.mark.parametrize(("table", "limit"), [(32, 16), (512, 128), (4096, 1024)])
def test_the_largest_request_is_one_that_the_model_takes(tmp_path, table, limit):
    zeros = torch.zeros(table, 4)
    config = config_of(tmp_path, traces(lambda _, x: x + zeros[: x.shape[0]]))
    assert config.max_batch_size == limit
    assert list(config.dynamic_batching.preferred_batch_size) == ([16] if limit > 16 else [])


@pytest.mark.parametrize("size", [8, 64])
def test_the_batcher_gathers_up_to_a_size_that_the_spec_states(tmp_path, size):
    config = config_of(tmp_path, traces(lambda layer, x: layer(x)), config={"maxBatchSize": size})
    assert (config.max_batch_size, list(config.dynamic_batching.preferred_batch_size)) == (size, [])
