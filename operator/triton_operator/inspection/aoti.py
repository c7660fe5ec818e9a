"""Inspects an AOTInductor package, and never runs it on sizes that it was not compiled for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from triton_operator.api.tensors import DataType
from triton_operator.errors import Reason, invalid_artifact
from triton_operator.inspection.aoti_package import AxisRange, Input, SharedAxis, is_batch, read_package
from triton_operator.inspection.binding import positions
from triton_operator.inspection.failures import CannotCheck, cause
from triton_operator.inspection.findings import MOST_ROWS, VARIABLE, Batching, Example, Findings, Port
from triton_operator.inspection.probes import probe
from triton_operator.inspection.samples import Array
from triton_operator.inspection.subject import Run, Subject, find_start
from triton_operator.inspection.tensors import require_supported, to_array

# For axes that must agree, if neither an example nor an upper bound gives a size.
_USUAL_SIZE = 128


@dataclass(frozen=True)
class Loaded:
    """A package that torch has loaded, with the sizes that it was compiled for."""

    loader: Any
    inputs: tuple[Input, ...]
    shared: tuple[tuple[SharedAxis, ...], ...]


def warm_up() -> None:
    torch.set_num_threads(1)  # a thread pool does not survive a fork


def load(path: Path, threads: int) -> Loaded:
    torch.set_num_threads(threads)
    try:
        loader = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
    except RuntimeError as error:
        raise CannotCheck(
            Reason.INVALID_ARTIFACT,
            f"{path.name} does not load in torch {torch.__version__}: {cause(error)}.",
        ) from error
    package = read_package(path)
    return Loaded(loader, package.inputs, package.shared)


def runner(loaded: Loaded, findings: Findings | None = None) -> Run:
    def run(arrays: Sequence[Array]) -> list[Array]:
        for index, (array, wanted) in enumerate(zip(arrays, loaded.inputs, strict=True)):
            if array.ndim != len(wanted.axes) or not all(map(AxisRange.takes, wanted.axes, array.shape)):
                raise ValueError(f"INPUT__{index} was exported for [{', '.join(map(str, wanted.axes))}]")
        for group in loaded.shared:
            if len({each.number(arrays[each.input].shape[each.axis]) for each in group}) > 1:
                raise ValueError(f"the sizes of {_described(group)} do not agree")
        return [to_array(each) for each in loaded.loader.run([torch.from_numpy(array) for array in arrays])]

    return run


def inspect(loaded: Loaded, examples: Sequence[Example], hints: Sequence[Example] = ()) -> Findings:
    """Leaves an axis variable only where Triton can keep requests within the range that it was exported for."""
    names = [each.name for each in examples or hints]
    given = dict(zip(positions(names), examples or hints, strict=True))
    firsts = [each.axes[0] for each in loaded.inputs]
    findings = None
    ties_rows = any(each.axis == 0 for group in loaded.shared if not is_batch(group) for each in group)
    if not ties_rows and all(axis.least == 1 and axis.most != 1 for axis in firsts):
        findings = _probe(loaded, given, rows=min(MOST_ROWS, *(axis.most or MOST_ROWS for axis in firsts)))
    if findings and findings.batching is not Batching.NO_BATCH_AXIS:
        findings = replace(findings, batching=Batching.SAFE)  # within one request, which is all that it gets
    else:
        findings = _probe(loaded, given, rows=None)
    if not all(port.shape for port in findings.outputs):
        raise invalid_artifact("An output is a scalar, which Triton cannot pass. Export it with one axis.")
    notes = [
        f"Axis {axis} of {port.name} takes {limits}, and is fixed at {size} since Triton can enforce no range."
        for port, each in zip(findings.inputs, loaded.inputs, strict=True)
        for axis, (size, limits) in enumerate(zip(port.shape, each.axes, strict=True))
        if size != VARIABLE and limits.least != limits.most and not limits.is_free and not hints
    ]
    notes += [
        f"The sizes of {_described(group)} must agree. Triton cannot enforce that, so they are fixed. "
        "spec.exampleInputs chooses the sizes."
        for group in loaded.shared
        if findings.inputs[group[0].input].shape[group[0].axis] != VARIABLE and not hints
    ]
    return replace(
        findings,
        batching_evidence="the backend would give each caller the whole batch",
        gathers=False,
        used_hints=not examples,
        needs_cpu=True,
        notes=("Read the types and the ranges of sizes from the file, and ran the model.", *notes),
    )


def _probe(loaded: Loaded, given: dict[int, Example], rows: int | None) -> Findings:
    """Probes a loaded package. With `rows`, the first axis is Triton's batch, which max_batch_size bounds."""
    examples = [
        _example(index, each, given.get(index), batched=rows is not None)
        for index, each in enumerate(loaded.inputs)
    ]
    for group in loaded.shared:
        if not (rows and is_batch(group)):
            _fix_sizes(group, examples, loaded.inputs, given)
    require_supported(examples)
    run = runner(loaded)
    subject = Subject(run, examples, find_start(run, examples), most_rows=rows or MOST_ROWS)
    names = [f"OUTPUT__{index}" for index in range(len(subject.answer))]
    veto = None if rows else (Batching.NO_BATCH_AXIS, "")
    findings = probe(subject, names, may_be_random=None, declared=True, veto=veto)
    return replace(findings, outputs=_widened(findings.outputs, subject))


