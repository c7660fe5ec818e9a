"""Reads of one object, each pinned to the ETag that was listed."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from triton_operator.errors import Reason, TransientError
from triton_operator.sources import client as s3
from triton_operator.sources.client import Client, Refusal
from triton_operator.sources.dialing import Interrupted
from triton_operator.sources.listing import RemoteFile

_WITH_CHECKSUM = {"x-amz-checksum-mode": "ENABLED"}
# A connection that broke after this much has made progress, so its retries are counted afresh.
_PROGRESS = 64 << 10

_downloaded = 0
_downloaded_lock = threading.Lock()


def downloaded_bytes() -> int:
    """Of objects' contents, by this process."""
    return _downloaded


def _count(size: int) -> None:
    global _downloaded
    with _downloaded_lock:
        _downloaded += size


def changing(uri: str) -> TransientError:
    return TransientError(
        Reason.SOURCE_CHANGING,
        f"{uri} changed while it was being pulled. It is pulled again once it settles.",
    )


class RemoteObject:
    def __init__(self, client: Client, file: RemoteFile, version_id: str | None) -> None:
        self.uri = f"s3://{client.bucket}/{file.key}"
        self._client = client
        self._file = file
        self._query = {"versionId": version_id} if version_id else {}
        self._pin = {"If-Match": f'"{file.etag}"'} if file.etag else {}
        self._description: Mapping[str, str] | None = None

    def describe(self) -> Mapping[str, str]:
        """The headers of the whole object. Free once a read of all of it has begun."""
        if self._description is None:
            with self._explained():
                self._description = self._head(self._query, _WITH_CHECKSUM)
        return self._description

    def part_size(self, number: int) -> int | None:
        """Of a part as it was uploaded, if the store tells."""
        with self._explained():
            try:
                headers = self._head({**self._query, "partNumber": str(number)}, {})
            except Refusal as refusal:
                if refusal.status in (400, 416, 501):
                    return None
                raise
        length = headers.get("content-length", "")
        return int(length) if "x-amz-mp-parts-count" in headers and length.isdecimal() else None

    def read(self, start: int, end: int, buffer: memoryview, sink: Callable[[memoryview], None]) -> None:
        """Gives `sink` each byte once, in order. A broken connection is taken up where it broke."""
        position = start

        def attempt() -> None:
            nonlocal position
            begun, whole = position, end - position == self._file.size
            headers = self._pin | (_WITH_CHECKSUM if whole else {"Range": f"bytes={position}-{end - 1}"})
            try:
                with self._client.open(
                    "GET", self._file.key, self._query, headers, s3.STALL_SECONDS
                ) as reply:
                    self._require_same(reply.headers)
                    if whole:
                        self._description = reply.headers
                        if reply.headers.get("content-length", str(end)) != str(end):
                            raise Interrupted(f"it sent {self._file.key!r} with another size than it listed")
                    elif (
                        reply.headers.get("content-range") != f"bytes {position}-{end - 1}/{self._file.size}"
                    ):
                        raise Interrupted(
                            f"it did not send the range of {self._file.key!r} that was asked for"
                        )
                    while position < end:
                        count = reply.read_into(buffer[: end - position])
                        self._client.abort.check()
                        _count(count)
                        sink(buffer[:count])
                        position += count
            except Interrupted:
                if position - begun < _PROGRESS:
                    raise

        with self._explained():
            while position < end:
                self._client.retry(attempt)

    def _head(self, query: Mapping[str, str], headers: dict[str, str]) -> Mapping[str, str]:
        reply = self._client.retry(lambda: self._client.head(self._file.key, query, self._pin | headers))
        self._require_same(reply)
        return reply

    def _require_same(self, headers: Mapping[str, str]) -> None:
        """Not every store honours If-Match."""
        if self._file.etag and headers.get("etag", self._file.etag).strip('"') != self._file.etag:
            raise changing(self.uri)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            if refusal.status in (404, 412, 416):
                raise changing(self.uri) from None
            raise self._client.explain(refusal, self._file.key, "s3:GetObject") from None
