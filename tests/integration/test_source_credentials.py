"""Identities, TLS and secrecy, against MinIO."""

import json
import logging
import traceback
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import boto3
import pytest

from dev.minio import Minio
from dev.proxy import Fault, Proxy, s3_error
from tests.support.s3_fixtures import *  # noqa: F403
from tests.support.sources import Puller, access_to, clock, refused  # noqa: F401
from triton_operator.errors import Reason
from triton_operator.sources.access import Access
from triton_operator.sources.stores.s3 import identity

ROLE = "arn:aws:iam::123456789012:role/models"


@pytest.fixture(autouse=True)
def model(bucket):
    identity.forget()
    bucket.put("m/a", b"a")


def temporary_keys(minio, **options):
    session = boto3.Session(minio.access_key, minio.secret_key, region_name="us-east-1")
    sts = session.client("sts", endpoint_url=minio.endpoint)
    return sts.assume_role(RoleArn=ROLE, RoleSessionName="test", **options)["Credentials"]


def allowing(bucket, action, **more):
    resources = [f"arn:aws:s3:::{bucket.name}" + ("/*" if action == "s3:GetObject" else "")]
    statement = {"Effect": "Allow", "Action": [action], "Resource": resources, **more}
    return json.dumps({"Version": "2012-10-17", "Statement": [statement]})


def limited_to(action, pull, minio):
    keys = temporary_keys(minio, Policy=allowing(pull.bucket, action))
    return Access(
        pull.access.endpoint, None, keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"]
    )


def test_an_object_needs_only_get_object(pull, minio):
    pull.access = limited_to("s3:GetObject", pull, minio)
    assert pull("m/a") == {"a": b"a"}
    with refused(Reason.ACCESS_DENIED, "s3:ListBucket"):
        pull("m")


def test_a_reader_who_may_only_list_is_told_what_is_missing(pull, minio):
    pull.access = limited_to("s3:ListBucket", pull, minio)
    for key in ("m", "m/a"):
        with refused(Reason.ACCESS_DENIED, "s3:GetObject"):
            pull(key)


def test_a_public_object_is_read_anonymously(pull, bucket, proxy):
    pull.access = Access(proxy.endpoint, anonymous=True)
    with refused(Reason.ACCESS_DENIED, "anonymous"):
        pull("m/a")
    bucket.client.put_bucket_policy(
        Bucket=bucket.name, Policy=allowing(bucket, "s3:GetObject", Principal="*")
    )
    assert pull("m/a") == {"a": b"a"}
    assert not any("authorization" in request.headers for request in proxy.requests)


@pytest.mark.parametrize(
    ("wrong", "words"), [("access_key", "InvalidAccessKeyId"), ("secret_key", "SignatureDoesNotMatch")]
)
def test_wrong_keys_are_refused_without_retries_and_rotated_ones_work(pull, proxy, wrong, words):
    right = pull.access
    pull.access = replace(right, identity="Secret s3", **{wrong: "wrong-value"})
    with refused(Reason.ACCESS_DENIED, words, "Secret s3"):
        pull("m/a")
    assert len(proxy.requests) == 2
    pull.access = right
    assert pull("m/a") == {"a": b"a"}


def test_no_identity_at_all_says_how_to_give_one(pull, proxy):
    pull.access = Access(proxy.endpoint)
    with refused(Reason.ACCESS_DENIED, "source.secretRef"):
        pull("m")


def test_a_rotated_credentials_file_is_taken_up(pull, proxy, minio, tmp_path, monkeypatch):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    pull.access = Access(proxy.endpoint)
    file.write_text(f"[default]\naws_access_key_id={minio.access_key}\naws_secret_access_key=revoked\n")
    with refused(Reason.ACCESS_DENIED):
        pull("m")
    file.write_text(file.read_text().replace("revoked", minio.secret_key))
    assert pull("m") == {"a": b"a"}


def test_pod_identity_keys_are_renewed_before_they_expire(pull, proxy, minio, monkeypatch):
    issued = []

    def issue(request):
        issued.append(keys := temporary_keys(minio))
        expiry = datetime.now(UTC) + timedelta(minutes=1 if len(issued) == 1 else 60)
        reply = keys | {"Token": keys["SessionToken"], "Expiration": expiry.isoformat()}
        return Fault(200, json.dumps(reply).encode())

    with Proxy(minio.endpoint) as agent:
        agent.hook = issue
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", agent.endpoint)
        pull.access = Access(proxy.endpoint)
        assert pull("m") == {"a": b"a"}
    assert len(issued) == 2
    assert proxy.requests[-1].headers["x-amz-security-token"] == issued[1]["SessionToken"]


