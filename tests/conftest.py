import gc
import os
import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from dev.tools import why_triton_cannot_run

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

os.environ.setdefault("QUICK_START", "1")  # see dev/backends/quick_start.py
gc.set_threshold(100_000)  # with torch and transformers imported, each full collection is slow


def pytest_addoption(parser):
    parser.addoption(
        "--executor", choices=["local", "job"], default="local", help="For operators whose test names none."
    )


def pytest_collection_modifyitems(items):
    """Starts with the files that spend longest waiting for Triton, so that none is left to run alone at the end."""
    first = [
        "advice",
        "trial",
        "soak",
        "plain_triton",
        "checkpoints",
        "harmful_models",
        "served_models",
        "mirrors",
    ]
    first += [
        "main_job",
        "faults",
        "crashes",
        "every_replica_set",
        "approval",
        "evaluation",
        "replicas",
        "jobs",
        "pods",
        "polling",
        "rollouts",
        "passes",
        "history",
    ]
    rank = {f"test_{name}": place for place, name in enumerate(first)}
    items.sort(key=lambda item: rank.get(item.path.stem, len(first)))


def pytest_configure():
    """No test, nor any process that one starts, may find the developer's own cloud or cluster."""
    for name in list(os.environ):
        if name.startswith(
            ("AWS_", "AZURE_", "GOOGLE_", "HF_TOKEN", "KUBERNETES_", "MLFLOW_", "TRITON_OPERATOR_")
        ):
            del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"
    os.environ["TRITON_OPERATOR_SETTLE_TIME"] = "0s"  # a test's upload has ended before it applies a model
    os.environ["AZURE_TOKEN_CREDENTIALS"] = "EnvironmentCredential"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "true"
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "BOTO_CONFIG",
        "CLOUDSDK_CONFIG",
        "KUBECONFIG",
    ):
        os.environ[name] = os.devnull


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    from dev.minio import Minio

    with Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio):
    return minio.create_bucket(f"models-{uuid.uuid4().hex[:12]}")


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    from dev.stores.mlflow import Mlflow

    with Mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(scope="module")  # an idle API server costs more in a session than starting another
def cluster(tmp_path_factory):
    from dev.cluster import Cluster

    with Cluster(tmp_path_factory.mktemp("cluster")) as server:
        server.install_crd()
        yield server


@pytest.fixture
def namespace(cluster):
    name = f"test-{uuid.uuid4().hex[:12]}"
    cluster.kubectl("create", "namespace", name)
    return name


@pytest.fixture(scope="session")
def needs_triton():
    """For fixtures that start a Triton of their own."""
    if reason := why_triton_cannot_run():
        if os.environ.get("CI") == "true":
            pytest.fail(reason)
        pytest.skip(reason)


@pytest.fixture
def start_triton(needs_triton, tmp_path_factory):
    from dev.triton import Triton

    with ExitStack() as servers:

        def start(repository, mode="explicit", flags=()):
            return servers.enter_context(Triton(repository, tmp_path_factory.mktemp("triton"), mode, flags))

        yield start
