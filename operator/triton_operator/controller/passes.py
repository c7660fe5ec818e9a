"""One pass for one resource: read it, reconcile it, write the result, and say when to come back."""

import logging
import time
from dataclasses import dataclass, field

from pydantic import ValidationError

from triton_operator.api import duration
from triton_operator.api.resource import FINALIZER, Metadata, TritonModel
from triton_operator.api.spec import Spec
from triton_operator.api.status import Status
from triton_operator.cancellation import Cancellation, Cancelled
from triton_operator.controller.claims import Claims
from triton_operator.controller.key_watch import KeyWatch
from triton_operator.controller.kube import ApiError, Json, Kube, models_path
from triton_operator.controller.metrics import Metrics
from triton_operator.controller.reporting import KubernetesControlPlane
from triton_operator.errors import ModelError, Reason, StallingError, TransientError
from triton_operator.reconcile import deadline
from triton_operator.reconcile import status as statuses
from triton_operator.reconcile.deletion import finalize
from triton_operator.reconcile.environment import Environment, Runtime
from triton_operator.reconcile.retries import SOON_SECONDS, longest_delay
from triton_operator.reconcile.run import run_pass
from triton_operator.reconcile.suspension import hold
from triton_operator.repository import stored_tests
from triton_operator.repository.volume import VolumeBusy

logger = logging.getLogger(__name__)


@dataclass
class RunningPass:
    """A pass in progress. The scheduler uses it to cancel the pass and to write its interim status."""

    key: str
    cancel: Cancellation = field(default_factory=Cancellation)
    metadata: Metadata | None = None
    control_plane: KubernetesControlPlane | None = None

    def report(self) -> bool:
        """Writes the pass's latest interim status. Says whether there was one."""
        return self.control_plane is not None and self.control_plane.flush()


@dataclass(frozen=True)
class PassResult:
    """What the scheduler needs to know when a pass ends."""

    wait: float | None = None
    """The seconds until the next pass. With None, there is no pass until something changes."""
    failed: bool = False
    """If true, the delay starts at a second and doubles with each failure, up to `wait`."""
    unfinished: bool = False
    """The next pass goes on with this one's work, so it must not wait behind routine passes."""
    gone: bool = False
    model: str | None = None
    fingerprint: object = None
    """A summary of what is published. When it changes, the resources that depend on the model are woken."""
    depends_on: frozenset[str] = frozenset()


