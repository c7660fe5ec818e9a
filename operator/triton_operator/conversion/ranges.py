"""Keeps a converted model to the sizes that its export holds for.

An export records one branch of each `if` on a size, and torch refuses the sizes that would take the other.
ONNX has no such ranges, so the file would answer those sizes from the wrong branch.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch

from triton_operator.inspection.findings import MOST_ROWS

_LARGEST = 2**62


@dataclass(frozen=True)
class Range:
    tensor: str
    axis: int
    least: int = 0
    most: int = _LARGEST
    step: int = 1
    remainder: int = 0

    def __str__(self) -> str:
        conditions = {
            f"at least {self.least}": self.least,
            f"at most {self.most}": self.most < _LARGEST,
            f"a multiple of {self.step}" + f" plus {self.remainder}" * bool(self.remainder): self.step > 1,
        }
        return f"the size of axis {self.axis} of {self.tensor} must be " + " and ".join(
            text for text, applies in conditions.items() if applies
        )


def limits_of(bounds: Any) -> tuple[int, int]:
    """Gives the least and the most of one of torch's ranges. Torch enforces no least of 2 or under."""
    return 0 if bounds.lower <= 2 else int(bounds.lower), int(min(bounds.upper, _LARGEST))


def stated(program: torch.export.ExportedProgram, tensors: Mapping[str, torch.Tensor]) -> Iterator[Range]:
    """Gives the range of each variable axis that has one."""
    for name, tensor in tensors.items():
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and (formula := size.node.expr) in program.range_constraints:
                offset, multiple = formula.as_coeff_Add()  # torch allows only A * SYMBOL + B
                step = int(multiple.as_coeff_Mul()[0])
                found = Range(
                    name, axis, *limits_of(program.range_constraints[formula]), step, int(offset) % step
                )
                if found != Range(name, axis):
                    yield found


def most_rows(ranges: Sequence[Range]) -> int:
    return min([MOST_ROWS, *(each.most for each in ranges if each.axis == 0)])


def enforce(graph: ir.Graph, ranges: Sequence[Range]) -> None:
    """Reshapes each input to a size in its range, which fails, by the node's name, unless it has that size."""
    inputs = {value.name: value for value in graph.inputs}
    for number, each in enumerate(ranges):
        value = inputs[each.tensor]
        uses, nodes = tuple(value.uses()), _reshaping(value, each)
        for place, node in enumerate(nodes):
            node.name = node.outputs[0].name = f"range.{number}.{place}"
        nodes[-1].name, checked = str(each), nodes[-1].outputs[0]
        checked.type, checked.shape = value.type, value.shape
        graph.insert_before(graph[0], nodes)
        for user, position in uses:
            user.replace_input_with(position, checked)


def _reshaping(value: ir.Value, wanted: Range) -> list[ir.Node]:
    nodes, free = [], Range(wanted.tensor, wanted.axis)
    assert value.shape is not None
    axes = [wanted if axis == wanted.axis else free for axis in range(len(value.shape))]

    def add(operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        nodes.append(ir.node(operator, inputs, attributes))
        return nodes[-1].outputs[0]

    least, most, step, remainder = (
        add("Constant", value_ints=[getattr(axis, field) for axis in axes])
        for field in ("least", "most", "step", "remainder")
    )
    shape = add("Min", add("Max", add("Shape", value), least), most)
    rounded_up = add("Add", shape, add("Mod", add("Sub", remainder, shape), step))
    add("Reshape", value, rounded_up, allowzero=1)
    return nodes
