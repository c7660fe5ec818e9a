"""Reads many small objects with the AWS Common Runtime, at a tenth of boto3's cost for each.

This module raises no errors of its own. After a failure, the remaining objects go through boto3, which retries them
and explains what went wrong.
"""

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from urllib.parse import parse_qs, quote, urlsplit
from urllib.request import getproxies

from awscrt import auth, http, s3
from awscrt import io as crt_io

from triton_operator.api.spec import Source
from triton_operator.sources.http import client as clients
from triton_operator.sources.http.client import Client, HttpError
from triton_operator.sources.store import RemoteFile
from triton_operator.sources.stores.s3 import identity
from triton_operator.sources.stores.s3.clients import client_for
from triton_operator.sources.transfer import workers

# Up to _AHEAD objects are held in memory at once, so each must be small.
_MAX_SIZE = 256 << 10
_AHEAD = workers.MAX_WORKERS
_MANY = 32


class BufferedObject(io.BytesIO):
    """An object's headers and bytes, as the AWS Common Runtime delivers them."""

    headers: dict[str, str]

    def take_headers(self, headers: list[tuple[str, str]], **_: object) -> None:
        self.headers = {name.lower(): value for name, value in headers}

    def take_chunk(self, chunk: bytes, **_: object) -> None:
        self.write(chunk)


class SmallObjects:
    """Prefetches the small objects of one fetch, with many requests in flight."""

    def __init__(self, source: Source, client: Client, head: Callable[[RemoteFile], object]) -> None:
        """`head` sends a HEAD through boto3. That checks the endpoint with the guard, and teaches boto3 the region."""
        self._source, self._client, self._head = source, client, head

    def read(self, files: Sequence[RemoteFile]) -> Iterator[tuple[RemoteFile, BufferedObject]]:
        """Yields each small file with its bytes, and stops at the first failure. Yields nothing if there are few."""
        small = deque(file for file in files if 0 < file.size <= _MAX_SIZE and file.etag)
        # The runtime accepts a reply of any size, bypasses our guard, and has rules of its own for NO_PROXY.
        if (
            len(small) < _MANY
            or not self._client.access.trusted_endpoint
            or getproxies().keys() & {"http", "https"}
        ):
            return
        try:
            self._client.retry(lambda: self._head(small[0]))
            runtime = self._connect()
        except (HttpError, RuntimeError, ValueError):
            return
        asked: deque[tuple[RemoteFile, BufferedObject, s3.S3Request]] = deque()
        try:
            while small or asked:
                while small and len(asked) < _AHEAD:
                    asked.append(self._ask(runtime, small.popleft()))
                if not _has_arrived(*asked[0]):
                    return
                file, body, _ = asked.popleft()
                body.seek(0)
                yield file, body
        finally:
            for *_, request in asked:
                request.cancel()

    def _ask(self, runtime: s3.S3Client, file: RemoteFile) -> tuple[RemoteFile, BufferedObject, s3.S3Request]:
        body, headers = BufferedObject(), http.HttpHeaders([*self._headers, ("If-Match", f'"{file.etag}"')])
        request = runtime.make_request(
            type=s3.S3RequestType.DEFAULT,
            operation_name="GetObject",
            request=http.HttpRequest("GET", self._base + quote(file.key), headers),
            on_headers=body.take_headers,
            on_body=body.take_chunk,
        )
        return file, body, request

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
            max_active_connections_override=_AHEAD,
            retry_config=s3.S3RetryConfig(max_retries=2, backoff_scale_factor_ms=50),
        )

    def _trust(self) -> crt_io.TlsConnectionOptions:
        access, options = self._client.access, crt_io.TlsContextOptions()
        options.verify_peer = access.verify
        if access.ca:
            options.override_default_trust_store(access.ca.encode())
        return crt_io.ClientTlsContext(options).new_connection_options()


def _has_arrived(file: RemoteFile, body: BufferedObject, request: s3.S3Request) -> bool:
    with suppress(Exception):
        request.finished_future.result(clients.STALL_SECONDS)
        return body.headers["etag"].strip('"') == file.etag
    return False
