"""Compares a converted model's answers with the original's."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from triton_operator.conversion.recipe import cannot_convert
from triton_operator.errors import StallingError
from triton_operator.inspection import onnx as runtime
from triton_operator.inspection.failures import Rejected
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import Run, attempt

TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2
# A few huge values, such as those that mask logits, must not hide differences in the others.
_HUGE = 1e4


def load_converted(path: Path, threads: int) -> Run:
    try:
        return runtime.runner(runtime.load(path, threads))
    except StallingError as error:
        raise cannot_convert(
            f"The converted file is unusable. {error.message.partition(' If it is')[0]}"
        ) from None


def compare_runs(original: Run, converted: Run, requests: Sequence[Sequence[Array]]) -> float:
    """Gives the largest difference on the requests, or refuses the conversion."""
    largest = 0.0
    for inputs in requests:
        asked = f"inputs of shape {', '.join(str(list(each.shape)) for each in inputs)}"
        try:
            got = attempt(converted, inputs)
        except Rejected as error:
            raise mismatch(f"it fails on {asked}: {error}") from None
        largest = max(largest, compare(attempt(original, inputs), got, asked))
    return largest


def compare(expected: Sequence[Array], got: Sequence[Array], asked: str) -> float:
    """The tolerance is a fraction of an output's largest ordinary value, or of 1 if that is more."""
    expected, got = ([np.atleast_1d(each) for each in answer] for answer in (expected, got))
    shapes = [[list(each.shape) for each in answer] for answer in (got, expected)]
    if shapes[0] != shapes[1]:
        raise mismatch(f"on {asked}, its outputs have the shapes {shapes[0]}, and the original's {shapes[1]}")
    largest = 0.0
    for wanted, ours in zip(expected, got, strict=True):
        if wanted.dtype.kind != "f":
            if not np.array_equal(wanted, ours):
                raise mismatch(
                    f"on {asked}, it answers {ours.ravel()[:8]}, and the original {wanted.ravel()[:8]}"
                )
            continue
        tolerance = _HALF_TOLERANCE if wanted.dtype == np.float16 else TOLERANCE
        ordinary = np.abs(wanted) < _HUGE
        scale = np.abs(wanted[ordinary]).max(initial=1)
        differences = np.abs(wanted.astype(np.float64) - ours)
        close = np.isclose(ours, wanted, rtol=tolerance * ~ordinary, atol=tolerance * scale, equal_nan=True)
        if not close.all():
            raise mismatch(
                f"on {asked}, its answer differs from the original's by {differences[~close].max():.2g}"
            )
        largest = max(largest, float(differences[ordinary].max(initial=0)))
    return largest


def mismatch(problem: str) -> StallingError:
    return cannot_convert(
        f"The converted model is wrong: {problem}. If the original is random, as dropout is, call eval() before "
        "saving it. Otherwise export it to ONNX yourself, or serve it with a model.py for the Python backend."
    )
