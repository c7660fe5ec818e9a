"""The pipeline in the test's own process, on real MinIO."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from dev.process import wait_until
from dev.samples import model_manifest, torchscript_scaler, upload
from tests.support import examining
from tests.support.s3_fixtures import proxy
from triton_operator.api.resource import TritonModel
from triton_operator.api.secret import Secret
from triton_operator.api.status import Status
from triton_operator.cancellation import Cancellation
from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.limits import Limits
from triton_operator.mirror.feed.replica_set import replica_set
from triton_operator.prepare.executor import LocalExecutor
from triton_operator.reconcile.debounce import Debounce
from triton_operator.reconcile.deletion import finalize
from triton_operator.reconcile.environment import Environment, Runtime
from triton_operator.reconcile.run import run_pass
from triton_operator.reconcile.status import summarise, suspended, with_serving
from triton_operator.reconcile.suspension import hold
from triton_operator.repository.volume import Volume
from triton_operator.sources.access import AccessPolicy
from triton_operator.triton.fleet import Fleet

__all__ = ["pipeline", "proxy", "sandbox"]


class Pipeline:
    """Plays the cluster: it keeps the resources and their statuses, in the order of their creation."""

    def __init__(self, root, bucket, credentials, sandbox):
        self.root, self.bucket, self.credentials, self.sandbox = root, bucket, credentials, sandbox
        self.repository = root / "repository"
        self.resources = {}
        self.secrets = {}
        """The Secrets other than that of the credentials."""
        self.defaults = {}
        """Fields that every spec gets."""
        self.events, self.reports = [], []
        self.urls, self.load_timeout, self.settle, self.limits = [], 60, 0, Limits()
        self.runtime, self._down = None, False
        self.restart()

    def restart(self):
        self.close()
        self.fleet = Fleet(self.urls, self.load_timeout) if self.urls else None
        executor = LocalExecutor(self.sandbox)
        self.runtime = Runtime(
            Volume(self.root), executor, AccessPolicy(), self.limits, debounce=Debounce(self.settle)
        )
        self.use_replicas()

    def use_replicas(self, feed=None):
        self.runtime = replace(self.runtime, replicas=replica_set(self.runtime.volume, self.fleet, feed))

    def close(self):
        if self.runtime:
            self.runtime.volume.close()

    def serve_with(self, *servers):
        self.urls = [getattr(server, "address", server.url) for server in servers]
        self.restart()

    def upload(self, prefix, files):
        return upload(self.bucket, prefix, files)

    def scaler(self, factor):
        self.bucket.put(f"scaler-{factor}.pt", torchscript_scaler(factor))
        return self.bucket.uri(f"scaler-{factor}.pt")

    def declare(self, name, uri, namespace="default", **spec):
        old = self.resources.get(name)
        manifest = model_manifest(name, uri, namespace, **self.defaults | spec)
        manifest["metadata"]["generation"] = old.metadata.generation + 1 if old else 1
        self.resources[name] = TritonModel.model_validate(
            manifest | {"status": old.status if old else Status()}
        )

    def apply(self, name, uri, namespace="default", **spec):
        self.declare(name, uri, namespace, **spec)
        return self.again(name)

    def publish(self, name, uri, **spec):
        status = self.apply(name, uri, **spec)
        assert status.holds("Ready"), status.condition("Ready")
        return status

    def environment(self, name):
        return Environment.of(self.resources[name], self.runtime, self, Cancellation())

    def again(self, name):
        resource = self.resources[name]
        if resource.spec.suspend:
            self.outcome = hold(resource, self.environment(name))
            status = suspended(with_serving(resource, self.outcome) if self.outcome else resource)
        else:
            self.outcome = run_pass(resource, self.environment(name))
            status = summarise(resource, self.outcome)
        assert not (status.holds("Stalled") and status.holds("Reconciling"))
        self.resources[name] = resource.model_copy(update={"status": status})
        return status

    def until(self, name, holds):
        """Runs passes, and the operator's watch for dead processes, until the status is as `holds` wants it."""

        def reached():
            if self.fleet:
                self.fleet.find_dead_processes()
            self.last = self.again(name)
            return holds(self.last) and self.last

        try:
            return wait_until(reached)
        except TimeoutError as error:
            error.add_note(str(self.last))
            raise

    @contextmanager
    def outage(self):
        """Makes every source unreadable, as when the API server cannot be asked for its Secret."""
        self._down = True
        try:
            yield
        finally:
            self._down = False

    def delete(self, name):
        finalize(self.resources[name], self.environment(name))
        del self.resources[name]

    def secret(self, name):
        if self._down:
            raise TransientError(Reason.SOURCE_UNREACHABLE, "The Secret cannot be read.")
        if name == "keys" and name not in self.secrets:
            raise StallingError(Reason.SECRET_NOT_FOUND, f"There is no Secret {name!r}.")
        return Secret(name, self.secrets.get(name, self.credentials), {})

    def claimants(self, model):
        return [each.metadata.owner for each in self.resources.values() if each.model_name == model]

    def still_claims(self, owner, model):
        return owner in self.claimants(model)

    def report(self, outcome, *, urgent=False):
        self.reports.append(outcome)

    def event(self, reason, message, *, warning=False):
        self.events.append(reason)


@pytest.fixture(scope="module")
def sandbox():
    return examining.sandbox()


@pytest.fixture
def pipeline(minio, bucket, proxy, sandbox, tmp_path):
    credentials = minio.environment() | {"AWS_ENDPOINT_URL": proxy.endpoint}
    with closing(Pipeline(tmp_path / "volume", bucket, credentials, sandbox)) as running:
        yield running


def triton_of_pipeline(**options):
    """Makes a fixture that starts a Triton for each test, and has `pipeline` serve with it."""

    @pytest.fixture
    def triton(pipeline, start_triton):
        server = start_triton(pipeline.repository, **options)
        pipeline.serve_with(server)
        return server

    return triton
