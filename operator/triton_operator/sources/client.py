"""Signed S3 requests: addressing, retries, and what each refusal means."""

import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar
from urllib.parse import quote, urlencode

from awscrt import auth
from awscrt.http import HttpHeaders, HttpRequest

from triton_operator.errors import ModelError, Reason, StallingError, TransientError
from triton_operator.sources.access import AWS_ENDPOINT, REGION, Access
from triton_operator.sources.connections import Abort, Reply, exchange
from triton_operator.sources.dialing import Interrupted, Origin

T = TypeVar("T")

# A look at the source gives up soon, since it is repeated anyway. A transfer has more to lose.
LOOK_SECONDS = 8.0
LOOK_PAUSES = (0.05, 0.2)
STALL_SECONDS = 20.0
TRANSFER_PAUSES = (0.05, 0.2, 0.5, 1.0, 2.0, 4.0)

_MAX_DOCUMENT = 16 << 20
# 501 is how a store says that it lacks a feature.
_BUSY_STATUSES = {408, 429, *range(500, 600)} - {501}
_RENEW = "The temporary credentials have expired or are not valid: renew them."
_FIXES = {
    "InvalidAccessKeyId": "The store does not know the access key: check it and the endpoint.",
    "SignatureDoesNotMatch": "The secret key does not belong to the access key: check both.",
    "ExpiredToken": _RENEW,
    "InvalidToken": _RENEW,
    "InvalidTokenId": _RENEW,
    "RequestTimeTooSkewed": "The clocks of this machine and the store differ: set them.",
    "InvalidObjectState": "The object is archived: restore it.",
    "AuthorizationHeaderMalformed": "Set source.region to the bucket's region.",
}


class Refusal(Exception):
    def __init__(self, status: int, code: str) -> None:
        super().__init__(status, code)
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return f"{self.status} {self.code}".strip()


class Client:
    """One bucket, for one listing or fetch. Cheap to make: connections and keys are kept elsewhere."""

    def __init__(self, access: Access, bucket: str, *, patient: bool = False) -> None:
        self.access = access
        self.bucket = bucket
        self.abort = Abort()
        self._patient = patient

    def head(self, key: str, query: Mapping[str, str], headers: Mapping[str, str]) -> dict[str, str]:
        with self.open("HEAD", key, query, headers, LOOK_SECONDS) as reply:
            return reply.headers

    def document(self, query: Mapping[str, str]) -> bytes:
        with self.open("GET", "", query, {}, LOOK_SECONDS) as reply:
            return reply.read(_MAX_DOCUMENT, LOOK_SECONDS)

    @contextmanager
    def open(
        self, method: str, key: str, query: Mapping[str, str], headers: Mapping[str, str], timeout: float
    ) -> Iterator[Reply]:
        """One attempt. Raises Refusal or Interrupted. Redirects are never followed to another endpoint."""
        for may_move in (True, False):
            hint = _bucket_region(self.access.endpoint, self.bucket)
            origin, base, region = address(self.access, self.bucket, hint[0] if hint else None)
            target = f"{base}/{quote(key)}" + (f"?{urlencode(query, quote_via=quote)}" if query else "")
            signed = self._sign(method, target, {"Host": origin.host, **headers}, region)
            with exchange(origin, method, target, signed, timeout, self.abort) as reply:
                if reply.status in (200, 206):
                    yield reply
                    return
                body = reply.read(_MAX_DOCUMENT, timeout)
            refusal = Refusal(reply.status, _element(body, "Code"))
            if reply.status in _BUSY_STATUSES or refusal.code == "RequestTimeout":
                raise Interrupted(f"it answered {refusal}")
            home = reply.headers.get("x-amz-bucket-region") or _element(body, "Region")
            if not (
                may_move and reply.status in (301, 307, 400) and REGION.fullmatch(home) and home != region
            ):
                raise refusal
            hint[:] = [home]

    def retry(self, attempt: Callable[[], T]) -> T:
        last_start = time.monotonic() + (STALL_SECONDS * 2.5 if self._patient else LOOK_SECONDS / 8)
        remaining = iter(TRANSFER_PAUSES if self._patient else LOOK_PAUSES)
        while True:
            try:
                return attempt()
            except Interrupted as cause:
                self.abort.check()
                pause = next(remaining, None)
                if pause is None or time.monotonic() > last_start:
                    raise TransientError(
                        Reason.SOURCE_UNREACHABLE,
                        f"Cannot read bucket {self.bucket} at {self.access.endpoint or 'AWS'}: {cause}. "
                        "Check the endpoint and the store.",
                    ) from None
            self.abort.sleep(pause * random.uniform(0.5, 1.5))

    def explain(self, refusal: Refusal, key: str, permission: str) -> ModelError:
        uri, store = f"s3://{self.bucket}/{key}", self.access.endpoint or "AWS"
        if refusal.code in ("NoSuchBucket", "InvalidBucketName"):
            return StallingError(
                Reason.SOURCE_NOT_FOUND,
                f"There is no bucket {self.bucket} at {store}. Check source.uri and the endpoint.",
            )
        if refusal.status in (401, 403) or refusal.code in _FIXES:
            if _is_renewable(self.access):
                from triton_operator.sources import identity

                identity.forget()
            who = "an anonymous reader" if self.access.anonymous else self.access.identity
            fix = _FIXES.get(refusal.code, f"Check the credentials, and that they have {permission}.")
            return StallingError(Reason.ACCESS_DENIED, f"{store} denied {uri} to {who} ({refusal}). {fix}")
        return StallingError(
            Reason.SOURCE_NOT_FOUND,
            f"{store} answered {refusal} for {uri}. Check source.uri, the region, and that the endpoint is "
            "the store's S3 API with the right scheme.",
        )

    def _sign(self, method: str, target: str, headers: dict[str, str], region: str) -> dict[str, str]:
        access = self.access
        if access.anonymous:
            return headers
        keys = (access.access_key or "", access.secret_key or "", access.session_token)
        if _is_renewable(access):
            from triton_operator.sources import identity

            keys = identity.current_keys(access)
        request = HttpRequest(method, target, HttpHeaders(list(headers.items())))
        auth.aws_sign_request(request, _signing(keys, region, int(time.time()))).result()
        return dict(request.headers)


