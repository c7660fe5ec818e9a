"""Finds the conditions on sizes that an export holds for.

An export records one branch of each `if` on a size, and torch refuses the sizes that would take the other branch.
ONNX has no such conditions, so the file would answer those sizes from the wrong branch. checks.py adds them to it.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.export import _unlift
from torch.export.graph_signature import InputKind
from torch.utils import _pytree
from torch.utils._sympy.printers import PythonPrinter

from triton_operator.inspection.findings import MOST_ROWS

_LARGEST = 2**62
_ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
_SIZE = re.compile(r"sizes\[(\d+)\]\[(\d+)\]")
_BOUND = re.compile(rf"(?:\d+ (?:<|<=|==|>=|>) )?{_SIZE.pattern}(?: (?:<|<=|==|>=|>) \d+)?")

InputShapes = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Guard:
    """A condition on the sizes of the inputs, outside which an export is not known to be right."""

    code: str
    """A Python expression, in which sizes[i][j] is the size of axis j of tensor input i."""
    message: str
    """What a request that fails the guard is told."""
    most_rows: int | None = None
    """For a plain range of a first axis, the most rows that it allows."""

    @property
    def axes(self) -> set[tuple[int, int]]:
        return {(int(tensor), int(axis)) for tensor, axis in _SIZE.findall(self.code)}

    def holds(self, shapes: InputShapes) -> bool:
        try:
            return bool(eval(self.code, {"sizes": shapes, "math": math, "torch": torch}))  # as torch does
        except ZeroDivisionError:
            return False


def guards_of(program: torch.export.ExportedProgram, tensors: Mapping[str, torch.Tensor]) -> list[Guard]:
    """Lists what torch checks before it runs a program, but for the fixed sizes, which ONNX Runtime checks too."""
    names, ranges, guards = list(tensors), {}, []
    for index, (name, tensor) in enumerate(tensors.items()):
        for axis, size in enumerate(tensor.shape):
            ranges[index, axis] = found = _range_of(program, size)
            if isinstance(size, torch.SymInt) and found != _Range():
                guards.append(found.guard(name, index, axis))
    for code in dict.fromkeys([*_torch_guards(program), *_asserted(program, tensors)]):
        described = _SIZE.sub(lambda size: f"{names[int(size[1])]}.shape[{size[2]}]", code)
        guard = Guard(code, f"the sizes must satisfy {described}")
        if guard.axes and not _follows_from(guard, ranges):
            guards.append(guard)
    return guards


def most_rows(guards: Sequence[Guard]) -> int:
    return min([MOST_ROWS, *(each.most_rows for each in guards if each.most_rows)])


def limits_gathering(guards: Sequence[Guard]) -> bool:
    """Says whether requests that each pass the guards might fail them as one batch, although it has few enough rows."""

    def compares_rows(guard: Guard) -> bool:
        return bool(re.fullmatch(r"sizes\[\d+\]\[0\] == sizes\[\d+\]\[0\]", guard.code))

    on_rows = (guard for guard in guards if any(axis == 0 for _, axis in guard.axes))
    return not all(guard.most_rows or compares_rows(guard) for guard in on_rows)


def limits_of(bounds: Any) -> tuple[int, int]:
    """Gives the least and the most of one of torch's ranges. Torch enforces no least of 2 or under."""
    return 0 if bounds.lower <= 2 else int(bounds.lower), int(min(bounds.upper, _LARGEST))


@dataclass(frozen=True)
class _Range:
    """The sizes from `least` to `most` that leave `remainder` when divided by `step`."""

    least: int = 0
    most: int = _LARGEST
    step: int = 1
    remainder: int = 0

    def guard(self, name: str, index: int, axis: int) -> Guard:
        conditions = {
            f"at least {self.least}": self.least,
            f"at most {self.most}": self.most < _LARGEST,
            f"a multiple of {self.step}" + f" plus {self.remainder}" * bool(self.remainder): self.step > 1,
        }
        size, wanted = f"sizes[{index}][{axis}]", " and ".join(text for text, on in conditions.items() if on)
        return Guard(
            f"{self.least} <= {size} <= {self.most} and {size} % {self.step} == {self.remainder}",
            f"the size of axis {axis} of {name} must be {wanted}",
            self.most if axis == 0 and self.step == 1 else None,
        )


