"""Chooses the inputs of a model's example request: the user's own, or else inputs that the model has answered."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from triton_operator.api.spec import Format, Spec
from triton_operator.api.tensors import IMAGE, ModelTest, Tensor
from triton_operator.errors import StallingError
from triton_operator.formats.converted import PROOF
from triton_operator.formats.pyfunc import MLMODEL, time_columns
from triton_operator.inspection.binding import bind_inputs
from triton_operator.inspection.exchanges import Packed, read_exchanges
from triton_operator.inspection.findings import Findings
from triton_operator.modelconfig import TensorSignature, lenient_parse, signature_of
from triton_operator.modelconfig.signature import Signature, shapes_agree
from triton_operator.prepare.inspector import cached_findings
from triton_operator.repository import stored_tests
from triton_operator.repository.record import ExampleInput, Revision
from triton_operator.repository.store import ModelStore

NOT_IN_JSON = ("FP16", "BF16")
"""The data types that Triton takes and gives only in binary."""

_MAX_CHARACTERS = 1000
_TIME = '["2025-01-31T12:00:00"]'
_GREY_PNG = (  # 16 by 16 pixels, in base64
    "iVBORw0KGgoAAAANSUhEUgAAABAAAAAQCAIAAACQkWg2AAAAGUlEQVR4"
    "2mNsaGhgIAUwMZAIRjWMahg6GgDJTAGg54KQ4AAAAABJRU5ErkJggg=="
)


def with_example(revision: Revision, spec: Spec, store: ModelStore) -> Revision:
    """Returns a prepared revision with the first request that is fit to be shown, if it has any."""
    if spec.rollback_to:
        return revision
    usable = (
        tuple(filter(None, inputs))
        for request in _requests(revision, spec, store)
        if (inputs := [_example_of(each) for each in request]) and all(inputs)
    )
    return replace(revision, example=next(usable, ()))


def made_up(signature: Signature) -> tuple[ExampleInput, ...]:
    """Makes up the smallest request that fits a signature. Returns none if Triton is to complete the inputs."""
    ports = [each for each in signature.inputs if not each.optional]
    # Where every input is optional, as with an image and its pixels, a request still needs one.
    ports = ports or sorted(signature.inputs, key=lambda each: each.api_type != "BYTES")[:1]
    inputs = [_made_up(port, [max(1, size) for size in port.shape]) for port in ports if port.is_known]
    return tuple(filter(None, inputs)) if len(inputs) == len(ports) and all(inputs) else ()


def _requests(
    revision: Revision, spec: Spec, store: ModelStore
) -> Iterator[Sequence[Packed | ExampleInput | None]]:
    """Yields requests for a revision, the best example first."""
    signature = signature_of(lenient_parse(revision.config))
    ports = {each.name: each for each in signature.inputs}
    for test in stored_tests.runnable(store, revision.tests):
        if isinstance(test, ModelTest):
            with suppress(StallingError):  # a row that does not fit the config is for the trial to report
                typed = test.with_row_for(
                    {name: port.api_type for name, port in ports.items() if port.is_known}
                )
                yield list(map(Packed.of_tensor, typed.inputs))
    # The proof of a text or an image model has odd inputs, which would make poor examples.
    if revision.format in (Format.TEXT, Format.IMAGE):
        return
    stated = spec.example_inputs if _fit(spec.example_inputs, signature) else []
    if all(each.data is not None for each in stated):
        yield list(map(Packed.of_tensor, stated))
    yield from (each.inputs for each in read_exchanges(_recorded(revision, store)).requests)
    if (key := revision.inspection_key) and (findings := cached_findings(store.inspections, key).get(key)):
        yield _at_inspected_sizes(signature, findings)
    yield [
        _made_up(ports[each.name], each.shape) if each.data is None else Packed.of_tensor(each)
        for each in stated
    ]
    if revision.format is Format.PYFUNC and (described := _in_version(revision, store, MLMODEL)).exists():
        times = time_columns(described)
        yield [replace(each, data=_TIME) if each.name in times else each for each in made_up(signature)]


def _recorded(revision: Revision, store: ModelStore) -> Path:
    """Finds the requests of the trial. A tabular model has them among its files, also if it gets no trial."""
    return _in_version(revision, store, PROOF) if revision.format is Format.TABLE else store.exchanges


def _in_version(revision: Revision, store: ModelStore, name: str) -> Path:
    """Finds a file of a revision's newest version, which is staged unless it is already published."""
    staged = store.staged / str(revision.number) / name
    return staged if staged.exists() else store.live / str(revision.number) / name


def _at_inspected_sizes(signature: Signature, findings: Findings) -> list[ExampleInput | None]:
    """Makes up one row in the sizes that the model ran on, since an axis that may vary can still have a least size."""
    ports = [each for each in signature.inputs if not each.optional]
    # A config that was not checked need not fit the model.
    with suppress(StallingError, ValueError, IndexError):
        positions = bind_inputs([each.name for each in ports], findings)
        rows = [1] if signature.max_batch_size else []
        return [
            _made_up(
                port,
                [
                    ran if size == -1 else size
                    for size, ran in zip(
                        port.shape, [*rows, *findings.sample_shapes[at][len(rows) :]], strict=True
                    )
                ],
            )
            for port, at in zip(ports, positions, strict=True)
        ]
    return []


def _fit(tensors: Sequence[Tensor], signature: Signature) -> bool:
    """Says whether tensors are a request for the config. spec.exampleInputs may instead be in the model's terms."""
    ports = {each.name: each for each in signature.inputs}
    return {name for name, port in ports.items() if not port.optional} <= {
        each.name for each in tensors
    } and all(
        (port := ports.get(each.name))
        and port.api_type == ("BYTES" if each.is_text else each.data_type)
        and shapes_agree(port.shape, each.shape)
        and not 0 < signature.max_batch_size < each.shape[0]
        for each in tensors
    )


def _made_up(port: TensorSignature, shape: Sequence[int]) -> ExampleInput | None:
    text = _GREY_PNG if port.name == IMAGE else "Hello, world."
    value = {"BYTES": text, "BOOL": True}.get(port.api_type, 1)
    count = min(math.prod(shape), _MAX_CHARACTERS)  # that many are too many to show
    return _shown(port.name, port.api_type, shape, [value] * count)


def _example_of(tensor: Packed | ExampleInput | None) -> ExampleInput | None:
    if not isinstance(tensor, Packed):
        return tensor
    values = [each for each, _ in zip(tensor.values(), range(_MAX_CHARACTERS), strict=False)]
    if tensor.data_type == "FP32":  # so that 0.1 does not become 0.10000000149011612
        values = [each if each.is_integer() else float(f"{each:.7g}") for each in values]
    return _shown(tensor.name, tensor.data_type, tensor.shape, values)


def _shown(name: str, data_type: str, shape: Sequence[int], values: Sequence[object]) -> ExampleInput | None:
    """Writes an input's values as JSON. Numbers that cannot be shown give way to zeros, and such text gives None."""
    data = json.dumps(values, ensure_ascii=False, separators=(",", ":"))
    fits = len(data) <= _MAX_CHARACTERS and data_type not in NOT_IN_JSON
    if data_type == "BYTES" and (not fits or re.search("[\ud800-\udfff]", data)):
        return None
    return ExampleInput(name, data_type, tuple(shape), data if fits else None)
