"""A converted program answers what torch's program answers, and rejects what it rejects. Or it is refused."""

import io
import itertools

import numpy as np
import pytest
import torch
from torch.export import Dim

from dev import ROOT
from tests.support.conversions import Published, exported, refused
from tests.support.pipeline import pipeline, proxy, sandbox
from triton_operator.modelconfig import parse

__all__ = ["pipeline", "proxy", "sandbox"]
pytestmark = pytest.mark.slow

ROWS = Dim("rows")


def module(forward):
    return type("Net", (torch.nn.Module,), {"forward": forward})()


def assert_alike(pipeline, archive, requests, rejected=None):
    """`rejected` is how many of the requests torch must reject, so that a test shows what it is meant to."""
    published, program = (
        Published(pipeline, {"net.pt2": archive}),
        torch.export.load(io.BytesIO(archive)).module(),
    )
    names, failures = [each.name for each in published.status.signature.inputs], []
    for tensors in requests:
        feed = {name: each.numpy() for name, each in zip(names, tensors, strict=True)}
        try:
            expected = program(*tensors)
        except (AssertionError, IndexError, RuntimeError):
            with pytest.raises(Exception, match="ONNXRuntimeError") as failure:
                published.run(**feed)
            failures.append(str(failure.value))
        else:
            np.testing.assert_allclose(published.run(**feed)[0], expected.detach(), rtol=1e-4, atol=1e-5)
    assert len(failures) == (rejected or 0)
    return published, failures


def mean_of_pairs(self, x):
    index = torch.tensor([0, 0, 1, 1])
    return torch.zeros(2).scatter_reduce(0, index, x, "mean", include_self=False)


@pytest.mark.parametrize(
    ("forward", "inputs"),
    [
        (mean_of_pairs, [torch.ones(4)]),
        (lambda self, y, x: torch.atan2(y, x), [torch.ones(1), torch.ones(1)]),
    ],
    ids=["scatter_reduce", "atan2"],
)
def test_an_operator_that_onnx_gets_wrong_is_refused_whatever_the_examples(pipeline, forward, inputs):
    assert "The converted model is wrong" in refused(
        pipeline, {"net.pt2": exported(module(forward), *inputs)}
    )


def test_rounding_and_ties_alone_refuse_nothing(pipeline):
    def forward(self, x):
        waves = torch.sin(x * x * 40) + torch.nn.functional.layer_norm(x, [6]).softmax(-1)
        return waves, x.relu().topk(3).indices, x.exp(), x.log(), x / x.sum(1, keepdim=True)

    archive = exported(module(forward), torch.ones(2, 6), dynamic_shapes=[{0: ROWS}])
    published = Published(pipeline, {"net.pt2": archive}, skipChecks=["Finite"])
    assert published.status.conversion.largest_difference < 1e-2


def test_a_condition_on_several_sizes_is_enforced(pipeline):
    def forward(self, x):
        small = x.shape[1] * x.shape[2] < 400 and x.shape[1] % 4 == 0 and x.shape[1] / x.shape[2] > 0.3
        return x.mean((1, 2))[:, None] if small else x.sum((1, 2))[:, None]

    archive = exported(
        module(forward), torch.ones(2, 8, 5), dynamic_shapes=[dict.fromkeys(range(3), Dim.AUTO)]
    )
    sizes = [(8, 5), (16, 24), (4, 13), (20, 20), (6, 5), (4, 14)]
    published, failures = assert_alike(
        pipeline, archive, [[torch.rand(3, *each)] for each in sizes], rejected=3
    )
    assert "the sizes must satisfy x.shape[1]*x.shape[2] < 400" in failures[0]
    assert parse((published.folder.parent / "config.pbtxt").read_text()).HasField("dynamic_batching")


@pytest.mark.parametrize("deferred", [False, True], ids=["as a guard", "as an assertion"])
def test_a_condition_on_the_rows_keeps_requests_apart(pipeline, deferred):
    def forward(self, x):
        return x * 2 if x.shape[0] * x.shape[1] < 400 else x

    shapes, options = [{0: Dim.AUTO, 1: Dim.AUTO}], {"prefer_deferred_runtime_asserts_over_guards": deferred}
    archive = exported(module(forward), torch.ones(2, 8), dynamic_shapes=shapes, **options)
    published, _ = assert_alike(
        pipeline, archive, [[torch.rand(each)] for each in ((3, 133), (4, 100))], rejected=1
    )
    assert not parse((published.folder.parent / "config.pbtxt").read_text()).HasField("dynamic_batching")


def test_axes_that_share_a_size_are_not_broadcast(pipeline):
    length = Dim("length")
    shapes = [{0: ROWS, 1: length}, {0: ROWS, 1: length}, {0: ROWS, 1: 2 * length}]
    forward = module(lambda self, a, b, c: (a * b).sum(1, keepdim=True) + c.sum(1, keepdim=True))
    archive = exported(forward, torch.ones(2, 3), torch.ones(2, 3), torch.ones(2, 6), dynamic_shapes=shapes)
    sizes = [(4, 4, 8), (4, 1, 8), (4, 4, 6)]
    assert_alike(pipeline, archive, [[torch.rand(2, size) for size in each] for each in sizes], rejected=2)


