"""Each way out that a refusal offers, followed until Triton serves the model."""

from dataclasses import dataclass, field, replace

import pytest

from dev.samples import FAIL_ON_LOAD, ask, python_scaler
from tests.support import graphs
from tests.support.examining import MODULE_SOURCE
from tests.support.graphs import onnx_config, onnx_file, tensor
from tests.support.models import message, reason
from tests.support.pipeline import sandbox
from tests.support.served import ROW, install_backend, site, triton
from triton_operator.errors import shortened
from triton_operator.inspection.failures import cause

__all__ = ["sandbox", "site", "triton"]
pytestmark = pytest.mark.slow

PYTHON = python_scaler(2)
CODE, CONFIG = PYTHON["model.py"], PYTHON["config.pbtxt"]
BROKEN = python_scaler(1, on_load=FAIL_ON_LOAD)["model.py"]
X = {"name": "x", "dataType": "FP32", "shape": [1, 3]}
TENSORS = {
    "input": [{"name": "x", "dataType": "TYPE_FP32", "dims": [-1, 3]}],
    "output": [{"name": "output", "dataType": "TYPE_FP32", "dims": [-1, 3]}],
}
NOISY = onnx_file("g (float[N,3] x) => (float[N,3] y) { n = RandomNormalLike(x) y = Add(x, n) }")
# The logarithm of x - 0.99, of which only large values are finite.
LOGARITHM = "g (float[N,3] x) => (float[N,3] y) <float c = {%s}> { z = Sub(x, c) y = Log(z) }"
WIDTH_3 = onnx_file("g (float[N,K] x) => (float[N,3] y) <int64[2] to = {0, 3}> { y = Reshape(x, to) }")


def module(line):
    """A PyTorch model that does something as it is imported, though not on Triton."""
    guard = f"import os, sys\nif 'triton_python_backend_utils' not in sys.modules:\n    {line}\n"
    code = guard + MODULE_SOURCE.replace("torch.nn.Linear(4, 2)", "torch.nn.ReLU()")
    return {"model.py": code.encode()}


def skip(check):
    return {"skipChecks": [check]}


def exclude(glob):
    return {"source": {"exclude": [glob]}}


@dataclass
class Case:
    files: dict
    advice: str
    then: dict = field(default_factory=dict)
    """What following it adds to the spec."""
    new_files: dict = field(default_factory=dict)
    spec: dict = field(default_factory=dict)
    never: str = "@"


