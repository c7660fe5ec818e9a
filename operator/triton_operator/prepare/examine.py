"""From a model's files to a config under which it is served correctly, or to the reason why it cannot be."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from triton_operator import modelconfig
from triton_operator.api.spec import Check, Format, Spec
from triton_operator.api.tensors import DataType, ModelTest
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError
from triton_operator.formats.base import FormatManager
from triton_operator.formats.declared import declared_config
from triton_operator.formats.registry import manager_for
from triton_operator.inspection.binding import model_shape
from triton_operator.inspection.findings import VARIABLE, Batching, Example, Findings
from triton_operator.inspection.npz import AnyTest
from triton_operator.limits import Limits
from triton_operator.managers import fit
from triton_operator.managers.storage_info import ModelStorageInfo
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid
from triton_operator.modelconfig.proto import type_name
from triton_operator.prepare.configure import Rows, configure, stated_batch_size
from triton_operator.prepare.file_checks import check_alternatives, check_files
from triton_operator.prepare.inspector import Inspector, example_from
from triton_operator.prepare.interface import choose_rows, inherit_findings
from triton_operator.repository.record import Revision
from triton_operator.sandbox.runner import Sandbox

_MAX_NOTES, _MAX_NOTE = 16, 500


@dataclass(frozen=True)
class Examined:
    config: str
    notes: tuple[str, ...]
    """What was concluded, and why."""
    replaced: dict[str, Path]
    """From a file of the version to its wrapper in scratch. Empty if the file is that wrapper already."""
    mixes_rows: bool
    """Batching is proven unsafe."""
    inspection_key: str | None
    architecture: str | None = None


def examine(
    model_dir: Path,
    version: int,
    *,
    name: str,
    spec: Spec,
    format: Format,
    bundled_config: str | None,
    content_digest: str,
    cache: Path,
    scratch: Path,
    sandbox: Sandbox,
    limits: Limits,
    cancel: Cancellation,
    tests: Sequence[AnyTest] = (),
    published: Revision | None = None,
    exchanges: Path | None = None,
) -> Examined:
    """Checks and runs one version, and builds its config. `model_dir` may be live, so nothing is written in it.

    The requests for a trial are written to `exchanges`, if the model can be run.
    """
    declared = declared_config(bundled_config, spec)
    if declared is None:
        note = (
            "The bundled config does not parse here, and is passed through with nothing checked. "
            "Any spec.tests run on Triton."
        )
        return Examined(bundled_config or "", (note,), {}, False, None)
    manager = manager_for(format, _Location(model_dir.parent, name, version, model_dir))
    folder = model_dir / str(version)
    check_files(manager, format, model_dir, folder, declared)
    if Check.CONFIG not in spec.skip_checks:
        check_alternatives(model_dir, name, limits)

    inspector = findings = key = None
    if excuse := _why_not_run(manager, format, spec, declared):
        notes = [f"Not run before publishing: {excuse}. Any spec.tests run on Triton."]
    else:
        model = folder / manager.main_file(declared)
        model = model / manager.filename if model.is_dir() else model
        inspector = Inspector(model, format, content_digest, cache, scratch, sandbox, limits, cancel)
        findings, key = _inspect(inspector, manager, spec, declared, bundled=bundled_config is not None)
        notes = list(findings.notes)

    rows = Rows.UNBATCHED
    if findings and bundled_config is None:
        findings = inherit_findings(findings, published, spec)
        rows, remarks = choose_rows(manager, name, spec, findings, published)
        notes += remarks
    text, config = configure(manager, name, spec, bundled_config, findings, rows)
    notes += manager.complete(config)
    effective = fit.completed(config, findings) if findings else config
    checked = bundled_config is None or Check.CONFIG not in spec.skip_checks
    if findings and Check.BATCHING not in spec.skip_checks:
        fit.check_batching(
            effective, findings, " To trust the config instead, add Batching to spec.skipChecks."
        )
    if checked:
        modelconfig.validate(config, text=bundled_config)
    if findings:
        notes += [
            *([_cpu_note(config)] if findings.needs_cpu else ()),
            _batching_note(effective, findings),
            *(fit.check_tensors(effective, findings) if checked else ()),
        ]
    text = modelconfig.edit(text, config)
    _check_whole(text, config, version, limits)

    replaced = {}
    if inspector and findings:
        if tests:
            inspector.test(
                findings, modelconfig.render(effective), [_spelled_out(t, effective) for t in tests]
            )
            notes.append(f"Passed {len(tests)} of {len(tests)} spec.tests before publishing.")
        if exchanges and checked:
            given = [example_from(tensor) for tensor in spec.example_inputs] or _first_test(spec)
            inspector.record(findings, modelconfig.render(effective), given, exchanges)
        if manager.needs_wrapping(model, findings):
            replaced[manager.main_file(declared)] = inspector.wrap(findings)
    bounded = tuple(note[:_MAX_NOTE] for note in notes[:_MAX_NOTES])
    architecture = findings.architecture if findings and bundled_config is None else None
    return Examined(text, bounded, replaced, bool(findings and findings.unsafe_to_batch), key, architecture)


@dataclass(frozen=True)
class _Location(ModelStorageInfo):
    """Points a manager at a staged model, whose folder need not have the model's name."""

    folder: Path = Path()

    @property
    def model_path(self) -> Path:
        return self.folder