def test_values_that_torch_rejects_get_an_error(pipeline):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(12, 5)

        def forward(self, ids, classes, scale):
            torch._assert_async((scale < 50).all(), "the scale is too large")
            return (self.table(ids) + torch.nn.functional.one_hot(classes, 5)) * scale[..., None]

    ones = torch.ones(2, 3, dtype=torch.int64)
    archive = exported(Net(), ones, ones + 1, torch.ones(2, 3), dynamic_shapes=[{0: ROWS}] * 3)
    values = itertools.product((11, -1), (4, 5), (2.0, 60.0))
    _, failures = assert_alike(
        pipeline, archive, [[ones * each for each in row] for row in values], rejected=7
    )
    assert ("the scale is too large" in failures[0], "must not be negative" in failures[3]) == (True, True)


def test_a_network_that_normalises_a_constant_on_zeros_is_served(pipeline):
    torch.manual_seed(0)
    network, x = torch.nn.Sequential().eval(), torch.randn(2, 8, 12, 12)
    for _ in range(5):
        network.extend([torch.nn.Conv2d(8, 8, 3, padding=1), torch.nn.InstanceNorm2d(8), torch.nn.ReLU()])
    published = Published(pipeline, {"net.pt2": exported(network, x)})
    np.testing.assert_allclose(published.run(input=x * 2)[0], network(x * 2).detach(), atol=1e-3)


def test_nan_gets_torchs_answer_or_an_error(pipeline):
    def forward(self, pooled, filled, passed):
        return torch.max_pool1d(pooled[:, None], 2)[:, 0] + filled.nan_to_num(7.0) + passed.relu()

    tensors = {"pooled": torch.ones(2, 8), "filled": torch.ones(2, 4), "passed": torch.ones(2, 4)}
    archive = exported(module(forward), *tensors.values(), dynamic_shapes=[{0: Dim("rows", max=64)}] * 3)
    published = Published(pipeline, {"net.pt2": archive})

    tensors["filled"][0, 1] = tensors["passed"][1, 2] = torch.nan
    np.testing.assert_array_equal(published.run(**tensors)[0], forward(None, **tensors))
    tensors["pooled"][0, 5] = torch.nan
    with pytest.raises(Exception, match="pooled must not hold NaN"):
        published.run(**tensors)


def test_control_flow_and_sizes_that_depend_on_values_are_served(pipeline):
    def forward(self, x):
        positive = x[x > 0].sum()
        return torch.cond(positive > 3, lambda x: x * 2, lambda x: x - 1, [x])

    archive = exported(module(forward), torch.ones(4))
    assert_alike(pipeline, archive, [[torch.tensor(each)] for each in ([1.0, -2, 3, 4], [1.0, -9, 0, 0])])


@pytest.mark.parametrize("release", ["2.6", "2.7"])
def test_an_archive_of_an_older_torch_is_served(pipeline, release):
    published = Published(pipeline, {"net.pt2": (ROOT / f"tests/files/torch-{release}.pt2").read_bytes()})
    assert published.run(x=np.full((3, 3), 2, np.float32))[0].tolist() == [[2.5, 4.5, 6.5]] * 3


@pytest.mark.parametrize("saved_as", ["pickle", "pt2"])
def test_a_module_that_mlflow_saved_answers_as_mlflow_does(pipeline, tmp_path, saved_as):
    import mlflow

    net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.ReLU()).eval()
    rows = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    signature = mlflow.models.infer_signature(rows)
    mlflow.pytorch.save_model(
        net,
        tmp_path / "m",
        signature=signature,
        input_example=rows[:2],
        serialization_format=saved_as,
        pip_requirements=[],
    )
    published = Published(pipeline, tmp_path / "m")
    expected = mlflow.pyfunc.load_model(str(tmp_path / "m")).predict(rows)
    (name,) = (each.name for each in published.status.signature.inputs)
    np.testing.assert_allclose(published.run(**{name: rows})[0], expected, atol=1e-5)


def test_the_parameters_of_an_mlflow_signature_are_passed_to_forward(pipeline, tmp_path):
    import mlflow

    class Net(torch.nn.Module):
        def forward(self, x, temperature: float = 1.0):
            return x / temperature

    rows = np.random.default_rng(0).standard_normal((5, 3), np.float32)
    options = {
        "signature": mlflow.models.infer_signature(rows, params={"temperature": 4.0}),
        "serialization_format": "pickle",
        "pip_requirements": [],
    }
    mlflow.pytorch.save_model(Net(), tmp_path / "m", **options)
    expected = mlflow.pyfunc.load_model(str(tmp_path / "m")).predict(rows)
    np.testing.assert_allclose(Published(pipeline, tmp_path / "m").run(x=rows)[0], expected, atol=1e-5)

    mlflow.pytorch.save_model(torch.jit.trace(Net(), torch.ones(3)), tmp_path / "script", **options)
    assert "has the parameter temperature" in refused(pipeline, tmp_path / "script")


def test_attention_is_served_and_answers_as_torch_where_a_mask_hides_every_token(pipeline):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

        def forward(self, x, padding):
            heads, seen = self.layer(x, src_key_padding_mask=padding)[:, None], ~padding[:, None, None]
            mixed = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, seen)
            return mixed[:, 0] + torch.nn.functional.logsigmoid(x)

    torch.manual_seed(0)
    examples = torch.ones(2, 5, 8), torch.zeros(2, 5, dtype=torch.bool)
    archive = exported(Net().eval(), *examples, dynamic_shapes=[{0: ROWS, 1: Dim("length")}] * 2)
    padding = torch.tensor([[False, True, False], [True, True, True]])
    assert_alike(
        pipeline, archive, [[torch.randn(2, 3, 8), padding], [torch.full((2, 3, 8), -200.0), padding]]
    )
