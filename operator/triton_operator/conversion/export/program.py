"""Converts a torch.export archive, or the pickled module of an MLflow folder."""

import inspect
import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from triton_operator.conversion.export import mlflow_loader, onnx_file
from triton_operator.conversion.export.guards import (
    guards_of,
    limits_gathering,
    limits_of,
    most_rows,
    user_inputs,
)
from triton_operator.conversion.export.nan_inputs import inputs_with_wrong_nan, reject_wrong_nan
from triton_operator.conversion.export.onnx_file import warm_up
from triton_operator.conversion.export.proof import load_converted, mismatch
from triton_operator.conversion.export.tensor_proof import compare_on
from triton_operator.conversion.export.varied_inputs import Probe, varied
from triton_operator.conversion.recipe import Proven, Recipe, cannot_convert
from triton_operator.errors import shortened
from triton_operator.formats.content import Content, content_of
from triton_operator.inspection.failures import Rejected, cause
from triton_operator.inspection.findings import VARIABLE, Example
from triton_operator.inspection.onnx import Exported
from triton_operator.inspection.samples import Array, Shapes, Style, sample
from triton_operator.inspection.subject import Run, attempt, find_start
from triton_operator.inspection.tensors import example_of

__all__ = ["load", "warm_up"]

# Added to the size of every variable axis at once, and to each alone. The last takes an axis down to its least.
_STEPS, _STEPS_ALONE = (0, 1, 3, 4, 14, -(10**9)), (1, 4, -(10**9))
# Sizes are multiplied by these in search of a request that fails each guard.
_FACTORS = (2, 4, 16, 64, 256)
_MOST_VALUES, _MOST_SYMBOLS_ALONE = 1 << 20, 6


def load(recipe: Recipe, root: Path, threads: int) -> "ProgramOriginal":
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    path = root / recipe.path
    content = content_of(path)
    if recipe.options and content in (Content.EXPORTED_PROGRAM, Content.TORCHSCRIPT):
        raise cannot_convert(
            f"The MLflow model's signature has the parameter {min(recipe.options)[:100]}, and only a pickled module "
            "is served with its parameters. Make the value a default of forward, and log the model without params."
        )
    if content is not Content.EXPORTED_PROGRAM:
        return ProgramOriginal(*_export_pickle(recipe, root), threads, pickled=True)
    program = _load(path, lambda: torch.export.load(path))
    _forget_derived_ranges(program)
    return ProgramOriginal(program, _runner(program), threads, pickled=False)


