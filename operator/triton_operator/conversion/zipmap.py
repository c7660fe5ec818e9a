"""Turns the ZipMap outputs of scikit-learn's ONNX files, which Triton cannot load, into plain tensors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from triton_operator.conversion.proof import compare_runs, load_converted
from triton_operator.conversion.recipe import Proven, Recipe, cannot_convert
from triton_operator.errors import StallingError, shortened
from triton_operator.inspection import onnx as runtime
from triton_operator.inspection.findings import VARIABLE
from triton_operator.inspection.rows import with_rows
from triton_operator.inspection.samples import Array, Style
from triton_operator.inspection.subject import Subject, find_start

_NEWEST_IR = 10
_ROWS = (1, 3, 16)


def warm_up() -> None:
    """Does nothing: the imports are all that a worker can be spared."""


def convert(recipe: Recipe, root: Path, out: Path, threads: int) -> Proven:
    path = root / recipe.path
    try:
        loaded = runtime.load(path, threads)
    except StallingError as error:
        cause = error.message.partition(" If it is")[0]
        raise cannot_convert(
            f"{cause} Export it from float32 data, or with the option zipmap=False."
        ) from None
    model = onnx.load(path, format="protobuf", load_external_data=False)
    classes = _unzip(model.graph)
    model.ir_version = min(model.ir_version, _NEWEST_IR)
    (out / path.name).write_bytes(model.SerializeToString())

    names = [each.name for each in loaded.session.get_inputs()]

    def original(inputs: Sequence[Array]) -> list[Array]:
        answer = loaded.session.run(None, dict(zip(names, inputs, strict=True)))
        return [
            np.array([[row[each] for each in classes[node.name]] for row in value], np.float32)
            if node.name in classes
            else value
            for node, value in zip(loaded.session.get_outputs(), answer, strict=True)
        ]

    examples = runtime.examples_for(loaded, recipe.examples)
    shapes, style = find_start(original, examples)
    takes_rows = all(port.shape[0] == VARIABLE for port in runtime.examples_for(loaded, ()))
    subject = Subject(original, examples, (shapes, style))
    # An encoder of categories rejects made-up ones.
    drawn = (
        subject.sample(with_rows(shapes, rows) if takes_rows else shapes, kind, rows)
        for rows in _ROWS
        for kind in dict.fromkeys((style, Style.GIVEN))
    )
    requests = [subject.sample(), *(inputs for inputs in drawn if subject.try_run(inputs) is not None)]
    difference = compare_runs(original, load_converted(out / path.name, threads), requests)
    notes = (
        f"{name!r} was a ZipMap, and is now a tensor with a column for each of the classes "
        f"{shortened(', '.join(map(str, classes[name])), 300)}."
        for name in (output.name for output in model.graph.output)
        if name in classes
    )
    return Proven(difference, tuple(notes))


def _unzip(graph: onnx.GraphProto) -> dict[str, list[object]]:
    """Has each ZipMap pass its input on. Gives the classes by the values that were maps."""
    classes: dict[str, list[object]] = {}
    for node in graph.node:
        if node.op_type == "ZipMap":
            classes[node.output[0]] = [
                label for each in node.attribute for label in (*each.ints, *map(bytes.decode, each.strings))
            ]
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
        elif node.op_type == "Identity" and node.input[0] in classes:
            classes[node.output[0]] = classes[node.input[0]]
    for value in (value for value in (*graph.output, *graph.value_info) if value.name in classes):
        shape = [None, len(classes[value.name])]
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, shape))
    return classes
