"""Saving a model from Python."""

import os

import pytest
import torch

from tests.support import awkward
from triton_operator import (
    ModelError,
    ModelStorageInfo,
    TorchScriptStorageManager,
    TritonModelStorageManager,
    modelconfig,
)

X = {"x": torch.rand(1, 4)}


class OwnManager(TritonModelStorageManager):
    def _get_model_artifacts(self):
        return ["model.pt"]

    def _generate_triton_config_model_info(self):
        return [
            f'name: "{self._storage_info.model_name}"',
            'platform: "pytorch_libtorch"',
            "max_batch_size: 16",
        ]

    def _save_model(self, model, example_inputs):
        path = os.path.join(self._storage_info.model_version_path, "model.pt")
        torch.jit.trace(model, tuple(example_inputs.values())).save(path)


class Branching(torch.nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return x * 3


class Unscriptable(Branching):
    def forward(self, x):
        return x * (2 if x.numpy().sum() > 0 else 3)


@pytest.fixture
def info(tmp_path):
    return ModelStorageInfo(str(tmp_path / "repository"), "m")


def config_at(info):
    return modelconfig.parse((info.model_path / "config.pbtxt").read_text())


def load(info):
    return torch.jit.load(info.model_version_path / "model.pt")


@pytest.mark.parametrize(
    ("manager_class", "batching"),
    [
        (OwnManager, "max_batch_size: 16 dynamic_batching {}"),
        (TorchScriptStorageManager, "max_batch_size: 1024 dynamic_batching { preferred_batch_size: [16] }"),
    ],
)
def test_a_saved_model_is_deployed_with_a_whole_config(manager_class, batching, info, tmp_path):
    manager, module = manager_class(info), awkward.Pair()
    assert not manager.is_model_deployed()
    manager.save_model(module, {"input": torch.rand(1, 4)})
    assert manager.is_model_deployed()
    assert config_at(info) == modelconfig.parse(
        batching
        + """
        name: "m" platform: "pytorch_libtorch"
        input { name: "input" data_type: TYPE_FP32 dims: [4] }
        output { name: "output0" data_type: TYPE_FP32 dims: [2] }
        output { name: "output1" data_type: TYPE_FP32 dims: [1] reshape {} }
        instance_group { count: 1 kind: KIND_CPU }
        version_policy { latest { num_versions: 2 } }
        parameters { key: "ENABLE_JIT_EXECUTOR" value { string_value: "false" } }"""
    )
    assert torch.equal(load(info)(X["x"])[0], module(X["x"])[0])
    assert os.listdir(tmp_path) == ["repository"]
    assert info.model_path.stat().st_mode & 0o777 == 0o755


def test_each_section_can_be_generated_alone(info):
    manager = OwnManager(info, do_dynamic_batching=False)
    inputs = manager._generate_triton_config_model_input({"input": torch.rand(1, 3, 8, 8)})
    assert modelconfig.parse("\n".join(inputs)).input[0].dims == [3, 8, 8]
    outputs = manager._generate_triton_config_model_output(awkward.Plain(), X)
    assert modelconfig.parse("\n".join(outputs)).output[0].dims == [2]
    assert manager._generate_triton_config_dynamic_batching() == []
    assert OwnManager(info)._generate_triton_config_dynamic_batching() == ["dynamic_batching {", "}"]
    manager._setup_triton_config(awkward.Plain(), X)
    assert (info.model_path / "config.pbtxt").read_text() == manager._generate_triton_config(
        awkward.Plain(), X
    )


def test_the_instance_group_lists_this_machines_gpus(info, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    lines = OwnManager(info)._generate_triton_config_inference_mode()
    assert modelconfig.parse("\n".join(lines)) == modelconfig.parse(
        "instance_group { count: 1 kind: KIND_GPU gpus: [0, 1] }"
    )


@pytest.mark.parametrize("named", [True, False])
def test_examples_named_after_arguments_are_bound_by_name(named, info):
    a, b = torch.rand(1, 4), torch.rand(1, 4).double()
    TorchScriptStorageManager(info).save_model(awkward.Subtract(), {"b": b, "a": a}, named_inputs=named)
    inputs = modelconfig.signature_of(config_at(info)).inputs
    assert [(tensor.name, tensor.data_type) for tensor in inputs] == [("a", "FP32"), ("b", "FP64")]
    assert torch.equal(load(info)(a, b), a - 2 * b)


@pytest.mark.parametrize("manager_class", [OwnManager, TorchScriptStorageManager])
def test_a_model_that_mixes_rows_is_not_batched_across_requests(manager_class, info):
    manager_class(info).save_model(awkward.Centre(), X)
    assert not config_at(info).HasField("dynamic_batching")


def test_a_dict_output_is_saved_in_a_wrapper(info):
    module = awkward.DictOut()
    TorchScriptStorageManager(info).save_model(module, X)
    assert [output.name for output in config_at(info).output] == list(module(X["x"]))
    assert torch.equal(load(info)(X["x"])[0], module(X["x"])["logits"])


def test_a_branch_that_tracing_would_drop_is_kept(info):
    TorchScriptStorageManager(info).save_model(Branching(), X)
    assert [load(info)(torch.full((1, 1), value)).item() for value in (1.0, -1.0)] == [2, -3]


class RareBranch(torch.nn.Module):
    def forward(self, x):
        if (x == 12345).any():
            return x * 0
        return x * 2


def test_a_branch_that_no_sample_takes_is_kept(info):
    TorchScriptStorageManager(info).save_model(RareBranch(), X)
    assert [load(info)(torch.full((1, 4), value)).sum() for value in (1.0, 12345.0)] == [8, 0]


@pytest.mark.parametrize(
    "is_rare",
    [
        lambda x: torch.equal(torch.full((1, 4), 12345.0), x),
        lambda x: x.allclose(torch.tensor(12345.0)),
        lambda x: 12345 in x,
        lambda x: x.__array__().max() == 12345,
        lambda x: range((x == 12345).sum()),
    ],
    ids=["equal", "allclose", "in", "NumPy", "range"],
)
def test_no_way_of_reading_a_value_in_python_is_traced(info, is_rare):
    class Unscriptable(torch.nn.Module):
        def forward(self, x):
            return x * 0 if is_rare(x) else x * 2

    with pytest.raises(ModelError, match="would keep the examples' result"):
        TorchScriptStorageManager(info).save_model(Unscriptable(), X)


def test_a_module_that_reads_only_sizes_and_weights_in_python_need_not_be_scriptable(info):
    class Checked(torch.nn.Linear):
        def forward(self, x):
            assert x.shape[1] == 4
            assert self.weight.type_as(x).isfinite().all()
            return super().forward(x) * (lambda: self.bias.sum().item())()

    module = Checked(4, 2)
    TorchScriptStorageManager(info).save_model(module, X)
    assert torch.allclose(load(info)(X["x"] + 1), module(X["x"] + 1))


@pytest.mark.parametrize(
    ("manager_class", "module", "inputs", "cause"),
    [
        (TorchScriptStorageManager, awkward.Noisy(), X, r"Call model.eval\(\)"),
        (TorchScriptStorageManager, awkward.Counter(), X, "not deterministic"),
        (TorchScriptStorageManager, Unscriptable(), X, "changes its answers"),
        (TorchScriptStorageManager, awkward.Plain(), {"x": torch.rand(1, 5)}, "cannot be multiplied"),
        (TorchScriptStorageManager, awkward.Plain(torch.bfloat16), {"x": X["x"].bfloat16()}, "BF16"),
        (OwnManager, awkward.BatchMean(), X, "cannot be batched"),
        (OwnManager, awkward.DictOut(), X, "export the model as TorchScript"),
    ],
)
def test_a_refused_model_leaves_nothing_behind(manager_class, module, inputs, cause, info, tmp_path):
    with pytest.raises(ModelError, match=cause):
        manager_class(info).save_model(module, inputs)
    assert {path.name for path in tmp_path.rglob("*")} <= {"repository"}


def test_nothing_is_visible_while_saving_or_after_a_failure(info, tmp_path):
    class Failing(OwnManager):
        def _save_model(self, model, example_inputs):
            super()._save_model(model, example_inputs)
            raise OSError(f"visible: {os.listdir(info.model_repo)}")

    with pytest.raises(OSError, match=r"visible: \[\]"):
        Failing(info).save_model(awkward.Plain(), X)
    assert [path.name for path in tmp_path.rglob("*")] == ["repository"]


def test_versions_are_added_and_repaired_but_never_overwritten_or_broken(info):
    def save(version, module):
        TorchScriptStorageManager(ModelStorageInfo(info.model_repo, "m", version)).save_model(module, X)

    first = awkward.Plain()
    save(1, awkward.Plain())
    (info.model_version_path / "model.pt").unlink()
    save(1, first)
    save(1, awkward.Plain())
    save(2, awkward.Plain())
    with pytest.raises(ModelError, match="all versions share one config"):
        save(3, awkward.Pair())
    assert sorted(os.listdir(info.model_path)) == ["1", "2", "config.pbtxt"]
    assert torch.equal(load(info)(X["x"]), first(X["x"]))


@pytest.mark.parametrize(("name", "version"), [("../m", 1), ("", 1), ("m", 0), ("m", 10**20)])
def test_a_name_or_version_that_triton_cannot_hold_is_refused(name, version):
    with pytest.raises(ValueError, match="is no"):
        ModelStorageInfo("repository", name, version)