def _why_not_run(manager: FormatManager, format: Format, spec: Spec, declared: ModelConfig) -> str | None:
    if not manager.inspector:
        return f"only Triton can run the format {format}"
    if Check.RUN in spec.skip_checks:
        return "spec.skipChecks has Run"
    ragged = any(entry.allow_ragged_batch for entry in declared.input)
    if declared.HasField("sequence_batching") or declared.batch_input or declared.batch_output or ragged:
        return "Triton's sequence or ragged batcher supplies its inputs"
    return None


def _inspect(
    inspector: Inspector, manager: FormatManager, spec: Spec, declared: ModelConfig, bundled: bool
) -> tuple[Findings, str]:
    examples = [example_from(tensor) for tensor in spec.example_inputs]
    hints = [] if examples else _hints(spec, declared, bundled)
    findings, key = inspector.inspect(examples, hints)
    traced = manager.records_inputs and not findings.used_hints
    if traced and bundled and declared.input and hints and Check.CONFIG not in spec.skip_checks:
        # The author may serve another shape than was traced. If it does not run, check_tensors says so.
        try:
            if fit.inputs_differ_in_shape(declared, findings):
                findings, key = inspector.inspect((), hints, prefer_hints=True)
        except StallingError as error:
            if error.reason is not Reason.INSPECTION_FAILED:
                raise
    findings = manager.as_served(findings, declared)
    if Check.DETERMINISM not in spec.skip_checks:
        fit.check_determinism(findings, " If it is meant to be random, add Determinism to spec.skipChecks.")
    if Check.FINITE not in spec.skip_checks:
        fit.check_finite(findings, " If such answers are legitimate, add Finite to spec.skipChecks.")
    return findings, key


def _hints(spec: Spec, declared: ModelConfig, bundled: bool) -> list[Example]:
    """The inputs that the config declares, else those of the first test."""
    if not (declared.input and all(type_name(entry.data_type) and entry.dims for entry in declared.input)):
        return _first_test(spec)
    if any(
        size < VARIABLE or not size
        for entry in declared.input
        for size in (*entry.dims, *entry.reshape.shape)
    ):
        modelconfig.validate(declared)
    implied = (VARIABLE,) if not bundled and stated_batch_size(spec) is None else ()
    return [
        Example(e.name, cast(DataType, type_name(e.data_type)), implied + model_shape(e, declared))
        for e in declared.input
    ]


def _first_test(spec: Spec) -> list[Example]:
    return [example_from(tensor) for tensor in spec.first_test_inputs]


def _spelled_out(test: AnyTest, config: ModelConfig) -> ModelTest:
    if isinstance(test, ModelTest):
        return test
    inputs, outputs = (
        {e.name: type_name(e.data_type) for e in each} for each in (config.input, config.output)
    )
    typed = test.for_model(inputs, outputs)
    for tensor in (each for each in (*typed.inputs, *typed.outputs) if each.is_text):
        if any(value.encode(errors="replace").decode() != value for value in tensor.data or ()):
            raise StallingError(
                Reason.TEST_FAILED,
                f"Test {typed.name!r} has bytes in {tensor.name!r} that are not UTF-8, and this model has only text.",
            )
    return typed


def _cpu_note(config: ModelConfig) -> str:
    cause = "the file names the device cpu, so its requests would fail on a GPU"
    fix = "To use a GPU, export it with torch.jit.script or as ONNX."
    if config.instance_group and all(group.kind == group.KIND_CPU for group in config.instance_group):
        return f"Pinned to the CPU, because {cause}. {fix}"
    return f"The config lets Triton use a GPU, but {cause}. Set its instance_group's kind to KIND_CPU. {fix}"


def _batching_note(config: ModelConfig, findings: Findings) -> str:
    on = config.HasField("dynamic_batching")
    as_found = on == (findings.batching is Batching.SAFE)
    return (
        f"Dynamic batching is {'on' if on else 'off'}"
        f"{', because' if as_found else ' as configured, although'} {findings.batching_evidence}."
    )


def _check_whole(text: str, config: ModelConfig, version: int, limits: Limits) -> None:
    if version not in modelconfig.served_versions(config, [version]):
        raise invalid(
            f"The config's version_policy would not serve version {version}. "
            "Remove the policy, or set spec.version to a number that it serves."
        )
    if len(text.encode()) > limits.max_config_bytes:
        raise StallingError(
            Reason.LIMIT_EXCEEDED,
            f"The config is over {limits.max_config_bytes} bytes. Shorten it, or raise --max-config-bytes.",
        )