class Passes:
    """Runs a pass for a resource in the cluster, including its finalizer, its status and its metrics."""

    def __init__(self, kube: Kube, claims: Claims, runtime: Runtime, metrics: Metrics) -> None:
        self._kube, self._claims, self._runtime, self._metrics = kube, claims, runtime, metrics
        self.key_watch = KeyWatch(kube, runtime.policy.trusted_keys)

    def run(self, attempt: RunningPass) -> PassResult:
        started = time.monotonic()
        try:
            result = self._run(attempt)
            label = "error" if result.failed else "success"
        except Cancelled:
            result, label = PassResult(wait=0, unfinished=True), "cancelled"
        except (ApiError, VolumeBusy) as error:
            # A rejected patch means that the resource changed under us, which is routine.
            routine = isinstance(error, ApiError) and error.status in (404, 409, 422)
            logger.log(logging.INFO if routine else logging.WARNING, "%s: %s", attempt.key, error)
            result, label = PassResult(SOON_SECONDS, failed=True), "error"
        except Exception:
            logger.exception("%s: the pass failed", attempt.key)
            result, label = PassResult(SOON_SECONDS, failed=True), "error"
        self._metrics.passes.labels(label).inc()
        self._metrics.durations.observe(time.monotonic() - started)
        return result

    def _run(self, attempt: RunningPass) -> PassResult:
        # Always read afresh: after a gap, a watch says nothing about what was deleted.
        body = self._kube.find(models_path(*attempt.key.split("/")))
        if body is None:
            return self._gone(attempt.key)
        self._claims.note(body)
        resource, invalid = _parse(body)
        attempt.metadata = resource.metadata
        attempt.cancel.check()
        control_plane = attempt.control_plane = KubernetesControlPlane(
            resource, self._kube, self._claims, self._metrics
        )
        env = Environment.of(resource, self._runtime, control_plane, attempt.cancel)
        try:
            if resource.metadata.deletion_timestamp:
                return self._delete(resource, env)
            if FINALIZER not in resource.metadata.finalizers:
                self._set_finalizers(resource.metadata, [*resource.metadata.finalizers, FINALIZER])
            if (resource.spec.suspend or invalid) and (outcome := hold(resource, env)):
                control_plane.write(statuses.with_serving(resource, outcome).status)
            if resource.spec.suspend:
                control_plane.write(statuses.suspended(control_plane.resource))
                self._metrics.note_pass(control_plane.resource)
                return PassResult()
            if invalid:
                raise invalid
            return self._reconcile(resource, env, control_plane)
        except (Cancelled, ApiError, VolumeBusy):
            raise
        except ModelError as error:
            problem = error
        except Exception as error:
            logger.exception("%s: the pass failed", attempt.key)
            message = f"The operator failed with {type(error).__name__}. Its log has the details."
            problem = TransientError(Reason.INTERNAL_ERROR, message)
        wait = self._conclude(control_plane, control_plane.block(problem), problem)
        ensembles = frozenset(self._runtime.volume.ensembles_using(resource.model_name))
        return PassResult(wait, failed=True, depends_on=ensembles)

    def _reconcile(
        self, resource: TritonModel, env: Environment, control_plane: KubernetesControlPlane
    ) -> PassResult:
        self.key_watch.follow(resource)
        outcome = run_pass(resource, env)
        status = control_plane.conclude(outcome)
        # A pod that failed to load the model waits outside the Service for another try.
        problem = outcome.problem or (outcome.replicas.failure if outcome.replicas else None)
        wait = self._conclude(control_plane, status, problem)
        return PassResult(
            outcome.retry_after or wait,
            failed=problem is not None and not outcome.retry_after,
            unfinished=bool(outcome.retry_after),
            model=resource.model_name,
            fingerprint=(
                outcome.published and (outcome.published.identity, outcome.published.pools),
                status.holds("Ready"),
                # An ensemble's tests are part of its members' trials.
                outcome.published and outcome.published.members and stored_tests.identity(env.store),
            ),
            depends_on=outcome.depends_on,
        )

    def _conclude(
        self, control_plane: KubernetesControlPlane, status: Status, problem: ModelError | None
    ) -> float:
        resource = control_plane.resource
        self._metrics.note_pass(resource, problem.reason if problem else None)
        interval = duration.seconds(resource.spec.interval)
        if problem is None:
            return interval
        self._metrics.errors.labels(problem.reason).inc()
        control_plane.warn_once(problem.reason, problem.message)
        delay = longest_delay(problem.reason, interval)
        if status.retrying_since and not status.holds("Stalled"):
            return min(delay, max(deadline.seconds_left(resource, status.retrying_since), 1))
        return delay

    def _delete(self, resource: TritonModel, env: Environment) -> PassResult:
        metadata = resource.metadata
        if FINALIZER in metadata.finalizers:
            finalize(resource, env)
            self._set_finalizers(metadata, [name for name in metadata.finalizers if name != FINALIZER])
            logger.info("%s: deleted", metadata.owner, extra={"resource": metadata.owner})
        return self._gone(metadata.owner)

    def _gone(self, key: str) -> PassResult:
        model = self._claims.model_of(key)
        self._claims.drop(key)
        self._metrics.forget(key)
        self.key_watch.forget(key)
        return PassResult(gone=True, model=model)

    def _set_finalizers(self, metadata: Metadata, finalizers: list[str]) -> None:
        patch = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": metadata.resource_version},
            {"op": "add", "path": "/metadata/finalizers", "value": finalizers},
        ]
        self._kube.call("PATCH", models_path(metadata.namespace, metadata.name), patch)


def _parse(body: Json) -> tuple[TritonModel, StallingError | None]:
    """Parses a resource. If its spec is invalid, returns the error, and only the fields that a deletion needs."""
    try:
        status = Status.model_validate(body.get("status", {}))
    except ValidationError:
        status = Status()
    metadata = Metadata.model_validate(body["metadata"])
    try:
        return TritonModel(metadata=metadata, spec=Spec.model_validate(body["spec"]), status=status), None
    except ValidationError as error:
        problems = "; ".join(
            f"{'.'.join(map(str, ('spec', *each['loc'])))}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        )
    essentials = {
        name: body["spec"][name]
        for name in ("modelName", "suspend", "deletionPolicy")
        if name in body["spec"]
    }
    resource = TritonModel.model_construct(
        metadata=metadata, spec=Spec.model_construct(**essentials), status=status
    )
    return resource, StallingError(Reason.INVALID_CONFIG, f"{problems}.")
