"""Small models on disk, and one sandbox for all the tests of a process."""

import atexit
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from dev.staging import Staged, spec_with
from triton_operator import modelconfig
from triton_operator.errors import StallingError
from triton_operator.limits import Limits
from triton_operator.sandbox.confinement import SandboxMode
from triton_operator.sandbox.runner import Sandbox

MODULE_SOURCE = """\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.layer(x)
"""
PYTHON_SOURCE = """\
import triton_python_backend_utils as pb_utils
from helper import FACTOR

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "INPUT", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": "OUTPUT", "data_type": "TYPE_FP32", "dims": [-1]})
        return config

    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(request, "INPUT").as_numpy() for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("OUTPUT", x * FACTOR)]) for x in inputs]
"""
WEIGHTS = np.arange(8, dtype=np.float32).reshape(4, 2)


@cache
def sandbox():
    shared = Sandbox(SandboxMode.AUTO, Limits())
    atexit.register(shared.close)
    return shared


def write(folder, files):
    """Values are text, bytes, a function that saves to a path, or None for an empty folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        path = folder / name
        (path if content is None else path.parent).mkdir(parents=True, exist_ok=True)
        if callable(content):
            content(path)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def traced(module, *shapes):
    examples = tuple(torch.rand(shape) for shape in shapes or [(1, 4)])
    return lambda path: torch.jit.trace(module, examples, strict=False, check_trace=False).save(str(path))


def scripted(module):
    return lambda path: torch.jit.script(module).save(str(path))


def state_dict(module):
    return lambda path: torch.save(module.state_dict(), path)


def onnx_model(kind="linear", batch="batch", external=False):
    """y = x @ WEIGHTS. `centred` then subtracts the batch's mean, and `noisy` adds noise."""
    ending = {
        "linear": [helper.make_node("Identity", ["z"], ["y"])],
        "centred": [
            helper.make_node("ReduceMean", ["z"], ["mean"], axes=[0]),
            helper.make_node("Sub", ["z", "mean"], ["y"]),
        ],
        "noisy": [
            helper.make_node("RandomNormalLike", ["z"], ["noise"]),
            helper.make_node("Add", ["z", "noise"], ["y"]),
        ],
    }[kind]

    def save(path):
        graph = helper.make_graph(
            [helper.make_node("MatMul", ["x", "weights"], ["z"]), *ending],
            kind,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 4])],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, [batch, 2])],
            [numpy_helper.from_array(WEIGHTS, "weights")],
        )
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        onnx.save(
            model, path, "protobuf", save_as_external_data=external, location="net.data", size_threshold=0
        )

    return save


def stage(workspace, files, name="model", **spec):
    source = write(workspace / f"source-of-{name}", files) if files is not None else None
    return Staged(source, workspace, name, spec_with(**spec))


def examined(workspace, files, **spec):
    return stage(workspace, files, **spec).examine(sandbox())


def config_of(workspace, files, **spec):
    return modelconfig.parse(examined(workspace, files, **spec).config)


def refusal(workspace, files, **spec):
    """`Reason: message`"""
    with pytest.raises(StallingError) as caught:
        examined(workspace, files, **spec)
    return f"{caught.value.reason}: {caught.value.message}"
