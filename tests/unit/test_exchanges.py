"""How far Triton's answer may differ from the operator's."""

import math

import pytest

from triton_operator.inspection.exchanges import Exchange, Packed
from triton_operator.inspection.subject import OTHER_KERNELS


@pytest.mark.parametrize(
    ("data_type", "ours", "theirs", "agree"),
    [
        ("FP32", [10, 0.001], [10.05, -0.002], True),
        ("FP32", [10, 1], [10, 1.5], False),
        ("FP32", [-1e30, 1], [-1e30, 1.5], False),
        ("FP32", [0, 0], [1e-7, 0], True),
        ("FP16", [1, 2], [1, math.nan], False),
        ("FP32", [math.nan, -math.inf, 1], [math.nan, -math.inf, 1.001], True),
        ("FP32", [1, 2], [1, 2, 3], False),
        ("INT64", [1, 2, 3], [1, 2, 4], False),
        ("INT64", [0] * 100, [1] + [0] * 99, True),
        ("BYTES", ["cat"], ["dog"], False),
    ],
)
def test_rounding_is_allowed_and_nothing_else(data_type, ours, theirs, agree):
    here, there = (Packed.of("y", data_type, [len(values)], values) for values in (ours, theirs))
    assert (Exchange((), (here,), OTHER_KERNELS).difference({"y": there}) is None) == agree