def _fix_sizes(
    group: Sequence[SharedAxis], examples: list[Example], inputs: Sequence[Input], given: dict[int, Example]
) -> None:
    """Gives axes that must agree fixed sizes in `examples`: those of a given example, or else the largest that fit."""
    ranges = {each: inputs[each.input].axes[each.axis] for each in group}
    stated = [
        each.number(shape[each.axis])
        for each in group
        for shape in [given[each.input].shape if each.input in given else ()]
        if len(shape) > each.axis and shape[each.axis] != VARIABLE
    ]
    most = min((each.number(axis.most) for each, axis in ranges.items() if axis.most), default=None)
    least = max(each.number(axis.least) for each, axis in ranges.items())
    usual = max(least, 1 if is_batch(group) else _USUAL_SIZE) if most is None else most
    number = next(
        (
            int(each)
            for each in stated
            if all(axis.takes(shared.size(int(each))) for shared, axis in ranges.items())
        ),
        int(usual),
    )
    for each in group:
        shape = list(examples[each.input].shape)
        shape[each.axis] = each.size(number)
        examples[each.input] = replace(examples[each.input], shape=tuple(shape))


def _described(group: Sequence[SharedAxis]) -> str:
    return " and ".join(f"axis {each.axis} of INPUT__{each.input}" for each in group)


def _widened(outputs: Sequence[Port], subject: Subject) -> tuple[Port, ...]:
    """Finds the axes that vary with an input's. The probes resize only the first of a model that states its own."""

    def grown(shape: Sequence[int], stated: Sequence[int]) -> tuple[int, ...]:
        return shape[0], *(
            size + (free == VARIABLE) for size, free in zip(shape[1:], stated[1:], strict=True)
        )

    larger = tuple(map(grown, subject.shapes, (example.shape for example in subject.examples)))
    answer = subject.try_run(subject.sample(larger)) or subject.answer
    return tuple(
        replace(
            port, shape=tuple(a if a == b else VARIABLE for a, b in zip(port.shape, array.shape, strict=True))
        )
        for port, array in zip(outputs, answer, strict=True)
    )


def _example(index: int, wanted: Input, given: Example | None, *, batched: bool) -> Example:
    stated = given.shape if given and len(given.shape) == len(wanted.axes) else (VARIABLE,) * len(wanted.axes)
    shape = [
        VARIABLE if axis.is_free else size if axis.takes(size) else axis.most or axis.least
        for axis, size in zip(wanted.axes, stated, strict=True)
    ]
    data = given.data if given and given.data_type == wanted.data_type else None
    return Example(
        f"INPUT__{index}",
        cast(DataType, wanted.data_type),
        (VARIABLE if batched else shape[0], *shape[1:]),
        data,
    )
