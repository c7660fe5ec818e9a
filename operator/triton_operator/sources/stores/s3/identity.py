"""Gets the keys that sign S3 requests: from a Secret, from botocore's credential chain, or from STS for a role."""

import logging
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import exceptions
from botocore.config import Config
from botocore.credentials import Credentials, DeferredRefreshableCredentials
from botocore.httpsession import DEFAULT_CA_BUNDLE

from triton_operator.errors import Reason, StallingError, TransientError
from triton_operator.sources.access import Access
from triton_operator.sources.http import guard, pools, rate_limits

# Below this level botocore logs signed requests and the replies of STS.
logging.getLogger("botocore").setLevel(logging.ERROR)

_QUICK = Config(connect_timeout=3, read_timeout=6, retries={"total_max_attempts": 1})
# A session is not thread-safe.
_lock = threading.RLock()


Keys = tuple[str, str, str | None]


def current_keys(access: Access) -> Keys | None:
    """Returns the keys to sign with, or None for an anonymous reader. Temporary keys are renewed before they expire."""
    if not _is_renewable(access):
        return (
            None
            if access.anonymous
            else (access.access_key or "", access.secret_key or "", access.session_token)
        )
    rate_limits.require_none(access)
    with _explained(access):
        keys = _credentials(access).get_frozen_credentials()
    return keys.access_key or "", keys.secret_key or "", keys.token


def forget(access: Access = Access()) -> None:  # noqa: B008
    """Drops the cached credentials after a denial. botocore reads its files only once, and keys may be rotated."""
    if _is_renewable(access):
        _credentials.cache_clear()
        _session.cache_clear()


def _is_renewable(access: Access) -> bool:
    return not access.anonymous and bool(access.role_arn or not access.access_key)


@cache
def _session() -> botocore.session.Session:
    session = botocore.session.Session()
    session.set_default_client_config(_QUICK)
    session.register("before-parse.sts", _refuse_429)
    return session


def _refuse_429(**event: Any) -> None:
    """Raises a 429 before botocore fails to parse its body, which a gateway in front of STS may have written."""
    response = event["response_dict"]
    if response["status_code"] == 429:
        headers = {name.lower(): value for name, value in response["headers"].items()}
        reply: Any = {"ResponseMetadata": {"HTTPStatusCode": 429, "HTTPHeaders": headers}}
        raise exceptions.ClientError(reply, "STS")


@lru_cache(maxsize=256)
def _credentials(access: Access) -> Credentials:
    if access.role_arn:
        return DeferredRefreshableCredentials(lambda: _assume_role(access), "assume-role")
    return _ambient()


def _ambient() -> Credentials:
    with _lock:
        credentials: Credentials | None = _session().get_credentials()
    if credentials is None:
        raise exceptions.NoCredentialsError
    return credentials


def _assume_role(access: Access) -> dict[str, str]:
    if access.access_key and access.secret_key:
        keys = Credentials(
            access.access_key, access.secret_key, access.session_token
        ).get_frozen_credentials()
    else:
        keys = _ambient().get_frozen_credentials()
    # Other stores, such as MinIO, answer STS on their S3 endpoint.
    on_aws = re.search(r"\.amazonaws\.com(\.cn)?$", urlsplit(access.endpoint or "").hostname or "")
    endpoint = None if on_aws else access.endpoint
    if endpoint and not guard.may_be_link_local(endpoint, access):
        pools.refuse_link_local(urlsplit(endpoint).hostname or "")
    request = {"RoleArn": access.role_arn, "RoleSessionName": "triton-operator"}
    if access.external_id:
        request["ExternalId"] = access.external_id
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as ca_file:
        if access.ca:
            ca_file.write(f"{access.ca}\n" + Path(DEFAULT_CA_BUNDLE).read_text("utf-8"))
        ca_file.flush()
        with _lock:
            sts: Any = _session().create_client(
                "sts",
                access.region or "us-east-1",
                endpoint_url=endpoint,
                verify=(access.verify and (ca_file.name if access.ca else True)) if endpoint else None,
                aws_access_key_id=keys.access_key,
                aws_secret_access_key=keys.secret_key,
                aws_session_token=keys.token,
            )
        granted = sts.assume_role(**request)["Credentials"]
    return {
        "access_key": granted["AccessKeyId"],
        "secret_key": granted["SecretAccessKey"],
        "token": granted["SessionToken"],
        "expiry_time": granted["Expiration"].isoformat(),
    }


@contextmanager
def _explained(access: Access) -> Iterator[None]:
    """Turns botocore's errors into ours, without their messages, which quote the request and the reply."""
    failure = "Cannot get credentials for " + (
        f"role {access.role_arn}" if access.role_arn else access.identity
    )
    try:
        yield
    except StallingError:
        raise
    except exceptions.NoCredentialsError:
        raise StallingError(
            Reason.ACCESS_DENIED,
            "No S3 credentials were found. Set source.secretRef, or give the operator an identity "
            "(AWS_* variables, a default Secret, IRSA or Pod Identity).",
        ) from None
    except exceptions.ClientError as error:
        code = re.sub(r"\W", "", error.response.get("Error", {}).get("Code") or "")[:64]
        reply = error.response["ResponseMetadata"]
        if reply["HTTPStatusCode"] == 429 or "Throttl" in code:
            raise rate_limits.refusal(access, reply["HTTPHeaders"]) from None
        if reply["HTTPStatusCode"] >= 500 or code == "IDPCommunicationError":
            raise TransientError(Reason.SOURCE_UNREACHABLE, f"{failure}: STS answered {code}.") from None
        raise StallingError(
            Reason.ACCESS_DENIED,
            f"{failure}: STS answered {code}. Check the keys and the role's trust policy.",
        ) from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.CredentialRetrievalError,
    ) as error:
        raise TransientError(
            Reason.SOURCE_UNREACHABLE,
            f"{failure}: {type(error).__name__}. Check that STS or the credential provider can be reached.",
        ) from None
    except Exception as error:  # Providers and parsers also raise OSError, RuntimeError and KeyError.
        raise StallingError(
            Reason.ACCESS_DENIED,
            f"{failure}: {type(error).__name__}. Check the role's ARN, the endpoint and the AWS_* variables.",
        ) from None
