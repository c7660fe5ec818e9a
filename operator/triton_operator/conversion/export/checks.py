"""Makes an ONNX graph reject what torch rejects: sizes that fail a guard, and values that fail an assertion."""

import ast
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _core, _fx_passes

from triton_operator.conversion.export.guards import Guard, size_assertion, user_inputs
from triton_operator.conversion.recipe import cannot_convert

_ATEN = torch.ops.aten
_ASSERTIONS = (_ATEN._assert_async, _ATEN._assert_scalar)
# Torch rejects a negative index to these, where ONNX counts from the end. Each has the index at this position.
_INDEXED = {
    _ATEN.embedding: 1, _ATEN.embedding_bag: 1, _ATEN.one_hot: 0, _ATEN.index_select: 2, _ATEN.gather: 2,
    _ATEN.scatter: 2, _ATEN.scatter_: 2, _ATEN.scatter_add: 2, _ATEN.scatter_add_: 2, _ATEN.scatter_reduce: 2,
    _ATEN.scatter_reduce_: 2, _ATEN.index_add: 2, _ATEN.index_add_: 2, _ATEN.index_copy: 2, _ATEN.index_copy_: 2,
}  # fmt: skip
_ARITHMETIC = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Mod: "Mod", ast.Pow: "Pow"}
_COMPARISONS = {
    ast.Lt: "Less",
    ast.LtE: "LessOrEqual",
    ast.Gt: "Greater",
    ast.GtE: "GreaterOrEqual",
    ast.Eq: "Equal",
}
_ROUNDINGS = {"math.floor": "Floor", "math.ceil": "Ceil", "round": "Round", "math.trunc": "Identity"}
_INT, _FLOAT, _BOOL = ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.BOOL


def assert_indexes(program: torch.export.ExportedProgram) -> None:
    """Writes out, as assertions in the program, the checks that torch's kernels make of an index.

    ONNX Runtime rejects an index that is too large only on a CPU. On a GPU, its Gather answers with zeros.
    """
    graph = program.graph
    tensors = (each for each in user_inputs(program).values() if isinstance(each, torch.Tensor))
    if all(each.is_floating_point() for each in tensors):
        return

    def add(comparison: Any, index: Any, bound: int, message: str) -> None:
        holds = graph.call_function(_ATEN.all.default, (graph.call_function(comparison, (index, bound)),))
        graph.call_function(_ATEN._assert_async.msg, (holds, message))

    for node in list(graph.nodes):
        operator = getattr(node.target, "overloadpacket", None)
        with graph.inserting_before(node):
            for index, size in _indexes_of_fixed_axes(operator, node.args):
                add(_ATEN.lt.Scalar, index, size, f"an index must be below {size}")
                if operator is _ATEN.index:
                    add(_ATEN.ge.Scalar, index, -size, f"an index must be at least {-size}")
            if operator in _INDEXED:
                add(_ATEN.ge.Scalar, node.args[_INDEXED[operator]], 0, "an index must not be negative")
                if operator is _ATEN.one_hot and len(node.args) > 1 and node.args[1] != -1:
                    add(
                        _ATEN.lt.Scalar,
                        node.args[0],
                        node.args[1],
                        "a class must be below the number of classes",
                    )
    program.graph_module.recompile()


def _indexes_of_fixed_axes(operator: Any, arguments: Sequence[Any]) -> list[tuple[Any, int]]:
    """Lists each index that a call applies to an axis of a fixed size, such as a table's, with that size."""
    if operator is _ATEN.index:
        by_axis = {axis: index for axis, index in enumerate(arguments[1]) if index is not None}
    elif operator in _INDEXED and operator is not _ATEN.one_hot:
        position = _INDEXED[operator]
        by_axis = {arguments[1] if position == 2 else 0: arguments[position]}
    else:
        return []
    shape = arguments[0].meta["val"].shape
    has_mask = any(index.meta["val"].dtype in (torch.bool, torch.uint8) for index in by_axis.values())
    if has_mask or not shape:
        return []
    return [(index, shape[axis]) for axis, index in by_axis.items() if isinstance(shape[axis], int)]


