"""Proves a model that takes tensors: where the original answers, the answers agree, and where it fails, both fail."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from triton_operator.conversion.export.proof import answer_of, compare, mismatch
from triton_operator.conversion.export.varied_inputs import Probe, nudged, off_zero
from triton_operator.errors import StallingError
from triton_operator.inspection.failures import Rejected
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import Run, attempt

_NUDGES = 6
_SLACK_FACTOR = 4
# A model's outputs may all be tiny, and must still be right.
_LEAST_SCALE = 0.01


def compare_on(original: Run, converted: Run, probes: Iterable[Probe]) -> tuple[float, list[Probe]]:
    """Gives the largest difference and the probes that both models answered, or refuses the conversion."""
    largest, answered = 0.0, []
    for probe in probes:
        try:
            expected = attempt(original, probe.inputs)
        except Rejected as error:
            _require_failure(converted, probe, error)
            continue
        got = answer_of(converted, probe.inputs, str(probe))
        try:
            difference = compare(expected, got, str(probe), least_scale=_LEAST_SCALE)
        except StallingError:
            if not _is_repeatable(original, probe, expected):
                raise
            slack = _slack(original, probe, expected)
            difference = compare(expected, got, str(probe), least_scale=_LEAST_SCALE, slack=slack)
        # The status gives a difference for inputs of ordinary size, which is the kind that clients send.
        largest = largest if probe.kind.startswith(("large", "huge")) else max(largest, difference)
        answered.append(probe)
    return largest, answered


def _require_failure(converted: Run, probe: Probe, error: Rejected) -> None:
    with suppress(Rejected):
        attempt(converted, probe.inputs)
        raise mismatch(f"it answers {probe}, which the original rejects ({str(error)[:200]})")


def _is_repeatable(original: Run, probe: Probe, expected: Sequence[Array]) -> bool:
    again = attempt(original, probe.inputs)
    return all(not _moved(first, second).any() for first, second in zip(expected, again, strict=True))


def _slack(original: Run, probe: Probe, expected: Sequence[Array]) -> list[Array]:
    """Gives the difference that rounding explains in each value of the answer.

    On zeros, a normalisation of a constant magnifies rounding errors, anywhere in an output. A value that jumps at
    zero, as a sign does, adds no slack. Such a value moves about as far on a far smaller step.
    """
    if not probe.is_exact:
        return _sensitivity(original, partial(nudged, probe.inputs), expected)
    if probe.kind != "zeros":
        return []
    rounding, far_less = (
        _sensitivity(original, partial(off_zero, probe.inputs, power=power), expected) for power in (1, 2)
    )
    return [
        np.asarray(each[less < each / 100].max(initial=0))
        for each, less in zip(rounding, far_less, strict=True)
    ]


def _sensitivity(
    original: Run, nudge: Callable[[int], list[Array]], expected: Sequence[Array]
) -> list[Array]:
    """Measures how far each value of the original's answer moves on the inputs that `nudge` gives for a few seeds."""
    slack = [np.zeros(np.shape(np.atleast_1d(each))) for each in expected]
    for seed in range(_NUDGES):
        with suppress(Rejected):
            answer = attempt(original, nudge(seed))
            slack = [
                np.maximum(allowance, _SLACK_FACTOR * _moved(first, second))
                for allowance, first, second in zip(slack, expected, answer, strict=True)
            ]
    return slack


def _moved(first: Array, second: Array) -> Array:
    first, second = np.atleast_1d(first), np.atleast_1d(second)
    if first.shape != second.shape:
        return np.zeros(first.shape)
    if first.dtype.kind != "f":
        return np.asarray(first != second, np.float64)
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return np.where(
        same, 0, np.nan_to_num(np.abs(first.astype(np.float64) - second), nan=np.inf, posinf=np.inf)
    )
