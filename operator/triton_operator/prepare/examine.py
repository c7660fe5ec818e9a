"""Checks and runs one version of a model, and builds a config under which Triton serves it correctly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from triton_operator import modelconfig
from triton_operator.api.spec import Check, Format, Spec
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
from triton_operator.modelconfig.syntax import placeholders
from triton_operator.prepare import placement, spec_tests
from triton_operator.prepare.configure import FirstAxis, configure
from triton_operator.prepare.file_checks import check_files, notes_on_alternatives
from triton_operator.prepare.first_run import first_run, first_test
from triton_operator.prepare.inspector import Inspector
from triton_operator.prepare.interface import choose_first_axis, inherit_findings
from triton_operator.prepare.recorded_requests import copy_in_batches
from triton_operator.repository.files import copy_file
from triton_operator.repository.record import Revision
from triton_operator.sandbox.runner import Sandbox

_MAX_NOTES, _MAX_NOTE = 16, 500
_PASSED_THROUGH = "The bundled config does not parse here, and is passed through with nothing checked."


@dataclass(frozen=True)
class VersionOnDisk:
    """A version to examine. Its model directory may be live, so nothing is written there."""

    model_dir: Path
    number: int
    name: str
    format: Format
    bundled_config: str | None
    content_digest: str
    """Identifies the version's files and the files beside it, for the cache of findings."""

    @property
    def folder(self) -> Path:
        return self.model_dir / str(self.number)


@dataclass(frozen=True)
class Workspace:
    """Where an examination runs a model, and where it may write."""

    cache: Path
    scratch: Path
    sandbox: Sandbox
    limits: Limits
    cancel: Cancellation
    exchanges: Path | None = None
    """The file that gets the requests for a trial. Only the newest version has one."""
    for_trial: bool = False
    """A trial will load this version, so it may be rewritten to follow its device."""


@dataclass(frozen=True)
class Examined:
    """The config for a version, and what was learned on the way to it."""

    config: str
    notes: tuple[str, ...]
    """What was concluded, and why."""
    generated: dict[str, Path] = field(default_factory=dict)
    """Files in scratch that the version must get, by their path in it: a wrapper, or a script that serves it."""
    mixes_rows: bool = False
    """Batching is proven unsafe."""
    inspection_key: str | None = None
    architecture: str | None = None
    unrun_tests: tuple[str, ...] = ()
    """The names of the tests that only Triton can run."""
    may_pin: bool = False
    """The model was rewritten to follow its device, and the operator may put it on the CPU if its trial fails."""


def examine(
    version: VersionOnDisk,
    spec: Spec,
    workspace: Workspace,
    tests: Sequence[AnyTest] = (),
    published: Revision | None = None,
) -> Examined:
    """Returns the config to publish with a version, or raises the reason why Triton would not serve it correctly."""
    declared = declared_config(version.bundled_config, spec)
    if declared is None:
        unrun = tuple(map(spec_tests.name_of, tests))
        return Examined(version.bundled_config or "", (_PASSED_THROUGH,), unrun_tests=unrun)
    return _Examination(version, spec, workspace, declared, published).run(tests)


