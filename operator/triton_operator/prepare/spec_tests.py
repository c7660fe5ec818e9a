"""What the operator does with spec.tests besides running them: checks their names, and probes with their rows."""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from triton_operator.api.tensors import ENTITIES, ModelTest
from triton_operator.errors import Reason, StallingError
from triton_operator.formats.base import FormatManager
from triton_operator.formats.folders import some_names
from triton_operator.inspection.findings import GATHERED_ROWS, Batching, Example, Findings, Port
from triton_operator.inspection.npz import AnyTest, FileTest
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.proto import type_name
from triton_operator.prepare.inspector import Inspector

_MAX_PROBE_VALUES = 1_000_000
# One row of a test: the values that it has in each of the model's inputs.
_Row = tuple[tuple[Any, ...], ...]


def name_of(test: AnyTest) -> str:
    return test.test.name if isinstance(test, FileTest) else test.name


def typed_for(test: AnyTest, config: ModelConfig) -> ModelTest:
    """Returns a test with its tensors written out, for the sandbox. The arrays of a file get the config's types."""
    if isinstance(test, ModelTest):
        return test.with_row_for(_types(config)[0])
    typed = test.for_model(*_types(config))
    for tensor in (each for each in (*typed.inputs, *typed.outputs) if each.is_text):
        if any(value.encode(errors="replace").decode() != value for value in tensor.data or ()):
            raise StallingError(
                Reason.TEST_FAILED,
                f"Test {typed.name!r} has bytes in {tensor.name!r} that are not UTF-8, and this model has only text.",
            )
    return typed


def check_without_running(tests: Sequence[AnyTest], config: ModelConfig, manager: FormatManager) -> None:
    """Refuses a test that can never pass, because it names a tensor or a label that the model does not have."""
    if not (tests and config.input and config.output and manager.lists_every_tensor(config)):
        return
    inputs, outputs = _types(config)
    labels = manager.labels()
    for test in tests:
        typed = (
            test.for_model(inputs, outputs)
            if isinstance(test, FileTest)
            else test.in_tensors().with_row_for(inputs)
        )
        _require_known(typed, "input", [each.name for each in typed.inputs], inputs)
        _require_known(typed, "output", [each.name for each in typed.outputs], outputs)
        if labels is not None:
            _require_known(typed, "label", _expected_labels(typed), labels)


def with_batching_probed(inspector: Inspector, findings: Findings, tests: Sequence[AnyTest]) -> Findings:
    """Probes batching again with the rows of the tests, if made-up rows all got one answer and so showed nothing."""
    if findings.batching is not Batching.UNPROVEN or not findings.deterministic:
        return findings
    with suppress(StallingError):  # a faulty test is reported when it runs
        if examples := _rows_as_examples(tests, findings):
            again = inspector.inspect(examples, ())[0]
            if again.batching in (Batching.SAFE, Batching.MIXES_ROWS):
                evidence = f"{again.batching_evidence}, as the rows of spec.tests showed"
                return replace(findings, batching=again.batching, batching_evidence=evidence)
    return findings


def _types(config: ModelConfig) -> tuple[dict[str, str], dict[str, str]]:
    return (
        {each.name: type_name(each.data_type) for each in config.input},
        {each.name: type_name(each.data_type) for each in config.output},
    )


def _expected_labels(test: ModelTest) -> list[str]:
    """Lists the labels that a test expects, as `label`, in `entities`, or in an output that is named label."""
    tensors = [each for each in test.outputs if each.name in ("label", ENTITIES) and each.is_text]
    labels = []
    for tensor in tensors:
        for value in tensor.data or ():
            # Entities that are no JSON fail when the test runs.
            with suppress(KeyError, TypeError, ValueError):
                labels += (
                    [value] if tensor.name == "label" else [str(each["label"]) for each in json.loads(value)]
                )
    return labels


def _require_known(test: ModelTest, kind: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise StallingError(
                Reason.TEST_FAILED,
                f"Test {test.name!r} cannot pass: the model has no {kind} {name!r}, only {some_names(known)}. "
                "Correct the model or the test.",
            )


def _rows_as_examples(tests: Sequence[AnyTest], findings: Findings) -> list[Example]:
    """Stacks rows of the tests into one batch. Rows with different expected answers come first."""
    by_shape: dict[tuple[tuple[int, ...], ...], dict[str, list[_Row]]] = defaultdict(
        lambda: defaultdict(list)
    )
    types = [{port.name: port.data_type for port in ports} for ports in (findings.inputs, findings.outputs)]
    for test in tests:
        typed = test.for_model(*types) if isinstance(test, FileTest) else test
        for shapes, row, answer in _rows_of(typed, findings.inputs):
            by_shape[shapes][answer].append(row)
    if not by_shape:
        return []
    shapes, by_answer = max(by_shape.items(), key=lambda item: len(item[1]))
    room = _MAX_PROBE_VALUES // max(1, sum(map(math.prod, shapes)))
    rows = list(filter(None, chain.from_iterable(zip_longest(*by_answer.values()))))
    rows = rows[: max(1, min(GATHERED_ROWS - 1, room))]
    return [
        Example(port.name, port.data_type, (len(rows), *shape), tuple(chain.from_iterable(column)))
        for port, shape, column in zip(findings.inputs, shapes, zip(*rows, strict=True), strict=True)
    ]


def _rows_of(
    test: ModelTest, ports: Sequence[Port]
) -> Iterator[tuple[tuple[tuple[int, ...], ...], _Row, str]]:
    """Yields, for each row of a test, the shapes and the values of its inputs, and its expected answer as text."""
    given = {tensor.name: Example.of(tensor) for tensor in test.inputs}
    inputs = [given[port.name] for port in ports if port.name in given]
    fits = [each.data_type for each in inputs] == [port.data_type for port in ports]
    if not fits or len({each.shape[:1] for each in inputs}) != 1 or not inputs[0].shape:
        return
    count = inputs[0].shape[0]
    # Clients see a tensor with one value a row as [B, 1], and the model as [B].
    shapes = tuple(each.shape[1 : len(port.shape)] for each, port in zip(inputs, ports, strict=True))

    def part(values: Sequence[Any] | None, row: int) -> tuple[Any, ...]:
        size = len(values or ()) // count
        return tuple((values or ())[row * size : (row + 1) * size])

    for row in range(count):
        answer = repr([part(each.data, row) for each in test.outputs])
        yield shapes, tuple(part(each.data, row) for each in inputs), answer
