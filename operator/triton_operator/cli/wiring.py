"""Set-up that the commands share."""

import signal
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from triton_operator.api.manifests import ManifestError, Manifests, load_manifests
from triton_operator.cancellation import Cancellation
from triton_operator.cli.options import fail
from triton_operator.repository.digest import hash_value
from triton_operator.sandbox.confinement import SandboxMode, landlock_available


def setup_digest(sandbox: SandboxMode, job_template: str | None = None) -> str:
    """A model that was refused under another release, sandbox or template deserves another try."""
    return hash_value([version("triton-model-operator"), sandbox, landlock_available(), job_template])


def read_manifests(files: Sequence[Path]) -> Manifests:
    try:
        manifests = load_manifests(files)
    except ManifestError as error:
        fail(error)
    if not manifests.models:
        fail(f"There is no TritonModel in {', '.join(map(str, files))}.")
    return manifests


def cancel_on_sigterm() -> Cancellation:
    cancel = Cancellation()
    signal.signal(signal.SIGTERM, lambda *_: cancel.cancel(resumable=True))
    return cancel