class _StableOrder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Has torch put equal values in the order of their positions, as ONNX does. Torch promises no order for them."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        def sort(values: Any, dim: int = -1, descending: bool = False) -> Any:
            return torch.sort(values, stable=True, dim=dim, descending=descending)

        def top(values: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
            return tuple(each.narrow(dim, 0, k).contiguous() for each in sort(values, dim, largest))

        stable: dict[Any, Any] = {torch.ops.aten.sort.default: sort, torch.ops.aten.topk.default: top}
        return stable.get(function, function)(*arguments, **options or {})


class ProgramOriginal:
    """An exported program, and the function that runs it as torch does, or that runs the module it was made from."""

    def __init__(
        self, program: torch.export.ExportedProgram, run: Run, threads: int, *, pickled: bool
    ) -> None:
        self._program, self._run, self._threads = program, run, threads
        self._kind = "pickled module" if pickled else "torch.export archive"
        self._tensors = _tensor_inputs(program)
        given = _example_tensors(program)
        self._examples = [example_of(name, value) for name, value in zip(self._tensors, given, strict=True)]
        self._given = [each.detach().numpy() for each in given]
        self._shapes = tuple(each.shape for each in self._given)
        # Tracing takes no axis to be 1. The module itself has no such rule, and the proof tries that size.
        self._guards = [
            each for each in guards_of(program, self._tensors) if not (pickled and each.code.endswith("!= 1"))
        ]
        self._sizes_from_values = any(str(symbol).startswith("u") for symbol in program.range_constraints)

    def convert(self, out: Path) -> Proven:
        guards = self._guards
        exported = Exported(self._shapes, most_rows(guards), gathers=not limits_gathering(guards))
        onnx_file.save(
            self._program,
            out / onnx_file.MODEL,
            list(self._tensors),
            _output_names(self._program),
            guards,
            checks_values=True,
            metadata=exported.as_metadata() if guards else {},
        )
        reject_wrong_nan(self._run_within_guards, out / onnx_file.MODEL, self._usual(), self._threads)
        return self._compare(out)

    def prove(self, folder: Path) -> Proven:
        if inputs_with_wrong_nan(
            self._run_within_guards, folder / onnx_file.MODEL, self._usual(), self._threads
        ):
            raise mismatch("it answers a request with NaN otherwise than the original")
        return self._compare(folder)

    def _usual(self) -> list[Array]:
        return self._distinct(self._shapes, np.random.default_rng(0))

    def _compare(self, folder: Path) -> Proven:
        converted = load_converted(folder / onnx_file.MODEL, self._threads)
        difference, answered = compare_on(self._run_within_guards, converted, self._probes())
        if not answered:
            raise cannot_convert(f"The {self._kind} fails on its own example inputs. Export it again.")
        shapes = dict.fromkeys(
            ", ".join(str(list(each.shape)) for each in probe.inputs) for probe in answered
        )
        notes = [
            f"Converted the {self._kind} to ONNX, and compared the two on {len(answered)} requests of varied "
            f"values, with the shapes {shortened('; '.join(shapes), 300)}."
        ]
        if self._guards:
            conditions = "; ".join(each.message for each in self._guards)
            notes.append(f"The export holds only for some sizes: {conditions}.")
        return Proven(difference, tuple(notes))

    def _run_within_guards(self, inputs: Sequence[Array]) -> list[Array]:
        """Runs the original, which may answer sizes that the export does not hold for. An error is right for those."""
        for guard in self._guards:
            if not guard.holds([each.shape for each in inputs]):
                raise ValueError(guard.message)
        with _StableOrder():  # type: ignore[no-untyped-call]
            return self._run(inputs)

    def _probes(self) -> Iterator[Probe]:
        """Gives the export's own example, varied values at its sizes, and then other sizes."""
        yield Probe(self._given, "its example inputs", is_exact=True)
        random = np.random.default_rng(0)
        yield from varied(self._distinct(self._shapes, random), huge_integers=not self._sizes_from_values)
        for shapes in dict.fromkeys([*self._other_sizes(), *self._failing_sizes()]):
            yield Probe(self._distinct(shapes, random), "distinct values")
            yield Probe(sample(self._examples, shapes, Style.WIDE, seed=1), "sample values")

    def _distinct(self, shapes: Shapes, random: np.random.Generator) -> list[Array]:
        """Makes inputs of these shapes from the example's integers, which may be indexes, and from distinct floats."""
        return [
            np.asarray(random.uniform(0.1, 2, shape), given.dtype)
            if given.dtype.kind == "f"
            else np.resize(given, shape)
            for given, shape in zip(self._given, shapes, strict=True)
        ]

    def _other_sizes(self) -> Iterator[Shapes]:
        """Gives shapes within the range of each variable axis. Axes that share a symbol move together."""
        symbols = [each for each in self._program.range_constraints if each.is_Symbol]
        alone = itertools.product(symbols[:_MOST_SYMBOLS_ALONE] if len(symbols) > 1 else (), _STEPS_ALONE)
        axes: list[list[Any]] = [
            [size.node.expr if isinstance(size, torch.SymInt) else size for size in tensor.shape]
            for tensor in self._tensors.values()
        ]
        pairs = zip(itertools.chain(*axes), itertools.chain(*self._shapes), strict=True)
        start = {axis: size for axis, size in pairs if getattr(axis, "is_Symbol", False)}
        for moved, step in (*((None, step) for step in _STEPS), *alone):
            chosen = {
                symbol: int(
                    np.clip(
                        max(start.get(symbol, 2) + step * (moved in (None, symbol)), 1),
                        *limits_of(self._program.range_constraints[symbol]),
                    )
                )
                for symbol in symbols
            }
            yield tuple(
                tuple(axis if isinstance(axis, int) else int(axis.subs(chosen)) for axis in shape)
                for shape in axes
            )

    def _failing_sizes(self) -> Iterator[Shapes]:
        """Gives shapes that a guard should stop: each variable axis at 1 alone, and some that fail each guard."""
        variable = [
            (index, axis)
            for index, tensor in enumerate(self._tensors.values())
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt)
        ]
        yield from (_resized(self._shapes, {axis}, lambda size: 1) for axis in variable[:_MOST_SYMBOLS_ALONE])
        for guard in self._guards:
            moving = guard.axes & set(variable)
            resizings = [lambda size: size + 1, lambda size: 1, *(factor.__mul__ for factor in _FACTORS)]
            candidates = (
                _resized(self._shapes, axes, resize)
                for resize in resizings
                for axes in (moving, *({axis} for axis in sorted(moving)))
            )
            small = (each for each in candidates if sum(map(math.prod, each)) <= _MOST_VALUES)
            yield from itertools.islice((each for each in small if not guard.holds(each)), 1)


