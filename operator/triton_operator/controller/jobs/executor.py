"""Runs `prepare` as a Kubernetes Job that writes to staging on the shared volume."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from triton_operator.cancellation import Cancellation, Cancelled
from triton_operator.controller.jobs import states
from triton_operator.controller.jobs.template import JobTemplate, credentials_secret
from triton_operator.controller.kube import ApiError, Json, Kube
from triton_operator.errors import ModelError, Reason, StallingError, TransientError
from triton_operator.prepare.executor import LocalExecutor
from triton_operator.prepare.job.audit import audit
from triton_operator.prepare.job.handoff import ORDER, PROGRESS, REPORT, JobReport, JobRequest
from triton_operator.prepare.run import Prepared, PrepareRequest
from triton_operator.release import release
from triton_operator.repository.files import write_atomically
from triton_operator.repository.store import ModelStore
from triton_operator.sandbox.confinement import SandboxMode
from triton_operator.sources.access import Access
from triton_operator.sources.http import rate_limits

_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 60.0
# Each queued model holds a thread. Further models wait in the scheduler, to leave room for deletes and repairs.
_MAX_QUEUED = 64


class JobExecutor:
    """Prepares each change in a Job of its own: starts or finds the Job, follows it, and audits its files."""

    def __init__(
        self, kube: Kube, template: JobTemplate, sandbox: SandboxMode, max_jobs: int, local: LocalExecutor
    ) -> None:
        self._kube, self._template, self._sandbox, self._max_jobs = kube, template, sandbox, max_jobs
        self._local = local
        self._jobs = f"/apis/batch/v1/namespaces/{template.namespace}/jobs"
        self._core = f"/api/v1/namespaces/{template.namespace}"
        self._head_of_queue = threading.Lock()
        self._queue = threading.Semaphore(_MAX_QUEUED)
        self.downloaded_bytes = 0

    def prepare(
        self,
        request: PrepareRequest,
        access: Access | None,
        progress: Callable[[int, int], None],
        waiting: Callable[[str], None],
        cancel: Cancellation,
    ) -> Prepared:
        # An ensemble without a source has no model to pull or run.
        if access is None or request.listing is None:
            self.release(request.store)
            return self._local.prepare(request, access, progress, waiting, cancel)
        folder = request.store.job
        try:
            job = self._start(request, access, folder, waiting, cancel)
            report = self._follow(job, request.name, folder, progress, waiting, cancel)
        except Cancelled:
            if not cancel.resumable:
                self.release(request.store)
            raise
        except ModelError:
            self.release(request.store)
            raise
        except ApiError as error:
            if error.status in (400, 403, 404, 422):
                raise StallingError(
                    Reason.JOB_FAILED, f"{error}. Correct the Job template, the quota or the operator's RBAC."
                ) from None
            raise
        if report.rate_limit:
            rate_limits.record(access, report.rate_limit)
        self.release(request.store)
        self.downloaded_bytes += report.downloaded_bytes
        if report.prepared is None:
            raise (StallingError if report.stalling else TransientError)(report.reason, report.message)
        try:
            return audit(request, report.prepared, cancel)
        except TransientError:
            request.store.discard(request.store.staging)
            raise

    def release(self, store: ModelStore) -> None:
        """Deletes a model's Jobs, and waits until none of their pods can write to its staging folder."""
        model = store.name
        deadline = time.monotonic() + _RELEASE_SECONDS
        while True:
            jobs = self._list(self._jobs, model)
            writers = [pod for pod in self._list(f"{self._core}/pods", model) if states.may_write(pod)]
            if not (jobs or writers):
                return
            for job in jobs:
                if "deletionTimestamp" not in job["metadata"]:
                    self._ignoring(
                        404,
                        "DELETE",
                        f"{self._jobs}/{job['metadata']['name']}",
                        {"propagationPolicy": "Foreground"},
                    )
            if time.monotonic() > deadline:
                name = (writers or jobs)[0]["metadata"]["name"]
                raise TransientError(
                    Reason.JOB_FAILED,
                    f"{name}, of an earlier Job, is still there and may be writing. This waits until it is gone.",
                )
            time.sleep(_POLL_SECONDS / 5)

    def _start(
        self,
        request: PrepareRequest,
        access: Access,
        folder: Path,
        waiting: Callable[[str], None],
        cancel: Cancellation,
    ) -> Json:
        order = TypeAdapter(JobRequest).dump_json(JobRequest(request, self._sandbox, release())).decode()
        name = self._template.name(request.name, order)
        job = self._kube.find(f"{self._jobs}/{name}")
        if job is None or "deletionTimestamp" in job["metadata"] or not (folder / ORDER).exists():
            self.release(request.store)
            request.store.discard(folder)
            folder.mkdir(parents=True)
            write_atomically(folder / ORDER, order)
            with self._turn(waiting, cancel):
                rate_limits.require_none(access)  # an earlier Job in the queue may have met a limit
                job = self._kube.call("POST", self._jobs, self._template.job(name, request.name, folder))
        # This is repeated for a Job that already existed: the last operator may have died before making its Secret.
        secret = credentials_secret(
            job, TypeAdapter(Access).dump_json(access).decode(), self._local.package_index
        )
        self._ignoring(409, "POST", f"{self._core}/secrets", secret)
        return job

    @contextmanager
    def _turn(self, waiting: Callable[[str], None], cancel: Cancellation) -> Iterator[None]:
        """Waits until fewer than --max-jobs Jobs run. Jobs are counted in the cluster, to survive a restart."""
        message = f"Waiting for its turn: at most {self._max_jobs} Jobs run at once (--max-jobs)."
        if not self._queue.acquire(blocking=False):
            raise TransientError(Reason.JOB_QUEUED, message)
        with ExitStack() as held:
            held.callback(self._queue.release)
            waiting(message)
            while not self._head_of_queue.acquire(timeout=_POLL_SECONDS):
                cancel.check()
            held.callback(self._head_of_queue.release)
            while sum(not states.finished(job) for job in self._list(self._jobs)) >= self._max_jobs:
                cancel.sleep(_POLL_SECONDS)
            cancel.check()
            yield

    def _follow(
        self,
        job: Json,
        model: str,
        folder: Path,
        progress: Callable[[int, int], None],
        waiting: Callable[[str], None],
        cancel: Cancellation,
    ) -> JobReport:
        name, obstacle = job["metadata"]["name"], None
        while True:
            pods = self._list(f"{self._core}/pods", model)
            if states.finished(job) or any(map(states.work_ended, pods)):
                try:
                    return TypeAdapter(JobReport).validate_json((folder / REPORT).read_bytes())
                except (FileNotFoundError, ValidationError):
                    raise states.failure(job, pods, obstacle) from None
            if error := states.permanent_failure(job, pods):
                raise error
            # At a deadline the pod goes before the Job says why.
            if pods or not any(key in job.get("status", {}) for key in ("failed", "succeeded", "conditions")):
                obstacle = states.obstacle(job, pods)
            waiting(obstacle or f"The Job {name} is running.")
            with suppress(FileNotFoundError, ValueError):
                done, total = map(int, (folder / PROGRESS).read_text().split())
                progress(done, total)
            cancel.sleep(_POLL_SECONDS)
            found = self._kube.find(f"{self._jobs}/{name}")
            if found is None:
                raise TransientError(Reason.JOB_FAILED, f"The Job {name} was deleted. It is run again.")
            job = found

    def _list(self, path: str, model: str | None = None) -> list[Json]:
        selector = ",".join(f"{key}={value}" for key, value in self._template.labels(model).items())
        return list(self._kube.items(path, labelSelector=selector))

    def _ignoring(self, status: int, method: str, path: str, body: Json) -> None:
        try:
            self._kube.call(method, path, body)
        except ApiError as error:
            if error.status != status:
                raise
