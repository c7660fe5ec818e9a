"""Keeps a converted model to the sizes that its export holds for.

An export records one branch of each `if` on a size, and torch refuses the sizes that would take the other.
ONNX has no such ranges, so the file would answer those sizes from the wrong branch.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from triton_operator.inspection.findings import MOST_ROWS, Batching
from triton_operator.inspection.rows import judge_batching
from triton_operator.inspection.subject import Subject

_LARGEST = 2**62


@dataclass(frozen=True)
class Range:
    tensor: str
    axis: int
    least: int
    most: int

    def __str__(self) -> str:
        sizes = f"from {self.least} to {self.most}"
        if self.least == 1 or self.most == _LARGEST:
            sizes = f"of at most {self.most}" if self.least == 1 else f"of at least {self.least}"
        return f"axis {self.axis} of {self.tensor} must have a size {sizes}"


def limits_of(bounds: Any) -> tuple[int, int]:
    """Gives the least and the most of one of torch's ranges, which states 2 for an axis that may be 1."""
    return 1 if bounds.lower <= 2 else int(bounds.lower), int(min(bounds.upper, _LARGEST))


def to_enforce(
    program: torch.export.ExportedProgram, tensors: Mapping[str, torch.Tensor], original: Subject
) -> list[Range]:
    """Leaves out the limit on rows that do not affect each other, as each is answered as if it were alone."""
    ranges = [each for each in _stated(program, tensors) if (each.least, each.most) != (1, _LARGEST)]
    if rows := [each.most for each in ranges if each.axis == 0]:
        start = original.shapes, original.style
        within = Subject(original.run, original.examples, start, min(*rows, MOST_ROWS))
        if judge_batching(within, deterministic=True)[0] is Batching.SAFE:
            return [each for each in ranges if each.axis]
    return ranges


def _stated(program: torch.export.ExportedProgram, tensors: Mapping[str, torch.Tensor]) -> Iterator[Range]:
    for name, tensor in tensors.items():
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and size.node.expr in program.range_constraints:
                yield Range(name, axis, *limits_of(program.range_constraints[size.node.expr]))


def enforce(graph: ir.Graph, ranges: Sequence[Range]) -> None:
    """Reshapes each input to the nearest size in its range, which fails, by the node's name, for any other."""
    inputs = {value.name: value for value in graph.inputs}
    for number, each in enumerate(ranges):
        value, uses = inputs[each.tensor], tuple(inputs[each.tensor].uses())
        assert value.shape is not None
        axes = range(len(value.shape))
        least = ir.node("Constant", [], {"value_ints": [each.least * (axis == each.axis) for axis in axes]})
        most = ir.node(
            "Constant", [], {"value_ints": [each.most if axis == each.axis else _LARGEST for axis in axes]}
        )
        shape = ir.node("Shape", [value])
        raised = ir.node("Max", [*shape.outputs, *least.outputs])
        lowered = ir.node("Min", [*raised.outputs, *most.outputs])
        checked = ir.node("Reshape", [value, *lowered.outputs], {"allowzero": 1}, name=str(each))
        nodes = [least, most, shape, raised, lowered, checked]
        for place, node in enumerate(nodes):
            node.name = node.name or f"range.{number}.{place}"
            node.outputs[0].name = f"range.{number}.{place}"
        checked.outputs[0].type, checked.outputs[0].shape = value.type, value.shape
        graph.insert_before(graph[0], nodes)
        for user, position in uses:
            user.replace_input_with(position, checked.outputs[0])
