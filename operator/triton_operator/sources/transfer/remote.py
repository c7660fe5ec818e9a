"""Reads byte ranges of a file in a store, and checks that the file is still the one that was listed."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from triton_operator.errors import Reason, TransientError
from triton_operator.sources.checksums import Checksum
from triton_operator.sources.http.client import HttpError, Interrupted
from triton_operator.sources.store import Body, RemoteFile, Store

# A connection that broke after this much has made progress, so its retries are counted afresh.
_PROGRESS = 64 << 10

_downloaded = 0
_downloaded_lock = threading.Lock()


def downloaded_bytes() -> int:
    """Returns how many bytes of files this process has downloaded."""
    return _downloaded


def count_download(size: int) -> None:
    global _downloaded
    with _downloaded_lock:
        _downloaded += size


def changing(uri: str) -> TransientError:
    return TransientError(
        Reason.SOURCE_CHANGING,
        f"{uri} changed while it was being pulled. It is pulled again once it settles.",
    )


class RangeIgnored(Exception):
    """The server answered one of several parallel reads with the whole file."""


@dataclass
class _Reply:
    """An open reply, whose body has the file's bytes from `position` up to `end` still to give."""

    body: Body
    close: Callable[[], None]
    position: int
    end: int


class RemoteObject:
    """Reads one file of a listing, with retries. If the file has changed since, it raises SourceChanging.

    Any server may answer a range with the whole file, and a cache may do so for some requests only. So there are two
    ways to read. In parallel, each read has a reply of its own. In order, one reply serves read after read.
    """

    def __init__(self, store: Store, file: RemoteFile) -> None:
        self._store, self._file = store, file
        self._headers: Mapping[str, str] | None = None
        self._lock = threading.Lock()
        self._kept: _Reply | None = None
        self._parallel = self._ignored = False

    @property
    def name(self) -> str:
        return self._store.name(self._file)

    def checksums(self) -> Iterator[Checksum]:
        with self._explained():
            yield from self._store.checksums(self._file, self._headers)

    def try_parallel(self, start: int, end: int) -> bool:
        """Asks for the first range that is needed, and says whether reads may now run in parallel.

        The reply is kept for the read of that range. With an empty range nothing is asked, and ranges are assumed.
        """
        self.close()
        if not self._file.ranged:
            return False
        if start < end:
            with self._explained():
                self._kept = self._store.client.retry(lambda: self._open(start, end))
            if (self._kept.position, self._kept.end) != (start, end):
                return False
        self._parallel = not self._store.client.signs_each_range
        return self._parallel

    def close(self) -> None:
        """Closes any reply that was kept. Any further reads must come one at a time and in the order of the file."""
        if self._kept:
            self._kept.close()
        self._kept, self._parallel, self._ignored = None, False, False

    def read(self, start: int, end: int, block_size: int, sink: Callable[[bytes], None]) -> None:
        """Passes each byte of a range to `sink` once, in order. After a broken connection it resumes at that byte."""
        position = start

        def attempt() -> None:
            nonlocal position, block_size
            begun = position
            try:
                with self._reply_at(position, end) as body:
                    while position < end:
                        block = self._take(body, min(block_size, end - position))
                        sink(block)
                        position += len(block)
                    # Without a length, what the listing took for the whole file may have been cut short.
                    if end == self._file.size and "content-length" not in body.headers and body.read(1):
                        raise changing(self.name)
            except Interrupted:
                block_size = _PROGRESS  # smaller reads lose less when the connection breaks again
                if position - begun < _PROGRESS:
                    raise

        with self._explained():
            while position < end:
                self._store.client.retry(attempt)

    def _take(self, body: Body, size: int) -> bytes:
        if not (block := body.read(size)):
            raise Interrupted("the reply was cut short")
        self._store.client.abort.check()
        count_download(len(block))
        return block

    @contextmanager
    def _reply_at(self, start: int, end: int) -> Iterator[Body]:
        """Yields a body whose next bytes are those of a range. If more follow them, it is kept for the next read."""
        reply = self._take_kept(start, end) or self._ask(start, end)
        try:
            while reply.position < start:
                reply.position += len(self._take(reply.body, min(start - reply.position, _PROGRESS)))
            yield reply.body
        except BaseException:
            reply.close()
            raise
        if reply.end == end:
            reply.close()
        else:
            reply.position, self._kept = end, reply

    def _take_kept(self, start: int, end: int) -> _Reply | None:
        with self._lock:
            reply = self._kept
            if reply and reply.position <= start and end <= reply.end:
                self._kept = None
                return reply
        return None

    def _ask(self, start: int, end: int) -> _Reply:
        if not self._parallel:
            self.close()
            return self._open(start if self._file.ranged else 0, self._file.size)
        if not self._ignored:
            reply = self._open(start, end)
            if (reply.position, reply.end) == (start, end):
                return reply
            reply.close()
            self._ignored = True
        raise RangeIgnored

    def _open(self, start: int, end: int) -> _Reply:
        """Makes one request for a range. The reply has that range, or else the whole file."""
        file = self._file
        whole = end - start == file.size
        with ExitStack() as opened:
            span = {} if whole else {"Range": f"bytes={start}-{end - 1}"}
            body = opened.enter_context(self._store.open(file, span))
            if not self._store.is_same(file, body.headers):
                raise changing(self.name)
            # Such a reply may hold the whole file or just the range, so none of its bytes can be placed.
            if not (whole or body.headers.keys() & {"content-length", "content-range"}):
                opened.close()
                return self._open(0, file.size)
            has_full_size = body.headers.get("content-length", str(file.size)) == str(file.size)
            if whole:
                self._headers = body.headers
                if not has_full_size:
                    raise Interrupted(f"it sent {file.path!r} with another size than it listed")
            elif has_full_size and body.headers.get("content-range") in (
                None,
                f"bytes 0-{file.size - 1}/{file.size}",
            ):
                start, end = 0, file.size
            elif body.headers.get("content-range") != f"bytes {start}-{end - 1}/{file.size}":
                raise Interrupted(f"it did not send the range of {file.path!r} that was asked for")
            return _Reply(body, opened.pop_all().close, start, end)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except HttpError as refusal:
            if refusal.status in (404, 412, 416) and not self._store.immutable:
                raise changing(self.name) from None
            raise self._store.explain(refusal, self.name) from None
