"""The program in a Job's pod, which reads its request, runs the prepare step and writes a report."""

import json
import time
from pathlib import Path
from threading import Lock

from pydantic import TypeAdapter

from triton_operator.cancellation import Cancellation
from triton_operator.errors import ModelError, Reason, StallingError
from triton_operator.prepare.job.handoff import (
    ORDER,
    PACKAGE_INDEX,
    PROGRESS,
    REPORT,
    JobReport,
    JobRequest,
    sole_writer,
)
from triton_operator.prepare.run import prepare
from triton_operator.release import release
from triton_operator.repository.files import flush_tree, write_atomically
from triton_operator.repository.volume import Volume
from triton_operator.sandbox.runner import Sandbox
from triton_operator.sources.access import Access
from triton_operator.sources.fetch import downloaded_bytes
from triton_operator.sources.http import rate_limits

_PROGRESS_SECONDS = 1.0


def carry_out(folder: Path, credentials: Path, cancel: Cancellation) -> JobReport:
    with sole_writer(folder):
        order = json.loads((folder / ORDER).read_bytes())
        if order["release"] == release():
            report = _prepare(TypeAdapter(JobRequest).validate_python(order), folder, credentials, cancel)
        else:
            message = (
                f"The Job's image has release {release()} and the operator {order['release']}. Use the same."
            )
            report = JobReport(message=message, stalling=True)
        write_atomically(folder / REPORT, TypeAdapter(JobReport).dump_json(report).decode())
    return report


def _prepare(order: JobRequest, folder: Path, credentials: Path, cancel: Cancellation) -> JobReport:
    request = order.request
    access = TypeAdapter(Access).validate_json(credentials.read_bytes())
    index = credentials.with_name(PACKAGE_INDEX).read_text(encoding="utf-8") or None
    sandbox = Sandbox(order.sandbox, request.limits)
    lock, last_written = Lock(), 0.0

    def progress(done: int, total: int) -> None:
        nonlocal last_written
        with lock:
            if done == total or time.monotonic() - last_written > _PROGRESS_SECONDS:
                last_written = time.monotonic()
                (folder / PROGRESS).write_text(f"{done} {total}\n")

    try:
        report = JobReport(
            prepare(request, access, sandbox, progress, cancel, index), downloaded_bytes=downloaded_bytes()
        )
    except (ModelError, OSError) as caught:
        error = (
            Volume(request.volume, request.subpath).explain(caught) if isinstance(caught, OSError) else caught
        )
        report = JobReport(
            None,
            error.reason,
            error.message,
            isinstance(error, StallingError),
            downloaded_bytes(),
            rate_limits.current(access),
        )
        if error.reason is Reason.INSUFFICIENT_SPACE:
            request.store.discard(request.store.download)  # or the report would not fit
    finally:
        sandbox.close()
    if report.prepared:
        # The operator's fsync would not reach this node's cache.
        flush_tree(request.store.staging)
    return report