@contextmanager
def keeping_assertions() -> Iterator[list[str]]:
    """Makes the ONNX exporter keep a program's assertions about values, which it has no option for.

    Each condition becomes a further output of the graph, and the yielded list gets its message. Should a later torch
    work otherwise, no assertion is kept, and the proof refuses the models that need one.
    """
    messages: dict[str, str] = {}
    kept: list[str] = []
    remove, translate = _fx_passes.remove_assertion_nodes, _core._exported_program_to_onnx_program

    def note(module: Any) -> Any:
        for node in module.graph.nodes:
            is_assertion = getattr(node.target, "overloadpacket", None) in _ASSERTIONS
            if is_assertion and hasattr(node.args[0], "name") and size_assertion(node) is None:
                messages[node.args[0].name] = str((*node.args, "an assertion of the model failed")[1])[:200]
        return remove(module)

    def translate_and_keep(*arguments: Any, **options: Any) -> Any:
        exported = translate(*arguments, **options)
        graph = exported.model.graph
        for value in [value for node in graph for value in node.outputs if value.name in messages]:
            condition = ir.node("Cast", [value], {"to": _BOOL})
            graph.append(condition)
            condition.outputs[0].dtype = _BOOL
            graph.outputs.append(condition.outputs[0])
            kept.append(messages[str(value.name)])
        return exported

    with (
        mock.patch.object(_fx_passes, "remove_assertion_nodes", note),
        mock.patch.object(_core, "_exported_program_to_onnx_program", translate_and_keep),
    ):
        yield kept


def add_checks(graph: ir.Graph, guards: Sequence[Guard], assertions: Sequence[str] = ()) -> None:
    """Makes an optimised graph check its guards, and the conditions that `keeping_assertions` left as its last outputs.

    The optimiser must have run already, since it takes the guards for granted and would remove the checks.
    """
    checks = _Checks(graph)
    for message in reversed(assertions):
        checks.require(graph.outputs.pop(), message)
    for guard in guards:
        checks.require(checks.translate(ast.parse(guard.code, mode="eval").body), guard.message)
    checks.gate_outputs()


def reject_nan(graph: ir.Graph, indexes: Sequence[int]) -> None:
    """Makes a graph, which may have checks already, fail if one of these inputs holds a NaN."""
    checks = _Checks(graph, "nan_check")
    for value in (graph.inputs[index] for index in indexes):
        checks.require(checks.has_no_nan(value), f"{value.name} must not hold NaN")
    checks.gate_outputs()


