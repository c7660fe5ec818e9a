import base64
import json
import os
import time

import pytest
from kubernetes.client import BatchV1Api

from dev.process import wait_until
from dev.proxy import Fault
from dev.samples import python_scaler, torchscript_scaler
from tests.support.models import leftovers, message
from tests.support.pinned import DIGEST, PINNED
from triton_operator.modelconfig import parse
from triton_operator.sources.http.client import STALL_SECONDS

pytestmark = pytest.mark.slow


def jobs(site):
    return BatchV1Api(site.cluster.api).list_namespaced_job(site.namespace).items


def secrets(site):
    return [
        each for each in site.core.list_namespaced_secret(site.namespace).items if each.metadata.name != "s3"
    ]


def hold_downloads(site):
    site.proxy.inject(Fault(stall_after=100), when=lambda request: request.is_download)


def test_a_restarted_operator_adopts_its_job_which_holds_no_token_and_no_inline_credentials(site, minio):
    hold_downloads(site)
    site.start(executor="job")
    began = time.monotonic()
    site.apply("m", site.scaler(2))
    assert site.until("m", lambda status: status.progress).progress.bytes_total == len(torchscript_scaler(2))

    (job,), (secret,), (pod,) = jobs(site), secrets(site), site.node.started
    assert pod["spec"]["automountServiceAccountToken"] is False
    assert [owner.uid for owner in secret.metadata.owner_references] == [job.metadata.uid]
    on_volume = b"".join(path.read_bytes() for path in site.volume.rglob("*") if path.is_file())
    assert minio.secret_key not in json.dumps(pod) + on_volume.decode(errors="replace")

    site.operator.process.stop()
    site.start(executor="job")
    site.operator.process.kill()
    site.proxy.clear()
    # On a slow machine the Job's own request times out meanwhile, and is repeated.
    requests, timeouts = len(site.proxy.downloads), (time.monotonic() - began) // STALL_SECONDS
    site.start(executor="job")

    site.ready("m", 1)
    assert parse((site.repository / "m/config.pbtxt").read_text()).HasField("dynamic_batching")
    assert len(site.node.started) == 1
    assert len(site.proxy.downloads) == requests <= 1 + timeouts
    wait_until(lambda: not jobs(site) and not secrets(site))
    assert leftovers(site.volume) == []


def test_a_job_pulls_the_version_that_an_alias_named_and_gets_no_token_for_a_bucket(site, mlflow_server):
    name, token = site.namespace, mlflow_server.token
    mlflow_server.register(name, python_scaler(2))
    site.core.replace_namespaced_secret("s3", site.namespace, site.secret(**mlflow_server.secret()))
    site.start(executor="job")
    site.apply("m", f"models:/{name}@champion", interval="1s")
    assert site.ready("m", 1).source_revision == "1"
    wait_until(lambda: not secrets(site))

    hold_downloads(site)
    with mlflow_server.client() as client:
        client.create_model_version(name, site.upload("m", python_scaler(3)))
        client.set_registered_model_alias(name, "champion", 2)
    (secret,) = wait_until(lambda: secrets(site))
    given = b"".join(map(base64.b64decode, secret.data.values())).decode()
    assert (site.minio.secret_key in given, token in given) == (True, False)
    site.proxy.clear()
    assert site.ready("m", 2).source_revision == "2"
    assert (site.repository / "m/2/model.py").read_bytes() == python_scaler(3)["model.py"]
    assert token not in site.logs()


def test_a_rate_limit_that_a_job_meets_holds_for_the_operator_and_its_other_models(site):
    site.proxy.inject(Fault(429, reply_headers={"retry-after": "3000"}), when=lambda asked: asked.is_download)
    site.start(executor="job")
    site.apply("first", site.upload("first", python_scaler(1)))
    site.until("first", lambda status: status.condition("Ready") and "rate limit" in message(status))
    asked = len(site.proxy.requests)
    site.apply("second", site.upload("second", python_scaler(2)))
    site.until("second", lambda status: status.condition("Ready") and "rate limit" in message(status))
    assert (len(site.proxy.requests), len(site.node.started)) == (asked, 1)


