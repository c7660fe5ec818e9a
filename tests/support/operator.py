"""A namespace with a bucket, a Secret, a volume and an operator process."""

import json
from contextlib import ExitStack

import pytest
import yaml
from kubernetes.client import ApiException, CoreV1Api, CustomObjectsApi

from dev.node import IMAGE, Node
from dev.process import wait_until
from dev.running import Operator
from dev.samples import model_manifest, secret_manifest, torchscript_scaler, upload
from tests.support.s3_fixtures import proxy
from triton_operator.api.resource import GROUP, PLURAL, VERSION
from triton_operator.api.status import Status

__all__ = ["proxy", "site"]


class Site:
    def __init__(self, cluster, namespace, minio, bucket, proxy, folder, stack):
        self.cluster, self.namespace, self.minio, self.bucket, self.proxy = (
            cluster,
            namespace,
            minio,
            bucket,
            proxy,
        )
        self.folder, self._stack = folder, stack
        self.volume = folder / "volume"
        self.repository = self.volume / "repository"
        self.api = CustomObjectsApi(cluster.api)
        self.core = CoreV1Api(cluster.api)
        self.operator = self.node = None
        self.executor = "local"
        self.expects_tracebacks = False
        self._operators = []
        self.core.create_namespaced_secret(namespace, self.secret())

    def secret(self, name="s3", namespace=None, **overrides):
        overrides = {"AWS_ENDPOINT_URL": self.proxy.endpoint} | overrides
        return secret_manifest(self.minio, namespace or self.namespace, name, **overrides)

    def start(self, *flags, executor=None, kubeconfig=None, probe="readyz", **options):
        if (executor or self.executor) == "job":
            flags = (*flags, *self.job_flags())
        log = self.folder / f"operator-{len(self._operators)}.log"
        flags = (f"--namespace={self.namespace}", *flags)
        self.operator = Operator(
            kubeconfig or self.cluster.operator_kubeconfig, self.volume, log, flags, **options
        )
        self._operators.append(self.operator)
        self._stack.callback(self.operator.process.kill)
        return self.operator.start(probe)

    def job_flags(self, job=None, pod=None, container=None):
        if not self.node:
            self.node = self._stack.enter_context(
                Node(self.cluster, self.namespace, self.volume, self.folder / "node")
            )
            claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
            self.core.create_namespaced_persistent_volume_claim(
                self.namespace, {"metadata": {"name": "models"}, "spec": claim}
            )
        mounts = [{"name": "models", "mountPath": str(self.volume)}]
        spec = {
            "containers": [{"name": "prepare", "image": IMAGE, "volumeMounts": mounts} | (container or {})],
            "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "models"}}],
        }
        template = self.folder / "job.yaml"
        template.write_text(
            yaml.safe_dump({"spec": {"template": {"spec": spec | (pod or {})}} | (job or {})})
        )
        return "--executor=job", f"--job-template={template}"

    def scaler(self, factor, key=None):
        key = key or f"scaler-{factor}.pt"
        self.bucket.put(key, torchscript_scaler(factor))
        return self.bucket.uri(key)

    def upload(self, prefix, files):
        return upload(self.bucket, prefix, files)

    def apply(self, name, uri, namespace=None, **spec):
        manifest = model_manifest(name, uri, namespace or self.namespace, **spec)
        self.api.patch_namespaced_custom_object(
            *self._path(name, namespace), manifest, field_manager="test", force=True,
            _content_type="application/apply-patch+yaml",
        )  # fmt: skip

    def annotate(self, name, key, value):
        self.cluster.kubectl("annotate", "tm", name, "-n", self.namespace, "--overwrite", f"{key}={value}")

    def get(self, name, namespace=None):
        try:
            return self.api.get_namespaced_custom_object(*self._path(name, namespace))
        except ApiException as error:
            if error.status == 404:
                return None
            raise

    def status(self, name, namespace=None):
        return Status.model_validate(self.get(name, namespace)["status"])

    def until(self, name, predicate, namespace=None, timeout=90):
        """The status, once it is about the latest generation and satisfies the predicate."""

        def reached():
            body = self.get(name, namespace)
            status = Status.model_validate(body["status"])
            return (
                status.observed_generation == body["metadata"]["generation"] and predicate(status) and status
            )

        try:
            return wait_until(reached, timeout, name)
        except TimeoutError as error:
            error.add_note(json.dumps(self.get(name, namespace)["status"], indent=1))
            raise

    def ready(self, name, version=None, namespace=None):
        return self.until(name, lambda s: s.holds("Ready") and version in (None, s.version), namespace)

    def refused(self, name, reason, namespace=None):
        return self.until(
            name, lambda s: (ready := s.condition("Ready")) and ready.reason == reason, namespace
        )

    def delete(self, name, namespace=None, wait=True):
        self.api.delete_namespaced_custom_object(*self._path(name, namespace))
        if wait:
            self.gone(name, namespace)

    def gone(self, name, namespace=None):
        wait_until(lambda: self.get(name, namespace) is None, 60, f"{name} to go")

    def events(self, name):
        events = self.core.list_namespaced_event(
            self.namespace, field_selector=f"involvedObject.name={name}"
        ).items
        return [(event.reason, event.message) for event in events]

    def writes(self):
        return [
            entry
            for entry in self.cluster.audit()
            if entry["user"]["username"] == "operator"
            and entry["verb"] not in ("get", "list", "watch")
            and entry.get("objectRef", {}).get("namespace") == self.namespace
        ]

    def wait_for_passes(self, count):
        target = self.operator.metric("triton_operator_passes_total") + count
        wait_until(lambda: self.operator.metric("triton_operator_passes_total") >= target, 60, "passes")

    def logs(self):
        return "".join(operator.process.output() for operator in self._operators)

    def _path(self, name, namespace):
        return GROUP, VERSION, namespace or self.namespace, PLURAL, name


@pytest.fixture
def site(cluster, namespace, minio, bucket, proxy, tmp_path, pytestconfig):
    with ExitStack() as stack:
        site = Site(cluster, namespace, minio, bucket, proxy, tmp_path, stack)
        site.executor = pytestconfig.getoption("executor")
        yield site
        print(site.logs())
        assert site.expects_tracebacks or "Traceback" not in site.logs()