def _resized(shapes: Shapes, axes: set[tuple[int, int]], resize: Any) -> Shapes:
    return tuple(
        tuple(resize(size) if (index, axis) in axes else size for axis, size in enumerate(shape))
        for index, shape in enumerate(shapes)
    )


def _load(path: Path, load: Any) -> Any:
    try:
        return load()
    except Exception as error:
        fix = (
            "Log it with code_paths, if it needs your own code, or"
            if isinstance(error, ImportError | AttributeError)
            else "On the CPU and with that version of torch,"
        )
        raise cannot_convert(
            f"{path.name} does not load in torch {torch.__version__} on Python {sys.version.split()[0]}: "
            f"{cause(error)}. {fix} save it with torch.export.save."
        ) from error


def _forget_derived_ranges(program: torch.export.ExportedProgram) -> None:
    """Drops the symbol that loading adds for an axis such as 2 * k, because the ONNX exporter fails on that symbol."""
    sizes: list[Any] = [size for tensor in _tensor_inputs(program).values() for size in tensor.shape]
    for size in sizes:
        if isinstance(size, torch.SymInt) and not size.node.expr.is_Symbol:
            size.node.shape_env.var_to_range.pop(size.node.expr, None)


def _export_pickle(recipe: Recipe, root: Path) -> tuple[torch.export.ExportedProgram, Run]:
    path = root / recipe.path
    if recipe.beside:
        sys.path.insert(0, str(root / recipe.beside))
    options: dict[str, Any] = {"map_location": "cpu", "weights_only": False}
    module = _load(
        path,
        lambda: (
            mlflow_loader.flavour("pytorch").load_model(str(root), **options)
            if recipe.library == "MLflow"
            else torch.load(path, **options)
        ),
    )
    if not isinstance(module, torch.nn.Module):
        raise cannot_convert(
            f"{path.name} holds a {type(module).__name__}, and no module. Log the whole model."
        )
    if not recipe.examples:
        raise cannot_convert(
            "The MLflow model has no signature. Log it with one, or give spec.exampleInputs."
        )
    module.eval()
    module.register_forward_pre_hook(
        lambda _, tensors, keywords: (tensors, keywords | recipe.options), with_kwargs=True
    )
    examples = _as_arguments(recipe.examples, module)

    def run(inputs: Sequence[Array]) -> list[Array]:
        return onnx_file.arrays_of(module(*map(torch.from_numpy, inputs)))

    shapes, style = find_start(run, examples)
    # torch.export takes an axis of size 1 for a fixed one.
    several = tuple((max(shape[0], 2), *shape[1:]) for shape in shapes)
    with suppress(Rejected):
        attempt(run, sample(examples, several, style))
        shapes = several
    inputs = dict(
        zip(
            (each.name for each in examples),
            map(torch.from_numpy, sample(examples, shapes, style)),
            strict=True,
        )
    )
    stated = any(VARIABLE in each.shape for each in examples)
    axes = {
        each.name: [axis for axis, size in enumerate(each.shape) if size == VARIABLE or not stated]
        for each in examples
    }
    return onnx_file.trace(module, inputs, axes), run


