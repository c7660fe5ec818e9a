"""Set-up that the commands share."""

import signal
from collections.abc import Sequence
from pathlib import Path

from triton_operator.api.manifests import ManifestError, Manifests, load_manifests
from triton_operator.cancellation import Cancellation
from triton_operator.cli.options import fail


def require_models(files: Sequence[Path]) -> Manifests:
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
