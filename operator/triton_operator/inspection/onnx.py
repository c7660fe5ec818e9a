"""Inspects an ONNX model."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]

from triton_operator.api.tensors import DataType
from triton_operator.errors import Reason, StallingError, invalid_artifact
from triton_operator.inspection.failures import SKIP_RUN, cause
from triton_operator.inspection.findings import VARIABLE, Batching, Example, Findings, Naming, Port
from triton_operator.inspection.probes import probe
from triton_operator.inspection.samples import DTYPES
from triton_operator.inspection.subject import Run, Subject, find_start

_DATA_TYPES: dict[str, DataType] = {
    **{f"tensor({name.lower()})": name for name in DTYPES},
    "tensor(float16)": "FP16",
    "tensor(float)": "FP32",
    "tensor(double)": "FP64",
}


# BatchNormalization's attribute training_mode = 1, as protobuf encodes it. The runtime does not show its graph.
_TRAINING_MODE = b"\x0a\x0dtraining_mode\x18\x01"


@dataclass(frozen=True)
class Loaded:
    session: Any
    path: Path


def warm_up() -> None:
    """Does nothing: importing onnxruntime is all that a worker can be spared."""


def load(path: Path, threads: int) -> Loaded:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        return Loaded(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]), path)
    except Exception as error:
        raise invalid_artifact(
            f"{path.name} does not load in onnxruntime {onnxruntime.__version__}: "
            f"{cause(error).replace(f'{path.parent}/', '')}. If it is truncated, upload it again. If it has "
            f"external data, point source.uri at the prefix that holds all of its files. {SKIP_RUN}",
        ) from error


def runner(loaded: Loaded, findings: Findings | None = None) -> Run:
    session = loaded.session
    names = [node.name for node in session.get_inputs()]
    return lambda inputs: [np.atleast_1d(a) for a in session.run(None, dict(zip(names, inputs, strict=True)))]


def inspect(loaded: Loaded, examples: Sequence[Example], hints: Sequence[Example] = ()) -> Findings:
    """The file declares its tensors, so examples only choose sizes and values. Hints are the last resort."""
    inputs = [_port("Input", node) for node in loaded.session.get_inputs()]
    outputs = [_port("Output", node) for node in loaded.session.get_outputs()]
    if not inputs or not all(port.shape for port in inputs):
        raise invalid_artifact(
            "The model has no input, or one that is a scalar or of unknown rank, which Triton cannot pass. "
            "Export it with at least one axis on every input.",
        )
    run, chosen, used_hints = runner(loaded), _examples(inputs, examples), False
    try:
        start = find_start(run, chosen)
    except StallingError:
        if examples or not hints:
            raise
        chosen, used_hints = _examples(inputs, hints), True
        start = find_start(run, chosen)
    declared = [replace(example, shape=port.shape) for example, port in zip(chosen, inputs, strict=True)]
    fixed = [port.name for port in (*inputs, *outputs) if port.shape[:1] != (VARIABLE,)]
    findings = probe(
        Subject(run, declared, start),
        [port.name for port in outputs],
        may_be_random=None,
        declared=True,
        veto=(Batching.NO_BATCH_AXIS, f"the file fixes the first axis of {fixed[0]!r}") if fixed else None,
    )
    return replace(
        findings,
        # The backend requires exactly the declared shapes of outputs, and [1] for a scalar.
        outputs=tuple(replace(port, shape=port.shape or (1,)) for port in outputs),
        naming=Naming.NAMES,
        used_hints=used_hints,
        in_training_mode=_in_training_mode(loaded.path),
        notes=("Read the names, types and shapes from the file, and ran the model.",),
    )


def _in_training_mode(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(_TRAINING_MODE) >= 0


def _port(role: str, node: Any) -> Port:
    if node.type not in _DATA_TYPES:
        raise invalid_artifact(
            f"{role} {node.name!r} is {node.type}, which cannot be run here. Export it with tensors of "
            f"ordinary types (for scikit-learn, with zipmap=False). {SKIP_RUN}",
        )
    shape = tuple(size if isinstance(size, int) else VARIABLE for size in node.shape)
    return Port(node.name, _DATA_TYPES[node.type], shape)


def _examples(inputs: Sequence[Port], given: Sequence[Example]) -> list[Example]:
    names = [port.name for port in inputs]
    unknown = [example.name for example in given if example.name not in names]
    if unknown and not len(unknown) == len(given) <= len(names):
        raise StallingError(
            Reason.INVALID_CONFIG,
            f"The model takes {', '.join(names)}, and no input named {unknown[0]!r}. Use the model's names.",
        )
    by_name = dict(zip(names if unknown else [example.name for example in given], given, strict=False))
    chosen = []
    for port in inputs:
        example = by_name.get(port.name, Example(port.name, port.data_type, port.shape))
        if example.data_type != port.data_type or len(example.shape) != len(port.shape):
            raise StallingError(
                Reason.INVALID_CONFIG,
                f"Input {port.name!r} is given as {example.data_type} {list(example.shape)}, "
                f"but the model takes {port.data_type} {list(port.shape)}. Correct it.",
            )
        chosen.append(replace(example, name=port.name))
    return chosen
