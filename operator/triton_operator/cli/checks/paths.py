"""Decides whether each path is a manifest, a config, a model or a folder of those, and has it checked."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from triton_operator.api.manifests import STDIN, manifest_files
from triton_operator.cli.checks.manifests import ManifestChecker
from triton_operator.cli.checks.models import ModelChecker, config_problems, is_model
from triton_operator.cli.checks.report import PathReport, report_on
from triton_operator.limits import Limits
from triton_operator.sources.paths import is_os_metadata


def check(paths: Iterable[Path], limits: Limits) -> Iterator[PathReport]:
    checker = _PathChecker(limits)
    for path in paths:
        try:
            yield from checker.check(path)
        except OSError as error:
            yield PathReport(path, [f"{error.filename or path}: {error.strerror}"])


class _PathChecker:
    """Passes each path to the checker for its kind."""

    def __init__(self, limits: Limits) -> None:
        self._manifests, self._models = ManifestChecker(), ModelChecker(limits)
        self._config_problems = partial(config_problems, limits=limits)

    def check(self, path: Path) -> list[PathReport]:
        if path == STDIN or not path.is_dir():
            is_config = ".pbtxt" in path.name.lower()
            return [report_on(path, self._config_problems if is_config else self._manifests.file_problems)]
        if is_model(path):
            return self._models.check([path], is_repository=False)
        nothing = PathReport(path, [f"{path}: this folder holds no manifest, config or model"])
        return self._check_folder(path) or [nothing]

    def _check_folder(self, folder: Path) -> list[PathReport]:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        children = [path for path in entries if path.is_dir() and not is_os_metadata(path.name)]
        models = list(filter(is_model, children))
        reports = self._models.check(models, is_repository=True)
        reports += [report_on(path, self._config_problems) for path in entries if path.suffix == ".pbtxt"]
        if manifest_files(folder) and (found := self._manifests.check(folder)) is not None:
            reports.append(PathReport(folder, found))
        for child in sorted(set(children) - set(models)):
            below = [] if child.is_symlink() else self._check_folder(child)
            if models and not below:
                problem = f"{child}: Triton takes every folder for a model, and this holds none"
                below = [PathReport(child, [problem])]
            reports += below
        if any(report.problems for report in reports):  # "ok" would seem to cover all that the folder holds
            return [report for report in reports if report.problems or report.subject != folder]
        return reports