class _Examination:
    """The steps of `examine`, which share the format's manager, the inspector and the notes."""

    def __init__(
        self,
        version: VersionOnDisk,
        spec: Spec,
        workspace: Workspace,
        declared: ModelConfig,
        published: Revision | None,
    ) -> None:
        self._version, self._spec, self._workspace = version, spec, workspace
        self._declared, self._published = declared, published
        self._generates = version.bundled_config is None
        self._checks_config = self._generates or Check.CONFIG not in spec.skip_checks
        self._notes: list[str] = []
        info = FolderInfo(version.model_dir.parent, version.name, version.number, version.model_dir)
        self._manager = manager = manager_for(version.format, info)
        check_files(manager, version.format, version.name, version.model_dir, version.folder, declared)
        model = version.folder / manager.main_file(declared)
        self._inspector = Inspector(
            model / manager.filename if model.is_dir() else model,
            version.format,
            version.content_digest,
            workspace.cache,
            workspace.scratch,
            workspace.sandbox,
            workspace.limits,
            workspace.cancel,
        )

    def run(self, tests: Sequence[AnyTest]) -> Examined:
        findings, key = self._inspect(tests)
        self._note_unread_config()
        text, config = self._configure(findings)
        self._check(config, findings)
        text = modelconfig.edit(text, config)
        _check_whole(text, config, self._version.number, self._workspace.limits)
        unrun = self._run_tests(tests, config, findings)
        self._record_requests(config, findings)
        return Examined(
            text,
            tuple(shortened(note, _MAX_NOTE) for note in self._notes[:_MAX_NOTES]),
            self._generate_files(config, findings),
            mixes_rows=bool(findings and findings.unsafe_to_batch),
            inspection_key=key,
            architecture=findings.architecture if findings and self._generates else None,
            unrun_tests=tuple(map(spec_tests.name_of, unrun)),
            may_pin=bool(findings and findings.follows_device and self._generates),
        )

    def _inspect(self, tests: Sequence[AnyTest]) -> tuple[Findings | None, str | None]:
        """Returns the findings and their key in the cache, or None twice if the model cannot be run here."""
        spec, published = self._spec, self._published
        run = first_run(
            self._inspector, self._manager, spec, self._declared, published, bundled=not self._generates
        )
        if isinstance(run, str):
            if not self._manager.recorded_requests:
                self._notes.append(f"Not run before publishing: {run}. Any spec.tests run on Triton.")
            return None, None
        findings, key = run
        self._notes += findings.notes
        if self._generates:
            findings = spec_tests.with_batching_probed(self._inspector, findings, tests)
            findings = inherit_findings(findings, published, spec)
        if self._workspace.for_trial:
            findings = placement.following_device(findings, self._declared)
        return findings, key

    def _note_unread_config(self) -> None:
        """Notes what Triton would pass over in silence: faulty files in configs/, and placeholders in parameters."""
        if Check.CONFIG in self._spec.skip_checks:
            return
        version = self._version
        self._notes += notes_on_alternatives(version.model_dir, version.name, self._workspace.limits)
        if names := ", ".join(placeholders(each.string_value for each in self._declared.parameters.values())):
            self._notes.append(
                f"The config's parameters have {names}, which the model gets as that very text."
            )

    def _configure(self, findings: Findings | None) -> tuple[str, ModelConfig]:
        manager, version, axis = self._manager, self._version, FirstAxis.UNBATCHED
        if findings and self._generates:
            axis, notes = choose_first_axis(manager, version.name, self._spec, findings, self._published)
            self._notes += notes
        text, config = configure(manager, version.name, self._spec, version.bundled_config, findings, axis)
        self._notes += manager.complete(config)
        return text, config

    def _check(self, config: ModelConfig, findings: Findings | None) -> None:
        """Raises if the config is invalid, or does not describe the model that was run."""
        effective = _as_run(config, findings) if findings else config
        # skipChecks cannot help an ONNX file that fixes its first axis: Triton would refuse to batch it.
        if findings and (Check.BATCHING not in self._spec.skip_checks or findings.fixed_axis):
            advice = " To trust the config instead, add Batching to spec.skipChecks."
            fit.check_batching(effective, findings, advice)
        if not findings and self._version.format == "onnx":
            _require_choice_of_batching(config, self._spec)
        if self._checks_config:
            modelconfig.validate(config, text=self._version.bundled_config)
        if findings:
            self._notes += [
                *placement.notes(config, findings, self._manager.gpu_advice),
                _batching_note(effective, findings),
                *(fit.check_tensors(effective, findings) if self._checks_config else ()),
            ]

    def _run_tests(
        self, tests: Sequence[AnyTest], config: ModelConfig, findings: Findings | None
    ) -> list[AnyTest]:
        """Runs the tests that can run in the sandbox, and returns the others."""
        if not findings:
            spec_tests.check_without_running(tests, config, self._manager)
            return list(tests)
        typed = [spec_tests.typed_for(test, fit.completed(config, findings)) for test in tests]
        optional = set(findings.optional_inputs)
        here = [test for test in typed if optional.isdisjoint(each.name for each in test.inputs)]
        if here:
            self._inspector.test(findings, modelconfig.render(_as_run(config, findings)), here)
            self._notes.append(f"Passed {len(here)} of {len(tests)} spec.tests before publishing.")
        if len(here) < len(tests):
            self._notes.append("The spec.tests that give an optional input run only on Triton.")
        return [test for test in typed if not optional.isdisjoint(each.name for each in test.inputs)]

    def _record_requests(self, config: ModelConfig, findings: Findings | None) -> None:
        """Writes the requests that the trial will repeat on Triton, with the answers that it must get."""
        target, spec = self._workspace.exchanges, self._spec
        if target and self._manager.recorded_requests:
            recorded = self._version.folder / self._manager.recorded_requests
            copy_in_batches(recorded, target, config.max_batch_size)
        if target and findings and self._checks_config:
            given = [Example.of(tensor) for tensor in spec.example_inputs] or first_test(spec)
            self._inspector.record(findings, modelconfig.render(_as_run(config, findings)), given, target)

    def _generate_files(self, config: ModelConfig, findings: Findings | None) -> dict[str, Path]:
        generated, scratch = {}, self._workspace.scratch
        if findings and self._manager.needs_wrapping(self._inspector.model, findings):
            generated[self._manager.main_file(self._declared)] = self._inspector.wrap(findings)
        for path, source in self._manager.added_files(config).items():
            scratch.mkdir(parents=True, exist_ok=True)
            generated[path] = scratch / f"added-{path}"
            copy_file(source, generated[path], self._workspace.cancel)
        return generated


def _as_run(config: ModelConfig, findings: Findings) -> ModelConfig:
    """Returns the config as the backend will complete it, without the optional inputs, which no probe sends."""
    return fit.without_optional(fit.completed(config, findings), findings)


def _require_choice_of_batching(config: ModelConfig, spec: Spec) -> None:
    """Refuses an ONNX model that was not run, if Triton would batch it although nobody has asked for that."""
    is_stated = (
        (config.input and config.output) or config.max_batch_size or config.WhichOneof("scheduling_choice")
    )
    if not is_stated and {Check.BATCHING, Check.RUN}.isdisjoint(spec.skip_checks):
        raise invalid(
            "The model cannot be run here, so nothing shows that its rows do not affect each other, and Triton would "
            "batch the requests of different clients. List its inputs and outputs in spec.config, or, if batching is "
            "safe, add Batching to spec.skipChecks."
        )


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