def _is_renewable(access: Access) -> bool:
    return not access.anonymous and bool(access.role_arn or not access.access_key)


@lru_cache(maxsize=16)
def _signing(keys: tuple[str, str, str | None], region: str, second: int) -> auth.AwsSigningConfig:
    """`second` only expires the cache: a config carries the time at which it was made."""
    return auth.AwsSigningConfig(
        algorithm=auth.AwsSigningAlgorithm.V4,
        signature_type=auth.AwsSignatureType.HTTP_REQUEST_HEADERS,
        credentials_provider=auth.AwsCredentialsProvider.new_static(*keys),
        region=region,
        service="s3",
        use_double_uri_encode=False,
        should_normalize_uri_path=False,
        signed_body_value=auth.AwsSignedBodyValue.EMPTY_SHA256,
        signed_body_header_type=auth.AwsSignedBodyHeaderType.X_AMZ_CONTENT_SHA_256,
    )


@lru_cache(maxsize=1024)
def _bucket_region(endpoint: str | None, bucket: str) -> list[str]:
    """Holds the region that the store has named for the bucket, once it has."""
    return []


@lru_cache(maxsize=1024)
def address(access: Access, bucket: str, named_region: str | None) -> tuple[Origin, str, str]:
    """Where to connect, the path of the bucket there, and the region to sign for."""
    endpoint, aws = access.endpoint, AWS_ENDPOINT.fullmatch(access.endpoint or "")
    region = named_region or (aws and aws["region"]) or access.region
    if endpoint is None or aws:
        from triton_operator.sources import identity

        endpoint, region = identity.aws_endpoint(region, configurable=endpoint is None)
    scheme, _, host, *folders = endpoint.rstrip("/").split("/")
    virtual = host.endswith(".amazonaws.com") if access.virtual_hosts is None else access.virtual_hosts
    # A wildcard certificate does not cover a name with dots.
    if virtual and re.fullmatch(r"[a-z0-9][a-z0-9-]{1,62}", bucket):
        host = f"{bucket}.{host}"
    else:
        folders.append(bucket)
    origin = Origin(scheme == "https:", host, access.ca, access.verify)
    return origin, "".join(f"/{folder}" for folder in folders), region or "us-east-1"


def _element(body: bytes, name: str) -> str:
    """Only a single word of an error is taken: the rest can quote the request, credentials included."""
    match = re.search(rf"<{name}>([A-Za-z0-9-]{{1,64}})</{name}>".encode(), body)
    return match[1].decode() if match else ""
