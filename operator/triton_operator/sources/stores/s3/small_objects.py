"""Reads many small objects with the AWS Common Runtime, at a tenth of boto3's cost for each.

It only ever succeeds or steps aside. After any failure the rest go through boto3, which retries and explains.
"""

import io
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from urllib.parse import parse_qs, quote, urlsplit

from awscrt import auth, http, s3
from awscrt import io as crt_io

from triton_operator.api.spec import Source
from triton_operator.sources import client as clients
from triton_operator.sources import lanes
from triton_operator.sources.client import Client, Refusal
from triton_operator.sources.store import Body, RemoteFile
from triton_operator.sources.stores.s3 import identity
from triton_operator.sources.stores.s3.clients import client_for

# Each is held in memory whole, by every lane at once.
_MAX_SIZE = 256 << 10
_MANY = 32


def are_many(files: Iterable[RemoteFile]) -> bool:
    return sum(file.size <= _MAX_SIZE for file in files) >= _MANY


class _Whole(io.BytesIO):
    headers: dict[str, str]


class SmallObjects:
    def __init__(self, source: Source, client: Client, head: Callable[[RemoteFile], object]) -> None:
        """`head` asks for an object through boto3, which thereby learns the region and passes the guard."""
        self._source, self._client, self._head = source, client, head
        self._lock = threading.Lock()
        self._runtime: s3.S3Client | None = None
        self._failed = False

    def read(self, file: RemoteFile) -> AbstractContextManager[Body] | None:
        if self._failed or file.size > _MAX_SIZE or not file.etag:
            return None
        runtime, body = self._runtime or self._start(file), _Whole()
        if not runtime:
            return None

        def on_headers(headers: list[tuple[str, str]], **_: object) -> None:
            body.headers = {name.lower(): value for name, value in headers}

        headers = http.HttpHeaders([*self._headers, ("If-Match", f'"{file.etag}"')])
        request = runtime.make_request(
            type=s3.S3RequestType.DEFAULT,
            operation_name="GetObject",
            request=http.HttpRequest("GET", self._base + quote(file.key), headers),
            on_headers=on_headers,
            on_body=lambda chunk, **_: body.write(chunk) and None,
        )
        try:
            request.finished_future.result(clients.STALL_SECONDS)
            self._failed |= body.headers["etag"].strip('"') != file.etag
        except Exception:
            self._failed = True
            request.cancel()
        body.seek(0)
        return None if self._failed else body

    def _start(self, file: RemoteFile) -> s3.S3Client | None:
        with self._lock:
            try:
                if not (self._runtime or self._failed):
                    self._head(file)
                    self._runtime = self._connect()
            except (Refusal, RuntimeError, ValueError):
                self._failed = True
            return self._runtime

    def _connect(self) -> s3.S3Client:
        access = self._client.access
        # boto3 shows where a bucket is, and which region signs for it, in a presigned URL.
        parameters = {"Bucket": self._source.bucket, "Key": "k"}
        url = urlsplit(client_for(access).generate_presigned_url("get_object", parameters))
        region = parse_qs(url.query).get("X-Amz-Credential", ["/us-east-1/s3/"])[0].split("/")[-3]
        self._base = url.path.removesuffix("k")
        self._headers = [("Host", url.netloc), ("x-amz-checksum-mode", "ENABLED")]
        self._headers += [("x-amz-request-payer", "requester")] if self._source.requester_pays else []
        signing = None
        if keys := identity.current_keys(access):
            provider = auth.AwsCredentialsProvider.new_static(*keys)
            signing = s3.create_default_s3_signing_config(region=region, credential_provider=provider)
        secure = url.scheme == "https"
        return s3.S3Client(
            region=region,
            signing_config=signing,
            tls_mode=s3.S3RequestTlsMode.ENABLED if secure else s3.S3RequestTlsMode.DISABLED,
            tls_connection_options=self._trust() if secure else None,
            max_active_connections_override=lanes.MAX_LANES,
            retry_config=s3.S3RetryConfig(max_retries=2, backoff_scale_factor_ms=50),
        )

    def _trust(self) -> crt_io.TlsConnectionOptions:
        access, options = self._client.access, crt_io.TlsContextOptions()
        options.verify_peer = access.verify
        if access.ca:
            options.override_default_trust_store(access.ca.encode())
        return crt_io.ClientTlsContext(options).new_connection_options()