def test_jobs_are_bounded_and_cancelled_and_staging_outlasts_the_pod(site):
    hold_downloads(site)
    site.start("--max-jobs=1", executor="job")
    site.apply("first", site.upload("first", python_scaler(1) | {"weights": os.urandom(9999)}))
    site.until("first", lambda status: status.progress)
    site.apply("second", site.upload("second", python_scaler(2)))
    site.until("second", lambda status: status.holds("Reconciling") and "--max-jobs" in message(status))

    site.node.terminating = False
    site.delete("first", wait=False)
    wait_until(lambda: site.core.list_namespaced_pod(site.namespace).items[0].metadata.deletion_timestamp)
    assert site.get("first")
    assert (site.volume / ".triton-operator/staging/first").exists()
    site.node.terminating = True
    site.gone("first")

    site.until("second", lambda status: status.progress)
    edited = site.upload("third", python_scaler(3))
    site.proxy.hook = lambda request: None
    site.apply("second", edited)
    site.ready("second", 1)
    assert (site.repository / "second/1/model.py").read_bytes() == python_scaler(3)["model.py"]
    assert (site.node.most_at_once, len(site.node.started), leftovers(site.volume)) == (1, 3, [])


def test_a_job_takes_only_the_pinned_files(site):
    site.start(executor="job")
    site.apply("m", site.upload("m", PINNED), source={"digest": DIGEST})
    assert site.ready("m").source_digest == DIGEST
    site.apply("m", site.upload("other", PINNED | {"Z.txt": b"z"}), source={"digest": DIGEST})
    assert site.refused("m", "DigestMismatch").source_digest == DIGEST


@pytest.mark.parametrize(
    ("template", "condition", "words"),
    [
        (
            {"container": {"resources": {"limits": {"memory": "20Mi"}}}},
            "Stalled",
            "job.resources.limits.memory",
        ),
        ({"container": {"image": "no-such-image"}}, "Stalled", "ImagePullBackOff"),
        ({"pod": {"nodeSelector": {"gpu": "yes"}}}, "Reconciling", "Unschedulable"),
        ({"job": {"activeDeadlineSeconds": 2}}, "Stalled", "DeadlineExceeded"),
    ],
    ids=["memory", "image", "unschedulable", "deadline"],
)
def test_a_job_that_cannot_finish_says_why(site, template, condition, words):
    hold_downloads(site)
    site.start(*site.job_flags(**template))
    site.apply("m", site.upload("m", python_scaler(1)))
    site.until("m", lambda status: status.holds(condition) and words in message(status, condition))
    site.delete("m")
    assert (jobs(site), leftovers(site.volume)) == ([], [])


def test_an_evicted_job_is_replaced_by_one_that_resumes(site):
    size = 24 << 20
    site.proxy.inject(
        Fault(stall_after=100), when=lambda request: f"-{size - 1}" in request.headers.get("range", "")
    )
    site.start(executor="job")
    site.apply("m", site.upload("m", python_scaler(1) | {"weights": os.urandom(size)}))
    wait_until(lambda: site.proxy.downloaded_bytes > size * 2 / 3)

    site.proxy.hook = lambda request: None
    site.core.delete_namespaced_pod(site.node.started[0]["metadata"]["name"], site.namespace)
    site.ready("m", 1)
    assert "JobFailed" in dict(site.events("m"))
    assert len(site.node.started) == 2
    assert site.proxy.downloaded_bytes < size * 1.5


def test_an_operator_without_jobs_waits_for_one_that_is_still_writing(site):
    hold_downloads(site)
    site.start(executor="job")
    site.apply("m", site.upload("m", python_scaler(1)))
    site.until("m", lambda status: status.progress)
    site.operator.process.kill()

    site.start()
    assert "still writing" in message(site.refused("m", "JobFailed"))
    site.proxy.clear()
    site.ready("m", 1)