def test_a_role_is_assumed_once_and_again_after_its_keys_expire(pull, proxy):
    pull.access = replace(pull.access, role_arn=ROLE)
    assert pull("m") == {"a": b"a"}
    proxy.inject(s3_error(400, "ExpiredToken"), times=1)
    with refused(Reason.ACCESS_DENIED, "expired"):
        pull("m/")
    assert pull("m") == {"a": b"a"}
    assert sum(request.method == "POST" for request in proxy.requests) == 2
    assert (
        len({request.headers["x-amz-security-token"] for request in proxy.requests if request.is_listing})
        == 2
    )


def test_a_failure_of_sts_passes_and_its_rate_limit_is_honoured(pull, proxy, clock):  # noqa: F811
    pull.access = replace(pull.access, role_arn=ROLE)
    proxy.inject(Fault(503), times=1)
    with refused(Reason.SOURCE_UNREACHABLE, "STS"):
        pull("m")
    proxy.inject(Fault(429, reply_headers={"retry-after": "120"}), times=1)
    for _ in range(2):
        with refused(Reason.SOURCE_RATE_LIMITED):
            pull("m")
    assert len(proxy.requests) == 2
    clock.skip(121)
    assert pull("m") == {"a": b"a"}


def test_no_credential_reaches_a_log_or_a_message(pull, proxy, minio, caplog):
    caplog.set_level(logging.DEBUG)
    pull.access = replace(pull.access, role_arn=ROLE)
    pull("m")
    signed = proxy.requests[-1].headers
    secrets = [
        minio.access_key,
        minio.secret_key,
        signed["x-amz-security-token"],
        signed["authorization"][-64:],
    ]
    # AWS quotes the request in its errors. The first refusal is S3's, and the second that of STS.
    proxy.inject(s3_error(403, "SignatureDoesNotMatch", " ".join(secrets)))
    shown = ""
    for words in ("denied", "STS"):
        with refused(Reason.ACCESS_DENIED, words) as caught:
            pull("m")
        shown += "".join(traceback.format_exception(caught.value))
    assert [secret for secret in secrets if secret in shown + caplog.text] == []


def test_a_redirect_is_not_followed(pull, proxy, minio):
    with Proxy(minio.endpoint) as elsewhere:
        proxy.inject(Fault(307, reply_headers={"location": f"{elsewhere.endpoint}/{pull.bucket.name}/m/a"}))
        with refused(Reason.SOURCE_NOT_FOUND, "307"):
            pull("m/a")
    assert not elsewhere.requests


def test_a_private_ca_works_when_given_and_is_asked_for_when_not(tmp_path):
    with Minio(tmp_path / "minio", tls=True) as minio:
        bucket = minio.create_bucket("models")
        bucket.put("m", b"a")
        ca = minio.ca_file.read_text()
        for number, trust in enumerate([{"ca": ca}, {"ca": ca, "role_arn": ROLE}, {"verify": False}]):
            assert Puller(bucket, access_to(minio, **trust), tmp_path / str(number))("m") == {"m": b"a"}
        with refused(Reason.SOURCE_UNREACHABLE, "TLS certificate", "ca.crt"):
            Puller(bucket, access_to(minio), tmp_path).listing("m")
        with refused(Reason.SECRET_NOT_FOUND, "PEM"):
            Puller(bucket, access_to(minio, ca=ca[:200]), tmp_path).listing("m")


def test_https_against_a_plain_store_suggests_http(pull, minio):
    pull.access = access_to(minio, minio.endpoint.replace("http", "https"))
    with refused(Reason.SOURCE_UNREACHABLE, "http://"):
        pull.listing("m")


def test_an_http_proxy_from_the_environment_is_used(pull, proxy, minio, monkeypatch):
    with Proxy(minio.endpoint) as corporate:
        monkeypatch.setenv("http_proxy", corporate.endpoint)
        monkeypatch.setenv("no_proxy", "none")
        assert pull("m") == {"a": b"a"}
    assert (bool(corporate.requests), proxy.requests) == (True, [])
