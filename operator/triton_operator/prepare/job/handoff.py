"""The files in staging through which the operator gives a Job its request, and the Job reports back."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from triton_operator.errors import Reason
from triton_operator.prepare.run import Prepared, PrepareRequest
from triton_operator.sandbox.confinement import SandboxMode
from triton_operator.sources.http.rate_limits import RateLimit

ORDER = "order.json"
REPORT = "report.json"
PROGRESS = "progress"
PACKAGE_INDEX = "package-index"
"""The file beside a Job's credentials that has the index's URL. It is empty if pip's own settings apply."""


@dataclass(frozen=True)
class JobRequest:
    """What a Job is to prepare, and the release that the operator expects it to run."""

    request: PrepareRequest
    sandbox: SandboxMode
    release: str


@dataclass(frozen=True)
class JobReport:
    """What a Job prepared, or else why it failed."""

    prepared: Prepared | None = None
    reason: Reason = Reason.JOB_FAILED
    message: str = ""
    stalling: bool = False
    downloaded_bytes: int = 0
    rate_limit: RateLimit | None = None
    """The wait that the source's host asked for, which holds for the operator and for other Jobs too."""


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Locks a Job's folder during the block, or raises BlockingIOError.

    A Job holds the lock while it works, so that even a process without access to Kubernetes can tell that it is
    running.
    """
    with (folder / ORDER).open("r+b") as order:
        fcntl.flock(order, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
