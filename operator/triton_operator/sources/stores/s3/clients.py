"""boto3's clients, which send their requests through the Client that is current."""

import logging
import threading
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.awsrequest import AWSPreparedRequest, AWSResponse
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.parsers import ResponseParserError

from triton_operator.errors import Reason, StallingError
from triton_operator.sources.access import Access
from triton_operator.sources.http.client import CURRENT, HttpError, Interrupted
from triton_operator.sources.stores.s3 import identity
from triton_operator.sources.stores.s3.access import AWS_ENDPOINT

logging.getLogger("boto3").setLevel(logging.ERROR)

_lock = threading.Lock()  # a session is not thread-safe
_last = threading.local()


def call(access: Access, operation: str, **parameters: object) -> Any:
    """Makes one attempt at an S3 operation. The result also has the HTTP response, still open, under "reply"."""
    try:
        return getattr(client_for(access), operation)(**parameters) | {"reply": _last.reply}
    except ClientError as error:
        status, code = (
            error.response["ResponseMetadata"]["HTTPStatusCode"],
            error.response["Error"].get("Code"),
        )
        if code == "RequestTimeout":
            raise Interrupted(f"it answered {status} {code}") from None
        raise HttpError(status, "" if code == str(status) else code or "") from None
    except (ResponseParserError, ValueError):
        raise Interrupted("the reply is not S3's") from None
    except BotoCoreError as error:
        raise StallingError(
            Reason.INVALID_CONFIG,
            f"boto3 cannot make the request ({type(error).__name__}). Check the bucket's name, the endpoint and "
            "the region.",
        ) from None


def client_for(access: Access) -> Any:
    keys = identity.current_keys(access)
    with _lock:
        return _client(access.endpoint, access.region, access.virtual_hosts, keys)


@lru_cache(maxsize=64)
def _client(
    endpoint: str | None, region: str | None, virtual: bool | None, keys: identity.Keys | None
) -> Any:
    """Returns a boto3 client. Clients are cached, because each remembers the region of the buckets that it has used."""
    if aws := AWS_ENDPOINT.fullmatch(endpoint or ""):
        endpoint, region = None, aws["region"] or region
    if virtual is None and endpoint:
        virtual = endpoint.split("/")[2].endswith(".amazonaws.com")
    config = Config(  # type: ignore[call-arg]
        signature_version="s3v4" if keys else UNSIGNED,
        s3={"addressing_style": "path" if virtual is False else "virtual"},
        retries={"total_max_attempts": 1},
        # Some stores send the whole object's checksum with a range. The assembled file is checked instead.
        response_checksum_validation="when_required",
        ignore_configured_endpoint_urls=bool(aws),
    )
    access_key, secret_key, token = keys or (None, None, None)
    client = _session().client(
        "s3",
        region or ("us-east-1" if endpoint else None),
        endpoint_url=endpoint,
        aws_access_key_id=access_key,
        aws_secret_access_key=secret_key,
        aws_session_token=token,
        config=config,
    )
    client.meta.events.register("before-send.s3", _send)
    return client


@cache
def _session() -> Any:
    session = botocore.session.Session()
    # botocore's parser of times would be half the cost of a listing.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    return boto3.Session(botocore_session=session)


def _send(request: AWSPreparedRequest, event_name: str, **_: object) -> AWSResponse:
    headers = {
        name: value.decode() if isinstance(value, bytes) else value for name, value in request.headers.items()
    }
    reply = _last.reply = CURRENT.get().send(request.method, request.url, headers)
    operation, succeeded = event_name.rpartition(".")[2], reply.status in (200, 206)
    body = b"" if succeeded and operation == "GetObject" else reply.document()
    if operation == "HeadBucket" and 300 <= reply.status < 400 and "x-amz-bucket-region" not in reply.headers:
        raise HttpError(reply.status)  # boto3 would ask for the region again, without end
    # boto3 would take any other document for an empty listing.
    if succeeded and operation == "ListObjectsV2" and b"ListBucketResult" not in body[:1024]:
        raise Interrupted("the reply is not an S3 listing")
    raw = SimpleNamespace(stream=lambda: [body], close=lambda: None)
    return AWSResponse(request.url, reply.status, reply.headers, raw)  # type: ignore[arg-type]
