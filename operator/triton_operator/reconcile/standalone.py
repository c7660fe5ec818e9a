"""Runs passes for `sync`, with files in place of a cluster."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from triton_operator.api import duration
from triton_operator.api.manifests import Manifests
from triton_operator.api.resource import TritonModel
from triton_operator.api.secret import Secret
from triton_operator.api.status import Status
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError
from triton_operator.reconcile.environment import Environment, Runtime
from triton_operator.reconcile.outcome import Outcome
from triton_operator.reconcile.retries import POLICIES
from triton_operator.reconcile.run import run_pass
from triton_operator.reconcile.status import summarise, suspended

_PARALLEL_PASSES = 4
_ROUNDS_WITHOUT_PROGRESS = 2

Listener = Callable[[TritonModel, Outcome], None]


class FileControlPlane:
    """The ControlPlane of `sync`, which knows only the resources and the Secrets in the manifest files."""

    def __init__(self, resource: TritonModel, manifests: Manifests, listener: Listener | None = None) -> None:
        self._resource, self._manifests, self._listener = resource, manifests, listener

    def secret(self, name: str) -> Secret:
        namespace = self._resource.metadata.namespace
        found = self._manifests.secrets.get((namespace, name))
        if found is None:
            raise StallingError(
                Reason.SECRET_NOT_FOUND,
                f"The files have no Secret {name!r} in namespace {namespace}. "
                "Add it with -f, or remove secretRef and set the AWS_* variables.",
            )
        return found

    def claimants(self, model: str) -> list[str]:
        return [each.metadata.owner for each in self._manifests.models if each.model_name == model]

    def still_claims(self, owner: str, model: str) -> bool:
        """Assumes that an owner which is not in the files still claims the model, since it may exist in a cluster."""
        return all(
            each.model_name == model for each in self._manifests.models if each.metadata.owner == owner
        )

    def report(self, outcome: Outcome, *, urgent: bool = False) -> None:
        if self._listener:
            self._listener(self._resource, outcome)

    def event(self, reason: str, message: str, *, warning: bool = False) -> None:
        """Drops the Event, since the final status says it all."""


def sync_all(
    manifests: Manifests, runtime: Runtime, cancel: Cancellation, listener: Listener | None = None
) -> list[TritonModel]:
    """Runs passes until each model is ready or stops making progress. Returns the resources with their status."""
    statuses: dict[str, Status] = {
        each.metadata.owner: suspended(each) for each in manifests.models if each.spec.suspend
    }

    started, uploads_due = time.monotonic(), list[float]()

    def one_pass(resource: TritonModel) -> bool:
        control_plane = FileControlPlane(resource, manifests, listener)
        outcome = run_pass(resource, Environment.of(resource, runtime, control_plane, cancel))
        control_plane.report(outcome)
        statuses[resource.metadata.owner] = summarise(resource, outcome)
        if outcome.activity and outcome.activity.reason == Reason.SOURCE_CHANGING and outcome.retry_after:
            if time.monotonic() < started + duration.seconds(resource.spec.progress_deadline):
                uploads_due.append(time.monotonic() + outcome.retry_after)
            else:  # An earlier version may be Ready, and must not pass for the one that was asked for.
                statuses[resource.metadata.owner] = summarise(resource, replace(outcome, up_to_date=False))
                return False
        if not outcome.problem:
            return outcome.retry_after is not None
        # An ensemble's wiring may be wrong only for a member that is about to change.
        return POLICIES[outcome.problem.reason].repeated_by_sync or len(outcome.depends_on) > 1

    waiting = [each for each in manifests.models if not each.spec.suspend]
    idle_rounds = 0
    with ThreadPoolExecutor(_PARALLEL_PASSES) as pool:
        try:
            while waiting and idle_rounds < _ROUNDS_WITHOUT_PROGRESS:
                again = [
                    each for each, retry in zip(waiting, pool.map(one_pass, waiting), strict=True) if retry
                ]
                idle_rounds = idle_rounds + 1 if len(again) == len(waiting) and not uploads_due else 0
                waiting = again
                cancel.sleep(max(0, max(uploads_due, default=0) - time.monotonic()))
                uploads_due.clear()
        except BaseException:
            cancel.cancel(resumable=True)
            raise
    return [each.model_copy(update={"status": statuses[each.metadata.owner]}) for each in manifests.models]
