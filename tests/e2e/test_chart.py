"""The chart's pods, run as processes with their rendered commands, mounts and service-account token."""

import json
import os
import subprocess
from contextlib import ExitStack
from dataclasses import replace

import pytest
import urllib3
from tritonclient.grpc import InferenceServerClient, InferenceServerException

from dev.chart import CHART, Release
from dev.cluster import Cluster
from dev.minio import Minio
from dev.node import Node
from dev.process import HOST, Process, answers, free_port, wait_until
from dev.running import COMMAND
from dev.samples import ask, model_manifest, python_scaler, secret_manifest, torchscript_scaler, upload
from dev.triton import InferenceError, Triton
from tests.support.chart import render
from triton_operator.triton.replica import Replica

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its own, because one release watches every namespace."""
    with Cluster(tmp_path_factory.mktemp("cluster")) as server:
        server.install_crd()
        yield server


class Installation:
    def __init__(self, cluster, namespace, folder, stack):
        self.cluster, self.namespace, self.folder, self.stack = cluster, namespace, folder, stack
        self.release = Release(cluster, namespace)
        self.claim = folder / "claim"

    def install(self, values):
        port = free_port()
        self.url = f"http://{HOST}:{port}"
        self.release.install({"crd": {"install": False}, "health": {"port": port}} | values)

    def prepare_volume(self):
        pod = self.release.pod("triton", self.folder)
        subprocess.run(pod.launch(*pod.spec["initContainers"]).on_host().command, check=True)

    def start_triton(self):
        pod = self.release.pod("triton", self.folder)
        (container,) = pod.spec["containers"]
        launch = pod.launch(container).on_host()
        triton = Triton(self.claim / "repository", self.folder / "triton")
        program = triton.process.command[0]
        words = [program if word == "tritonserver" else word for word in launch.command]
        triton.process.command = words + triton.local_flags
        triton.process.env |= launch.env
        self.stack.callback(triton.stop)
        self.start(triton.process, container, triton.url)
        words = container["readinessProbe"]["exec"]["command"]
        command = [str(triton.port) if word == "8000" else word for word in words]
        probe = replace(pod.launch(container), command=command).on_host()
        subprocess.run(probe.command, env=probe.env | {"PATH": os.environ["PATH"]}, check=True)
        self.release.route_triton_service_to(triton.port)
        return triton

    def start_operator(self):
        pod = self.release.pod("operator", self.folder)
        (container,) = pod.spec["containers"]
        launch = pod.launch(container)
        if template := launch.mounts.get("/etc/triton-operator/job"):
            job = template / "job.yaml"
            job.write_text(job.read_text().replace("mountPath: /models", f"mountPath: {self.claim}"))
        launch = launch.on_host()
        program, *arguments = launch.command
        env = launch.env | {"KUBECONFIG": str(self.cluster.kubeconfig_for(pod.token()))}
        self.operator = Process([COMMAND.with_name(program), *arguments], self.folder / "operator.log", env)
        self.stack.callback(lambda: print(self.operator.output()))
        self.stack.callback(self.operator.kill)
        self.start(self.operator, container, self.url)

    def start(self, process, container, url):
        probes = [
            probe["httpGet"] for key, probe in container.items() if "Probe" in key and "httpGet" in probe
        ]
        process.start().wait_until_ready(lambda: all(answers(url + probe["path"]) for probe in probes))

    def key(self):
        return self.cluster.get("secret/serving-triton-key", "-n", self.namespace).get("data")

    def deploy(self, manifest):
        self.cluster.apply(manifest)
        self.kubectl(manifest, "wait", "--for=condition=Ready", "--timeout=90s")

    def kubectl(self, manifest, *arguments):
        return self.cluster.kubectl(*arguments, "-f", "-", stdin=json.dumps(manifest)).stdout

    def refusals(self):
        account = f"system:serviceaccount:{self.namespace}:serving"
        asked = [entry for entry in self.cluster.audit() if entry["user"]["username"] == account]
        assert asked
        return [entry["requestURI"] for entry in asked if entry["responseStatus"]["code"] == 403]


@pytest.fixture
def installation(cluster, namespace, tmp_path):
    with ExitStack() as stack:
        yield Installation(cluster, namespace, tmp_path, stack)


@pytest.mark.usefixtures("needs_triton")
def test_the_rendered_pods_do_the_main_job(installation, cluster, namespace, tmp_path):
    minio = installation.stack.enter_context(Minio(tmp_path / "minio", tls=True))
    bucket = minio.create_bucket("models")
    bucket.put("model.pt", torchscript_scaler(3))
    keys = {"AWS_ACCESS_KEY_ID": minio.access_key, "AWS_SECRET_ACCESS_KEY": minio.secret_key}
    cluster.apply(secret_manifest(minio, namespace) | {"stringData": keys})
    cluster.kubectl("create", "configmap", "ca", "-n", namespace, f"--from-file=root.pem={minio.ca_file}")
    s3 = {"endpoint": minio.endpoint, "secretName": "s3", "ca": {"configMapName": "ca", "key": "root.pem"}}
    installation.install({"triton": {"enabled": True}, "s3": s3})

    installation.prepare_volume()
    installation.start_operator()
    triton, key = installation.start_triton(), installation.key()
    manifest = model_manifest("scaler", None, namespace) | {
        "spec": {"source": {"uri": bucket.uri("model.pt")}}
    }
    installation.deploy(manifest)

    with pytest.raises(InferenceError, match="403"):
        triton.unload("scaler")
    with pytest.raises(InferenceServerException, match="restricted"):
        InferenceServerClient(f"{HOST}:{triton.grpc_port}").unload_model("scaler")
    assert ask(triton, "scaler") == 3
    status = cluster.get("tm/scaler", "-n", namespace)["status"]
    assert status["servers"] == {"loaded": 1, "total": 1, "devices": ["CPU"]}
    assert status["url"].endswith(f"-triton.{namespace}.svc:8000/v2/models/scaler/infer")
    assert installation.kubectl(manifest, "diff") == ""
    assert wait_until(lambda: cluster.get("events", "-n", namespace)["items"], what="an event")

    exposed = urllib3.request("GET", f"{installation.url}/metrics").data.decode()
    assert f'triton_operator_model_state{{model="scaler",resource="{namespace}/scaler"' in exposed

    cluster.helm("upgrade", "serving", CHART, "-n", namespace, "--reuse-values")
    assert installation.key() == key
    installation.operator.stop()
    # This is what a replace does.
    cluster.kubectl("patch", "secret/serving-triton-key", "-n", namespace, '-p={"data":null}')
    installation.start_operator()
    assert installation.key() == key

    installation.kubectl(manifest, "delete", "--timeout=60s")
    assert not (installation.claim / "repository" / "scaler").exists()
    installation.operator.stop()
    assert installation.operator.returncode == 0
    assert all(json.loads(line) for line in installation.operator.output().splitlines())
    assert installation.refusals() == []


def test_triton_understands_the_charts_ipv6_addresses(needs_triton, tmp_path):
    pod = render({"triton": {"enabled": True, "ipv6": True}})["Deployment", "serving-triton"]["spec"][
        "template"
    ]
    flags = [
        flag.replace("[::]", "[::1]") for flag in pod["spec"]["containers"][0]["args"] if "-address=" in flag
    ]
    triton = Triton(
        tmp_path, tmp_path.with_name(f"{tmp_path.name}-triton"), flags=[*flags, "--allow-metrics=true"]
    )
    triton.url = f"http://[::1]:{triton.port}"
    with triton:
        assert InferenceServerClient(f"[::1]:{triton.grpc_port}").is_server_live()
        wait_until(lambda: answers(f"http://[::1]:{triton.metrics_port}/metrics"))  # this port opens last
        assert Replica(triton.url).takes_commands()


@pytest.mark.parametrize(("watch", "executor"), [("namespaces", "job"), ("allNamespaces", "local")])
def test_the_rendered_operator_serves_another_namespace(
    installation, cluster, namespace, minio, bucket, tmp_path, watch, executor
):
    tenant = f"{namespace}-tenant"
    cluster.kubectl("create", "namespace", tenant)
    cluster.apply(secret_manifest(minio, tenant))
    tenants = {"sharedIdentity": False, "allowedEndpoints": [minio.endpoint], "allowedBuckets": [bucket.name]}
    watched = {"namespaces": [tenant, "default"], "allNamespaces": True}[watch]
    installation.install({"watch": {watch: watched}, "executor": executor, "tenants": tenants})
    node = installation.stack.enter_context(Node(cluster, namespace, installation.claim, tmp_path / "node"))
    installation.start_operator()

    manifest = model_manifest(tenant, upload(bucket, "scaler", python_scaler(2)), tenant)
    installation.deploy(manifest)
    published = installation.claim / "repository" / tenant
    assert (published / "1" / "model.py").read_bytes() == python_scaler(2)["model.py"]
    assert len(node.started) == (1 if executor == "job" else 0)

    installation.kubectl(manifest, "delete", "--timeout=60s")
    assert not published.exists()
    assert installation.refusals() == []
