"""Turns a failed run of pip into an error that names the cause, and quotes no URL and no credentials."""

import errno
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from packaging.requirements import Requirement
from packaging.utils import parse_sdist_filename, parse_wheel_filename
from packaging.version import Version
from pydantic import TypeAdapter

from triton_operator.errors import Reason, StallingError, TransientError, shortened
from triton_operator.prepare.packages.pip_process import REPORT
from triton_operator.prepare.packages.requirements import invalid_requirements
from triton_operator.prepare.packages.target import TritonPython

_URL = re.compile(r"\b[a-z][a-z0-9+]*://\S+|(?<=url: )/\S+")
_BAD_WHEEL = re.compile(
    r"is invalid|invalid metadata|inconsistent (name|version)|too-deep|not a supported wheel"
)
_MAX_DETAIL, _MAX_CAUSES = 400, 4


@dataclass(frozen=True)
class UnmetRequirement:
    """One of the requirements that pip could not meet together."""

    name: str
    text: str
    parent: str | None
    """The package that has this requirement, with its version. None if the model has."""
    offered: dict[str, bool]
    """The index's files for the package, each with whether it is a wheel that Triton can use."""
    constrained: bool

    def __str__(self) -> str:
        return f"{self.parent or 'the model'} needs {_URL.sub('a URL', self.text)}"


@dataclass(frozen=True)
class Report:
    """What pip_process.py saw."""

    url_dependency: tuple[str, str] | None = None
    index_failure: str | None = None
    index_status: int = 0
    causes: list[UnmetRequirement] = field(default_factory=list)


def explain(output: str, python: TritonPython, secrets: Iterable[str], *, tritons_numpy: bool) -> Exception:
    """Returns the error for a failed run. `tritons_numpy` says that the run had to keep Triton's own numpy."""
    reported = re.search(f"(?m)^{REPORT}(.*)", output)
    report = TypeAdapter(Report).validate_json(reported[1]) if reported else Report()
    if report.url_dependency:
        parent, name = report.url_dependency
        return invalid_requirements(
            f"The package {parent} depends on {name} by a URL, and packages come only from the administrator's "
            f"index. Pin a version of {parent} that does not."
        )
    if report.causes:
        return invalid_requirements(shortened(_unmet(report.causes, python, tritons_numpy), 1500))
    if report.index_status in (401, 403):
        return StallingError(
            Reason.PACKAGE_INDEX_UNAVAILABLE,
            f"The package index refused the operator with status {report.index_status}. "
            "The administrator must correct the credentials of --package-index.",
        )
    if os.strerror(errno.ENOSPC) in output or os.strerror(errno.EDQUOT) in output:
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if "CERTIFICATE_VERIFY_FAILED" in output:
        return StallingError(
            Reason.PACKAGE_INDEX_UNAVAILABLE,
            "The package index's TLS certificate is not trusted, has expired or is for another host. "
            "For a private CA, the administrator must set PIP_CERT to the CA's file.",
        )
    errors = re.findall(r"(?im)^error: (?!Exception:).*", output) or output.strip().splitlines()[-1:]
    detail = _URL.sub("the index", report.index_failure or " ".join(errors[-2:]))
    for secret in secrets:
        detail = detail.replace(secret, "***")
    detail = shortened(detail, _MAX_DETAIL).rstrip(".")
    if not report.index_failure and _BAD_WHEEL.search(detail):
        return invalid_requirements(f"pip cannot use the requirements: {detail}. Pin other versions.")
    return TransientError(
        Reason.PACKAGE_INDEX_UNAVAILABLE,
        f"The package index could not be read: {detail}. This is retried. If it lasts, check --package-index.",
    )


def _unmet(causes: list[UnmetRequirement], python: TritonPython, tritons_numpy: bool) -> str:
    names = {each.name for each in causes}
    if tritons_numpy and "numpy" in names:
        others = [
            each for each in causes if each.name == "numpy" and (each.parent or ".whl" not in each.text)
        ]
        return (
            f"Triton's Python backend needs its own numpy, {python.numpy} (--triton-numpy), but "
            f"{_listed(others) or 'a constraint excludes it'}. Choose versions that accept numpy {python.numpy}."
        )
    if any(name.startswith("<") for name in names):  # pip's name for the interpreter
        needs = _listed([each for each in causes if each.name.startswith("<")])
        return f"Triton has Python {python.version} (--triton-python), but {needs}. Pin another version."
    for cause in causes:
        if problem := _not_offered(cause, python):
            return problem
    constrained = " A constraints file limits that package too." * any(each.constrained for each in causes)
    return f"The requirements conflict: {_listed(causes)}.{constrained} Loosen one of them."


def _listed(causes: list[UnmetRequirement]) -> str:
    return ", and ".join(list(dict.fromkeys(map(str, causes)))[:_MAX_CAUSES])


def _not_offered(cause: UnmetRequirement, python: TritonPython) -> str | None:
    """Says why the index has no wheel for a requirement, or returns None if it has one."""
    needed_by = f", which {cause.parent} needs" if cause.parent else ""
    if not cause.offered:
        return (
            f"The package index has no package named {cause.name}{needed_by}. "
            "Check the spelling: a package's name may differ from the name that is imported."
        )
    try:
        wanted = Requirement(cause.text)
    except ValueError:
        return None
    versions = {file: version for file in cause.offered if (version := _version_of(file))}
    matching = [file for file, each in versions.items() if wanted.specifier.contains(each, prereleases=True)]
    if any(cause.offered[file] for file in matching):
        return None
    usable = sorted({version for file, version in versions.items() if cause.offered[file]})
    choices = f"The newest versions with a wheel are {', '.join(map(str, usable[-5:]))}."
    text = f"{cause.name}{wanted.specifier}{needed_by}"
    if not matching:
        return f"The package index has no version that matches {text}. {choices if usable else ''}".strip()
    return (
        f"The package index has no wheel of {text}, for Python {python.version} (--triton-python) on Linux "
        f"{python.machine}. Only wheels are installed, so that no package's code runs in the operator. "
        + (choices if usable else "Build one with `pip wheel`, and upload it to the index.")
    )


def _version_of(file: str) -> Version | None:
    with suppress(ValueError):
        return parse_wheel_filename(file)[1] if file.endswith(".whl") else parse_sdist_filename(file)[1]
    return None
