"""Converts a model for spec.precision FP16: proves it in FP32, and then rewrites its graph and compares the two."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnxscript import ir

from triton_operator.api.rounding import coarse_allowances, largest_of
from triton_operator.conversion.export import half_graph, onnx_file
from triton_operator.conversion.export.half_ranges import unfit_values
from triton_operator.conversion.export.proof import GraphRun, load_converted, recording_runs
from triton_operator.conversion.recipe import Original, Proven, cannot_convert
from triton_operator.errors import StallingError
from triton_operator.inspection.exchanges import FP32_ANSWERS, Exchange, Exchanges, write_exchanges
from triton_operator.inspection.failures import Rejected
from triton_operator.inspection.onnx import IN_FP16
from triton_operator.inspection.recording import pack
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import attempt, is_finite
from triton_operator.limits import MIB

_MOST_RUNS, _TRIAL_RUNS, _TRIAL_BYTES = 64, 3, 8 * MIB
# The proof also tries floats that are far larger than the model's examples, which FP16 need not take.
_ORDINARY, _ORDINARY_FACTOR = 10, 4
# Rounding turns a near tie into another label.
_FLIPPED_LABELS = 0.02
_NOISE = 1e-5


def convert(original: Original, out: Path, threads: int) -> Proven:
    with recording_runs() as recorded:
        proven = original.convert(out)
    path, runs = recorded[0].path, _ordinary(recorded)
    del recorded[:]
    gc.collect()  # the proof's sessions hold a copy of the weights each
    unfit = unfit_values(path, [run.inputs for run in runs], threads)
    model = ir.load(path)
    nodes = half_graph.plan(model.graph, unfit)
    halved, total = (
        sum(node.op_type in half_graph.MULTIPLICATIONS for node in each) for each in (nodes, model.graph)
    )
    if not halved:
        raise _refusal("it has no multiplication by FP32 weights whose values FP16 can hold")
    half_graph.rewrite(model.graph, nodes)
    model.metadata_props[IN_FP16] = "true"
    ir.external_data.load_to_model(model)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)
    onnx_file.write(model, path)
    # Any other graph is the network of a model that has requests for its trial.
    if path.name == onnx_file.MODEL:
        _save_answers(runs, [value.name or "" for value in model.graph.outputs], path.with_name(FP32_ANSWERS))
    del model, nodes
    difference = _difference(path, runs, threads)
    note = (
        f"It computes in FP16, in {halved} of its {total} multiplications and convolutions, and was compared with "
        f"its FP32 form on {len(runs)} requests. That gains speed only on a GPU."
    )
    return replace(proven, difference=proven.difference + difference, notes=(note, *proven.notes))


def _largest_float(arrays: Sequence[Array]) -> float:
    return max((float(np.abs(each).max(initial=0)) for each in arrays if each.dtype.kind == "f"), default=0)


def _ordinary(runs: Sequence[GraphRun]) -> list[GraphRun]:
    """Picks the runs that have finite answers, and floats of about the size of the first, which is the example."""
    limit = max(_ORDINARY, _ORDINARY_FACTOR * _largest_float(runs[0].inputs))
    chosen = [run for run in runs if _largest_float(run.inputs) <= limit and all(map(is_finite, run.outputs))]
    if not chosen:
        raise _refusal("none of its answers is finite")
    return chosen[:: -(-len(chosen) // _MOST_RUNS)]


def _difference(path: Path, runs: Sequence[GraphRun], threads: int) -> float:
    """Returns the largest difference between the FP16 graph's answers and the recorded ones, or refuses the graph."""
    try:
        converted = load_converted(path, threads)
        answers = [attempt(converted, run.inputs) for run in runs]
    except (Rejected, StallingError) as error:
        raise _refusal(f"its FP16 form does not run: {str(error).rstrip('.')}") from None
    largest = 0.0
    for place in range(len(runs[0].outputs)):
        if any(run.outputs[place].shape != got[place].shape for run, got in zip(runs, answers, strict=True)):
            raise _refusal("FP16 changes the shape of an output")
        wanted = np.concatenate([run.outputs[place].ravel() for run in runs])
        got = np.concatenate([answer[place].ravel() for answer in answers])
        largest = max(largest, _output_difference(wanted, got))
    return largest


def _output_difference(wanted: Array, got: Array) -> float:
    if wanted.dtype.kind != "f":
        if (wanted != got).sum() > math.ceil(_FLIPPED_LABELS * wanted.size):
            raise _refusal(
                f"FP16 changes {(wanted != got).mean():.0%} of the labels or integers in an output"
            )
        return 0
    differences, values = np.abs(wanted - got), wanted.tolist()
    if (wrong := ~(differences <= np.array(coarse_allowances(values)) + _NOISE)).any():
        place = int(wrong.argmax())
        raise _refusal(f"FP16 answers {got[place]:.4g} where FP32 answers {wanted[place]:.4g}")
    return float(differences[np.abs(wanted) <= largest_of(values)].max(initial=0))


def _save_answers(runs: Sequence[GraphRun], outputs: Sequence[str], target: Path) -> None:
    """Writes the runs that the trial repeats: those with the largest answers, which are the likeliest to overflow."""
    exchanges, room = list[Exchange](), _TRIAL_BYTES
    for run in sorted(runs, key=lambda run: _largest_float(run.outputs), reverse=True):
        needed = sum(each.nbytes for each in (*run.inputs, *run.outputs))
        if needed <= room and len(exchanges) < _TRIAL_RUNS:
            room -= needed
            inputs = tuple(pack("", np.atleast_1d(each)) for each in run.inputs)
            exchanges.append(Exchange(inputs, tuple(map(pack, outputs, run.outputs))))
    write_exchanges(target, Exchanges(tuple(exchanges)))


def _refusal(problem: str) -> StallingError:
    return cannot_convert(f"The model cannot be served in FP16, because {problem}. Remove spec.precision.")
