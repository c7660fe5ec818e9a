"""From a model's files to a config under which it is served correctly, or to the reason why it cannot be."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from triton_operator import modelconfig
from triton_operator.api.spec import Check, Format, Spec
from triton_operator.api.tensors import ModelTest
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, shortened
from triton_operator.formats.declared import declared_config
from triton_operator.formats.registry import manager_for
from triton_operator.inspection.findings import Batching, Example, Findings
from triton_operator.inspection.npz import AnyTest
from triton_operator.limits import Limits
from triton_operator.managers import fit
from triton_operator.managers.storage_info import FolderInfo
from triton_operator.modelconfig import ModelConfig
from triton_operator.modelconfig.problems import invalid
from triton_operator.modelconfig.proto import type_name
from triton_operator.modelconfig.syntax import placeholders
from triton_operator.prepare.configure import Rows, configure
from triton_operator.prepare.file_checks import check_files, notes_on_alternatives
from triton_operator.prepare.first_run import first_run, first_test
from triton_operator.prepare.inspector import Inspector
from triton_operator.prepare.interface import choose_rows, inherit_findings
from triton_operator.repository.files import copy_file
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
    manager = manager_for(format, FolderInfo(model_dir.parent, name, version, model_dir))
    folder = model_dir / str(version)
    check_files(manager, format, name, model_dir, folder, declared)
    model = folder / manager.main_file(declared)
    model = model / manager.filename if model.is_dir() else model
    inspector = Inspector(model, format, content_digest, cache, scratch, sandbox, limits, cancel)
    run = first_run(inspector, manager, spec, declared, published, bundled=bundled_config is not None)
    findings, key = (None, None) if isinstance(run, str) else run
    notes = list(findings.notes) if findings else []
    if not (findings or manager.recorded_requests):
        notes.append(f"Not run before publishing: {run}. Any spec.tests run on Triton.")
    if exchanges and manager.recorded_requests:
        copy_file(folder / manager.recorded_requests, exchanges, cancel)
    if Check.CONFIG not in spec.skip_checks:
        notes += [*notes_on_alternatives(model_dir, name, limits), *_notes_on_placeholders(declared)]

    rows = Rows.UNBATCHED
    if findings and bundled_config is None:
        findings = inherit_findings(findings, published, spec)
        rows, remarks = choose_rows(manager, name, spec, findings, published)
        notes += remarks
    text, config = configure(manager, name, spec, bundled_config, findings, rows)
    notes += manager.complete(config)
    whole = fit.completed(config, findings) if findings else config
    effective = fit.without_optional(whole, findings) if findings else config
    checked = bundled_config is None or Check.CONFIG not in spec.skip_checks
    # No config makes Triton batch what the file fixes, so there is nothing to trust.
    if findings and (Check.BATCHING not in spec.skip_checks or findings.fixed_axis):
        fit.check_batching(
            effective, findings, " To trust the config instead, add Batching to spec.skipChecks."
        )
    if checked:
        modelconfig.validate(config, text=bundled_config)
    if findings:
        notes += [
            *([_cpu_note(config, manager.gpu_advice)] if findings.needs_cpu else ()),
            _batching_note(effective, findings),
            *(fit.check_tensors(effective, findings) if checked else ()),
        ]
    text = modelconfig.edit(text, config)
    _check_whole(text, config, version, limits)

    replaced = {}
    if findings:
        typed = (_spelled_out(test, whole) for test in tests)
        here = [
            test for test in typed if not any(each.name in findings.optional_inputs for each in test.inputs)
        ]
        if here:
            inspector.test(findings, modelconfig.render(effective), here)
            notes.append(f"Passed {len(here)} of {len(tests)} spec.tests before publishing.")
        if len(here) < len(tests):
            notes.append("The spec.tests that give an optional input run only on Triton.")
        if exchanges and checked:
            given = [Example.of(tensor) for tensor in spec.example_inputs] or first_test(spec)
            inspector.record(findings, modelconfig.render(effective), given, exchanges)
        if manager.needs_wrapping(model, findings):
            replaced[manager.main_file(declared)] = inspector.wrap(findings)
    bounded = tuple(shortened(note, _MAX_NOTE) for note in notes[:_MAX_NOTES])
    architecture = findings.architecture if findings and bundled_config is None else None
    return Examined(text, bounded, replaced, bool(findings and findings.unsafe_to_batch), key, architecture)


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


def _notes_on_placeholders(config: ModelConfig) -> list[str]:
    names = ", ".join(placeholders(each.string_value for each in config.parameters.values()))
    return [f"The config's parameters have {names}, which the model gets as that very text."] if names else []


def _cpu_note(config: ModelConfig, fix: str) -> str:
    cause = "the file names the device cpu, so its requests would fail on a GPU"
    if config.instance_group and all(group.kind == group.KIND_CPU for group in config.instance_group):
        return f"Pinned to the CPU, because {cause}. {fix}"
    return f"The config lets Triton use a GPU, but {cause}. Set its instance_group's kind to KIND_CPU. {fix}"


def _batching_note(config: ModelConfig, findings: Findings) -> str:
    on = config.HasField("dynamic_batching")
    as_found = on == (findings.batching is Batching.SAFE and findings.gathers)
    return (
        f"Dynamic batching is {'on' if on else 'off'}"
        f"{', because' if as_found else ' as configured, although'} {findings.batching_evidence}."
    )


def _check_whole(text: str, config: ModelConfig, version: int, limits: Limits) -> None:
    if version not in modelconfig.served_versions(config, [version]):
        raise invalid(
            f"The config's version_policy would not serve version {version}. "
            "Remove the policy, set spec.version to a number that it serves, or set spec.versioning to Source."
        )
    if len(text.encode()) > limits.max_config_bytes:
        raise StallingError(
            Reason.LIMIT_EXCEEDED,
            f"The config is over {limits.max_config_bytes} bytes. Shorten it, or raise --max-config-bytes.",
        )