def _as_arguments(examples: Sequence[Example], module: torch.nn.Module) -> list[Example]:
    """Orders and names the examples as forward's arguments. A signature often has numpy's FP64 for FP32."""
    names, by_name = (
        list(inspect.signature(module.forward).parameters),
        {each.name: each for each in examples},
    )
    if by_name.keys() == set(names[: len(examples)]):
        examples = [by_name[name] for name in names[: len(examples)]]
    elif len(examples) > len(names) or by_name.keys() & set(names):
        raise cannot_convert(
            f"The module takes {', '.join(names)}, and its examples are {', '.join(by_name)}. "
            "Give spec.exampleInputs for its first arguments."
        )
    doubles = any(each.dtype == torch.float64 for each in module.parameters())
    return [
        replace(
            each, name=name, data_type="FP32" if each.data_type == "FP64" and not doubles else each.data_type
        )
        for each, name in zip(examples, names, strict=False)
    ]


def _tensor_inputs(program: torch.export.ExportedProgram) -> dict[str, torch.Tensor]:
    """Gives the tensors by the names of forward's arguments, which the graph has in lower case."""
    stated = program.module_call_graph[0].signature
    names = {name.lower(): name for name in (stated and stated.forward_arg_names) or ()}
    values = user_inputs(program)
    for name in (name for name, value in values.items() if isinstance(value, torch.SymInt)):
        raise cannot_convert(
            f"The argument {name!r} is a variable integer. Export it as a tensor, or as a constant."
        )
    return {names.get(name, name): value for name, value in values.items() if isinstance(value, torch.Tensor)}


def _example_tensors(program: torch.export.ExportedProgram) -> list[torch.Tensor]:
    if not program.example_inputs:
        raise cannot_convert(
            "The archive has no example inputs. Save the program as torch.export.export gave it."
        )
    return [each for each in _pytree.tree_leaves(program.example_inputs) if isinstance(each, torch.Tensor)]


def _runner(program: torch.export.ExportedProgram) -> Run:
    """Gives a function that runs the program on tensors. Other arguments keep the values that the export fixed."""
    module, (leaves, structure) = program.module(), _pytree.tree_flatten(program.example_inputs)

    def run(inputs: Sequence[Array]) -> list[Array]:
        tensors = map(torch.from_numpy, inputs)
        flat = [next(tensors) if isinstance(each, torch.Tensor) else each for each in leaves]
        arguments, keywords = _pytree.tree_unflatten(flat, structure)
        return onnx_file.arrays_of(module(*arguments, **keywords))

    return run


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    """Names the outputs after their keys, or else output, or output0, output1 and so on."""
    values, structure = program.graph_signature.user_outputs, program.call_spec.out_spec
    paths = _pytree.tree_flatten_with_path(_pytree.tree_unflatten([object() for _ in values], structure))[0]
    keys = [
        [getattr(part, "key", getattr(part, "name", getattr(part, "idx", ""))) for part in path]
        for (path, _), value in zip(paths, values, strict=True)
        if value is not None
    ]
    names = [
        "_".join(map(str, path))
        if path and isinstance(path[0], str)
        else f"output{index if len(keys) > 1 else ''}"
        for index, path in enumerate(keys)
    ]
    taken = _tensor_inputs(program)
    return [f"{name}_out" if name in taken else name for name in names]
