"""The parts of a conversion's proof that need no export."""

import itertools

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest

from triton_operator.conversion.export.checks import add_checks
from triton_operator.conversion.export.guards import Guard
from triton_operator.conversion.export.proof import compare
from triton_operator.conversion.export.tensor_proof import compare_on
from triton_operator.conversion.export.varied_inputs import nudged, varied
from triton_operator.errors import StallingError

FLOATS, INTEGERS = np.ones((1, 2), np.float32), np.ones((2, 4), np.int64)


@pytest.mark.parametrize("got", [[1.01, -1e9], [np.nan, -1e9], [1, -1e8], [[1, -1e9]]], ids=str)
def test_a_proof_fails_on_any_real_difference(got):
    expected = [np.array([1, -1e9], np.float32)]
    assert compare(expected, [np.array([1.0005, -1e9], np.float32)], "x") == pytest.approx(5e-4, rel=0.01)
    with pytest.raises(StallingError, match="The converted model is wrong"):
        compare(expected, [np.array(got, np.float32)], "x")


def refuses(x):
    if (x < 0).any():
        raise IndexError("negative")
    return x


@pytest.mark.parametrize(
    ("example", "original", "converted"),
    [
        (FLOATS, lambda x: x, lambda x: x[:, ::-1]),
        (FLOATS, lambda x: np.sign(x), lambda x: np.where(x < 0, -1, 1).astype(x.dtype)),
        (FLOATS, lambda x: np.floor(x), np.trunc),
        (FLOATS, np.rint, lambda x: np.floor(x + 0.5)),
        (FLOATS, lambda x: np.logaddexp(0, x), lambda x: np.log1p(np.exp(x))),
        (FLOATS, lambda x: x * 1e-4, lambda x: x * 2e-4),
        (FLOATS, lambda x: x / np.hypot(x, 1e-12), lambda x: x / np.hypot(x, 1e-6)),
        (INTEGERS, lambda x: x // 2, lambda x: (x / 2).astype(int)),
        (INTEGERS, lambda x: x + 1, lambda x: (x.astype(np.float32) + 1).astype(int)),
        (INTEGERS, lambda mask: mask > 0, lambda mask: np.arange(4) < (mask > 0).sum(1, keepdims=True)),
        (INTEGERS, refuses, lambda x: x),
    ],
    ids=[
        "order",
        "zero",
        "negatives",
        "halves",
        "overflow",
        "tiny",
        "epsilon",
        "division",
        "precision",
        "gaps",
        "rejection",
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_what_an_example_of_ones_hides_is_found(example, original, converted):
    def prove(function):
        probes = varied([example], huge_integers=True)
        return compare_on(lambda inputs: [original(*inputs)], lambda inputs: [function(*inputs)], probes)[0]

    assert prove(original) == 0
    with pytest.raises(StallingError, match="The converted model is wrong"):
        prove(converted)


def test_what_a_sum_with_one_rounds_off_a_tiny_value_is_no_difference():
    def normalised(logarithm):
        def run(inputs):
            values = logarithm(np.abs(inputs[0]))
            return [values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)]

        return run

    probes = varied([np.ones((2, 8), np.float32)], huge_integers=True)
    # ONNX has no log1p, so the exporter writes it in the second way.
    _, answered = compare_on(normalised(np.log1p), normalised(lambda x: np.log(1 + x)), probes)
    assert "tiny values" in {probe.kind for probe in answered}


def test_each_nudge_goes_another_way_and_keeps_zeros():
    values = np.arange(32, dtype=np.float32)
    first, second = (nudged([values], seed)[0] for seed in (0, 1))
    assert (first[0], second[0], np.array_equal(first > values, second > values)) == (0, 0, False)


def checked(code):
    x = ir.val("x", ir.DataType.FLOAT, ir.Shape(["a", "b"]))
    node = ir.node("Neg", [x])
    node.outputs[0].name, node.outputs[0].type = "y", x.type
    graph = ir.Graph([x], node.outputs, nodes=[node], opset_imports={"": 20}, name="g")
    add_checks(graph, [Guard(code, "the message")])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(
        ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString(), options
    )


@pytest.mark.parametrize(
    "code",
    [
        "A * B < 20 or not A != 7",
        "2 <= A <= 5 and (A - 9) % 3 == 1",
        "(A - 5) // 2 + max(1, B) ** 2 >= min(9, A)",
        "math.ceil(A / 3) == math.floor(torch.sym_float(B) * 0.7) or math.trunc(-A / 2) == -1",
        "abs(A - B) > math.sqrt(B)",
    ],
)
def test_a_guard_in_onnx_holds_where_it_does_in_python(code):
    code = code.replace("A", "sizes[0][0]").replace("B", "sizes[0][1]")
    session, verdicts = checked(code), set()
    for shape in itertools.product(range(9), repeat=2):
        verdicts.add(holds := Guard(code, "").holds([shape]))
        if holds:
            assert session.run(None, {"x": np.ones(shape, np.float32)})[0].shape == shape
        else:
            with pytest.raises(Exception, match="the message"):
                session.run(None, {"x": np.ones(shape, np.float32)})
    assert verdicts == {True, False}


def test_a_guard_that_cannot_be_written_in_onnx_is_refused():
    with pytest.raises(StallingError, match=r"math.log\(sizes\[0\]\[0\]\), which cannot be checked"):
        checked("math.log(sizes[0][0]) > 1")