class _Checks:
    """Adds nodes to a graph. Each check has a Reshape that fails unless its condition holds, and is named after it.

    ONNX Runtime gives the name of a node that failed, which so becomes the error's message.
    """

    def __init__(self, graph: ir.Graph, prefix: str = "check") -> None:
        self._graph, self._prefix = graph, prefix
        self._zeros: dict[str, ir.Value] = {}
        self._numbers = itertools.count()

    def require(self, condition: ir.Value, message: str) -> None:
        one = self._add("Constant", value_ints=[1])
        failed = self._add("Reshape", self._add("Cast", self._add("Not", condition), to=_INT), one)
        zero = self._add("Reshape", failed, self._add("Add", failed, one))
        while message in self._zeros:  # names must be unique
            message += "."
        self._graph[-1].name, self._zeros[message] = message, zero

    def has_no_nan(self, value: ir.Value) -> ir.Value:
        count = self._add("ReduceSum", self._add("Cast", self._add("IsNaN", value), to=_FLOAT), keepdims=0)
        return self._add("Not", self._add("Cast", count, to=_BOOL))

    def gate_outputs(self) -> None:
        """Makes every output depend on every check, by adding their zeros to its shape."""
        if not self._zeros:
            return
        zero, *others = self._zeros.values()
        for other in others:
            zero = self._add("Add", zero, other)
        for place, value in enumerate(self._graph.outputs):
            gated = self._add(
                "Reshape", value, self._add("Add", self._add("Shape", value), zero), allowzero=1
            )
            gated.type, gated.shape = value.type, value.shape
            gated.name, value.name = value.name, f"{value.name}.before_{self._prefix}"
            self._graph.outputs[place] = gated

    def _add(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(operator, inputs, attributes)
        node.name = node.outputs[0].name = f"{self._prefix}.{next(self._numbers)}"
        self._graph.append(node)
        return node.outputs[0]

    def _typed(self, kind: ir.DataType, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        value = self._add(operator, *inputs, **attributes)
        value.dtype = kind
        return value

    def _alike(self, *operands: ast.expr, floats: bool = False) -> list[ir.Value]:
        """Translates operands, and makes floats of them all if one is a float."""
        values = [self.translate(each) for each in operands]
        if floats or any(each.dtype == _FLOAT for each in values):
            return [self._typed(_FLOAT, "Cast", each, to=_FLOAT) for each in values]
        return values

    def translate(self, code: ast.expr) -> ir.Value:
        """Adds the nodes that compute a Python expression over sizes."""
        match code:
            case ast.Constant(bool() as value):
                return self._typed(_BOOL, "Constant", value=ir.tensor([value], _BOOL))
            case ast.Constant(int() as value):
                return self._typed(_INT, "Constant", value_ints=[value])
            case ast.Constant(float() as value):
                return self._typed(_FLOAT, "Constant", value_floats=[value])
            case ast.Subscript(
                ast.Subscript(ast.Name("sizes"), ast.Constant(int(index))), ast.Constant(int(axis))
            ):
                return self._typed(_INT, "Shape", self._graph.inputs[index], start=axis, end=axis + 1)
            case ast.UnaryOp(ast.USub() | ast.Not() as operator, operand):
                inner = self.translate(operand)
                return self._typed(
                    inner.dtype or _BOOL, "Not" if isinstance(operator, ast.Not) else "Neg", inner
                )
            case ast.BoolOp(operator, operands):
                return self._all_of("And" if isinstance(operator, ast.And) else "Or", self._alike(*operands))
            case ast.Compare(first, operators, others):
                pairs = zip(operators, [first, *others], others, strict=False)
                return self._all_of("And", [self._compared(*pair) for pair in pairs])
            case ast.BinOp():
                return self._computed(code)
            case ast.Call():
                return self._called(code)
        raise _not_understood(code)

    def _all_of(self, operator: str, conditions: Sequence[ir.Value]) -> ir.Value:
        joined, *others = conditions
        for other in others:
            joined = self._typed(_BOOL, operator, joined, other)
        return joined

    def _compared(self, operator: ast.cmpop, left: ast.expr, right: ast.expr) -> ir.Value:
        if isinstance(operator, ast.NotEq):
            return self._typed(_BOOL, "Not", self._compared(ast.Eq(), left, right))
        return self._typed(_BOOL, _COMPARISONS[type(operator)], *self._alike(left, right))

    def _computed(self, code: ast.BinOp) -> ir.Value:
        left, right = self._alike(code.left, code.right, floats=isinstance(code.op, ast.Div))
        kind = left.dtype or _INT
        if isinstance(code.op, ast.Div):
            return self._typed(_FLOAT, "Div", left, right)
        if isinstance(code.op, ast.FloorDiv | ast.Mod):
            if kind != _INT:
                raise _not_understood(code)
            # An integer division by zero would kill an older runtime, and Triton with it.
            is_zero = self._add("Equal", right, self._add("Constant", value_ints=[0]))
            right = self._add("Add", right, self._add("Cast", is_zero, to=_INT))
        if isinstance(code.op, ast.FloorDiv):  # ONNX's Div rounds towards zero, and its Mod as Python's does
            return self._typed(_INT, "Div", self._add("Sub", left, self._add("Mod", left, right)), right)
        if type(code.op) not in _ARITHMETIC:
            raise _not_understood(code)
        return self._typed(kind, _ARITHMETIC[type(code.op)], left, right)

    def _called(self, code: ast.Call) -> ir.Value:
        function = ast.unparse(code.func).removeprefix("torch.sym_").removeprefix("torch._sym_")
        if function in ("min", "max", "abs"):
            values = self._alike(*code.args)
            return self._typed(values[0].dtype or _INT, function.title(), *values)
        if len(code.args) != 1 or function not in ("float", "sqrt", "math.sqrt", *_ROUNDINGS):
            raise _not_understood(code)
        (value,) = self._alike(*code.args, floats=True)
        if function in _ROUNDINGS:
            return self._typed(_INT, "Cast", self._add(_ROUNDINGS[function], value), to=_INT)
        return value if function == "float" else self._typed(_FLOAT, "Sqrt", value)


def _not_understood(code: ast.expr) -> Exception:
    return cannot_convert(
        f"The export holds only under a condition with {ast.unparse(code)[:200]}, which cannot be checked in ONNX. "
        "Export it with fixed sizes for those axes."
    )