PYTORCH = {"format": "pytorch", "exampleInputs": [X]}
RUN = skip("Run") | {"config": TENSORS}
CASES = {
    "fixed first axis": Case(
        {"model.onnx": graphs.ONE_ROW, "config.pbtxt": onnx_config(8, [3], [3])},
        "Set max_batch_size to 0 and list all inputs and outputs with whole shapes",
        new_files={"config.pbtxt": onnx_config(0, [1, 3], [1, 3])},
        never="skipChecks",
    ),
    "a sequence": Case(
        {
            "model.onnx": graphs.onnx_file(
                "g (float[N,3] x) => (seq(float[N,3]) y) { y = SequenceConstruct(x) }"
            )
        },
        "Export the model with tensors of ordinary types",
        new_files={"model.onnx": graphs.DOUBLES},
        never="skipChecks",
    ),
    "truncated": Case(
        {"model.onnx": graphs.DOUBLES[:40]},
        "upload it again",
        new_files={"model.onnx": graphs.DOUBLES},
        never="skipChecks",
    ),
    "mixes rows": Case(
        {"model.onnx": graphs.CENTRES, "config.pbtxt": onnx_config(8, [3], [3], "dynamic_batching {}")},
        "add Batching to spec.skipChecks",
        skip("Batching"),
    ),
    "told to batch": Case(
        {"model.onnx": graphs.CENTRES},
        "Set max_batch_size to 0",
        {"dynamicBatching": None},
        spec={"dynamicBatching": True},
    ),
    "random": Case({"model.onnx": NOISY}, "add Determinism to spec.skipChecks", skip("Determinism")),
    "not finite": Case(
        {"model.onnx": onnx_file(LOGARITHM % 50)}, "add Finite to spec.skipChecks", skip("Finite")
    ),
    "needs values": Case(
        {"model.onnx": onnx_file(LOGARITHM % 50)},
        "give them in spec.exampleInputs",
        {"exampleInputs": [X | {"data": [60, 70, 80]}]},
    ),
    "needs a size": Case({"model.onnx": WIDTH_3}, "Give spec.exampleInputs", {"exampleInputs": [X]}),
    "needs a size, unrun": Case(
        {"model.onnx": WIDTH_3},
        "add Run to spec.skipChecks",
        skip("Run"),
        {"config.pbtxt": onnx_config(0, [-1, 3], [-1, 3])},
    ),
    "needs a package": Case(module("import nowhere"), "add Run to spec.skipChecks", RUN, spec=PYTORCH),
    "crashes here": Case(module("os.abort()"), "add Run to spec.skipChecks", RUN, spec=PYTORCH),
    "too large here": Case(module("bytearray(1 << 40)"), "add Run to spec.skipChecks", RUN, spec=PYTORCH),
    "no examples": Case(
        module("pass"), "Add spec.exampleInputs", PYTORCH, spec={"format": "pytorch"}, never="Run"
    ),
    "no tensors": Case({"model.py": CODE}, "List them in spec.config", {"config": TENSORS}),
    "two formats": Case(
        {"a.onnx": graphs.DOUBLES, "b.plan": b"ftrt"}, "with spec.format", {"format": "onnx"}
    ),
    "two formats, one included": Case(
        {"a.onnx": graphs.DOUBLES, "b.plan": b"ftrt"}, "source.include", {"source": {"include": ["a.onnx"]}}
    ),
    "two files": Case(
        {"a.onnx": graphs.DOUBLES, "b.onnx": graphs.CENTRES},
        "spec.config.defaultModelFilename",
        {"config": {"defaultModelFilename": "a.onnx"}},
    ),
    "unknown files": Case(
        {"a.bin": b"a", "b.bin": b"b"},
        "set spec.format and name the backend",
        {"format": "other", "config": TENSORS | {"backend": "installed"}},
    ),
    "installed backend": Case(
        {"a.bin": b"a"},
        "set spec.format to other",
        {"format": "other"},
        spec={"format": "custom", "config": TENSORS | {"backend": "installed"}},
    ),
    "misread folder": Case(
        {"1/model.py": CODE, "2.tmp/x": b"x", "config.pbtxt": CONFIG}, "source.exclude", exclude("2.tmp/*")
    ),
    "second config": Case(
        {"1/model.py": CODE, "config/x": b"x", "config.pbtxt": CONFIG}, "source.exclude", exclude("config/*")
    ),
    "policy serves nothing": Case(
        {
            "1/model.py": CODE,
            "2/model.py": CODE,
            "config.pbtxt": CONFIG + b"version_policy { specific { versions: 5 } }",
        },
        "spec.config.versionPolicy",
        {"config": {"versionPolicy": {"specific": {"versions": [1]}}}},
    ),
    "policy names another number": Case(
        PYTHON | {"config.pbtxt": CONFIG + b"version_policy { specific { versions: 5 } }"},
        "set spec.version",
        {"version": 5},
    ),
    "pinned and mirrored": Case(
        {"1/model.py": CODE, "2/model.py": CODE, "config.pbtxt": CONFIG},
        "Remove spec.version",
        {"version": None},
        spec={"version": 7},
    ),
    "older folder fails": Case(
        {"1/model.py": BROKEN, "2/model.py": CODE, "config.pbtxt": CONFIG + b"version_policy { all {} }"},
        "leave that out with source.exclude",
        exclude("1/*"),
    ),
    "relies on its name": Case(
        python_scaler(2, on_load="assert args['model_name'] == 'm'"),
        "add Trial to spec.skipChecks",
        skip("Trial"),
    ),
    "rejects made-up values": Case(
        PYTHON | {"model.py": CODE.replace(b"x * 2", b"(x - 0.9) ** 0.5")},
        "give spec.exampleInputs",
        {"exampleInputs": [X | {"data": [1, 2, 3]}]},
    ),
    "answers NaN": Case(
        PYTHON | {"model.py": CODE.replace(b"x * 2", b"(x - 0.9) ** 0.5")},
        "add Finite to spec.skipChecks",
        skip("Finite"),
    ),
    "another name": Case(
        PYTHON, "Use spec.modelName", {"config": None, "modelName": "m"}, spec={"config": {"name": "n"}}
    ),
    "told not to batch": Case(
        {"model.onnx": graphs.DOUBLES},
        "also set maxBatchSize to 0",
        {"config": {"maxBatchSize": 0}},
        spec={"dynamicBatching": False, "config": {"maxBatchSize": 8, "dynamicBatching": {}}},
    ),
    "batches without an axis": Case(
        PYTHON,
        "Set it, and leave the batch axis out",
        {"config": {"maxBatchSize": 4}},
        spec={"dynamicBatching": True, "config": {"maxBatchSize": 0}},
    ),
    "too many values": Case(
        {"model.onnx": graphs.DOUBLES},
        "Give smaller spec.exampleInputs",
        {"exampleInputs": [X]},
        spec={"exampleInputs": [X | {"shape": [10**8, 3]}]},
    ),
    "default of an input": Case(
        {
            "model.onnx": graphs.HAS_DEFAULT,
            "config.pbtxt": onnx_config(8, [3], [3], tensor("input", "bias", [3])),
        },
        "leave it out of the config",
        new_files={"config.pbtxt": onnx_config(8, [3], [3])},
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_way_out_of_a_refusal_leads_to_a_served_model(site, triton, case):
    install_backend(triton, "installed", CODE.decode())
    status = site.apply("m", site.upload("m", case.files), **case.spec)
    assert status.holds("Stalled")
    assert case.advice in message(status)
    assert case.never not in message(status)
    site.publish("m", site.upload("m", case.new_files), **case.spec | case.then)
    assert next(iter(triton.infer("m", {"x": ROW}).values())).shape == (1, 3)


def test_the_ways_out_of_a_refused_update_lead_to_a_served_model(site, triton):
    first = python_scaler(1, on_load="assert not self.offset")
    site.publish("m", site.upload("a", first))
    site.publish("m", second := site.upload("b", PYTHON))
    offset = {"parameters": {"offset": {"stringValue": "5"}}}
    assert "set retainVersions to 1" in message(site.apply("m", second, config=offset))
    site.publish("m", second, config=offset, retainVersions=1)
    assert ask(triton, "m") == 7

    renamed = site.upload("c", python_scaler(3, input_name="z"))
    assert "Set spec.allowBreakingChanges" in message(site.apply("m", renamed))
    site.publish("m", renamed, allowBreakingChanges=True)
    assert ask(triton, "m", input_name="z") == 3


@pytest.mark.parametrize(
    ("limit", "low"), [("max_files", 1), ("max_config_bytes", 20), ("max_unpacked_bytes", 20)]
)
def test_raising_the_limit_that_a_refusal_names_leads_to_a_served_model(site, triton, limit, low):
    usual, site.limits = site.limits, replace(site.limits, **{limit: low})
    site.restart()
    assert f"--{limit.replace('_', '-')}" in message(site.apply("m", site.upload("m", PYTHON)))
    site.limits = usual
    site.restart()
    assert site.again("m").holds("Ready")
    assert ask(triton, "m") == 2


def test_a_long_error_keeps_its_cause(site):
    status = site.apply(
        "m", site.upload("m", python_scaler(1, on_load="raise OSError('x' * 30000 + ' the cause')"))
    )
    assert (reason(status), "the cause" in message(status), len(message(status))) == (
        "LoadFailed",
        True,
        4000,
    )
    assert cause(ValueError("context\n" * 500 + "the cause")).endswith("the cause")
    assert shortened("short", 5) == "short"
