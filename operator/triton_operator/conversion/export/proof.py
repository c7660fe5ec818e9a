"""Compares a converted model's answers with those of the library that saved the model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from triton_operator.api.rounding import HUGE
from triton_operator.conversion.recipe import WITHOUT_ONNX, cannot_convert
from triton_operator.errors import StallingError
from triton_operator.inspection import onnx as runtime
from triton_operator.inspection.failures import Rejected
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import Run, attempt

TOLERANCE = 1e-3
_HALF_TOLERANCE = 1e-2


@dataclass(frozen=True)
class GraphRun:
    """One run of a converted graph during a proof."""

    path: Path
    inputs: list[Array]
    outputs: list[Array]


_recorded: ContextVar[list[GraphRun] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording_runs() -> Iterator[list[GraphRun]]:
    """Collects the runs of every graph that `load_converted` opens in the block, whatever kind of proof makes them."""
    runs: list[GraphRun] = []
    token = _recorded.set(runs)
    try:
        yield runs
    finally:
        _recorded.reset(token)


def open_converted(path: Path, threads: int) -> Run:
    """Opens a graph whose runs are not recorded."""
    try:
        return runtime.runner(runtime.load(path, threads))
    except StallingError as error:
        raise cannot_convert(
            f"The converted file is unusable. {error.message.partition(' If it is')[0]}"
        ) from None


def load_converted(path: Path, threads: int) -> Run:
    run = open_converted(path, threads)
    if (runs := _recorded.get()) is None:
        return run

    def recording(inputs: Sequence[Array]) -> list[Array]:
        outputs = run(inputs)
        runs.append(GraphRun(path, [each.copy() for each in inputs], [each.copy() for each in outputs]))
        return outputs

    return recording


def answer_of(converted: Run, inputs: Sequence[Array], asked: str) -> list[Array]:
    """Runs the converted model on inputs that the library answers, and refuses the conversion if it fails."""
    try:
        return list(attempt(converted, inputs))
    except Rejected as error:
        raise mismatch(f"it fails on {asked}: {error}") from None


def compare(
    expected: Sequence[Array],
    got: Sequence[Array],
    asked: str,
    *,
    least_scale: float = 1,
    slack: Sequence[Array] = (),
) -> float:
    """Gives the largest difference between two answers, or refuses the conversion.

    The tolerance is a fraction of an output's largest ordinary value, or of `least_scale` if that is more.
    `slack` has, for each output, a further allowance for each of its values.
    """
    expected, got = ([np.atleast_1d(each) for each in answer] for answer in (expected, got))
    shapes = [[list(each.shape) for each in answer] for answer in (got, expected)]
    if shapes[0] != shapes[1]:
        raise mismatch(f"on {asked}, its outputs have the shapes {shapes[0]}, and the original's {shapes[1]}")
    largest = 0.0
    for wanted, ours, allowance in zip(expected, got, slack or [np.zeros(1)] * len(got), strict=True):
        if wanted.dtype.kind != "f":
            if (differs := (wanted != ours) & (allowance == 0)).any():
                raise mismatch(
                    f"on {asked}, it answers {ours[differs][:8]}, and the original {wanted[differs][:8]}"
                )
            continue
        tolerance = _HALF_TOLERANCE if wanted.dtype == np.float16 else TOLERANCE
        ordinary = np.abs(wanted) < HUGE
        scale = np.abs(wanted[ordinary]).max(initial=least_scale)
        differences = np.abs(wanted.astype(np.float64) - ours)
        close = np.isclose(ours, wanted, rtol=tolerance * ~ordinary, atol=tolerance * scale, equal_nan=True)
        if (differs := ~(close | (differences <= allowance) | np.isinf(allowance))).any():
            raise mismatch(
                f"on {asked}, its answer differs from the original's by {differences[differs].max():.2g}"
            )
        largest = max(largest, float(differences[ordinary & close].max(initial=0)))
    return largest


def mismatch(problem: str) -> StallingError:
    return cannot_convert(
        f"The converted model is wrong: {problem}. {WITHOUT_ONNX} If the original is random, as dropout is, call "
        "eval() before saving it instead."
    )