def _range_of(program: torch.export.ExportedProgram, size: Any) -> _Range:
    if not isinstance(size, torch.SymInt):
        return _Range(size, size)
    if (formula := size.node.expr) not in program.range_constraints:
        return _Range()
    offset, multiple = formula.as_coeff_Add()  # torch allows only A * SYMBOL + B
    step = int(multiple.as_coeff_Mul()[0])
    return _Range(*limits_of(program.range_constraints[formula]), step, int(offset) % step)


def _follows_from(guard: Guard, ranges: Mapping[tuple[int, int], _Range]) -> bool:
    """Says whether a guard is a bound on one size that the range of that size already keeps."""
    if not _BOUND.fullmatch(guard.code):
        return False
    ((index, axis),) = guard.axes
    known = ranges[index, axis]
    return all(guard.holds([[size] * (axis + 1)] * (index + 1)) for size in (known.least, known.most))


def _torch_guards(program: torch.export.ExportedProgram) -> Iterator[str]:
    """Gives the code that program.module() checks its inputs with. Torch has no public way to ask for it.

    Should a later torch work otherwise, this finds nothing, and the proof refuses the models that need a guard.
    """
    with mock.patch.object(_unlift, "_convert_guards_code_to_fn", create=True) as make:
        make.return_value = torch.nn.Identity()
        program.module()
    if not make.called:
        return
    codes, paths = make.call_args.args
    values = user_inputs(program).values()
    sources = [
        f"L{_pytree.keystr(path)}"
        for path, value in zip(paths, values, strict=False)
        if isinstance(value, torch.Tensor)
    ]
    for code in codes:
        for index, source in enumerate(sources):
            code = code.replace(f"{source}.size()", f"sizes[{index}]")
        yield code


def size_assertion(node: Any) -> Any:
    """Gives the formula that a node of a program asserts, if that depends on the sizes of the inputs alone."""
    condition = getattr(node.args[0], "meta", {}).get("val") if node.target is _ASSERT_SCALAR else None
    formula = condition.node.expr if isinstance(condition, torch.SymBool) else None
    # Torch's symbols for values, and for sizes that depend on values, start with a u.
    return (
        None
        if formula is None or any(str(each).startswith("u") for each in formula.free_symbols)
        else formula
    )


def _asserted(program: torch.export.ExportedProgram, tensors: Mapping[str, torch.Tensor]) -> Iterator[str]:
    """Gives the conditions on sizes that an export wrote into its graph, where older releases of torch put them."""
    sources: dict[str, str] = {}
    for index, tensor in enumerate(tensors.values()):
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt) and len(size.node.expr.free_symbols) == 1:
                offset, multiple = size.node.expr.as_coeff_Add()
                step, symbol = multiple.as_coeff_Mul()
                code = f"sizes[{index}][{axis}]"
                sources[str(symbol)] = (
                    code if (offset, step) == (0, 1) else f"(({code} - {offset}) // {step})"
                )
    for node in program.graph.nodes:
        if (formula := size_assertion(node)) is not None:
            yield re.sub(
                r"\bs\d+\b", lambda name: sources.get(name[0], name[0]), PythonPrinter().doprint(formula)
            )


def user_inputs(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """Gives the arguments of a program, flattened, by their names in its graph. Tensors have symbolic sizes."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    specs = program.graph_signature.input_specs
    return {each.arg.name: values.get(each.arg.name) for each in specs if each.kind is InputKind.USER_INPUT}
