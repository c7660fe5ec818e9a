"""Exports a torch module or program as an ONNX file that Triton's runtime loads."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from onnxscript import ir
from torch.utils import _pytree

from triton_operator.conversion.export.checks import add_checks, assert_indexes, keeping_assertions
from triton_operator.conversion.export.corrections import correct_operators
from triton_operator.conversion.export.guards import Guard
from triton_operator.conversion.recipe import WITHOUT_ONNX, cannot_convert
from triton_operator.inspection.failures import cause
from triton_operator.inspection.samples import Array

MODEL = "model.onnx"
# The oldest Triton that the chart supports reads up to opset 22 and IR version 10, which torch writes.
_OPSET = 20
# Writing weights into the file itself takes memory for three more copies of them.
_MAX_INLINE_WEIGHTS = 128 << 20
# A weight that starts at such an offset can be mapped, and need not be read.
_ALIGNMENT = 64 << 10
T = TypeVar("T")


class Traceable(torch.nn.Module):
    """Makes a module to trace of a function that takes tensors by name. `model` has the weights that it uses."""

    def __init__(
        self, model: Any, names: Sequence[str], forward: Callable[[dict[str, torch.Tensor]], Any]
    ) -> None:
        super().__init__()
        self.model, self._names, self._forward = model, names, forward

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._forward(dict(zip(self._names, tensors, strict=True)))


def warm_up() -> None:
    """Exports a tiny model, so that forked workers inherit the hundreds of modules that this imports."""
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it would tell the operator's log of torchvision
    _onnx_of(trace(torch.nn.Linear(2, 2), {"input": torch.ones(2, 2)}, {"input": [0]}), ["input"], ["output"])


def trace(
    module: torch.nn.Module, inputs: Mapping[str, torch.Tensor], axes: Mapping[str, Sequence[int]]
) -> torch.export.ExportedProgram:
    """Exports a module on example inputs. `axes` lists each input's axes that are to take any size, if they can."""
    arguments = tuple(inputs.values())
    shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for name, tensor in inputs.items():
        shapes[tensor] = dict.fromkeys(axes[name], torch.export.Dim.AUTO)
    with torch.no_grad():
        return _explained(
            "torch.export", lambda: torch.export.export(module, arguments, dynamic_shapes=shapes)
        )


def save(
    program: torch.export.ExportedProgram,
    path: Path,
    inputs: Sequence[str],
    outputs: Sequence[str],
    guards: Sequence[Guard],
    *,
    checks_values: bool = False,
    amend: Callable[[Any], None] = lambda graph: None,
    metadata: Mapping[str, str] = {},
) -> Any:
    """Writes a program as an ONNX file, with its weights beside it if they are large, and gives the graph.

    The file fails on sizes that fail one of the `guards`. `checks_values` is for a file that clients may send any
    values to. That file also fails on the values that torch would reject, such as a negative index, and follows torch
    on unusual ones, such as a mask of zeros.
    """
    if checks_values:
        assert_indexes(program)
        correct_operators(program)
    with ExitStack() as patches:
        assertions = patches.enter_context(keeping_assertions()) if checks_values else []
        exported = _onnx_of(program, inputs, outputs)
    graph = exported.model.graph
    add_checks(graph, guards, assertions)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with which the same model would give other bytes elsewhere
    graph.metadata_props.clear()
    exported.model.metadata_props.update(metadata)
    _fix_constant_axes(graph)
    amend(graph)
    _free_names(graph)
    write(exported.model, path)
    return graph


def write(model: Any, path: Path) -> None:
    """Writes an ONNX model, with its weights in a file beside it if they are large."""
    graph = model.graph
    if sum(each.const_value.nbytes for each in graph.initializers.values()) > _MAX_INLINE_WEIGHTS:
        _move_weights(graph, path.with_name(f"{path.name}.data"))
    ir.save(model, path)


def _fix_constant_axes(graph: Any) -> None:
    """Gives fixed axes their sizes. Torch writes an axis that it found to be 3 as a variable axis with the name "3"."""
    for value in (each for each in (*graph.inputs, *graph.outputs) if each.shape is not None):
        value.shape = ir.Shape([int(str(size)) if str(size).isdigit() else size for size in value.shape])


def _move_weights(graph: Any, path: Path) -> None:
    """Moves the large weights to a file. The library's own writer renames across folders, which the sandbox forbids."""
    with path.open("wb") as file:
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor.nbytes >= _ALIGNMENT:
                offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                file.write(tensor.tobytes())
                value.const_value = ir.ExternalTensor(
                    path.name,
                    offset,
                    tensor.nbytes,
                    tensor.dtype,
                    shape=tensor.shape,
                    name=value.name,
                    base_dir=path.parent,
                )


def _free_names(graph: Any) -> None:
    """Renames each inner value that has the name of an input or an output, as `embedding` often does."""
    outer = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for value in (
        *graph.initializers.values(),
        *(each for node in graph.all_nodes() for each in node.outputs),
    ):
        if outer.get(value.name, value) is not value:
            value.name = f"{value.name}.inner"


def shape_of(value: Any) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in value.shape]


def arrays_of(answer: Any) -> list[Array]:
    return [np.asarray(each) for each in _pytree.tree_leaves(answer) if each is not None]


def _onnx_of(program: torch.export.ExportedProgram, inputs: Sequence[str], outputs: Sequence[str]) -> Any:
    return _explained(
        "The export to ONNX",
        lambda: torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs,
            opset_version=_OPSET,
            verbose=False,
        ),
    )


def _explained(step: str, action: Callable[[], T]) -> T:
    try:
        return action()
    except Exception as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        raise cannot_convert(f"{step} fails on this model: {cause(root)}. {WITHOUT_ONNX}") from error
