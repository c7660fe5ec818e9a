"""Converts a torch.export archive, or the pickled module of an MLflow folder. It runs only in the sandbox."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree

from triton_operator.conversion import export, ranges
from triton_operator.conversion.export import warm_up
from triton_operator.conversion.proof import compare_runs, load_converted
from triton_operator.conversion.recipe import Proven, Recipe, cannot_convert
from triton_operator.formats.content import Content, content_of
from triton_operator.inspection.failures import Rejected, cause
from triton_operator.inspection.findings import VARIABLE, Example
from triton_operator.inspection.onnx import Exported
from triton_operator.inspection.samples import Array, Shapes, sample
from triton_operator.inspection.subject import Run, Subject, attempt, find_start
from triton_operator.inspection.tensors import example_of

__all__ = ["convert", "warm_up"]

# Added to the size of each variable axis in turn. The last takes it down to its least.
_STEPS = (0, 1, 3, 14, -(10**9))


def convert(recipe: Recipe, root: Path, out: Path, threads: int) -> Proven:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    path = root / recipe.path
    if content_of(path) is Content.EXPORTED_PROGRAM:
        program, kind = _load(path, lambda: torch.export.load(path)), "torch.export archive"
        _forget_derived_ranges(program)
        original = _runner(program)
    else:
        (program, original), kind = _export_pickle(recipe, root), "pickled module"
    tensors = _tensor_inputs(program)
    examples = [
        example_of(name, value) for name, value in zip(tensors, _example_tensors(program), strict=True)
    ]
    subject = Subject(original, examples, find_start(original, examples))
    limits = list(ranges.stated(program, tensors))
    export.save(
        program,
        out / export.MODEL,
        list(tensors),
        _output_names(program),
        lambda graph: ranges.enforce(graph, limits),
        Exported(subject.shapes, ranges.most_rows(limits)).as_metadata() if limits else {},
    )

    style = subject.finite_style() or subject.style
    sizes = list(dict.fromkeys(_other_sizes(program, list(tensors.values()), subject.shapes)))
    drawn = (subject.sample(shapes, style, seed) for seed, shapes in enumerate([*sizes, sizes[0]]))
    requests = [inputs for inputs in drawn if subject.try_run(inputs) is not None]
    difference = compare_runs(original, load_converted(out / export.MODEL, threads), requests)
    shown = "; ".join(
        dict.fromkeys(", ".join(str(list(each.shape)) for each in inputs) for inputs in requests)
    )
    notes = [f"Converted the {kind} to ONNX, and compared the two on the shapes {shown}."]
    if limits:
        notes.append(f"The export holds only for some sizes: {'; '.join(map(str, limits))}.")
    return Proven(difference, tuple(notes))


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
    """Loading lists an axis such as 2 * k among the symbols, and the ONNX exporter fails on that."""
    sizes: list[Any] = [size for tensor in _tensor_inputs(program).values() for size in tensor.shape]
    for size in sizes:
        if isinstance(size, torch.SymInt) and not size.node.expr.is_Symbol:
            size.node.shape_env.var_to_range.pop(size.node.expr, None)


def _export_pickle(recipe: Recipe, root: Path) -> tuple[torch.export.ExportedProgram, Run]:
    path = root / recipe.path
    if recipe.beside:
        sys.path.insert(0, str(root / recipe.beside))
    module = _load(path, lambda: torch.load(path, map_location="cpu", weights_only=False))
    if not isinstance(module, torch.nn.Module):
        raise cannot_convert(
            f"{path.name} holds a {type(module).__name__}, and no module. Log the whole model."
        )
    if not recipe.examples:
        raise cannot_convert(
            "The MLflow model has no signature. Log it with one, or give spec.exampleInputs."
        )
    module.eval()
    examples = _as_arguments(recipe.examples, module)

    def run(inputs: Sequence[Array]) -> list[Array]:
        return export.arrays_of(module(*map(torch.from_numpy, inputs)))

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
    return export.trace(module, inputs, axes), run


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


def _user_inputs(program: torch.export.ExportedProgram) -> dict[str, Any]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    specs = program.graph_signature.input_specs
    return {each.arg.name: values.get(each.arg.name) for each in specs if each.kind is InputKind.USER_INPUT}


def _tensor_inputs(program: torch.export.ExportedProgram) -> dict[str, torch.Tensor]:
    """Gives the tensors by the names of forward's arguments, which the graph has in lower case."""
    stated = program.module_call_graph[0].signature
    names = {name.lower(): name for name in (stated and stated.forward_arg_names) or ()}
    values = _user_inputs(program)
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
    """Passes the arguments that are no tensors as they were exported, which fixed them."""
    module, (leaves, structure) = program.module(), _pytree.tree_flatten(program.example_inputs)

    def run(inputs: Sequence[Array]) -> list[Array]:
        tensors = map(torch.from_numpy, inputs)
        flat = [next(tensors) if isinstance(each, torch.Tensor) else each for each in leaves]
        arguments, keywords = _pytree.tree_unflatten(flat, structure)
        return export.arrays_of(module(*arguments, **keywords))

    return run


def _output_names(program: torch.export.ExportedProgram) -> list[str]:
    """Names them after their keys, or else output, or output0, output1 and so on."""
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


def _other_sizes(
    program: torch.export.ExportedProgram, tensors: Sequence[torch.Tensor], exported: Shapes
) -> Iterator[Shapes]:
    """Gives the exported shapes, and others within the range of each variable axis."""
    axes: list[list[Any]] = [
        [size.node.expr if isinstance(size, torch.SymInt) else size for size in tensor.shape]
        for tensor in tensors
    ]
    start = {
        axis: size
        for shape, sizes in zip(axes, exported, strict=True)
        for axis, size in zip(shape, sizes, strict=True)
        if getattr(axis, "is_Symbol", False)
    }
    for step in _STEPS:
        chosen = {
            symbol: int(np.clip(max(start.get(symbol, 2) + step, 1), *ranges.limits_of(bounds)))
            for symbol, bounds in program.range_constraints.items()
            if symbol.is_Symbol
        }
        yield tuple(
            tuple(axis if isinstance(axis, int) else int(axis.subs(chosen)) for axis in shape)
            for shape in axes
        )
